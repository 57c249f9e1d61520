"""A horizontal run's stored row: its clients, and every coalition's utility in every round."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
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
    """Of runs that have the same metrics."""
    schema = {name: _SCHEMA.get(name, pl.List(pl.Float64)) for row in rows for name in row}
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema)


def _masks(coalitions: np.ndarray, game: RoundGame, clients: int) -> list[bytes]:
    """Little-endian bit masks over all of the run's clients, as wide as they need."""
    members = np.zeros((len(coalitions), clients), dtype=bool)
    members[:, list(game.participants)] = coalitions
    packed = np.packbits(members, axis=1, bitorder="little")
    return list(packed.view(f"V{packed.shape[1]}").ravel().tolist())


def _members(masks: list[bytes], clients: int) -> np.ndarray:
    packed = np.frombuffer(b"".join(masks), np.uint8).reshape(-1, -(-clients // 8))
    return np.unpackbits(packed, axis=1, count=clients, bitorder="little").astype(bool)


@dataclass
class StoredRun:
    """A run read back. By metric, ``scores`` has all rounds' coalitions end to end.

    ``outcomes`` has the global model's after each round. Both also have them under each alias.
    Where every round is an exact game of all clients, ``sparse`` is None and scores reshape to
    (rounds, 2^clients). A ``retrained`` run has one game, however many rounds it trained.
    ``draw`` is its seed and replicate.
    """

    run_id: str
    names: list[str]
    sizes: np.ndarray
    classes: int | None
    metrics: Mapping[str, StoredMetric]
    scores: dict[str, np.ndarray]
    outcomes: dict[str, np.ndarray]
    rules: list[str]
    sparse: list[RoundGame] | None
    retrained: bool = False
    draw: tuple[int, int] = (0, 0)
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    solved: dict[Any, Any] = field(default_factory=dict)
    """Room for analysis to keep what was costly to compute."""

    @property
    def rounds(self) -> int:
        return len(self.rules)

    @property
    def clients(self) -> int:
        return len(self.sizes)

    @property
    def took_part(self) -> np.ndarray:
        """By client, whether it was in any round. If none was, all count."""
        present = {client for game in self.sparse or () for client in game.participants}
        return np.array([not present or client in present for client in range(self.clients)])

    def metric(self, name: str) -> StoredMetric:
        return self.metrics.get(name) or self.metrics[_own_names(self.metrics)[name]]

    def chance(self, name: str) -> float | None:
        """The score of guessing: uniformly for accuracy and loss, else by the base rate."""
        if self.classes and self.classes > 1:
            uniform = {"accuracy": 1 / self.classes, "loss": math.log(self.classes)}
            for known in (name, *self.metric(name).aliases):
                if known in uniform:
                    return uniform[known]
        return self.metric(name).base_rate

    def games(self) -> list[RoundGame]:
        """Their columns are in the order of ``scores``."""
        if self.sparse is not None:
            return self.sparse
        utilities = np.stack([*self.scores.values()], 1).reshape(
            -1, 2**self.clients, len(self.scores)
        )
        everyone, coalitions = tuple(range(self.clients)), all_coalitions(self.clients)
        outcomes = zip(*self.outcomes.values(), strict=True)
        return [
            RoundGame(everyone, coalitions, game, "exact", rule, outcome)
            for game, rule, outcome in zip(utilities, self.rules, outcomes, strict=True)
        ]

    def curve(self, metric: str) -> np.ndarray:
        """The global model's score after each round."""
        return self.extras.get(f"curve_{metric}", self.outcomes[metric])

    def in_order(self, names: Sequence[str]) -> "StoredRun":
        """The same run with its clients numbered as in ``names``, if those are its clients."""
        if not self.rounds or self.names == names or sorted(self.names) != sorted(names):
            return self
        old, new = [self.names.index(n) for n in names], [names.index(n) for n in self.names]
        run = self._with([game.renumbered(new) for game in self.games()])
        return replace(run, names=list(names), sizes=self.sizes[old])

    def between(self, first: int, last: int) -> "StoredRun":
        """Those of its rounds, as if they were the whole run."""
        whole = first == 1 and last >= self.rounds
        return self if whole else self._with(self.games()[first - 1 : last])

    def _with(self, games: list[RoundGame]) -> "StoredRun":
        scores = np.concatenate([game.utilities for game in games]).T
        outcomes = np.array([game.outcome for game in games]).T
        return replace(
            self,
            scores=dict(zip(self.scores, scores, strict=True)),
            outcomes=dict(zip(self.outcomes, outcomes, strict=True)),
            rules=[game.rule for game in games],
            sparse=None if self.sparse is None else games,
            solved={},
        )

    def utilities(self, distinct: bool = True) -> pl.DataFrame:
        """A row per round and coalition. Masks are text, since they have any width.

        An estimator may draw a coalition twice, and needs it twice.
        """
        if self.sparse is None:
            count = 2**self.clients
            rounds = np.repeat(np.arange(1, self.rounds + 1), count)
            masks = pl.Series(np.tile(np.arange(count), self.rounds)).cast(pl.String)
        else:
            counts = [len(game.coalitions) for game in self.sparse]
            rounds = np.repeat(np.arange(1, self.rounds + 1), counts)
            packed = (m for g in self.sparse for m in _masks(g.coalitions, g, self.clients))
            masks = pl.Series([str(int.from_bytes(m, "little")) for m in packed], dtype=pl.String)
        frame = pl.DataFrame({"round": rounds, "coalition": masks, **self.scores})
        if self.sparse is not None and distinct:
            frame = frame.unique(["round", "coalition"], keep="first", maintain_order=True)
        return frame.select(pl.lit(self.run_id).alias("run_id"), pl.all())


def _own_names(metrics: Mapping[str, StoredMetric]) -> dict[str, str]:
    """Each name and alias with the name that it is stored under, accuracy and loss first."""
    names = {name: own for own, metric in metrics.items() for name in (own, *metric.aliases)}
    return {name: names[name] for name in (*DEFAULT_METRICS, *names) if name in names}


@lru_cache(maxsize=64)
def _parsed(text: str) -> Mapping[str, StoredMetric]:
    return {name: StoredMetric(**metric) for name, metric in json.loads(text).items()}


def _metrics_of(frame: pl.DataFrame) -> list[Mapping[str, StoredMetric]]:
    """Format 1 has no such column."""
    if "metrics" not in frame.columns:
        return [DEFAULT_METRICS] * len(frame)
    return list(map(_parsed, frame["metrics"]))


def final_scores(record: Record, runs: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """``run_id`` and the last round's score in each metric, for scanned runs that are done."""

    def wanted(column: str) -> bool:
        return column == "metrics" or (column.startswith("round_") and column not in _SCHEMA)

    for frame in record.read(runs.filter(status="done"), wanted):
        names = _own_names(_metrics_of(frame)[0])
        last = {name: frame[f"round_{own}"].list.last() for name, own in names.items()}
        yield pl.DataFrame({"run_id": frame["run_id"], **last})


def read_runs(record: Record, runs: pl.DataFrame) -> Iterator[StoredRun]:
    """The stored games of scanned runs, file by file.

    Recordings number their clients as they arrive, so those with the same clients are numbered as
    the folder's first of them.
    """
    orders: dict[frozenset[str], list[str]] = {}
    for names in runs["names"].drop_nulls().to_list() if "names" in runs.columns else ():
        orders.setdefault(frozenset(names), names)
    for frame in record.read(runs):
        for run in stored_runs(frame):
            yield run.in_order(orders.get(frozenset(run.names), run.names)) if orders else run


def stored_runs(frame: pl.DataFrame) -> Iterator[StoredRun]:
    def each(column: str) -> list[np.ndarray]:
        ends = frame[column].list.len().fill_null(0).cum_sum().to_numpy()
        return np.split(frame[column].explode().drop_nulls().to_numpy(), ends[:-1])

    metrics, sizes = _metrics_of(frame), each("sizes")
    names = _own_names(metrics[0])
    scores, outcomes = (
        {name: each(f"{part}_{own}") for name, own in names.items()}
        for part in ("coalition", "round")
    )
    extras = {c.removeprefix("extra_"): each(c) for c in frame.columns if c.startswith("extra_")}
    planned = frame.select("^(run_id|valuation|seed|replicate)$").to_dicts()
    small = frame.select("run_id", "names", "classes", "round_rule", "complete_games")
    for index, (run_id, clients, classes, rules, complete) in enumerate(small.iter_rows()):
        distinct = {rule: rule for rule in rules}
        run = StoredRun(
            *(run_id, clients, sizes[index], classes, metrics[index]),
            scores={name: arrays[index] for name, arrays in scores.items()},
            outcomes={name: arrays[index] for name, arrays in outcomes.items()},
            rules=[distinct[rule] for rule in rules],
            sparse=None,
            retrained=planned[index].get("valuation") == "retrain",
            draw=(planned[index].get("seed", 0), planned[index].get("replicate", 0)),
            extras={name: arrays[index] for name, arrays in extras.items() if len(arrays[index])},
        )
        run.sparse = None if complete else _games(frame.row(index, named=True), run)
        yield run


def _games(row: dict[str, Any], run: StoredRun) -> list[RoundGame]:
    edges, members = (
        np.cumsum([0, *row["round_coalitions"]]),
        _members(row["coalition"], run.clients),
    )
    utilities = np.stack(list(run.scores.values()), axis=1)
    return [
        RoundGame(
            tuple(np.flatnonzero(present).tolist()),
            members[edges[i] : edges[i + 1]][:, present],
            utilities[edges[i] : edges[i + 1]],
            row["round_method"][i],
            row["round_rule"][i],
            tuple(outcomes[i] for outcomes in run.outcomes.values()),
        )
        for i, present in enumerate(_members(row["round_participants"], run.clients))
    ]
