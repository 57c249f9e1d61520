"""A horizontal run's stored row: its clients, and every coalition's utility in every round."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.game import Game, Scale
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import recorded
from fedsweep.results.record import Record

_SCHEMA: dict[str, Any] = {
    "run_id": pl.String,
    "status": pl.String,
    "settings": pl.String,
    "provenance": pl.String,
    "names": pl.List(pl.String),
    "sizes": pl.List(pl.Int64),
    "classes": pl.Int64,
    "accuracy": pl.Float64,
    "complete_games": pl.Boolean,
    "round_participants": pl.List(pl.Binary),
    "round_method": pl.List(pl.String),
    "round_rule": pl.List(pl.String),
    "round_coalitions": pl.List(pl.Int64),
    "coalition": pl.List(pl.Binary),
    "metrics": pl.String,
}
"""Beside these, each metric has the lists ``round_NAME`` and ``coalition_NAME``.

Further lists of numbers, which only some runs have, start with ``extra_``.
"""

RESERVED = {"participants", "method", "rule", "coalitions", "round", "coalition", "run_id"}
"""No metric can have one of these names, since the columns would clash."""


class StoredMetric(NamedTuple):
    """``base_rate`` is the score of a model that knows only the labels' base rate."""

    lower_is_better: bool = False
    base_rate: float | None = None
    aliases: Sequence[str] = ()


DEFAULT_METRICS = {"accuracy": StoredMetric(), "loss": StoredMetric(lower_is_better=True)}


def to_row(
    run_id: str,
    settings: dict[str, Any],
    provenance: str,
    names: Sequence[str],
    sizes: Sequence[int],
    classes: int | None,
    games: Sequence[RoundGame],
    diverged: bool = False,
    metrics: Mapping[str, StoredMetric] = DEFAULT_METRICS,
    extras: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """One run as a row for ``to_frame``. ``games`` are rounds 1, 2, ... in order.

    A game has a column for each of the ``metrics``, or for the first few.
    """
    clients = len(names)
    utilities = _stacked([game.utilities for game in games], len(metrics))
    outcomes = _stacked([np.array([game.outcome]) for game in games], len(metrics))
    scores = {
        f"{part}_{name}": table[:, column].tolist()
        for part, table in (("round", outcomes), ("coalition", utilities))
        for column, name in enumerate(metrics)
    }
    return {
        "run_id": run_id,
        "status": "diverged" if diverged else "done",
        "settings": json.dumps(settings, sort_keys=True),
        "provenance": provenance,
        "names": list(names),
        "sizes": list(sizes),
        "classes": classes,
        "accuracy": None if diverged else (scores.get("round_accuracy") or [None])[-1],
        "complete_games": all(
            game.method == "exact" and len(game.participants) == clients for game in games
        ),
        "round_participants": [
            _masks(np.ones((1, len(game.participants)), dtype=bool), game, clients)[0]
            for game in games
        ],
        "round_method": [game.method for game in games],
        "round_rule": [game.rule for game in games],
        "round_coalitions": [len(game.coalitions) for game in games],
        "coalition": [mask for game in games for mask in _masks(game.coalitions, game, clients)],
        "metrics": json.dumps({name: metric._asdict() for name, metric in metrics.items()}),
        **scores,
        **{f"extra_{name}": list(map(float, values)) for name, values in (extras or {}).items()},
    }


def _stacked(tables: list[np.ndarray], width: int) -> np.ndarray:
    stacked, start = np.full((sum(map(len, tables)), width), np.nan), 0
    for table in tables:
        stacked[start : (start := start + len(table)), : table.shape[1]] = table
    return stacked


def to_frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    """Rows from ``to_row`` as one frame. The runs must have the same metrics."""
    schema = {name: _SCHEMA.get(name, pl.List(pl.Float64)) for row in rows for name in row}
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema)


def _masks(coalitions: np.ndarray, game: RoundGame, clients: int) -> list[bytes]:
    """Little-endian bit masks over all of the run's clients, as wide as they need."""
    members = np.zeros((len(coalitions), clients), dtype=bool)
    members[:, list(game.participants)] = coalitions
    packed = np.packbits(members, axis=1, bitorder="little")
    return list(packed.view(f"V{packed.shape[1]}").ravel().tolist())


@dataclass(frozen=True)
class StoredRun:
    """A run read back. A ``retrained`` run has one round's game, however many rounds it trained."""

    run_id: str
    names: list[str]
    sizes: np.ndarray
    games: list[Game]
    curves: dict[str, np.ndarray]
    """For each metric, the global model's score after each round of training."""
    metrics: Sequence[str]
    """The stored metrics. The games and curves also have them under any aliases."""
    retrained: bool
    seed: int
    replicate: int
    seconds: np.ndarray | None
    """The time spent on training, on the games, and on each of the ``measures``."""
    measures: dict[str, np.ndarray]
    """For each measure, its scores (rounds × clients)."""
    rows: np.ndarray | None
    """Each named client's rows, including those that were tested on."""
    test_share: float | None
    halves: dict[str, np.ndarray]
    """For each metric, the score of a model trained on half of each client's rows alone."""
    one_class: Sequence[int] = ()
    """The named clients, in a task of two classes or of amounts, that have only one label."""
    random_labels: Sequence[str] = ()
    """The clients whose labels ``fedsweep value`` found to look random."""

    @property
    def rounds(self) -> int:
        return sum(game.rounds for game in self.games)

    @property
    def clients(self) -> int:
        return len(self.sizes)

    @property
    def took_part(self) -> np.ndarray:
        """By client, whether it was in any round. If none was, all count."""
        present = np.any([game.coalitions.any(axis=0) for game in self.games], axis=0)
        return present | ~present.any()

    @property
    def models_scored(self) -> int:
        """Over all rounds. The empty coalition needs no model."""
        return sum(game.rounds * (len(game.coalitions) - 1) for game in self.games)

    def in_order(self, names: Sequence[str]) -> "StoredRun":
        """The same run with its clients numbered as in ``names``, if those are its clients."""
        if self.names == names or sorted(self.names) != sorted(names):
            return self
        order = [self.names.index(name) for name in names]
        games = [game.reordered(order) for game in self.games]
        return replace(self, names=list(names), sizes=self.sizes[order], games=games)


def _own_names(metrics: Mapping[str, StoredMetric]) -> dict[str, str]:
    """Each name and alias with the name that it is stored under, accuracy and loss first."""
    names = {name: own for own, metric in metrics.items() for name in (own, *metric.aliases)}
    return {name: names[name] for name in (*DEFAULT_METRICS, *names) if name in names}


@lru_cache(maxsize=64)
def _metrics(text: str | None) -> Mapping[str, StoredMetric]:
    """Format 1 has no such text."""
    return {n: StoredMetric(**m) for n, m in json.loads(text).items()} if text else DEFAULT_METRICS


@lru_cache(maxsize=64)
def _scales(text: str | None, classes: int | None) -> dict[str, Scale]:
    """Guessing is uniform over the classes for accuracy and loss, and else by the base rate."""
    metrics, scales = _metrics(text), {}
    # A regression is stored with one class, since its model has one output.
    uniform = (
        {"accuracy": 1 / classes, "loss": math.log(classes)} if classes and classes > 1 else {}
    )
    for name, own in _own_names(metrics).items():
        known = (uniform[each] for each in (name, *metrics[own].aliases) if each in uniform)
        scales[name] = Scale(metrics[own].lower_is_better, next(known, metrics[own].base_rate))
    return scales


def final_scores(record: Record, runs: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """``run_id`` and the last round's score in each metric, for scanned runs that are done."""

    def wanted(column: str) -> bool:
        return column == "metrics" or (column.startswith("round_") and column not in _SCHEMA)

    for frame in record.read(runs.filter(status="done"), wanted):
        names = _own_names(_metrics(frame.row(0, named=True).get("metrics")))
        last = {name: frame[f"round_{own}"].list.last() for name, own in names.items()}
        yield pl.DataFrame({"run_id": frame["run_id"], **last})


def read_runs(record: Record, runs: pl.DataFrame) -> Iterator[StoredRun]:
    """The stored games of scanned runs, file by file.

    Recordings number their clients as they arrive, so those with the same clients are numbered as
    the folder's first of them.
    """
    orders: dict[frozenset[str], list[str]] = {}
    for names in runs["names"].drop_nulls().to_list() if recorded(runs) else ():
        orders.setdefault(frozenset(names), names)
    datasets = record.manifest.get("config", {}).get("datasets", {})
    for frame in record.read(runs):
        for run, dataset in zip(stored_runs(frame), frame["dataset"], strict=True):
            if marked := datasets.get(dataset, {}).get("random_labels"):
                run = replace(run, random_labels=marked)
            yield run.in_order(orders.get(frozenset(run.names), run.names)) if orders else run


def stored_runs(frame: pl.DataFrame) -> Iterator[StoredRun]:
    """The runs in stored rows that come with their plan columns."""
    numeric = frame.select("sizes", pl.col(pl.List(pl.Float64)))
    ends = numeric.select(pl.all().list.len().fill_null(0).cum_sum())
    flat = numeric.select(pl.all().explode().drop_nulls().implode())
    lists = {
        column.name: np.split(column[0].to_numpy(), ends[column.name].to_numpy()[:-1])
        for column in flat
    }
    small = "^(run_id|names|classes|metrics|complete_games|valuation|seed|replicate)$"
    for index, row in enumerate(frame.select(small).iter_rows(named=True)):
        own = {column: each[index] for column, each in lists.items()}
        metrics, clients = _metrics(row.get("metrics")), len(row["names"])
        stored_as, scales = _own_names(metrics), _scales(row.get("metrics"), row["classes"])
        scores = {name: own[f"coalition_{column}"] for name, column in stored_as.items()}
        resampled = {name: once[None] for name, once in _extras(own, "resampled_").items()}
        if row["complete_games"]:
            scores = {name: each.reshape(-1, 2**clients) for name, each in scores.items()}
            games = [Game(all_coalitions(clients), scores, scales, "exact", resampled)]
        else:
            rounds = _rounds(frame.row(index, named=True), scores, clients)
            games = [
                Game(members, part, scales, method, resampled) for members, part, method in rounds
            ]
        curves = {name: own[f"round_{column}"] for name, column in stored_as.items()}
        extras = _extras(own, "")
        yield StoredRun(
            *(row["run_id"], row["names"], own["sizes"], games),
            curves=curves | _extras(own, "curve_"),
            metrics=tuple(metrics),
            retrained=row["valuation"] == "retrain",
            seed=row["seed"],
            replicate=row["replicate"],
            seconds=extras.get("seconds"),
            measures={
                n: s.reshape(-1, clients) for n, s in sorted(_extras(own, "measure_").items())
            },
            rows=extras.get("rows"),
            test_share=float(extras["test_share"][0]) if "test_share" in extras else None,
            halves=_extras(own, "halves_"),
            one_class=[
                k for k, n in enumerate(extras.get("labels", ())) if n == 1 and row["classes"] < 3
            ],
        )


def _extras(lists: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """A run's ``extra_`` lists that start with a prefix, by the rest of their names."""
    start = f"extra_{prefix}"
    return {n.removeprefix(start): v for n, v in lists.items() if n.startswith(start) and len(v)}


def _rounds(
    row: dict[str, Any], scores: Mapping[str, np.ndarray], clients: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray], str]]:
    """Each round's coalitions, their scores, and the method that chose them."""
    packed = np.frombuffer(b"".join(row["coalition"]), np.uint8).reshape(-1, -(-clients // 8))
    members = np.unpackbits(packed, axis=1, count=clients, bitorder="little").astype(bool)
    edges = pairwise(np.cumsum([0, *row["round_coalitions"]]))
    for (start, end), method in zip(edges, row["round_method"], strict=True):
        yield members[start:end], {n: each[None, start:end] for n, each in scores.items()}, method
