"""A measured cooperative game: the scores of the models that coalitions of players made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


class Scale(NamedTuple):
    """How to read a metric's scores. ``chance`` is the score of guessing, where that is known."""

    lower_is_better: bool = False
    chance: float | None = None

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1


@dataclass(frozen=True)
class Game:
    """The scores of one list of coalitions, in one or more rounds or test splits.

    A run is a list of games. It has just one if every round tries all coalitions.
    """

    coalitions: np.ndarray
    """Coalitions × players, true for members. A player that sat out is in no coalition."""
    scores: Mapping[str, np.ndarray]
    """For each metric, rounds × coalitions."""
    scales: Mapping[str, Scale]
    method: str = "exact"
    """``exact`` lists every coalition of those who took part, in bit-mask order. Otherwise this
    names what chose the coalitions, such as an estimator, and they are in the order drawn."""
    resampled: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The scores again on a bootstrap sample of the test rows, where that was measured."""
    solved: dict[Any, Any] = field(default_factory=dict, init=False)
    """A cache for solutions that were costly to compute."""

    @property
    def rounds(self) -> int:
        return len(next(iter(self.scores.values())))

    @property
    def players(self) -> int:
        return self.coalitions.shape[1]

    @property
    def complete(self) -> bool:
        """Whether it has every coalition of all the players."""
        return self.method == "exact" and len(self.coalitions) == 2**self.players

    @property
    def masks(self) -> list[int]:
        """Each coalition as a number, in which player i is bit i."""
        packed = np.packbits(self.coalitions, axis=1, bitorder="little")
        return [int.from_bytes(row.tobytes(), "little") for row in packed]

    def worths(self, metric: str) -> np.ndarray:
        """A copy of a metric's scores, with the sign that makes higher better."""
        return self.scales[metric].sign * self.scores[metric]

    def select(self, rounds: Any = slice(None), coalitions: Any = slice(None)) -> "Game":
        """The game with only these rounds and coalitions, given as NumPy indices."""
        scores, resampled = (
            {metric: table[rounds][:, coalitions] for metric, table in tables.items()}
            for tables in (self.scores, self.resampled)
        )
        return replace(
            self, coalitions=self.coalitions[coalitions], scores=scores, resampled=resampled
        )

    def reordered(self, players: Sequence[int]) -> "Game":
        """The same game, in which player k is the one who was ``players[k]``."""
        game = replace(self, coalitions=self.coalitions[:, players])
        return (
            game.select(coalitions=np.lexsort(game.coalitions.T))
            if self.method == "exact"
            else game
        )


def coalitions_of(masks: Sequence[int], players: int) -> np.ndarray:
    return np.array([[mask >> player & 1 for player in range(players)] for mask in masks], bool)


def between(games: Sequence[Game], first: int, last: int) -> list[Game]:
    """The games of a run's rounds ``first`` to ``last``, which count from 1."""
    starts = np.cumsum([0, *(game.rounds for game in games)])
    parts = (
        game.select(slice(max(0, first - 1 - start), max(0, last - start)))
        for game, start in zip(games, starts, strict=False)
    )
    return [game for game in parts if game.rounds]
