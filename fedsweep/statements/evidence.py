"""The evidence that a payout method has measured: facts as JSON, and games.

A statement stores all of its evidence, so that anyone can solve it again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.concepts import Rule
from fedsweep.games.direction import DIRECTION, has_direction_layout
from fedsweep.games.game import Game, Scale, coalitions_from_masks

RULES = 3
"""The edition of the rules by which evidence becomes money.

A statement that names no edition follows the first. That edition paid even when the model had made
no gain, and gave each copy of a party a claim of its own. The third adds the direction rule, the
``gain_test`` and the ``p_value``, discounts vertical claims that are uncertain, and rounds figures
before they are hashed.
"""
_RESAMPLED_PREFIX = "resampled_"
"""This starts the name of a column of scores on a bootstrap sample of the test rows."""
KEY_COLUMNS = ("run_id", "round", "split", "coalition", "method")
"""The columns of a table of games that are not scores."""


@dataclass(frozen=True)
class Evidence:
    """Everything that a payout method has measured, from which the parties' shares follow."""

    facts: Mapping[str, Any]
    """The part of statement.json that is given and not computed: the ``method``, its ``metric`` and
    settings, and what is known of the ``parties``, by name. It holds no cell of a user's table and
    no absolute path."""
    games: Mapping[str, Sequence[Game]]
    """Each run's games, by run id. A method that has test splits and no runs uses the id "". A
    method whose facts already hold the values has no games."""
    rule: Rule | None = None
    """The function behind a solution concept that the user wrote."""

    @property
    def first_rules(self) -> bool:
        """Whether this payout's measurements were saved under the original payout rules.

        Those rules paid even if the model had made no gain, and paid duplicate parties separately.
        Such payouts are recognised by having no ``rules`` key, and are still checked by the
        original rules.
        """
        return "rules" not in self.facts

    def table(self) -> pl.DataFrame:
        """Return the measured scores of coalitions as the table to save as tables/utilities.csv.

        There is a row for each coalition in each round of each run, with the columns "run_id",
        "round", "coalition" (a bit mask of parties), one for each metric, and "method" (how
        coalitions were chosen). For a vertical federation, "split" numbers the train/test splits in
        place of "run_id" and "round".
        """
        if "" in self.games:
            return games_table(self.games[""], first_round=0).rename({"round": "split"})
        first_round = self.facts["rounds"][0]
        tables = [games_table(games, first_round, run_id) for run_id, games in self.games.items()]
        return pl.concat(tables, how="diagonal")

    @classmethod
    def read(cls, facts: Mapping[str, Any], table: pl.DataFrame, rule: Rule | None) -> "Evidence":
        """Rebuild a saved statement's evidence, and refuse a table that does not fit its facts.

        Args:
            facts: The content of statement.json.
            table: The content of tables/utilities.csv, with every cell as text.
            rule: The function behind the solution concept, if the user wrote it.
        """
        if "split" in table.columns:
            splits = _read_games(facts, table.rename({"split": "round"}), first_round=0)
            return cls(facts, {"": list(splits)})
        tables_by_run = table.partition_by("run_id", as_dict=True)
        run_ids = [run["run_id"] for run in facts["runs"]]
        if tables_by_run.keys() != {(run_id,) for run_id in run_ids}:
            raise InputError(
                "tables/utilities.csv does not hold the runs that statement.json lists"
            )
        first_round, last_round = facts["rounds"]
        if (table["round"].cast(pl.Int64) > last_round).any():
            raise InputError(f"tables/utilities.csv has rounds after round {last_round}")
        games = {
            run_id: list(_read_games(facts, tables_by_run[(run_id,)], first_round))
            for run_id in run_ids
        }
        return cls(facts, games, rule)


def games_table(
    games: Sequence[Game], first_round: int = 1, run_id: str | None = None
) -> pl.DataFrame:
    """Return the scores of one run's coalitions as a table, with a row per round and coalition.

    Each of the ``games`` holds the scores of one list of client coalitions, in one or more rounds.
    The columns are "round", which counts from ``first_round``, "coalition" (a bit mask of clients,
    as text), one for each metric, "resampled_METRIC" for any scores on a bootstrap sample of the
    test rows, and "method" (how coalitions were chosen). A ``run_id``, if given, becomes the first
    column.
    """
    parts = []
    next_round = first_round
    for game in games:
        rounds = np.arange(next_round, next_round + game.rounds).repeat(len(game.coalitions))
        next_round += game.rounds
        # Bit masks are stored as text, since they can be wider than any integer type.
        masks = pl.Series([str(mask) for mask in game.masks] * game.rounds, dtype=pl.String)
        columns: dict[str, Any] = {"round": rounds, "coalition": masks}
        for metric, scores in game.scores.items():
            columns[metric] = scores.ravel()
        for metric, scores in game.resampled.items():
            columns[_RESAMPLED_PREFIX + metric] = scores.ravel()
        parts.append(pl.DataFrame(columns).with_columns(method=pl.lit(game.method)))
    table = pl.concat(parts)
    if run_id is None:
        return table
    return table.select(pl.lit(run_id).alias("run_id"), pl.all())


def _read_games(facts: Mapping[str, Any], table: pl.DataFrame, first_round: int) -> Iterator[Game]:
    """Yield the games in one run's table of scores, keeping only the metrics that decide money.

    Consecutive rounds that list the same coalitions become one game.

    A game holds the scores of one list of coalitions. ``facts`` is the content of the saved
    payout's statement.json, and ``first_round`` is the number that the table's first round should
    have.
    """
    rounds = table.partition_by("round")
    metric = facts["metric"]
    players = len(facts["parties"])
    round_numbers = [int(rows["round"][0]) for rows in rounds]
    if round_numbers != list(range(first_round, first_round + len(rounds))):
        raise InputError(f"the rounds in tables/utilities.csv do not count up from {first_round}")
    scales = {metric: Scale(facts["lower_is_better"], facts.get("chance"))}
    if "gain_test" in facts:
        tested = facts["gain_test"]
        scales[tested["metric"]] = Scale(tested["lower_is_better"], tested["chance"])
    for (method, masks), group in groupby(rounds, _method_and_masks):
        rows = pl.concat(group)
        members = coalitions_from_masks(masks, players)
        participants = int(members.any(axis=0).sum())
        has_every_coalition = len(set(masks)) == len(masks) == 2**participants
        has_unknown_player = max(masks) >> players != 0
        is_wrong = method == "exact" and not has_every_coalition
        if method == DIRECTION:
            is_wrong = not has_direction_layout(members)
        if has_unknown_player or is_wrong:
            raise InputError(
                f"tables/utilities.csv does not list round {rows['round'][0]}'s coalitions"
            )
        scores: dict[str, np.ndarray] = {}
        for name in scales:
            scores |= _read_scores(rows, name, name, len(masks))
        resampled = _read_scores(rows, _RESAMPLED_PREFIX + metric, metric, len(masks))
        yield Game(members, scores, scales, method, resampled).reordered(range(players))


def _method_and_masks(rows: pl.DataFrame) -> tuple[str, list[int]]:
    """Return how one round's coalitions were chosen, and each coalition's bit mask.

    ``rows`` are that round's rows of a table of scores, with the columns "method" and "coalition".
    """
    return rows["method"][0], [int(mask) for mask in rows["coalition"]]


def _read_scores(
    rows: pl.DataFrame, column: str, metric: str, coalitions: int
) -> dict[str, np.ndarray]:
    """Return a column as ``{metric: scores (rounds × coalitions)}``, or {} if it is missing.

    ``rows`` lists the same number of ``coalitions`` for each round, one round after another.
    """
    if column not in rows:
        return {}
    return {metric: rows[column].cast(pl.Float64).to_numpy().reshape(-1, coalitions)}
