"""Computes the estate and the claims from coalitions' scores, with confidence intervals.

Splits of one table share most of their rows, so the spread of a mean over splits understates how
much it would move on other rows. Intervals therefore use the corrected variance of Nadeau and
Bengio (2003): s² × (1 / splits + test rows / training rows). It does not vanish with more splits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fedsweep.games.bankruptcy import RULES, sampled_arrival
from fedsweep.seeds import generator

LEVEL = 0.95
"""The confidence level of every interval."""
_DRAWS = 2000


@dataclass(frozen=True)
class Gains:
    """How much the passive parties raise the active party's score, on each train/test split."""

    estates: np.ndarray
    """The gain from all the claimants together, (splits,)."""
    claims: np.ndarray
    """The gain from each claimant by itself, (splits, claimants), negative ones included."""
    test_ratio: float
    """The number of test rows for each training row."""
    discounts: bool = True
    """Whether uncertain claims are discounted, as they are from the third edition of the rules."""

    @classmethod
    def of(
        cls,
        coalitions: Sequence[int],
        scores: np.ndarray,
        claimants: Sequence[int],
        test_ratio: float,
        discounts: bool = True,
    ) -> "Gains":
        """Compute how much passive parties raise the label holder's score, singly and together.

        ``scores`` is (train/test splits, coalitions), and higher is better. ``coalitions`` has each
        column's bit mask of passive parties. Gains are measured from mask 0, which is the label
        holder alone.

        ``claimants`` has a bit mask for each party, or for several that are paid as one, and no two
        have a party in common. ``test_ratio`` is the size of a split's test set relative to its
        training set, which is used for confidence intervals.
        """
        gains = scores - scores[:, [coalitions.index(0)]]
        estates = gains[:, coalitions.index(sum(claimants))]
        claims = gains[:, [coalitions.index(claimant) for claimant in claimants]]
        return cls(estates, claims, test_ratio, discounts)

    @property
    def estate(self) -> float:
        """The gain in score from all the passive parties together, averaged over train/test splits.

        This is the total that is divided among them, which a bankruptcy problem calls the estate.
        """
        return float(self.estates.mean())

    @property
    def mean_claims(self) -> np.ndarray:
        """The gain in score from each claimant by itself, averaged over the train/test splits.

        A claimant is a passive party, or several that are copies of each other and are paid as one.
        """
        return self.claims.mean(axis=0)

    @property
    def paid_claims(self) -> np.ndarray:
        """The claims that a bankruptcy rule settles: the mean claims, less any discount."""
        return self._discounted(self.mean_claims)

    def _discounted(self, claims: np.ndarray) -> np.ndarray:
        """Return claims (..., claimants), each shrunk if its 95% interval would reach zero.

        Random columns show a small claim, since their chance pattern is in every split of a table.
        A claim at a fraction t of its margin of error counts t² times. So noise earns next to
        nothing, a weak party keeps most of its claim, and a clear claim is left as it is.
        """
        if not self.discounts or len(self.claims) < 2:
            return claims
        margins = np.maximum(self.interval(self.claims)[:, 1] - self.mean_claims, 1e-300)
        return np.where(claims > 0, claims * np.square(claims.clip(0, margins) / margins), claims)

    @property
    def like_noise(self) -> np.ndarray:
        """For each claimant, whether the 95% interval of the gain that it gives alone reaches zero.

        A claimant is a passive party, or several that are paid as one. With only one train/test
        split there is no interval, and all are False.
        """
        return self.interval(self.claims)[:, 0] <= 0

    def interval(self, samples: np.ndarray) -> np.ndarray:
        """Return the 95% confidence interval for the mean of ``samples``, which is (splits, ...).

        The result is (..., 2), with the low and the high end. With only one split it is NaN.
        """
        splits = len(samples)
        if splits < 2:
            return np.full((*samples.shape[1:], 2), np.nan)
        mean = samples.mean(axis=0)
        standard_error = samples.std(axis=0, ddof=1) * np.sqrt(1 / splits + self.test_ratio)
        half_width = stdtrit(splits - 1, (1 + LEVEL) / 2) * standard_error
        return np.stack([mean - half_width, mean + half_width], axis=-1)

    def award_intervals(self, rule: str) -> tuple[np.ndarray, np.ndarray]:
        """Return 95% intervals for the awards under a bankruptcy rule, and for the shares.

        Both are (claimants, 2), and are NaN with only one split. A share is award / estate.

        The estate is the passive parties' joint gain in score. ``rule``, such as "talmud", divides
        it into awards according to what each claimant (a party, or several paid as one) gains
        alone.
        """
        splits, parties = self.claims.shape
        if splits < 2:
            return np.full((parties, 2), np.nan), np.full((parties, 2), np.nan)
        # The rules are not linear, so they are applied to many simulated problems.
        problems = self._simulate_problems()
        problems[:, 1:] = self._discounted(problems[:, 1:])
        if rule == "random-arrival" and parties > 10:
            awards = np.array([sampled_arrival(row[0], row[1:], queues=500)[0] for row in problems])
        else:
            awards = np.array([RULES[rule](row[0], row[1:]) for row in problems])
        estates = problems[:, :1]
        shares = awards / np.where(estates > 0, estates, np.inf)
        tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
        # No award exceeds its claim, so only noise in the draws could put its interval higher.
        ceilings = np.maximum(self.interval(self.claims), 0)
        award_intervals = np.minimum(np.quantile(awards, tails, axis=0).T, ceilings)
        share_intervals = np.quantile(shares, tails, axis=0).T * (ceilings > 0)
        return award_intervals, share_intervals

    def _simulate_problems(self) -> np.ndarray:
        """Return 2,000 random draws of the parties' mean gains in score, as (draws, 1 + claimants).

        A row is a bankruptcy problem. It has the passive parties' joint gain (the estate), and then
        the gain from each one alone (its claim). The rows show how those means over train/test
        splits might vary on other data, and follow the multivariate t distribution whose margins
        give their confidence intervals.
        """
        splits = len(self.claims)
        observed = np.column_stack([self.estates, self.claims])
        mean = observed.mean(axis=0)
        rng = generator("vertical intervals")
        variance = (1 / splits + self.test_ratio) / rng.chisquare(splits - 1, (_DRAWS, 1))
        weights = rng.standard_normal((_DRAWS, splits)) * np.sqrt(variance)
        return mean + weights @ (observed - mean)
