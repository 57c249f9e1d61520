"""A horizontal statement's games, read back from its tables."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.values import ROUNDING, Values, solution_key, totals
from fedsweep.errors import InputError
from fedsweep.games.rounds import RoundGame
from fedsweep.results.horizontal import StoredMetric, StoredRun

_WALKS = ("permutation", "gtg")


def games_of(
    statement: Mapping[str, Any],
    utilities: pl.DataFrame,
    values: pl.DataFrame | None,
    conventions: Conventions,
    notes: list[str],
) -> list[StoredRun]:
    """The paying runs, from tables of text. ``values`` says how each round was sampled."""
    methods: dict[tuple[str, str], str] = {}
    if values is not None:
        methods = {(run, at): how for run, at, how in values["run_id", "round", "method"].rows()}
    by_run, runs = utilities.partition_by("run_id", as_dict=True), []
    if by_run.keys() != {(entry["run_id"],) for entry in statement["runs"]}:
        raise InputError("tables/utilities.csv does not hold the runs that statement.json lists")
    for entry in statement["runs"]:
        run = _run(statement, entry, by_run[entry["run_id"],], methods, conventions.utility)
        if "format" not in statement:
            if values is not None and any(game.method in _WALKS for game in run.games()):
                _take_values(run, values.filter(run_id=run.run_id), conventions, notes)
            elif conventions.empty == "chance":
                run = _with_chance(run, sum(entry["totals"]), conventions)
        runs.append(run)
    return runs


def _run(
    statement: Mapping[str, Any],
    entry: Mapping[str, Any],
    table: pl.DataFrame,
    methods: Mapping[tuple[str, str], str],
    utility: str,
) -> StoredRun:
    clients, games = statement["clients"], []
    for number, rows in enumerate(table.partition_by("round"), statement["rounds"][0]):
        if int(rows["round"][0]) != number or number > statement["rounds"][1]:
            raise InputError(f"tables/utilities.csv does not hold the rounds {statement['rounds']}")
        masks = list(map(int, rows["coalition"]))
        members = np.array([[mask >> k & 1 for k in range(len(clients))] for mask in masks], bool)
        present, method = members.any(axis=0), methods.get((entry["run_id"], str(number)), "exact")
        complete = len(set(masks)) == len(masks) == 2 ** int(present.sum())
        if max(masks) >> len(clients) or (method == "exact" and not complete):
            raise InputError(f"tables/utilities.csv does not list round {number}'s coalitions")
        scores = rows[utility].cast(pl.Float64).to_numpy()[:, None]
        players = tuple(np.flatnonzero(present).tolist())
        game = RoundGame(players, members[:, present], scores, method, "", (0.0,))
        games.append(game.renumbered(range(len(clients))))
    dense = all(game.method == "exact" and len(game.participants) == len(clients) for game in games)
    lower = statement.get("lower_is_better", utility == "loss")
    extras = {"test_share": np.array([statement.get("test_share")])}
    if "halves" in entry:
        extras[f"halves_{utility}"] = np.array(entry["halves"])
        extras[f"resampled_{utility}"] = table[f"resampled_{utility}"].cast(pl.Float64).to_numpy()
    return StoredRun(
        entry["run_id"],
        [client["name"] for client in clients],
        np.array([client["size"] for client in clients]),
        None,
        {utility: StoredMetric(lower, statement.get("chance"))},
        scores={utility: np.concatenate([game.utilities[:, 0] for game in games])},
        outcomes={utility: np.zeros(len(games))},
        rules=[""] * len(games),
        sparse=None if dense else games,
        retrained=statement["federation"]["valuation"] == "retrain",
        draw=(entry.get("seed", 0), entry["replicate"]),
        extras=extras,
    )


def _take_values(
    run: StoredRun, values: pl.DataFrame, conventions: Conventions, notes: list[str]
) -> None:
    """Format 1 lists a coalition once however often it was drawn, which loses the walks."""
    given = values.select(pl.col("value", "stderr").cast(pl.Float64)).to_numpy().T
    found = run.solved[solution_key(conventions)] = Values(*given.reshape(2, -1, run.clients))
    for game, own in zip(run.games(), found.values, strict=True):
        gain = np.diff(game.utilities[np.argsort(game.coalitions.sum(axis=1))[[0, -1]], 0])[0]
        gain *= -1 if run.metric(conventions.utility).lower_is_better else 1
        if conventions.empty == "previous" and not math.isclose(own.sum(), gain, abs_tol=1e-9):
            raise InputError("a round's values in tables/values.csv do not add up to its gain")
    note = "It does not keep its sampled orders, so the check starts from tables/values.csv."
    notes += [note] * (note not in notes)


def _with_chance(run: StoredRun, total: float, conventions: Conventions) -> StoredRun:
    """Format 1 does not say how many classes there were. The sum of the totals shows it."""

    def at(chance: float) -> StoredRun:
        metric = run.metric(conventions.utility)._replace(base_rate=chance)
        return replace(run, metrics={conventions.utility: metric}, solved={})

    low, high = (totals(at(chance), conventions, 1, run.rounds).sum() for chance in (0.0, 1.0))
    if abs(high - low) <= ROUNDING:
        return at(0.0)
    chance = (total - low) / (high - low)
    if conventions.utility == "loss":
        return at(math.log(max(2, round(math.exp(chance)))))
    return at(1 / max(2, round(1 / chance)))
