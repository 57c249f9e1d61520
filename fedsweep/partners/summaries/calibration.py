"""What a private summary's earlier releases say about a partner, and the bounds of its later ones.

Everything here is computed from the dictionary and from numbers that already have their noise. So
it costs no privacy, and the payer can compute the same from the summary.

The constants were chosen to move the least money in workflows/benchmarks/private_summaries.py. The
guarantee holds whatever they are. Stored summaries are checked against them, so changing one needs
a new version of the summary's format.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from fedsweep.clients.sums import Kind
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.encoding import feature_ranges, typical_squared_norm
from fedsweep.yamlfile import Section

BUDGET_FRACTIONS: dict[Kind, dict[str, float]] = {
    "two classes": {"counts": 0.12, "feature_sums": 0.06, "moment": 0.52, "gram": 0.30},
    "classes": {"counts": 0.08, "feature_sums": 0.10, "moment": 0.52, "gram": 0.30},
    "amounts": {
        "counts": 0.02,
        "outcome_sum": 0.03,
        "feature_sums": 0.05,
        "outcome_squares": 0.05,
        "moment": 0.60,
        "gram": 0.25,
    },
    "time": {
        "counts": 0.10,
        "follow_up": 0.05,
        "feature_sums": 0.05,
        "moment": 0.45,
        "gram": 0.35,
    },
}
"""By the kind of label: the releases in the order of their making, and each one's part of ρ."""

_PEOPLE_PER_COLUMN = 50
"""With so many people for each column, at the default privacy, the widening is about 1."""
_LEAST_WIDENING, _MOST_WIDENING = 0.7, 4.0
_NUMERIC_RESIDUAL, _EVENT_RESIDUAL, _HAZARD_WEIGHT = 2.5, 1.5, 1.75
"""The sizes of residual and of row weight that the bounds allow for, before any widening."""

StoredNumber = Annotated[float, Field(ge=-1e30, le=1e30)]
"""A sum in a summary. No table gives a larger one, and products of these stay finite."""


class Release(Section):
    """A vector of sums over people, with Gaussian noise added to each entry."""

    bound: float = Field(gt=0)
    """The most by which one person can move the vector, in the Euclidean norm."""
    noise: float = Field(gt=0)
    """The standard deviation of the noise."""
    values: list[StoredNumber]

    @property
    def rho(self) -> float:
        """The privacy cost ρ of these noisy sums, in zero-concentrated differential privacy.

        It is (sensitivity / the noise's standard deviation)² / 2, and adds up over noisy vectors.
        """
        return (self.bound / self.noise) ** 2 / 2


@dataclass(frozen=True)
class Calibration:
    """Estimates from the ``releases`` that have been made so far. Each needs only earlier ones."""

    dictionary: Dictionary
    releases: Mapping[str, Release]

    def values(self, release: str) -> np.ndarray:
        """Return one of the vectors of sums that a partner has made differentially private.

        ``release`` is its name: "counts" (of people), "follow_up" (people by time observed),
        "outcome_sum" or "outcome_squares" (of a numeric label), "feature_sums", "moment" (Xᵀy) or
        "gram" (XᵀX).
        """
        return np.array(self.releases[release].values)

    @cached_property
    def features(self) -> int:
        """The number of numeric features into which the partners' agreed columns are encoded."""
        return len(feature_ranges(self.dictionary))

    @cached_property
    def people(self) -> float:
        """The partner's number of people, estimated from its noisy counts, and at least two."""
        return max(2.0, float(self.values("counts").sum()))

    @cached_property
    def widening(self) -> float:
        """The factor, from 0.7 to 4, on the bounds to which each person's data are clipped.

        Wider bounds distort the sums less, and need more privacy noise. A partner with many people
        can bear that noise, so the factor grows slowly with their number.
        """
        fraction = BUDGET_FRACTIONS[self.dictionary.outcome.kind]["counts"]
        rho = self.releases["counts"].rho / fraction
        strength = self.people * 2 * rho / typical_squared_norm(self.dictionary)
        return float(
            np.clip((strength / _PEOPLE_PER_COLUMN) ** 0.25, _LEAST_WIDENING, _MOST_WIDENING)
        )

    @cached_property
    def radius(self) -> float:
        """The L2 norm to which each row's features are clipped, for differential privacy.

        It grows with the number of columns, and slowly with the partner's number of people.
        """
        return self.widening * float(np.sqrt(typical_squared_norm(self.dictionary) + 2))

    @cached_property
    def outcome_limit(self) -> float:
        """The absolute value to which each person's label is clipped, for differential privacy.

        It applies to a standardised numeric label, and in survival data to the cumulative hazard.
        It is 3, or more for a partner with many people.
        """
        return 3 * max(1.0, self.widening)

    @cached_property
    def feature_means(self) -> np.ndarray:
        """The features' means, estimated from their noisy sums and shrunk toward zero.

        Zero stands for a column's agreed typical value. The more of the sums the privacy noise
        could explain, the more they are shrunk. The vector's norm is then clipped as a row's is.
        """
        sums = self.values("feature_sums")
        from_noise = len(sums) * self.releases["feature_sums"].noise ** 2
        kept = 1 - from_noise / max(sums @ sums, from_noise)
        return clip_norms(kept * sums[None] / self.people, self.radius)[0]

    @cached_property
    def outcome_means(self) -> np.ndarray:
        """The mean of the label, estimated from the partner's noisy sums.

        For a multi-class label, the array has each class's proportion. Otherwise it has one entry:
        the mean of a standardised numeric label, or the fraction of people who are positive or had
        the event.
        """
        counts, kind = self.values("counts"), self.dictionary.outcome.kind
        if kind == "amounts":
            limit = self.outcome_limit
            return np.clip(self.values("outcome_sum") / self.people, -limit, limit)
        if kind == "classes":
            positive = counts.clip(min=1e-9)
            return positive / positive.sum()
        # A count within the noise of zero is more likely small than nothing.
        least = min(0.5, 0.8 * self.releases["counts"].noise / self.people)
        return np.clip([counts[1:].sum() / self.people], least, 1 - least)

    @cached_property
    def interval_edges(self) -> np.ndarray:
        """Zero, and then the agreed time at which each interval of a survival analysis ends.

        If the label is not a time to an event, the array holds only the zero.
        """
        return np.array([0.0, *(self.dictionary.outcome.intervals or ())])

    @cached_property
    def cumulative_hazards(self) -> np.ndarray:
        """The cumulative hazard at time zero and at the end of each agreed time interval.

        An interval's hazard is its noisy number of events over its noisy number of people at risk.
        """
        events = self.values("counts")[1:].clip(min=0)
        # Whoever is counted at an edge was at risk throughout all the intervals before it.
        at_risk = self.values("follow_up")[::-1].cumsum()[::-1]
        hazards = events / np.maximum(at_risk, self.releases["follow_up"].noise)
        return np.r_[0, np.cumsum(hazards + 1e-9)]

    def bound(self, release: str) -> float:
        """Return the L2 norm to which one person's contribution to a vector of sums is clipped.

        ``release`` names the vector, such as "counts" or "gram". The result is its sensitivity, to
        which its privacy noise is scaled.
        """
        if release in ("counts", "follow_up"):
            return 1.0
        if release == "outcome_sum":
            return self.outcome_limit
        if release == "outcome_squares":
            return self.outcome_limit**2
        if release == "feature_sums":
            return self.radius
        if release == "moment":
            return self.radius * self._residual_size()
        return self.radius**2 * self._gram_weight()

    def size(self, release: str) -> int:
        """Return how many entries one of a partner's differentially private vectors must have.

        ``release`` names the vector, such as "counts", "feature_sums", "moment" (Xᵀy) or "gram"
        (the lower triangle of XᵀX). The length follows from the agreed features and label.
        """
        outcome, intervals = self.dictionary.outcome, len(self.interval_edges) - 1
        counts = {"two classes": 2, "time": 1 + intervals}.get(outcome.kind, outcome.outputs)
        sizes = {
            "counts": counts,
            "follow_up": intervals,
            "outcome_sum": 1,
            "outcome_squares": 1,
            "feature_sums": self.features,
            "moment": self.features * outcome.outputs,
            "gram": self.features * (self.features + 1) // 2,
        }
        return sizes[release]

    def _residual_size(self) -> float:
        """Return the norm that is allowed for a label less its mean, when Xᵀy is made private.

        One person's contribution to Xᵀy is clipped to this times the bound on the features' norm.
        For classes it is the largest such norm that any class has. For a numeric label or a time to
        an event it is a constant, which is raised for a partner with many people.
        """
        kind = self.dictionary.outcome.kind
        if kind == "amounts":
            return _NUMERIC_RESIDUAL * self._label_widening()
        if kind == "time":
            return _EVENT_RESIDUAL * self._label_widening()
        means = self.outcome_means
        if kind == "two classes":
            return float(max(means[0], 1 - means[0]))
        return float(np.linalg.norm(np.eye(len(means)) - means, axis=1).max())

    def _gram_weight(self) -> float:
        """Return the row weight that the clipping bound on the Gram matrix XᵀX allows for.

        It is 1 unless the label is a time to an event, where rows are weighted by their cumulative
        hazard. It is then the last cumulative hazard, kept within limits.
        """
        if self.dictionary.outcome.kind == "time":
            most = _HAZARD_WEIGHT * self._label_widening()
            return float(np.clip(self.cumulative_hazards[-1], 1e-3, most))
        return 1.0

    def _label_widening(self) -> float:
        """Return the factor, from 1 to 2, by which a partner with many people clips labels less.

        Such a partner can bear more differential-privacy noise, so its clipping bounds are wider.
        The labels' factor is the square root of the features' factor, because in Xᵀy the two are
        multiplied.
        """
        return float(np.sqrt(max(1.0, self.widening)))


def clip_norms(vectors: np.ndarray, bound: float) -> np.ndarray:
    """Shorten each row of ``vectors`` that is longer than ``bound``."""
    return vectors * clipping_factors(np.linalg.norm(vectors, axis=1), bound)[:, None]


def clipping_factors(norms: np.ndarray, bound: float) -> np.ndarray:
    """Return the factors, of at most 1, that bring vectors of these norms within ``bound``."""
    return bound / np.maximum(norms, bound)
