"""Computes partners' Aumann–Shapley values in a ridge model, from their sums of products.

Partner k has the Gram matrix Gₖ = XₖᵀXₖ and the moment bₖ = Xₖᵀyₖ. With weights w on the partners,
H = Σ wₖGₖ + λI and θ = H⁻¹ Σ wₖbₖ. The gain expected on new rows is

    U(w) = 2θᵀb − θᵀGθ − 2 Σ wₖσₖ² tr(H⁻¹Gₖ),

where G and b are summed over the partners and σₖ² is a partner's residual variance. With a test
set, G and b are its own, and the last term (Mallows' correction for overfitting) falls away. A
partner's value is ∂U/∂wₖ integrated along w = (t, …, t) from 0 to 1. Utilities and values are
divided by the labels' sum of squares, so they are fractions of the labels' variance.

From private summaries each entry of bₖ also holds noise of variance vₖ. A model would fit that just
as it fits noise in the labels, so σₖ²Gₖ becomes σₖ²Gₖ + vₖI in the correction.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedsweep.seeds import generator

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(64)
_PENALTIES = np.logspace(-1, 8, 73)
Z = 1.96
"""A 95% confidence interval reaches this many standard errors to each side."""


class PrivacyNoise(NamedTuple):
    """The variances of the noise that private summaries add, each as an array by partner."""

    moment: np.ndarray
    """The variance in each entry of bₖ."""
    gram: np.ndarray
    """The variance in each entry of Gₖ off its diagonal."""
    gram_factor: np.ndarray
    """The variance of a factor of about 1 by which the whole of Gₖ is off."""


class Ridge:
    """A ridge regression on all partners' rows, which can say how much each partner adds to it.

    Everything is computed in the basis in which the sum of the partners' Gram matrices is diagonal.

    Attributes:
        gram: Each partner's XᵀX, (partners, features, features).
        moment: Each partner's Xᵀy, (partners, features, outputs).
        squares: Each partner's sums of squared labels, (partners, outputs).
        label_products: All partners' yᵀy, (outputs, outputs).
        eigenvalues: The diagonal of the partners' summed XᵀX, in ascending order.
        coefficients: The model θ that is fitted to everyone's rows, (features, outputs).
        expected_gain: The fall in squared error that the model is expected to give on new rows.
        residual_variances: The noise in each partner's labels, (partners, outputs).
        scoring_gram: The XᵀX on which models are scored: the test set's, or else all partners'.
            ``scoring_moment`` and ``scoring_squares`` come from the same rows.
        total: The sum of squared labels in those rows, which turns a gain into an R².
    """

    def __init__(
        self,
        products: np.ndarray,
        counts: np.ndarray,
        width: int,
        test: tuple[np.ndarray, float] | None = None,
        privacy: PrivacyNoise | None = None,
    ) -> None:
        """Fit the model, with the penalty that gives the highest expected gain on new rows.

        Args:
            products: Each partner's centred sums of products, (partners, columns, columns).
            counts: Each partner's effective number of rows.
            width: How many of the columns are features. The label's outputs follow them.
            test: A test set's sums of products and effective number of rows, if there is one.
            privacy: The noise in ``products``, if they come from private summaries.
        """
        self.counts = counts
        self.privacy = privacy or PrivacyNoise(*np.zeros((3, len(counts))))
        eigenvalues, basis = np.linalg.eigh(products[:, :width, :width].sum(axis=0))
        self.eigenvalues = eigenvalues.clip(0)
        self._basis = basis
        self.label_products = products[:, width:, width:].sum(axis=0)
        self.gram, self.moment, self.squares = _split_products(products, basis)
        self.gram_diagonals = np.einsum("kii->ki", self.gram)
        self.moment_noise = self.privacy.moment * self.moment.shape[2]
        """The vₖ, summed over the outputs."""

        self.penalty = max(_PENALTIES, key=lambda penalty: self._assess_penalty(penalty)[0])
        self.expected_gain, self.residual_variances = self._assess_penalty(self.penalty)
        self.coefficients = self._fit_coefficients(self.penalty)

        self.has_test_set = test is not None
        if test is None:
            self.test_count = 0.0
            self.scoring_gram = np.diag(self.eigenvalues)
            self.scoring_moment = self.moment.sum(axis=0)
            self.scoring_squares = self.squares.sum(axis=0)
        else:
            test_products, self.test_count = test
            test_sums = _split_products(test_products, basis)
            self.scoring_gram, self.scoring_moment, self.scoring_squares = test_sums
        self.total = max(self.scoring_squares.sum(), 1e-300)

    def _fit_coefficients(self, penalty: float) -> np.ndarray:
        """Return the ridge coefficients for everyone's rows, (features, outputs)."""
        return self.moment.sum(axis=0) / (self.eigenvalues + penalty)[:, None]

    def _assess_penalty(self, penalty: float) -> tuple[float, np.ndarray]:
        """Return how well a ridge model with this L2 penalty should predict new rows.

        The first result is the fall in the sum of squared errors, against predicting the mean, less
        Mallows' correction for overfitting. The second is the variance of the model's residuals, as
        (partners, outputs).
        """
        theta = self._fit_coefficients(penalty)
        errors = self.squares - ((2 * self.moment - self.gram @ theta) * theta).sum(axis=1)
        inverse = 1 / (self.eigenvalues + penalty)
        degrees_of_freedom = self.gram_diagonals @ inverse
        # The errors look smaller than they are by what the model has fitted of the privacy noise.
        errors += 2 * inverse.sum() * self.privacy.moment[:, None]
        variances = errors.clip(0) / np.maximum(self.counts - 1 - degrees_of_freedom, 1)[:, None]
        correction = 2 * variances.sum(axis=1) @ degrees_of_freedom
        return self.squares.sum() - errors.sum() - correction, variances

    def worth(self, weights: np.ndarray) -> float:
        """Return the utility U: the R² of a model fitted with a weight on each partner's rows.

        Weights of 0 and 1 give the utility of a coalition. Without a test set, the R² is that
        expected on new rows.
        """
        variance_weights = weights * self.residual_variances.sum(axis=1)
        gram, noise_gram = np.tensordot([weights, variance_weights], self.gram, 1)
        inverse = np.linalg.inv(gram + self.penalty * np.eye(len(gram)))
        theta = inverse @ np.tensordot(weights, self.moment, 1)
        gain = np.vdot(2 * self.scoring_moment - self.scoring_gram @ theta, theta)
        if not self.has_test_set:
            from_labels = np.vdot(inverse, noise_gram)
            from_privacy = weights @ self.moment_noise * inverse.trace()
            gain -= 2 * (from_labels + from_privacy)
        return float(gain / self.total)

    @cached_property
    def _quadrature(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes, weights and inverse Hessians for integrating a ridge model's gain over t.

        The Aumann–Shapley value is an integral over t from 0 to 1, where t is the weight that
        everyone's rows get. The first two arrays are the Gauss–Legendre nodes t and their weights.
        The third is (nodes, features), and has the diagonal of (t XᵀX + penalty × I)⁻¹ in the
        eigenbasis of XᵀX.
        """
        # The model changes where t = λ / eigenvalue, so the nodes are spread on a log scale.
        log_lowest = np.log(1e-7 * min(1, self.penalty / max(self.eigenvalues[-1], 1e-300)))
        t = np.exp(log_lowest * (1 - _QUADRATURE_NODES) / 2)
        steps = -log_lowest / 2 * _QUADRATURE_WEIGHTS * t
        inverse = 1 / (t[:, None] * self.eigenvalues + self.penalty)
        return t, steps, inverse

    def _uncorrected_values(self, moment: np.ndarray, scoring_moment: np.ndarray) -> np.ndarray:
        """Return each partner's part of the fall in squared error, uncorrected for overfitting.

        The fall is 2θᵀb − θᵀGθ, for the coefficients θ and the b = Xᵀy and G = XᵀX of the rows that
        are scored on. Mallows' correction is not applied. ``moment`` is each partner's Xᵀy and
        ``scoring_moment`` is b. They take the place of the attributes of the same names, so that
        labels can be simulated.
        """
        t, steps, inverse = self._quadrature
        thetas = (t[:, None] * inverse)[:, :, None] * moment.sum(axis=0)
        if self.has_test_set:
            fitted_moments = self.scoring_gram @ thetas
        else:
            fitted_moments = self.eigenvalues[:, None] * thetas
        # These are the gain's gradients with respect to the summed moment, weighted for each node.
        gradients = 2 * (steps[:, None] * inverse)[:, :, None] * (scoring_moment - fitted_moments)
        gram_effects = np.tensordot(thetas, gradients, ([0, 2], [0, 2]))
        through_moment = np.tensordot(moment, gradients.sum(axis=0), 2)
        return through_moment - np.tensordot(self.gram, gram_effects, 2)

    def _label_noise_correction(self) -> np.ndarray:
        """Return, by partner, how much of its value comes from overfitting noise in the labels.

        A value is the partner's part of the ridge model's fall in squared error. The result is its
        part of Mallows' correction, in the same units, and is to be subtracted.
        """
        t, steps, inverse = self._quadrature
        variances = self.residual_variances.sum(axis=1)
        noise_added = variances * (self.gram_diagonals @ (steps @ inverse))
        damping = np.tensordot(variances, self.gram, 1) * (inverse.T * steps * t @ inverse)
        return 2 * (noise_added - np.tensordot(self.gram, damping, 2))

    def _privacy_noise_correction(self) -> np.ndarray:
        """Return each partner's part of the correction for fitting the privacy noise.

        A model that is fitted to sums with differential-privacy noise seems to gain from that
        noise. The correction removes this expected false gain from the partners' values.
        """
        t, steps, inverse = self._quadrature
        noise_added = self.moment_noise * (steps @ inverse).sum()
        noise_damped = self.moment_noise.sum() * self.gram_diagonals @ (steps * t @ inverse**2)
        return 2 * (noise_added - noise_damped)

    @cached_property
    def values(self) -> np.ndarray:
        """Each partner's Aumann–Shapley value. The values sum to the R² of everyone's model."""
        values = self._uncorrected_values(self.moment, self.scoring_moment)
        if not self.has_test_set:
            values -= self._label_noise_correction()
            values -= self._privacy_noise_correction()
        return values / self.total

    @cached_property
    def _gram_noise_variances(self) -> np.ndarray:
        """The variance that differential-privacy noise in each partner's XᵀX adds to its value.

        A value is the partner's part of the ridge model's fall in squared error. It includes the
        term −θᵀXᵀXθ for the coefficients θ, and the result has that term's variance for each
        partner.
        """
        theta = self.coefficients
        fitted = (self.gram @ theta * theta).sum(axis=(1, 2))
        from_entries = 2 * self.privacy.gram * np.square(theta.T @ theta).sum()
        return from_entries + self.privacy.gram_factor * fitted**2

    @cached_property
    def _test_residual_variances(self) -> np.ndarray:
        """The variance of the model's errors on the test set, for each output."""
        theta = self.coefficients
        gain = ((2 * self.scoring_moment - self.scoring_gram @ theta) * theta).sum(axis=0)
        return (self.scoring_squares - gain).clip(0) / max(self.test_count - 1, 1)

    @property
    def gain_error(self) -> float:
        """The standard error of the R² of everyone's model, from label noise and privacy noise."""
        theta = self.coefficients
        if self.has_test_set:
            fitted = (self.scoring_gram @ theta * theta).sum(axis=0)
            variance = self._test_residual_variances @ fitted
        else:
            fitted = (self.gram @ theta * theta).sum(axis=1)
            variance = np.vdot(self.residual_variances, fitted)
        variance = max(variance, 0) + self.privacy.moment.sum() * np.square(theta).sum()
        return float(np.sqrt(4 * variance + self._gram_noise_variances.sum()) / self.total)

    @property
    def explained(self) -> np.ndarray:
        """By partner, the sum of the squares of the model's predictions for its rows."""
        return (self.gram @ self.coefficients * self.coefficients).sum(axis=(1, 2))

    @property
    def slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """How strongly each partner's labels follow the model, and the standard errors of that.

        The average partner's slope is 1, and that of random labels is 0.
        """
        theta = self.coefficients
        fitted = (self.gram @ theta * theta).sum(axis=1)
        products = np.tensordot(self.moment, theta, 2)
        variances = (fitted * self.squares).sum(axis=1) / np.maximum(self.counts - 1, 1)
        variances += self.privacy.moment * np.square(theta).sum()
        scale = self.explained * products.sum() / max(self.explained.sum(), 1e-300)
        known = scale > 1e-12
        scale = np.where(known, scale, 1)
        return products / scale * known, np.where(known, np.sqrt(variances.clip(0)) / scale, np.inf)

    def simulate_values(self, draws: int) -> np.ndarray:
        """Simulate the partners' Aumann–Shapley values on fresh data, as (draws, partners).

        A value is a partner's part of the ridge model's R². Each of the ``draws`` has new noise in
        the labels, in the features and in any sums that are differentially private. The draws are
        seeded and scatter around the measured values, so their quantiles give confidence intervals.
        """
        rng = generator("other rows")
        privacy_rng = generator("other privacy noise")
        simulated = self._simulate_labels(draws, rng, privacy_rng)
        # New labels leave out how far a partner's features happen to spread, which moves its value
        # by √(2 / rows) of itself.
        errors = self.values * np.sqrt(2 / self.counts) * rng.normal(size=simulated.shape)
        gram_deviations = np.sqrt(self._gram_noise_variances) / self.total
        errors += gram_deviations * privacy_rng.normal(size=simulated.shape)
        return self.values + simulated - simulated.mean(axis=0) + errors

    def _simulate_labels(
        self, draws: int, rng: np.random.Generator, privacy_rng: np.random.Generator
    ) -> np.ndarray:
        """Return uncorrected values (draws, partners) with new label and privacy noise in Xᵀy.

        The values are the partners' parts of the model's gain, before the correction for
        overfitting. ``rng`` draws the noise in the labels, and ``privacy_rng`` the
        differential-privacy noise.
        """

        def noise_like(moment: np.ndarray, source: np.random.Generator) -> np.ndarray:
            """Return noise that is drawn by feature, so that the choice of basis has no effect."""
            return self._basis.T @ source.normal(size=moment.shape)

        roots = self._square_root(self.gram)
        test_root = self._square_root(self.scoring_gram)
        label_deviations = np.sqrt(self.residual_variances)[:, None]
        privacy_deviations = np.sqrt(self.privacy.moment)[:, None, None]
        simulated = np.empty((draws, len(self.gram)))
        for draw in range(draws):
            moment = self.moment + roots @ noise_like(self.moment, rng) * label_deviations
            if privacy_deviations.any():
                moment += privacy_deviations * noise_like(moment, privacy_rng)
            if self.has_test_set:
                noise = test_root @ noise_like(self.scoring_moment, rng)
                noise *= np.sqrt(self._test_residual_variances)
                scoring_moment = self.scoring_moment + noise
            else:
                scoring_moment = moment.sum(axis=0)
            simulated[draw] = self._uncorrected_values(moment, scoring_moment) / self.total
        return simulated

    def _square_root(self, gram: np.ndarray) -> np.ndarray:
        """Return the symmetric square root of a Gram matrix, or of each in a stack.

        Unlike the eigenvectors, it is the same whichever library computes it.
        """
        # Rounding in a summary can leave its matrix just short of positive semi-definite.
        jitter = 1e-9 * self.eigenvalues[-1] * np.eye(len(self.eigenvalues))
        eigenvalues, eigenvectors = np.linalg.eigh(gram + jitter)
        scaled = eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :]
        return scaled @ eigenvectors.swapaxes(-1, -2)


def _split_products(
    products: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split sums of products into XᵀX, Xᵀy and the diagonal of yᵀy, with X rotated to ``basis``.

    ``products`` is (..., columns, columns), with the features before the label's outputs.
    """
    width = len(basis)
    gram = basis.T @ products[..., :width, :width] @ basis
    moment = basis.T @ products[..., :width, width:]
    squares = np.einsum("...ii->...i", products[..., width:, width:])
    return gram, moment, squares
