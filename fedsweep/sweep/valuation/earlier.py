"""Reading the evidence in a federation's statements of formats 1 and 2."""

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
from fedsweep.sweep.valuation.runs import Runs, conventions_of

_WALKS = ("permutation", "gtg")


def earlier_evidence(
    stated: dict[str, Any], read: Callable[[str], pl.DataFrame], rule: Rule | None, notes: list[str]
) -> Evidence:
    """``read`` gives one of the statement's tables by name."""
    utilities = read("utilities")
    metric = stated["conventions"]["utility"]
    facts = {"kind": "horizontal", "lower_is_better": metric == "loss", "warnings": []} | stated
    facts |= {
        "method": "retrain" if stated["federation"]["valuation"] == "retrain" else "rounds",
        "metric": metric,
        "parties": {client["name"]: client for client in stated["clients"]},
        "runs": [{"seed": None} | run for run in stated["runs"]],
    }
    # Only values.csv says how each round was sampled. A prenucleolus has none, and is exact.
    values = None if stated["conventions"]["concept"] == "prenucleolus" else read("values")
    if values is None:
        utilities = utilities.with_columns(method=pl.lit("exact"))
    else:
        methods = values["run_id", "round", "method"].unique(["run_id", "round"], keep="last")
        utilities = utilities.join(methods, ["run_id", "round"], "left", maintain_order="left")
    evidence = Evidence.read(facts, utilities, rule)
    if "format" in stated:
        return evidence
    if values is not None and values["method"].is_in(_WALKS).any():
        notes.append(
            "It does not keep its sampled orders, so the check starts from tables/values.csv."
        )
        _take_values(evidence, values)
    elif stated["conventions"]["empty"] == "chance":
        return _with_chance(evidence)
    return evidence


def _take_values(evidence: Evidence, values: pl.DataFrame) -> None:
    """Format 1 lists a coalition once however often it was drawn, so its walks cannot be solved."""
    conventions = conventions_of(evidence)
    for run_id, games in evidence.games.items():
        given = values.filter(run_id=run_id).select(pl.col("value", "stderr").cast(pl.Float64))
        left = given.to_numpy().T.reshape(2, -1, games[0].players)
        for game in games:
            own, left = np.split(left, [game.rounds], axis=1)
            game.solved[conventions.solution_key] = own
            by_size = game.worths(conventions.utility)[:, np.argsort(game.coalitions.sum(axis=1))]
            adds_up = np.allclose(own[0].sum(axis=1), by_size[:, -1] - by_size[:, 0], 0, 1e-9)
            if conventions.empty == "previous" and not adds_up:
                raise InputError("a round's values in tables/values.csv do not add up to its gain")


def _with_chance(evidence: Evidence) -> Evidence:
    """Format 1 does not say how many classes there were, but the sum of a run's totals shows it."""
    facts = evidence.facts

    def at(chance: float) -> Evidence:
        scales = {facts["metric"]: Scale(facts["lower_is_better"], chance)}
        games = {
            run: [replace(g, scales=scales) for g in own] for run, own in evidence.games.items()
        }
        return replace(evidence, games=games)

    low, high = (Runs(at(chance)).totals[0].sum() for chance in (0.0, 1.0))
    if abs(high - low) <= ROUNDING:
        return at(0.0)
    chance = (sum(facts["runs"][0]["totals"]) - low) / (high - low)
    if facts["metric"] == "loss":
        return at(math.log(max(2, round(math.exp(chance)))))
    return at(1 / max(2, round(1 / chance)))
