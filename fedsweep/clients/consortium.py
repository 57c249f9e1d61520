"""Holds all partners' sums together, and fits the ridge model by which their rows are valued."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedsweep.clients.ridge import PrivacyNoise, Ridge, Z
from fedsweep.clients.sums import Kind, Sums
from fedsweep.errors import InputError

_MIN_NONLINEAR_IMPROVEMENT = 0.05
"""Non-linear features must raise the gain by this fraction, and by more than noise."""


@dataclass(frozen=True)
class Consortium:
    """The means and sums of products of every partner's rows, and of an optional test set.

    In each partner's sums, ``linear`` features come first, then ``nonlinear`` ones, and then the
    label's outputs. The first of the non-linear ones are ``bends`` of single columns. If the data
    are tables, ``label`` names the predicted column, and ``columns`` that of each linear feature.
    """

    label: str | None
    kind: Kind
    partners: Mapping[str, Sums]
    linear: int
    nonlinear: int
    test: Sums | None = None
    bends: int = 0
    columns: Sequence[str] = ()

    def ridge(self, pooled: bool) -> tuple[Ridge, bool]:
        """Fit a ridge model to all partners. Return it, and whether it uses non-linear features.

        With ``pooled``, rows are centred on everyone's means, so that differences between partners
        count. Otherwise each partner's rows are centred on its own means.
        """
        partners = list(self.partners.values())
        width = self.linear + self.nonlinear
        counts = np.array([sums.count for sums in partners])
        centre = np.average([sums.means for sums in partners], 0, counts) if pooled else None
        with_test = [*partners, self.test] if self.test else partners
        products = np.array([self._centred(sums, centre) for sums in with_test])
        varies = products[: len(partners)].sum(axis=0).diagonal() > 1e-9 * counts.sum()
        self._check_variation(varies, pooled)
        variances = [self._noise_variances(sums, centre) for sums in partners]
        privacy = PrivacyNoise(*np.transpose(variances))

        def fit_first(features: int) -> Ridge:
            """Fit a model to the first so many features, leaving out those that are constant."""
            used = np.flatnonzero(varies[:features])
            with_outputs = np.r_[used, width : len(varies)]
            selected = products[:, with_outputs[:, None], with_outputs]
            test = (selected[-1], self.test.count) if self.test else None
            return Ridge(selected[: len(partners)], counts, len(used), test, privacy)

        best = linear_model = fit_first(self.linear)
        for features in sorted({self.linear + self.bends, width} - {self.linear}):
            model = fit_first(features)
            if _is_clearly_better(model, best):
                best = model
        return best, best is not linear_model

    def _check_variation(self, varies: np.ndarray, pooled: bool) -> None:
        """Raise an ``InputError`` if the label is constant, or if all the features are.

        ``varies`` has a flag for each feature and then for each column of the label. ``pooled``
        says whether differences between partners already count; if not, the message suggests
        counting them.
        """
        features_vary = varies[: self.linear].any()
        label_varies = varies[self.linear + self.nonlinear :].any()
        if features_vary and label_varies:
            return
        constant = "the label" if features_vary else "every column but the label"
        advice = "" if pooled else "; to count differences between partners, pass --pooled"
        raise InputError(f"{constant} has one value throughout each partner's rows{advice}")

    def _centred(self, sums: Sums, centre: np.ndarray | None) -> np.ndarray:
        """Return a partner's matrix Σ (z − c)(z − c)ᵀ, over its rows z of features and label.

        ``sums`` holds the partner's count, means and sums of products. The vector c is ``centre``,
        or if that is None the partner's own means.

        About its own means, classes are weighted as in the first Newton step of a logistic
        regression. Unweighted, a partner with few positive labels would count as evidence of no
        effect.
        """
        if centre is not None:
            offset = sums.means - centre
            return sums.products + sums.count * np.outer(offset, offset)
        if self.kind not in ("two classes", "classes"):
            return sums.products
        width = self.linear + self.nonlinear
        deviation = np.sqrt(max(0, sums.products[width:, width:].trace()) / sums.count)
        weights = np.where(np.arange(len(sums.means)) < width, deviation, 1 / max(deviation, 1e-6))
        has_several_classes = deviation > 1e-6
        return sums.products * np.outer(weights, weights) * has_several_classes

    def _noise_variances(self, sums: Sums, centre: np.ndarray | None) -> tuple[float, float, float]:
        """Return three variances of the differential-privacy noise in a partner's Xᵀy and XᵀX.

        They are the variance in an entry of Xᵀy, that in an entry of XᵀX off its diagonal, and that
        of a factor of about 1 by which the whole of XᵀX is off, which is the order of the fields of
        ``PrivacyNoise``.

        ``sums`` holds the partner's noisy means and sums of products. X and y are centred on the
        vector ``centre``, or with None on the partner's own means.
        """
        noise = sums.noise
        # The partner centred its rows on noisy means, and the product of the two errors remains.
        moment = noise.moment + noise.feature_sum * noise.outcome_sum / sums.count**2
        if centre is not None:
            # Moving to everyone's means multiplies the error of each mean by the other's offset.
            features, outputs = np.split(np.square(sums.means - centre), [self.linear])
            moment += noise.feature_sum * outputs.mean() + noise.outcome_sum * features.mean()
            return moment, noise.gram + 2 * noise.feature_sum * features.mean(), 0.0
        if self.kind not in ("two classes", "classes"):
            return moment, noise.gram, 0.0
        # The Gram matrix is weighted by Σ p(1 − p), and the classes' rates p are noisy too.
        rates = sums.means[self.linear + self.nonlinear :]
        weight = max(rates @ (1 - rates), 1e-12)
        variances = noise.outcome_sum * (rates**2 + (1 - rates) ** 2) / sums.count**2
        return moment, noise.gram * weight**2, variances @ ((1 - 2 * rates) / weight) ** 2


def _is_clearly_better(nonlinear: Ridge, linear: Ridge) -> bool:
    """Return whether the non-linear model explains enough more than the linear one to be used."""
    noise = (2 * Z) ** 2 * np.average(nonlinear.residual_variances, 0, nonlinear.counts).mean()
    improvement = nonlinear.expected_gain - linear.expected_gain
    return improvement > max(_MIN_NONLINEAR_IMPROVEMENT * linear.expected_gain, noise)
