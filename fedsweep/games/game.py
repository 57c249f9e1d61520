"""A measured cooperative game holds the scores of the models that coalitions of players made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


class Scale(NamedTuple):
    """The direction of a metric, and its score for guessing (``chance``) where that is known."""

    lower_is_better: bool = False
    chance: float | None = None

    @property
    def sign(self) -> int:
        """The factor, 1 or −1, that turns a score into one for which higher is better."""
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
        """The number of rounds, or test splits, in which the coalitions were scored."""
        return len(next(iter(self.scores.values())))

    @property
    def players(self) -> int:
        """The number of players, including any who are in no coalition."""
        return self.coalitions.shape[1]

    @property
    def complete(self) -> bool:
        """Whether the game lists all 2^n coalitions of its n players."""
        return self.method == "exact" and len(self.coalitions) == 2**self.players

    @property
    def sampled(self) -> bool:
        """Whether an estimator drew the coalitions, so that their values have a sampling error."""
        return self.method not in ("exact", "direction")

    @property
    def masks(self) -> list[int]:
        """Each coalition's bit mask: an integer in which bit i is set if player i is a member."""
        packed = np.packbits(self.coalitions, axis=1, bitorder="little")
        return [int.from_bytes(row.tobytes(), "little") for row in packed]

    def worths(self, metric: str) -> np.ndarray:
        """Return a metric's scores (rounds × coalitions) as utilities, for which higher is better.

        The result is a copy, negated if the metric is a loss or an error.
        """
        return self.scales[metric].sign * self.scores[metric]

    def select(self, rounds: Any = slice(None), coalitions: Any = slice(None)) -> "Game":
        """Return a copy of these coalition scores with only some rounds and some coalitions.

        ``rounds`` and ``coalitions`` are NumPy indices, such as slices or masks, into the two axes
        of each metric's scores (rounds × coalitions). By default all are kept.
        """

        def selected(tables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            """Return the chosen rows and columns of each metric's table of scores."""
            return {metric: table[rounds][:, coalitions] for metric, table in tables.items()}

        return replace(
            self,
            coalitions=self.coalitions[coalitions],
            scores=selected(self.scores),
            resampled=selected(self.resampled),
        )

    def reordered(self, players: Sequence[int]) -> "Game":
        """Return the game with its players renumbered, so that ``players[k]`` becomes player k."""
        game = replace(self, coalitions=self.coalitions[:, players])
        if self.method != "exact":
            return game
        # An exact game must list its coalitions in bit-mask order.
        return game.select(coalitions=np.lexsort(game.coalitions.T))


def coalitions_from_masks(masks: Sequence[int], players: int) -> np.ndarray:
    """Convert bit masks, in which player i is bit i, to a boolean matrix (masks × players)."""
    return np.array([[mask >> player & 1 for player in range(players)] for mask in masks], bool)


def between(games: Sequence[Game], first: int, last: int) -> list[Game]:
    """Return a training run's coalition scores for the rounds ``first`` to ``last`` inclusive.

    Each of ``games`` holds the scores of one or more consecutive rounds. Rounds count from 1 and
    run on from one game to the next. Each game is cut down to the range, and one with no round in
    it is left out.
    """
    starts = np.cumsum([0, *(game.rounds for game in games)])
    selected = []
    for game, start in zip(games, starts, strict=False):
        part = game.select(slice(max(0, first - 1 - start), max(0, last - start)))
        if part.rounds:
            selected.append(part)
    return selected
