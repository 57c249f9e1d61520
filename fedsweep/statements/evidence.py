"""What a method has measured. A statement stores all of it, so that it can be solved again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.concepts import Rule
from fedsweep.games.game import Game, Scale, coalitions_of

RULES = 2
"""The edition of the rules by which evidence becomes money. A statement without one is of the
first, which paid without a gain, and gave each copy of a party a claim of its own."""
_RESAMPLED = "resampled_"
KEYS = ("run_id", "round", "split", "coalition", "method")
"""The columns of a table of games that are not scores."""


@dataclass(frozen=True)
class Evidence:
    facts: Mapping[str, Any]
    """The part of statement.json that is given: the ``method``, its ``metric`` and settings, and
    what is known of the ``parties``, by name. It holds no cell of a row and no absolute path."""
    games: Mapping[str, Sequence[Game]]
    """Each run's games, by its id. A method that has test splits and no runs uses the id "", and
    one whose facts hold the values has none."""
    rule: Rule | None = None
    """The function behind a solution concept of the user's own."""

    @property
    def first_rules(self) -> bool:
        return "rules" not in self.facts

    def table(self) -> pl.DataFrame:
        """The games as tables/utilities.csv has them."""
        if "" in self.games:
            return games_table(self.games[""], 0).rename({"round": "split"})
        first = self.facts["rounds"][0]
        tables = (games_table(games, first, run_id) for run_id, games in self.games.items())
        return pl.concat(tables, how="diagonal")

    @classmethod
    def read(cls, facts: Mapping[str, Any], table: pl.DataFrame, rule: Rule | None) -> "Evidence":
        """The evidence whose ``table`` this is, with every cell as text."""
        if "split" in table.columns:
            return cls(facts, {"": list(_games(facts, table.rename({"split": "round"}), 0))})
        runs = table.partition_by("run_id", as_dict=True)
        ids = [run["run_id"] for run in facts["runs"]]
        if runs.keys() != {(run_id,) for run_id in ids}:
            raise InputError(
                "tables/utilities.csv does not hold the runs that statement.json lists"
            )
        first, last = facts["rounds"]
        if (table["round"].cast(pl.Int64) > last).any():
            raise InputError(f"tables/utilities.csv has rounds after round {last}")
        return cls(
            facts, {run_id: list(_games(facts, runs[run_id,], first)) for run_id in ids}, rule
        )


def games_table(games: Sequence[Game], first: int = 1, run_id: str | None = None) -> pl.DataFrame:
    """A row for each round and coalition. Masks are text, since they can have any width."""
    parts = []
    for game in games:
        rounds = np.arange(first, first := first + game.rounds).repeat(len(game.coalitions))
        masks = pl.Series(list(map(str, game.masks)) * game.rounds, dtype=pl.String)
        scores = {**game.scores, **{_RESAMPLED + name: s for name, s in game.resampled.items()}}
        part = pl.DataFrame(
            {"round": rounds, "coalition": masks} | {n: s.ravel() for n, s in scores.items()}
        )
        parts.append(part.with_columns(method=pl.lit(game.method)))
    table = pl.concat(parts)
    return table if run_id is None else table.select(pl.lit(run_id).alias("run_id"), pl.all())


def _games(facts: Mapping[str, Any], table: pl.DataFrame, first: int) -> Iterator[Game]:
    """One run's games, in the paid metric. Consecutive rounds of the same coalitions are one."""
    rounds, metric, players = table.partition_by("round"), facts["metric"], len(facts["parties"])
    if [int(rows["round"][0]) for rows in rounds] != list(range(first, first + len(rounds))):
        raise InputError(f"the rounds in tables/utilities.csv do not count up from {first}")
    scales = {metric: Scale(facts["lower_is_better"], facts.get("chance"))}
    alike = groupby(rounds, lambda rows: (rows["method"][0], list(map(int, rows["coalition"]))))
    for (method, masks), group in alike:
        rows, members = pl.concat(group), coalitions_of(masks, players)
        whole = len(set(masks)) == len(masks) == 2 ** int(members.any(axis=0).sum())
        if max(masks) >> players or (method == "exact" and not whole):
            raise InputError(
                f"tables/utilities.csv does not list round {rows['round'][0]}'s coalitions"
            )
        scores, resampled = (
            {metric: rows[name].cast(pl.Float64).to_numpy().reshape(-1, len(masks))}
            if name in rows
            else {}
            for name in (metric, _RESAMPLED + metric)
        )
        yield Game(members, scores, scales, method, resampled).reordered(range(players))
