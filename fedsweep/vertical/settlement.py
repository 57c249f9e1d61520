"""A vertical statement's figures, from its scores. Paying and verifying both come through here."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from fedsweep.games.division import Division, divide
from fedsweep.games.semivalues import solve
from fedsweep.metrics import METRICS
from fedsweep.vertical.cautions import like_noise
from fedsweep.vertical.claims import Gains

Interval = tuple[float, float] | None
"""None where there was only one split."""


@dataclass(frozen=True)
class Games:
    """``scores`` are splits × ``coalitions``, from nobody to everybody."""

    coalitions: list[int]
    scores: np.ndarray
    metric: str
    test_ratio: float

    @property
    def worths(self) -> np.ndarray:
        return -self.scores if METRICS[self.metric].lower_is_better else self.scores

    @property
    def gains(self) -> Gains:
        parties = range(self.coalitions[-1].bit_length())
        return Gains.of(self.coalitions, self.worths, parties, self.test_ratio)

    def division(self, rule: str, budget: Decimal | None = None) -> Division:
        return divide(self.gains.estate, self.gains.mean_claims, rule, budget)


def interval(ends: np.ndarray, digits: int | None = None) -> Interval:
    if np.isnan(ends).any():
        return None
    low, high = ends if digits is None else ends.round(digits)
    return float(low), float(high)


def _around(intervals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Drawn intervals, widened to hold a point that lies at the rule's extreme."""
    return np.column_stack(
        [np.minimum(intervals[:, 0], points), np.maximum(intervals[:, 1], points)]
    )


def settle(
    games: Games, rule: str, budget: Decimal | None, retrain: bool
) -> tuple[dict[str, Any], list[dict[str, Any]], list[str]]:
    """The figures of the whole and of each party, and notes on them."""
    gains, division = games.gains, games.division(rule, budget)
    shapley = games.division("random-arrival")
    awards, shares = gains.award_intervals(rule)
    awards, shares = _around(awards, division.awards), _around(shares, division.shares)
    claims, noise = gains.interval(gains.claims), like_noise(gains)
    retrained = solve(games.worths, "shapley") if retrain else None
    parties = [
        {
            "claim": max(0.0, float(division.claims[i])),
            "raw_claim": float(division.claims[i]),
            "claim_interval": interval(claims[i]),
            "award": float(division.awards[i]),
            "award_interval": interval(awards[i]),
            "share": float(division.shares[i]),
            "share_interval": interval(shares[i]),
            "amount": division.amounts[i] if division.amounts else None,
            "amount_interval": interval(shares[i] * float(budget or np.nan), digits=2),
            "shapley": float(shapley.awards[i]),
            "shapley_stderr": None if shapley.stderr is None else float(shapley.stderr[i]),
            "retrained_shapley": None if retrained is None else float(retrained[:, i].mean()),
            "retrained_shapley_interval": (
                None if retrained is None else interval(gains.interval(retrained[:, i]))
            ),
            "like_noise": bool(noise[i]) if len(games.scores) > 1 else None,
        }
        for i in range(len(claims))
    ]
    whole = {
        "repeats": len(games.scores),
        "trainings": games.scores.size,
        "active_score": float(games.scores[:, 0].mean()),
        "federated_score": float(games.scores[:, -1].mean()),
        "estate": gains.estate,
        "estate_interval": interval(gains.interval(gains.estates)),
        "surplus": division.surplus,
        "budget": division.budget,
        "retained": division.retained,
    }
    return whole, parties, division.notes + shapley.notes
