"""This method values clients by solving each round's game and averaging the runs' shares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from fedsweep.errors import counted
from fedsweep.games.direction import DIRECTION, is_direction, solve_direction
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import AMOUNT, SHARE, StatementColumn, Valuation
from fedsweep.sweep.valuation.gain import GainTest
from fedsweep.sweep.valuation.rule_texts import DIRECTION_CONVENTIONS, rule_texts
from fedsweep.sweep.valuation.runs import (
    OVER_STRATEGIES,
    RANDOM_LABELS,
    Run,
    SolvedRuns,
    run_shares,
)
from fedsweep.sweep.valuation.values import made_a_gain, total_stderr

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


def solve(evidence: Evidence) -> Valuation:
    """Return the clients' shares, from the scores of coalitions in each round of training.

    The evidence is all that a payout is computed from: the scores of each run's coalitions, and
    facts about the clients and the runs. The result also has standard errors, notes and an
    explanation. Nobody is paid if the model did not improve.
    """
    runs = SolvedRuns(evidence)
    gain_test = _gain_test(runs)
    first, last = evidence.facts["rounds"]
    for run, games, totals in zip(runs.paying, runs.games, runs.totals, strict=True):
        metric = gain_test.metric if is_direction(games) else runs.conventions.utility
        run["gained"] = runs.first_rules or made_a_gain(games, metric, totals)
        if is_direction(games):
            overlap = solve_direction(games).overlap
            run["overlap"] = overlap if math.isfinite(overlap) else None
    texts = rule_texts(runs)
    other_rule = evidence.facts.get("other_rule")
    explanation = runs.explanation(
        subject=f"Rounds {first} to {last}",
        averaged="shares",
        why=[texts.why],
        columns=[*_COLUMNS, _other_rule_column(other_rule["valuation"])]
        if other_rule
        else _COLUMNS,
        steps=list(texts.steps),
    )
    explanation = replace(explanation, summary=[texts.name, *explanation.summary])
    if is_direction(runs.games[0]):
        explanation = replace(explanation, conventions=DIRECTION_CONVENTIONS)
    valuation = Valuation(
        values=_mean_shares(runs.paying),
        explanation=explanation,
        stderr=_sampling_stderr(runs),
        party_figures={"other_share": _mean_shares(other_rule["runs"])} if other_rule else {},
        headline=_noise_warnings(runs, texts.noise),
        notes=list(_notes(runs)),
        warnings=[
            RANDOM_LABELS.format(name=name)
            for name, party in evidence.facts["parties"].items()
            if party.get("like_noise")
        ],
    )
    valuation = runs.with_run_figures(valuation, _mean_shares)
    reason = None if runs.first_rules else _reason_to_withhold(runs, gain_test)
    if reason:
        valuation = replace(valuation, party_figures={"other_share": None} if other_rule else {})
        return valuation.withheld(f"over rounds {first} to {last}, {reason}")
    return valuation


def _gain_test(runs: SolvedRuns) -> GainTest:
    """Return the test that the evidence names, or else one that any gain in its metric passes."""
    facts = runs.facts
    if "gain_test" in facts:
        return GainTest(**facts["gain_test"])
    metric = runs.conventions.utility
    return GainTest(metric, *runs.games[0][0].scales[metric], test_examples=None)


def _other_rule_column(rule: str) -> StatementColumn:
    """Return the column for the shares by ``rule``, which a recording stored and does not pay."""
    heading = "By direction" if rule == DIRECTION else "By Shapley values"
    meaning = f"the share that “--valuation {rule}” would pay with its defaults, for comparison"
    return StatementColumn("other_share", heading, "{:.2%}", meaning)


def _mean_shares(runs: Sequence[Run]) -> np.ndarray:
    """Return each client's fraction of the budget, averaged over the runs that improved the model.

    Each run is a dict with the clients' values in "totals", and with "gained" false if its model
    got no better. If that holds for all runs, every share is zero.
    """
    counted_runs = [run for run in runs if run.get("gained", True)] or runs
    return np.mean([run_shares(run) for run in counted_runs], axis=0)


def _reason_to_withhold(runs: SolvedRuns, gain_test: GainTest) -> str | None:
    """Return a phrase that says why no client should be paid, or None if they should be.

    The reason is that the model in ``runs`` fails the ``gain_test``, or that no client's value over
    the rounds is positive.
    """
    reason = gain_test.why_no_gain(runs.games)
    if not reason and not any(run["gained"] for run in runs.paying):
        return "no client's total is positive"
    return reason


def _noise_warnings(runs: SolvedRuns, warning: str) -> list[str]:
    """Return the ``warning`` that amounts vary from run to run, if there are several real clients.

    The amounts are the clients' payments. The list is empty for a single client, and for clients
    that were made by partitioning one dataset.
    """
    if runs.facts.get("origin", "dealt") == "dealt" or len(runs.names) < 2:
        return []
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
    if not any(game.sampled for games in runs.games for game in games):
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
