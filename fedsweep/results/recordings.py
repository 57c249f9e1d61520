"""Reading what only a Flower recording has: a second valuation rule, and merged clients.

A recording is one stored run, which can hold the direction rule's scores beside its Shapley games.
In a table of runs, ``valuation`` names the rule that a reader gets, and ``other_valuation`` the
rule that is stored beside it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.games.direction import DIRECTION
from fedsweep.games.game import Game, coalitions_from_masks


def under_rule(runs: pl.DataFrame, rule: object) -> pl.DataFrame:
    """Return a table of runs in which every recording that has stored ``rule`` is read by it."""
    if "other_valuation" not in runs.columns:
        return runs
    is_beside = pl.col("other_valuation") == str(rule).lower()
    return runs.with_columns(
        valuation=pl.when(is_beside).then("other_valuation").otherwise("valuation"),
        other_valuation=pl.when(is_beside).then("valuation").otherwise("other_valuation"),
    )


def under_default_rule(runs: pl.DataFrame) -> pl.DataFrame:
    """Return a table of runs in which recordings are read by the rule that pays them by default.

    That is the direction rule if all of them have stored it, and otherwise their Shapley games.
    """
    by_direction = under_rule(runs, DIRECTION)
    return by_direction if (by_direction["valuation"] == DIRECTION).all() else runs


def attendance(masks: Sequence[bytes], clients: int) -> np.ndarray:
    """Convert a run's stored ``round_participants`` to a boolean matrix (rounds × clients)."""
    numbers = [int.from_bytes(mask, "little") for mask in masks]
    return coalitions_from_masks(numbers, clients).reshape(len(masks), clients)


def first_clash(names: Sequence[str], present: np.ndarray) -> tuple[str, int] | None:
    """Return a name that two clients of one round share, and that round from 1, or else None.

    ``present`` says which of the clients with these ``names`` replied (rounds × clients).
    """
    for number, replied in enumerate(present, start=1):
        replying = [name for name, there in zip(names, replied, strict=True) if there]
        if len(set(replying)) < len(replying):
            return next(name for name in replying if replying.count(name) > 1), number
    return None


def latest_sizes(names: Sequence[str], sizes: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return, for each distinct name, the size of the client that last replied under it."""
    last_rounds = (present * np.arange(1, len(present) + 1)[:, None]).max(axis=0, initial=0)
    by_name = {names[client]: sizes[client] for client in np.argsort(last_rounds, kind="stable")}
    return np.array([by_name[name] for name in dict.fromkeys(names)])


def with_merged_clients(games: Sequence[Game], names: Sequence[str]) -> list[Game]:
    """Return a run's games with one player for each distinct name, in order of first appearance.

    Clients of the same name must never have replied in the same round.
    """
    distinct = list(dict.fromkeys(names))
    is_called = np.array(names)[:, None] == np.array(distinct)
    merged = [
        replace(game, coalitions=game.coalitions @ is_called).reordered(range(len(distinct)))
        for game in games
    ]
    if not merged or not all(game.complete for game in merged):
        return merged
    # Every round now has every client, and such rounds make one game, as if nobody had reconnected.
    scores = {
        metric: np.concatenate([game.scores[metric] for game in merged])
        for metric in merged[0].scores
    }
    return [replace(merged[0], scores=scores)]
