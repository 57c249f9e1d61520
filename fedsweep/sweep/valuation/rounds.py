"""Valuing clients round by round: solve each round's game, and average the runs' shares."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from fedsweep.errors import counted
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING
from fedsweep.metrics import score_text, title
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import AMOUNT, SHARE, StatementColumn, Valuation
from fedsweep.sweep.valuation.runs import MASKS, OVER_STRATEGIES, Run, Runs, run_shares
from fedsweep.sweep.valuation.values import first_and_last, gained, total_stderr

_COLUMNS = [
    *(SHARE, AMOUNT),
    StatementColumn(
        "replicate_range",
        "Over replicates",
        "{:,.2f}",
        "the least and most that one replicate of the chosen strategies would pay",
    ),
    OVER_STRATEGIES,
    StatementColumn(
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
    "share of the budget is the mean over the runs in which the model got better.",
]


def solve(evidence: Evidence) -> Valuation:
    runs = Runs(evidence)
    first, last = evidence.facts["rounds"]
    for run, games, own in zip(runs.paying, runs.games, runs.totals, strict=True):
        run["gained"] = runs.first_rules or gained(games, runs.conventions.utility, own)
    why = (
        f"In each round of training we scored, by {title(runs.conventions.utility)} on test data, "
        f"the model that each group of clients would have made. A client is paid by {runs.paid_by} "
        f"in that score, over rounds {first} to {last}.{runs.scope}"
    )
    explanation = runs.explanation(f"Rounds {first} to {last}", "shares", [why], _COLUMNS, _STEPS)
    valuation = Valuation(
        *(_mean_shares(runs.paying), explanation),
        stderr=_stderr(runs),
        headline=list(_luck(runs)),
        notes=list(_notes(runs)),
    )
    valuation = runs.completed(valuation, _mean_shares)
    reason = None if runs.first_rules else _no_gain(runs)
    return valuation.withheld(f"over rounds {first} to {last}, {reason}") if reason else valuation


def _mean_shares(runs: Sequence[Run]) -> np.ndarray:
    counting = [run for run in runs if run.get("gained", True)] or runs
    return np.mean([run_shares(run) for run in counting], axis=0)


def _no_gain(runs: Runs) -> str | None:
    """Games by round have no test rows to resample, so any gain at all counts."""
    metric = runs.conventions.utility
    scale = runs.games[0][0].scales[metric]
    before, after = np.mean([first_and_last(games, metric) for games in runs.games], axis=0)
    went = f"{title(metric)} went from {score_text(metric, before)} to {score_text(metric, after)}"
    if scale.sign * (after - before) <= ROUNDING:
        return f"the model got no better. Its {went}"
    if scale.chance is not None and scale.sign * (after - scale.chance) <= ROUNDING:
        guess = score_text(metric, scale.chance)
        return f"the model got no better than guessing, which scores {guess}. Its {went}"
    return None if any(run["gained"] for run in runs.paying) else "no client's total is positive"


def _luck(runs: Runs) -> Iterator[str]:
    """The figures are those of docs/flower.md."""
    if runs.facts.get("origin", "dealt") == "dealt" or len(runs.names) < 2:
        return
    shares = [run_shares(run) for run in runs.paying if run["gained"]]
    moved = [budget_moved(*pair) for pair in combinations(shares[:100], 2)]
    own = f" Between two of these runs, {np.mean(moved):.0%} of it moves." if moved else ""
    yield (
        "Much of these amounts may be luck. Values by round follow the initial model: in trials, "
        "another one moved 2% to 25% of the budget." + own
    )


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
    if idle := sum(not run["gained"] for run in runs.paying):
        yield f"The model got no better in {idle} of {counted(count, 'run')}, so those pay nothing."
