"""The Aumann–Shapley value of a ridge model, from each partner's sums of products.

With weights w on the partners, H = Σ wₖGₖ + λI and θ = H⁻¹ Σ wₖbₖ. The gain expected on new rows is

    U(w) = 2θᵀb − θᵀGθ − 2 Σ wₖσₖ² tr(H⁻¹Gₖ),

where G and b are summed over the partners and σₖ² is a partner's residual variance. With a test
set, G and b are its own and Mallows' correction falls away. A partner's value is ∂U/∂wₖ integrated
along w = (t, …, t) from 0 to 1. Every gain here is a share of the labels' variance.

From private summaries each entry of bₖ also holds noise of variance vₖ. A model would fit that just
as it fits noise in the labels, so σₖ²Gₖ becomes σₖ²Gₖ + vₖI in the correction.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedsweep.seeds import generator

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)
_PENALTIES = np.logspace(-1, 8, 73)
Z = 1.96


class PrivacyNoise(NamedTuple):
    """The variances of the noise that private summaries add, each as an array by partner."""

    moment: np.ndarray
    """In each entry of bₖ."""
    gram: np.ndarray
    """In each entry of Gₖ off its diagonal."""
    gram_factor: np.ndarray
    """In a factor of about 1 by which the whole of Gₖ is off."""


class Ridge:
    """``products`` is partners × columns × columns, of which the first ``width`` are features.

    All is computed in the basis in which the partners' summed G is diagonal.
    """

    def __init__(
        self,
        products: np.ndarray,
        counts: np.ndarray,
        width: int,
        test: tuple[np.ndarray, float] | None = None,
        privacy: PrivacyNoise | None = None,
    ) -> None:
        self.privacy = privacy or PrivacyNoise(*np.zeros((3, len(counts))))
        spectrum, basis = np.linalg.eigh(products[:, :width, :width].sum(axis=0))

        def parts(of: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            gram = of[..., :width, :width]
            squares = np.einsum("...ii->...i", of[..., width:, width:])
            return basis.T @ gram @ basis, basis.T @ of[..., :width, width:], squares

        self.spectrum, self.counts = spectrum.clip(0), counts
        self.gram, self.moment, self.squares = parts(products)
        self.added_noise = self.privacy.moment * self.moment.shape[2]
        """The vₖ, summed over the outputs."""
        self.diagonal = np.einsum("kii->ki", self.gram)
        self.penalty = max(_PENALTIES, key=lambda penalty: self._fitted(penalty)[0])
        self.expected, self.noise = self._fitted(self.penalty)
        self.tested, self.test_count = test is not None, test[1] if test else 0.0
        own = np.diag(self.spectrum), self.moment.sum(axis=0), self.squares.sum(axis=0)
        judge: tuple[np.ndarray, ...] = parts(test[0]) if test else own
        self.judge_gram, self.judge_moment, self.judge_squares = judge
        self.total = max(self.judge_squares.sum(), 1e-300)
        self.model = self.moment.sum(axis=0) / (self.spectrum + self.penalty)[:, None]

    def _fitted(self, penalty: float) -> tuple[float, np.ndarray]:
        """Mallows' gain in squared error, and the residual variances (partners × outputs)."""
        model = self.moment.sum(axis=0) / (self.spectrum + penalty)[:, None]
        errors = self.squares - ((2 * self.moment - self.gram @ model) * model).sum(axis=1)
        inverse = 1 / (self.spectrum + penalty)
        used = self.diagonal @ inverse
        # The errors look smaller than they are by what the model has fitted of the privacy noise.
        errors += 2 * inverse.sum() * self.privacy.moment[:, None]
        noise = errors.clip(0) / np.maximum(self.counts - 1 - used, 1)[:, None]
        return self.squares.sum() - errors.sum() - 2 * noise.sum(axis=1) @ used, noise

    def worth(self, weights: np.ndarray) -> float:
        """U, for a weight on each partner."""
        gram, noisy = np.tensordot([weights, weights * self.noise.sum(axis=1)], self.gram, 1)
        inverse = np.linalg.inv(gram + self.penalty * np.eye(len(gram)))
        model = inverse @ np.tensordot(weights, self.moment, 1)
        gain = np.vdot(2 * self.judge_moment - self.judge_gram @ model, model)
        if not self.tested:
            gain -= 2 * (np.vdot(inverse, noisy) + weights @ self.added_noise * inverse.trace())
        return float(gain / self.total)

    @cached_property
    def _path(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes t, their steps, and H⁻¹ at each. The model changes where t = λ / eigenvalue."""
        lowest = np.log(1e-7 * min(1, self.penalty / max(self.spectrum[-1], 1e-300)))
        t = np.exp(lowest * (1 - _NODES) / 2)
        return t, -lowest / 2 * _WEIGHTS * t, 1 / (t[:, None] * self.spectrum + self.penalty)

    def _fit_part(self, moment: np.ndarray, judge_moment: np.ndarray) -> np.ndarray:
        t, steps, inverse = self._path
        models = (t[:, None] * inverse)[:, :, None] * moment.sum(axis=0)
        reached = self.judge_gram @ models if self.tested else self.spectrum[:, None] * models
        wanted = 2 * (steps[:, None] * inverse)[:, :, None] * (judge_moment - reached)
        across = np.tensordot(models, wanted, ([0, 2], [0, 2]))
        return np.tensordot(moment, wanted.sum(axis=0), 2) - np.tensordot(self.gram, across, 2)

    @cached_property
    def values(self) -> np.ndarray:
        found = self._fit_part(self.moment, self.judge_moment)
        if not self.tested:
            (t, steps, inverse), noise = self._path, self.noise.sum(axis=1)
            spread = np.tensordot(noise, self.gram, 1) * (inverse.T * steps * t @ inverse)
            found -= 2 * (
                noise * (self.diagonal @ (steps @ inverse)) - np.tensordot(self.gram, spread, 2)
            )
            found -= 2 * (
                self.added_noise * (steps @ inverse).sum()
                - self.added_noise.sum() * self.diagonal @ (steps * t @ inverse**2)
            )
        return found / self.total

    @cached_property
    def _gram_noise_variances(self) -> np.ndarray:
        """By partner, the variance that privacy noise gives θᵀGₖθ, which its value subtracts."""
        fitted = (self.gram @ self.model * self.model).sum(axis=(1, 2))
        from_entries = 2 * self.privacy.gram * np.square(self.model.T @ self.model).sum()
        return from_entries + self.privacy.gram_factor * fitted**2

    @cached_property
    def _test_noise(self) -> np.ndarray:
        gain = ((2 * self.judge_moment - self.judge_gram @ self.model) * self.model).sum(axis=0)
        return (self.judge_squares - gain).clip(0) / max(self.test_count - 1, 1)

    @property
    def gain_error(self) -> float:
        """The standard error of everyone's gain, from noise in the labels and for privacy."""
        if self.tested:
            variance = self._test_noise @ (self.judge_gram @ self.model * self.model).sum(axis=0)
        else:
            variance = np.vdot(self.noise, (self.gram @ self.model * self.model).sum(axis=1))
        variance = max(variance, 0) + self.privacy.moment.sum() * np.square(self.model).sum()
        return float(np.sqrt(4 * variance + self._gram_noise_variances.sum()) / self.total)

    @property
    def agreement(self) -> np.ndarray:
        """By partner, how many standard errors above chance the model predicts its labels."""
        spread = (self.gram @ self.model * self.model).sum(axis=1) * self.squares
        variance = spread.sum(axis=1) / self.counts
        return np.tensordot(self.moment, self.model, 2) / np.sqrt(np.maximum(variance, 1e-300))

    def redrawn(self, draws: int) -> np.ndarray:
        """Values (draws × partners) as they would be on other rows like these.

        Labels are drawn anew with each partner's residual variance. That leaves out how far its
        features happen to spread, which moves a value by √(2 / rows) of itself. Any privacy noise
        is drawn anew as well.
        """
        rng, jitter = generator("other rows"), 1e-9 * self.spectrum[-1] * np.eye(len(self.spectrum))

        def root(gram: np.ndarray) -> np.ndarray:
            """Rounding in a summary can leave its matrix just short of positive."""
            lengths, axes = np.linalg.eigh(gram + jitter)
            return axes * np.sqrt(lengths.clip(0))[..., None, :]

        roots = root(self.gram)
        test_root = root(self.judge_gram)
        privacy_rng = generator("other privacy noise")
        moment_deviations = np.sqrt(self.privacy.moment)[:, None, None]
        found = np.empty((draws, len(self.gram)))
        for draw in range(draws):
            moment = (
                self.moment
                + roots @ rng.normal(size=self.moment.shape) * np.sqrt(self.noise)[:, None]
            )
            if moment_deviations.any():
                moment += moment_deviations * privacy_rng.normal(size=moment.shape)
            judged = moment.sum(axis=0)
            if self.tested:
                judged = self.judge_moment + test_root @ rng.normal(size=judged.shape) * np.sqrt(
                    self._test_noise
                )
            found[draw] = self._fit_part(moment, judged) / self.total
        spread = self.values * np.sqrt(2 / self.counts) * rng.normal(size=found.shape)
        gram_deviations = np.sqrt(self._gram_noise_variances) / self.total
        spread += gram_deviations * privacy_rng.normal(size=found.shape)
        return self.values + found - found.mean(axis=0) + spread
