"""This method values clients by solving each round's game and averaging the runs' shares."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from fedsweep.errors import counted
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING
from fedsweep.metrics import score_text, title
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import AMOUNT, SHARE, StatementColumn, Valuation
from fedsweep.sweep.valuation.runs import (
    BIT_MASK_NOTE,
    OVER_STRATEGIES,
    Run,
    SolvedRuns,
    run_shares,
)
from fedsweep.sweep.valuation.values import first_and_last_scores, made_a_gain, total_stderr

_COLUMNS = [
    SHARE,
    AMOUNT,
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
    f"tables/utilities.csv holds each coalition's scores in each round. {BIT_MASK_NOTE} "
    "Coalition 0 is the model before the round.",
    "tables/values.csv holds each round's solution of that game. (A prenucleolus has none: it "
    "solves the weighted sum of the rounds' games.)",
    "A client's total in a run is the sum of its values times the round weights, which "
    "statement.json lists. Totals and shares for each run are in tables/runs.csv.",
    "Its share of a run is its total, or zero if that is negative, over the sum of those. Its "
    "share of the budget is the mean over the runs in which the model got better.",
]


def solve(evidence: Evidence) -> Valuation:
    """Return the clients' shares, from the scores of coalitions in each round of training.

    The evidence is all that a payout is computed from: the scores of each run's coalitions, and
    facts about the clients and the runs. The result also has standard errors, notes and an
    explanation. Nobody is paid if the model did not improve.
    """
    runs = SolvedRuns(evidence)
    metric = runs.conventions.utility
    first, last = evidence.facts["rounds"]
    for run, games, totals in zip(runs.paying, runs.games, runs.totals, strict=True):
        run["gained"] = runs.first_rules or made_a_gain(games, metric, totals)
    why = (
        f"In each round of training we scored, by {title(metric)} on test data, "
        f"the model that each group of clients would have made. A client is paid by {runs.paid_by} "
        f"in that score, over rounds {first} to {last}.{runs.scope}"
    )
    explanation = runs.explanation(
        subject=f"Rounds {first} to {last}",
        averaged="shares",
        why=[why],
        columns=_COLUMNS,
        steps=_STEPS,
    )
    valuation = Valuation(
        values=_mean_shares(runs.paying),
        explanation=explanation,
        stderr=_sampling_stderr(runs),
        headline=_noise_warnings(runs),
        notes=list(_notes(runs)),
    )
    valuation = runs.with_run_figures(valuation, _mean_shares)
    reason = None if runs.first_rules else _reason_to_withhold(runs)
    if reason:
        return valuation.withheld(f"over rounds {first} to {last}, {reason}")
    return valuation


def _mean_shares(runs: Sequence[Run]) -> np.ndarray:
    """Return each client's fraction of the budget, averaged over the runs that improved the model.

    Each run is a dict with the clients' values in "totals", and with "gained" false if its model
    got no better. If that holds for all runs, every share is zero.
    """
    counted_runs = [run for run in runs if run.get("gained", True)] or runs
    return np.mean([run_shares(run) for run in counted_runs], axis=0)


def _reason_to_withhold(runs: SolvedRuns) -> str | None:
    """Return a phrase that says why no client should be paid, or None if they should be.

    The reason is that the model in ``runs`` got no better, that it got no better than guessing, or
    that no client's value over the rounds is positive. An example is "the model got no better. Its
    accuracy went from 52.0% to 51.0%".
    """
    metric = runs.conventions.utility
    scale = runs.games[0][0].scales[metric]
    before, after = np.mean([first_and_last_scores(games, metric) for games in runs.games], axis=0)
    change = (
        f"{title(metric)} went from {score_text(metric, before)} to {score_text(metric, after)}"
    )
    # Games by round have no test rows to resample, so any gain at all counts.
    if scale.sign * (after - before) <= ROUNDING:
        return f"the model got no better. Its {change}"
    if scale.chance is not None and scale.sign * (after - scale.chance) <= ROUNDING:
        guess = score_text(metric, scale.chance)
        return f"the model got no better than guessing, which scores {guess}. Its {change}"
    if not any(run["gained"] for run in runs.paying):
        return "no client's total is positive"
    return None


def _noise_warnings(runs: SolvedRuns) -> list[str]:
    """Return a warning that amounts vary from run to run, if there are several real clients.

    The amounts are the clients' payments. The list is empty for a single client, and for clients
    that were made by partitioning one dataset.
    """
    if runs.facts.get("origin", "dealt") == "dealt" or len(runs.names) < 2:
        return []
    # The figures are those of docs/flower.md.
    warning = (
        "Much of these amounts may be luck. Values by round follow the initial model: in trials, "
        "another one moved 2% to 25% of the budget."
    )
    shares = [run_shares(run) for run in runs.paying if run["gained"]]
    moved = [budget_moved(one, other) for one, other in combinations(shares[:100], 2)]
    if moved:
        warning += f" Between two of these runs, {np.mean(moved):.0%} of it moves."
    return [warning]


def _sampling_stderr(runs: SolvedRuns) -> np.ndarray | None:
    """Return the standard error of each client's share that comes from sampling coalitions.

    The share is the mean over ``runs``, and its error is estimated to first order. The result has
    shape (clients,), and is None if every coalition was scored or all errors are zero.
    """
    if all(game.method == "exact" for games in runs.games for game in games):
        return None
    errors = np.array([total_stderr(games, runs.conventions) for games in runs.games])
    errors /= np.maximum(runs.totals.clip(min=0).sum(axis=1, keepdims=True), ROUNDING)
    error_of_mean = np.minimum(1, np.linalg.norm(errors, axis=0) / len(errors))
    return error_of_mean if error_of_mean.any() else None


def _notes(runs: SolvedRuns) -> Iterator[str]:
    """Yield notes that count the runs with a negative total, and the runs without a gain.

    A client's total is the weighted sum of its values, such as Shapley values, over the rounds. A
    run has no gain if its model did not improve. The notes are shown with the payout.
    """
    count = len(runs.totals)
    clipped = int((runs.totals < -ROUNDING).any(axis=1).sum())
    if clipped:
        yield f"In {clipped} of {count} runs a negative total counted as zero."
    without_gain = sum(not run["gained"] for run in runs.paying)
    if without_gain:
        yield (
            f"The model got no better in {without_gain} of {counted(count, 'run')}, so those pay "
            "nothing."
        )
