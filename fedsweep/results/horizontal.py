"""A horizontal run's stored row: its clients, and every coalition's utility in every round."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.results.record import Record

PLAN_SCHEMA: dict[str, Any] = {
    "dataset": pl.String,
    "alpha": pl.Float64,
    "seed": pl.Int64,
    "local_epochs": pl.Int64,
    "strategy": pl.String,
    "replicate": pl.Int64,
    "rounds": pl.Int64,
    "split": pl.String,
    "scenario": pl.String,
    "valuation": pl.String,
    "clients": pl.Int64,
    "algorithm": pl.String,
    "planted": pl.Int64,
    "copy_of": pl.Int64,
}
"""A plan's columns. ``strategy`` is a label and ``algorithm`` the strategy behind it.

A run recorded from a real federation has no ``alpha``, and so no ground truth.
"""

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
    "round_accuracy": pl.List(pl.Float64),
    "round_loss": pl.List(pl.Float64),
    "coalition": pl.List(pl.Binary),
    "coalition_accuracy": pl.List(pl.Float64),
    "coalition_loss": pl.List(pl.Float64),
}


def to_row(
    run_id: str,
    settings: dict[str, Any],
    provenance: str,
    names: Sequence[str],
    sizes: Sequence[int],
    classes: int | None,
    games: Sequence[RoundGame],
    diverged: bool = False,
) -> dict[str, Any]:
    """One run as a row for ``to_frame``. ``games`` are rounds 1, 2, ... in order."""
    clients = len(names)
    utilities = np.concatenate([np.empty((0, 2)), *(game.utilities for game in games)])
    return {
        "run_id": run_id,
        "status": "diverged" if diverged else "done",
        "settings": json.dumps(settings, sort_keys=True),
        "provenance": provenance,
        "names": list(names),
        "sizes": list(sizes),
        "classes": classes,
        "accuracy": games[-1].outcome[0] if games and not diverged else None,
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
        "round_accuracy": [game.outcome[0] for game in games],
        "round_loss": [game.outcome[1] for game in games],
        "coalition": [mask for game in games for mask in _masks(game.coalitions, game, clients)],
        "coalition_accuracy": utilities[:, 0].tolist(),
        "coalition_loss": utilities[:, 1].tolist(),
    }


def to_frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame({name: [row[name] for row in rows] for name in _SCHEMA}, _SCHEMA)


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
    """A run read back. ``accuracy`` and ``loss`` hold all rounds' coalitions, end to end.

    Where every round is an exact game of all clients, ``irregular`` is None and each of those
    reshapes to (rounds, 2^clients).
    """

    run_id: str
    names: list[str]
    sizes: np.ndarray
    classes: int | None
    accuracy: np.ndarray
    loss: np.ndarray
    round_accuracy: np.ndarray
    round_loss: np.ndarray
    rules: list[str]
    irregular: list[RoundGame] | None
    solved: dict[Any, Any] = field(default_factory=dict)
    """Room for analysis to keep what was costly to compute."""

    @property
    def rounds(self) -> int:
        return len(self.round_accuracy)

    @property
    def clients(self) -> int:
        return len(self.sizes)

    def games(self) -> list[RoundGame]:
        if self.irregular is not None:
            return self.irregular
        utilities = np.stack([self.accuracy, self.loss], 1).reshape(-1, 2**self.clients, 2)
        everyone, coalitions = tuple(range(self.clients)), all_coalitions(self.clients)
        outcomes = zip(self.round_accuracy, self.round_loss, strict=True)
        return [
            RoundGame(everyone, coalitions, game, "exact", rule, outcome)
            for game, rule, outcome in zip(utilities, self.rules, outcomes, strict=True)
        ]

    def utilities(self) -> pl.DataFrame:
        """A row per round and distinct coalition. Masks are text, since they have any width."""
        if self.irregular is None:
            count = 2**self.clients
            rounds = np.repeat(np.arange(1, self.rounds + 1), count)
            masks = pl.Series(np.tile(np.arange(count), self.rounds)).cast(pl.String)
        else:
            counts = [len(game.coalitions) for game in self.irregular]
            rounds = np.repeat(np.arange(1, self.rounds + 1), counts)
            packed = (m for g in self.irregular for m in _masks(g.coalitions, g, self.clients))
            masks = pl.Series([str(int.from_bytes(m, "little")) for m in packed], dtype=pl.String)
        columns = {"round": rounds, "coalition": masks, "accuracy": self.accuracy}
        frame = pl.DataFrame(columns | {"loss": self.loss})
        if self.irregular is not None:
            frame = frame.unique(["round", "coalition"], keep="first", maintain_order=True)
        return frame.select(pl.lit(self.run_id).alias("run_id"), pl.all())


def read_runs(record: Record, runs: pl.DataFrame) -> Iterator[StoredRun]:
    """The stored games of surveyed runs, file by file."""
    for frame in record.read(runs):
        yield from stored_runs(frame)


def stored_runs(frame: pl.DataFrame) -> Iterator[StoredRun]:
    arrays = [
        np.split(
            frame[name].explode().to_numpy(),
            frame[name].list.len().cum_sum().to_numpy()[:-1],
        )
        for name in (
            "sizes",
            "coalition_accuracy",
            "coalition_loss",
            "round_accuracy",
            "round_loss",
        )
    ]
    small = frame.select("run_id", "names", "classes", "round_rule", "complete_games")
    for index, (run_id, names, classes, rules, complete) in enumerate(small.iter_rows()):
        sizes, accuracy, loss, round_accuracy, round_loss = (array[index] for array in arrays)
        distinct = {rule: rule for rule in rules}
        yield StoredRun(
            *(run_id, names, sizes, classes, accuracy, loss, round_accuracy, round_loss),
            rules=[distinct[rule] for rule in rules],
            irregular=None if complete else _games(frame.row(index, named=True)),
        )


def _games(row: dict[str, Any]) -> list[RoundGame]:
    clients, edges = len(row["sizes"]), np.cumsum([0, *row["round_coalitions"]])
    members = _members(row["coalition"], clients)
    utilities = np.array([row["coalition_accuracy"], row["coalition_loss"]]).T
    return [
        RoundGame(
            tuple(np.flatnonzero(present).tolist()),
            members[edges[i] : edges[i + 1]][:, present],
            utilities[edges[i] : edges[i + 1]],
            row["round_method"][i],
            row["round_rule"][i],
            (row["round_accuracy"][i], row["round_loss"][i]),
        )
        for i, present in enumerate(_members(row["round_participants"], clients))
    ]
