"""The direction rule values K clients by scoring K + 2 models a round, whatever the strategy.

In a round, every client's update is scaled to one length and weighted by the client's examples.
Those are the clients' *parts*, and their sum is the rule's *step*. A client's *effect* is how much
higher the loss is, halfway along the step, without its part. The round's *progress* is how far the
whole step takes the loss below the lowest so far, and it is divided in proportion to the positive
effects. docs/explanation/direction-rule.md gives the reasons and the evidence.

The rule needs only inner products of the updates. So the same functions serve a simulation, whose
models are PyTorch vectors, and a Flower app, whose models are lists of arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.games.game import Game

DIRECTION = "direction"
"""The rule's name, in ``valuation.rule`` and as the ``method`` of its stored games."""

MOST_OVERLAP = 1.0
"""Above this overlap the clients' effects do not add up, and the rule must not pay."""

BEFORE, AFTER, WHOLE_STEP, HALF_STEP, FIRST_LEFT_OUT = range(5)
"""The positions of a round's scores.

The first two are the global model's, before and after the round. The rule's whole step and half
step follow, and then the half step without each client in turn.
"""

_STEP_FRACTION = 0.5
"""Clients are compared halfway along the step. At its end the loss is nearly flat, so leaving a
client out would change little there, whatever that client had contributed."""

_REPLAY_ANGLE_RATIO = 0.25
"""An update is a replay if its angle to the last global update is under this fraction of the
angle that the client's previous update had to it."""
_SMALLEST_ANGLE = 1e-3
"""Rounding in single precision can put this angle, in radians, between two equal updates."""


def scored_coalitions(players: int) -> np.ndarray:
    """Return whose updates are in each of a round's scored models, (players + 4, players)."""
    coalitions = np.ones((FIRST_LEFT_OUT + players, players), dtype=bool)
    coalitions[BEFORE] = False
    coalitions[FIRST_LEFT_OUT:] = ~np.eye(players, dtype=bool)
    return coalitions


def has_direction_layout(coalitions: np.ndarray) -> bool:
    """Return whether these are a round's ``scored_coalitions``, with its clients in any order."""
    members = coalitions[:, coalitions.any(axis=0)]
    expected = scored_coalitions(members.shape[1])
    return sorted(members.T.tolist()) == sorted(expected.T.tolist()) and len(members) == len(
        expected
    )


def step_weights(products: np.ndarray, sizes: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """Return the models to score, as weights (clients + 2, clients) on the clients' updates.

    A model is the global model plus the weighted sum of the updates. The rows are the whole step,
    the half step, and the half step without each client.

    Args:
        products: The inner products of the clients' updates, (clients, clients).
        sizes: Each client's number of training examples.
        ignored: Marks the clients to treat as if they had not trained.
    """
    lengths = np.sqrt(np.diag(products))
    size_weights = sizes / (sizes.sum() or 1) * ~ignored
    # A large client takes more local steps and also has a larger weight, so raw updates would
    # count its size twice. Give all updates one length, and their sum the length of FedAvg's step.
    parts = size_weights / np.where(lengths > 0, lengths, np.inf)
    length_of_parts = _length_of_sum(parts, products)
    if length_of_parts > 0:
        parts *= _length_of_sum(size_weights, products) / length_of_parts
    half_step = _STEP_FRACTION * parts
    return np.vstack([parts, half_step, half_step - np.diag(half_step)])


def _length_of_sum(weights: np.ndarray, products: np.ndarray) -> float:
    """Return the length of a weighted sum of vectors, given their inner ``products``."""
    return float(np.sqrt(max(weights @ products @ weights, 0.0)))


def angles_between(
    products: np.ndarray, squared_lengths: np.ndarray, other_squared_length: float
) -> np.ndarray:
    """Return the angle in radians between each of some vectors and one other vector.

    ``products`` has each vector's inner product with the other. An angle is NaN if either vector
    has no length.
    """
    scale = np.sqrt(squared_lengths * other_squared_length)
    return np.arccos((products / np.where(scale > 0, scale, np.nan)).clip(-1, 1))


def find_replays(
    angles: np.ndarray, clients: Sequence[int], previous_angles: dict[int, float]
) -> np.ndarray:
    """Return which of a round's clients only sent back the last global update, at any length.

    A small angle to that update proves nothing, since honest updates of a simple model change
    little from round to round. But an honest client does not come much nearer to a global update
    than it was in the round that made it, and a client that copies it does.

    Args:
        angles: The angle between each client's update and the last global update, or NaN.
        clients: The clients' numbers, in the same order.
        previous_angles: By client number, the angle between that same global update and the
            client's update in the previous round. The median stands in for a missing one.
    """
    known = {client: angle for client, angle in previous_angles.items() if np.isfinite(angle)}
    if not known:
        return np.zeros(len(clients), dtype=bool)
    usual = np.median(list(known.values()))
    before = np.array([known.get(client, usual) for client in clients])
    return np.maximum(angles, _SMALLEST_ANGLE) < _REPLAY_ANGLE_RATIO * before


def angles_to_remember(
    angles: np.ndarray, clients: Sequence[int], replays: np.ndarray
) -> dict[int, float]:
    """Return the next round's ``previous_angles``, from each client's angle to the global update.

    A replay's angle is left out, since it says nothing of how near that client comes by training.
    """
    honest = np.flatnonzero(~replays).tolist()
    return {clients[place]: float(angles[place]) for place in honest}


def is_direction(games: Sequence[Game]) -> bool:
    """Return whether a run's games were scored for the direction rule."""
    return bool(games) and games[0].method == DIRECTION


class DirectionValues(NamedTuple):
    """What the direction rule makes of one run."""

    values: np.ndarray
    """Each client's value in each round (rounds × clients), as a fall in the loss."""
    overlap: float
    """The sum of a round's positive effects over the gain of its whole step, averaged over the
    rounds with their progress as weights. It is infinite if no round made progress."""

    @property
    def adds_up(self) -> bool:
        """Whether the clients' effects add up, so that the values can be trusted."""
        return self.overlap <= MOST_OVERLAP


def solve_direction(games: Sequence[Game]) -> DirectionValues:
    """Return the clients' values by round, and their overlap, from a run's direction games."""
    before, after_step, effects = _losses_and_effects(games)
    # A loss that was reached once earns nothing the second time. Otherwise a strategy that loses
    # ground, or lags behind the rule's steps, would have the same gain paid for again and again.
    reached = np.minimum(before, np.append(np.inf, after_step[:-1]))
    progress = (np.minimum.accumulate(reached) - after_step).clip(min=0)
    helpful = effects.clip(min=0)
    summed = helpful.sum(axis=1)
    values = helpful * (progress / np.where(summed > 0, summed, np.inf))[:, None]

    counted = progress > 0
    if not counted.any():
        return DirectionValues(values, np.inf)
    by_round = summed[counted] / (before - after_step)[counted]
    # A client that is alone in a round can overlap with nobody, however its step overshoots.
    alone = np.count_nonzero(effects[counted], axis=1) < 2
    by_round[alone] = np.minimum(by_round[alone], MOST_OVERLAP)
    overlap = np.average(by_round, weights=progress[counted])
    return DirectionValues(values, round(float(overlap), 12))


def _losses_and_effects(games: Sequence[Game]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each round's loss before it and after its whole step, and the clients' effects.

    The effects are rounds × clients, and are zero for a client that sat out.
    """
    effects = []
    for game in games:
        losses = game.scores["loss"]
        left_out = game.coalitions[HALF_STEP] & ~game.coalitions[FIRST_LEFT_OUT:]
        effects.append((losses[:, FIRST_LEFT_OUT:] - losses[:, [HALF_STEP]]) @ left_out)
    before = np.concatenate([game.scores["loss"][:, BEFORE] for game in games])
    after_step = np.concatenate([game.scores["loss"][:, WHOLE_STEP] for game in games])
    return before, after_step, np.concatenate(effects)
