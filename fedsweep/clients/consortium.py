"""All partners' sums together, and the ridge model by which their rows are valued."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsweep.clients.ridge import PrivacyNoise, Ridge, Z
from fedsweep.clients.sums import Kind, Sums
from fedsweep.errors import InputError

_WORTH_BENDING = 0.05
"""Non-linear features must raise the gain by this fraction, and by more than noise."""


@dataclass(frozen=True)
class Consortium:
    """The partners' sums, in which ``linear`` features come first and then ``nonlinear`` ones."""

    label: str | None
    kind: Kind
    partners: Mapping[str, Sums]
    linear: int
    nonlinear: int
    test: Sums | None = None

    def ridge(self, pooled: bool) -> tuple[Ridge, bool]:
        """The model, and whether it takes the non-linear features."""
        every = [*self.partners.values(), *filter(None, [self.test])]
        width = self.linear + self.nonlinear
        counts = np.array([sums.count for sums in self.partners.values()])
        centre = np.average([sums.means for sums in self.partners.values()], 0, counts)
        products = np.array([self._centred(sums, centre if pooled else None) for sums in every])
        varies = products[: len(counts)].sum(axis=0).diagonal() > 1e-9 * counts.sum()
        if not (varies[: self.linear].any() and varies[width:].any()):
            which = "the label" if varies[: self.linear].any() else "every column but the label"
            advice = "; to count differences between partners, pass --pooled" * (not pooled)
            raise InputError(f"{which} has one value throughout each partner's rows{advice}")
        variances = [
            self._noise_variances(sums, centre if pooled else None)
            for sums in self.partners.values()
        ]
        privacy = PrivacyNoise(*np.transpose(variances))

        def of(features: int) -> Ridge:
            used = np.flatnonzero(varies[:features])
            own = products[:, (kept := np.r_[used, width : len(varies)])[:, None], kept]
            test = (own[-1], self.test.count) if self.test else None
            return Ridge(own[: len(counts)], counts, len(used), test, privacy)

        straight = of(self.linear)
        if self.nonlinear:
            bent = of(width)
            noise = (2 * Z) ** 2 * np.average(bent.noise, 0, counts).mean()
            if bent.expected - straight.expected > max(_WORTH_BENDING * straight.expected, noise):
                return bent, True
        return straight, False

    def _centred(self, sums: Sums, centre: np.ndarray | None) -> np.ndarray:
        """Two classes are weighted as in the first Newton step of a logistic regression.

        Unweighted, a partner with few cases would count as evidence of no effect.
        """
        if centre is not None:
            return sums.products + sums.count * np.outer(sums.means - centre, sums.means - centre)
        if self.kind != "two classes":
            return sums.products
        spread = np.sqrt(max(0, sums.products[-1, -1]) / sums.count)
        weights = np.r_[np.full(len(sums.means) - 1, spread), 1 / max(spread, 1e-6)]
        return sums.products * np.outer(weights, weights) * (spread > 1e-6)

    def _noise_variances(self, sums: Sums, centre: np.ndarray | None) -> tuple[float, float, float]:
        """Return the privacy noise in a partner's ``_centred`` sums, as ``PrivacyNoise`` has it."""
        noise = sums.noise
        # The partner centred its rows on noisy means, and the product of the two errors remains.
        moment = noise.moment + noise.feature_sum * noise.outcome_sum / sums.count**2
        if centre is not None:
            # Moving to everyone's means multiplies the error of each mean by the other's offset.
            features, outputs = np.split(np.square(sums.means - centre), [self.linear])
            moment += noise.feature_sum * outputs.mean() + noise.outcome_sum * features.mean()
            return moment, noise.gram + 2 * noise.feature_sum * features.mean(), 0.0
        if self.kind != "two classes":
            return moment, noise.gram, 0.0
        # The Gram matrix is weighted by p(1 − p), and the rate of cases p is noisy too.
        rate = sums.means[-1]
        weight = max(rate * (1 - rate), 1e-12)
        rate_variance = noise.outcome_sum * (rate**2 + (1 - rate) ** 2) / sums.count**2
        return moment, noise.gram * weight**2, rate_variance * ((1 - 2 * rate) / weight) ** 2
