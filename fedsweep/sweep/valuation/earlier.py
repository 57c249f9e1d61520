"""This module reads the evidence in a horizontal federation's statements of formats 1 and 2."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.concepts import Rule
from fedsweep.games.game import Scale
from fedsweep.games.shares import ROUNDING
from fedsweep.statements.evidence import Evidence
from fedsweep.sweep.valuation.runs import SolvedRuns, conventions_of

_PERMUTATION_METHODS = ("permutation", "gtg")
"""The estimators that sample orders in which the clients join."""


def earlier_evidence(
    stated: dict[str, Any], read: Callable[[str], pl.DataFrame], rule: Rule | None, notes: list[str]
) -> Evidence:
    """Load the inputs of a payout that was saved in file format 1 or 2, in the present form.

    The result has the scores of each run's coalitions, and facts about the clients and the runs.
    ``stated`` is the payout's parsed statement.json, and ``read`` returns one of its saved tables
    by name. ``rule`` is the function behind the solution concept, if the user wrote it. Remarks on
    what cannot be checked are appended to ``notes``.
    """
    utilities = read("utilities")
    facts = _upgraded_facts(stated)
    # Only values.csv says how each round was sampled. A prenucleolus has none, and is exact.
    values = None if stated["conventions"]["concept"] == "prenucleolus" else read("values")
    if values is None:
        utilities = utilities.with_columns(method=pl.lit("exact"))
    else:
        methods = values["run_id", "round", "method"].unique(["run_id", "round"], keep="last")
        utilities = utilities.join(methods, ["run_id", "round"], "left", maintain_order="left")
    evidence = Evidence.read(facts, utilities, rule)
    if "format" in stated:  # Format 1 has no such key, and only it needs the steps below.
        return evidence
    if values is not None and values["method"].is_in(_PERMUTATION_METHODS).any():
        # Format 1 lists a coalition once however often it was drawn, so the orders are lost.
        notes.append(
            "It does not keep its sampled orders, so the check starts from tables/values.csv."
        )
        _use_stated_values(evidence, values)
    elif stated["conventions"]["empty"] == "chance":
        return _infer_chance_score(evidence)
    return evidence


def _upgraded_facts(stated: dict[str, Any]) -> dict[str, Any]:
    """Return an earlier statement.json with the keys that the present format has added.

    That file is the saved account of a payout, and ``stated`` is its parsed content.
    """
    metric = stated["conventions"]["utility"]
    defaults = {"kind": "horizontal", "lower_is_better": metric == "loss", "warnings": []}
    derived = {
        "method": "retrain" if stated["federation"]["valuation"] == "retrain" else "rounds",
        "metric": metric,
        "parties": {client["name"]: client for client in stated["clients"]},
        "runs": [{"seed": None} | run for run in stated["runs"]],
    }
    return defaults | stated | derived


def _use_stated_values(evidence: Evidence, values: pl.DataFrame) -> None:
    """Cache a saved payout's per-round values in its games, so that they are not solved again.

    ``evidence`` holds each run's games, which are the scores of its coalitions, and is changed in
    place. ``values`` is the payout's tables/values.csv. Values that should add up to their round's
    gain, and do not, are refused.
    """
    conventions = conventions_of(evidence)
    for run_id, games in evidence.games.items():
        rows = values.filter(run_id=run_id).select(pl.col("value", "stderr").cast(pl.Float64))
        # The shape is (value or standard error) × rounds × clients.
        remaining = rows.to_numpy().T.reshape(2, -1, games[0].players)
        for game in games:
            solution, remaining = np.split(remaining, [game.rounds], axis=1)
            game.solved[conventions.solution_key] = solution
            by_size = game.worths(conventions.utility)[:, np.argsort(game.coalitions.sum(axis=1))]
            gains = by_size[:, -1] - by_size[:, 0]
            adds_up = np.allclose(solution[0].sum(axis=1), gains, rtol=0, atol=1e-9)
            if conventions.empty == "previous" and not adds_up:
                raise InputError("a round's values in tables/values.csv do not add up to its gain")


def _infer_chance_score(evidence: Evidence) -> Evidence:
    """Return a saved payout's evidence with the score of random guessing filled in.

    The evidence is all that a payout is computed from: the scores of each run's coalitions, and
    facts about the clients and the runs. Format 1 of the saved files does not store that score. The
    sum of the clients' total values in a run is linear in it, so the saved totals show what it was.
    It is then rounded to the score for a whole number of classes.
    """
    sum_at_zero = SolvedRuns(_with_chance_score(evidence, 0.0)).totals[0].sum()
    sum_at_one = SolvedRuns(_with_chance_score(evidence, 1.0)).totals[0].sum()
    if abs(sum_at_one - sum_at_zero) <= ROUNDING:
        return _with_chance_score(evidence, 0.0)
    stated_sum = sum(evidence.facts["runs"][0]["totals"])
    chance = (stated_sum - sum_at_zero) / (sum_at_one - sum_at_zero)
    if evidence.facts["metric"] == "loss":
        classes = max(2, round(math.exp(chance)))
        return _with_chance_score(evidence, math.log(classes))
    classes = max(2, round(1 / chance))
    return _with_chance_score(evidence, 1 / classes)


def _with_chance_score(evidence: Evidence, chance: float) -> Evidence:
    """Return a copy of the evidence in which random guessing has the score ``chance``.

    The evidence is all that a payout is computed from: the scores of each run's coalitions, and
    facts about the clients and the runs.
    """
    scales = {evidence.facts["metric"]: Scale(evidence.facts["lower_is_better"], chance)}
    games_by_run = {}
    for run_id, games in evidence.games.items():
        games_by_run[run_id] = [replace(game, scales=scales) for game in games]
    return replace(evidence, games=games_by_run)
