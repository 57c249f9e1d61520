"""Valuing clients round by round: solve each round's game, and average the runs' shares."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedsweep.metrics import title
from fedsweep.valuation.evidence import Evidence
from fedsweep.valuation.horizontal import MASKS, OVER_STRATEGIES, Run, Runs, run_shares
from fedsweep.valuation.result import AMOUNT, SHARE, Column, Valuation
from fedsweep.valuation.values import ROUNDING, total_stderr

_COLUMNS = [
    *(SHARE, AMOUNT),
    Column(
        "replicate_range",
        "Over replicates",
        "{:,.2f}",
        "the least and most that one replicate of the chosen strategies would pay",
    ),
    OVER_STRATEGIES,
    Column(
        "sampling_error",
        "Sampling error",
        "±{:,.2f}",
        "the amount's standard error, since only some coalitions were tried",
    ),
]
_STEPS = [
    f"tables/utilities.csv holds each coalition's scores in each round. {MASKS} Coalition 0 is "
    "the model before the round.",
    "tables/values.csv holds each round's solution of that game. (A prenucleolus has none: it "
    "solves the weighted sum of the rounds' games.)",
    "A client's total in a run is the sum of its values times the round weights, which "
    "statement.json lists. Totals and shares for each run are in tables/runs.csv.",
    "Its share of a run is its total, or zero if that is negative, over the sum of those. Its "
    "share of the budget is the mean over the runs.",
]


def solve(evidence: Evidence) -> Valuation:
    runs = Runs(evidence)
    first, last = evidence.facts["rounds"]
    why = (
        f"In each round of training we scored, by {title(runs.conventions.utility)} on test data, "
        f"the model that each group of clients would have made. A client is paid by {runs.paid_by} "
        f"in that score, over rounds {first} to {last}.{runs.scope}"
    )
    explanation = runs.explanation(f"Rounds {first} to {last}", "shares", [why], _COLUMNS, _STEPS)
    valuation = Valuation(
        _mean_shares(runs.paying), explanation, stderr=_stderr(runs), notes=list(_notes(runs))
    )
    return runs.completed(valuation, _mean_shares)


def _mean_shares(runs: Sequence[Run]) -> np.ndarray:
    return np.mean([run_shares(run) for run in runs], axis=0)


def _stderr(runs: Runs) -> np.ndarray | None:
    """Each share's standard error from sampling coalitions, to first order. None if it is zero."""
    if all(game.method == "exact" for games in runs.games for game in games):
        return None
    errors = np.array([total_stderr(games, runs.conventions) for games in runs.games])
    errors /= np.maximum(runs.totals.clip(min=0).sum(axis=1, keepdims=True), ROUNDING)
    error = np.minimum(1, np.linalg.norm(errors, axis=0) / len(errors))
    return error if error.any() else None


def _notes(runs: Runs) -> Iterator[str]:
    count = len(runs.totals)
    if clipped := int((runs.totals < -ROUNDING).any(axis=1).sum()):
        yield f"In {clipped} of {count} runs a negative total counted as zero."
    if equal := int((runs.totals <= ROUNDING).all(axis=1).sum()):
        yield (
            f"In {equal} of {count} runs no total was positive, so shares are equal among those "
            "who took part."
        )
    if runs.facts.get("test_share") is not None:
        yield (
            "Values by round depend much on the initial model. For real clients, valuation by "
            "retraining is steadier."
        )
