"""Builds the models that the direction rule compares, from the arrays in a Flower app's replies."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedsweep.errors import InputError
from fedsweep.games.direction import angles_between, angles_to_remember, find_replays, step_weights

Arrays = Mapping[str, np.ndarray]
"""A model's arrays by name, in the model's order. The legacy API's are named by position."""

_NAME_OF_STATISTICS = re.compile(r"(running|moving)_(mean|var)|num_batches_tracked")


class NotModels(InputError):
    """The clients' replies are not trained copies of the global model."""


def buffer_names(model: Arrays) -> set[str]:
    """Return the names of a model's arrays that are not trained, such as BatchNorm's statistics.

    Flower does not mark them. They are arrays of integers, those that PyTorch or Keras would name
    as statistics, and the last two of four or more equally long vectors in a row, where the last
    has no negative entry. That is how both store BatchNorm: scale, shift, mean and variance.
    """
    names = list(model)
    buffers = {
        name for name in names if model[name].dtype.kind != "f" or _NAME_OF_STATISTICS.search(name)
    }
    shapes = [*(model[name].shape for name in names), None]
    for last in range(3, len(names)):
        shape = shapes[last]
        ends_four_vectors = shapes[last - 3 : last] == [shape] * 3 and shapes[last + 1] != shape
        variance = model[names[last]]
        if ends_four_vectors and variance.ndim == 1 and (variance >= 0).all():
            buffers.update(names[last - 1 : last + 1])
            # PyTorch's count of batches follows, and is a float once a strategy has averaged it.
            if shapes[last + 1] == ():
                buffers.add(names[last + 1])
    return buffers


@dataclass(frozen=True)
class LastRound:
    """What the rule remembers of a round, so that it can recognise a replay in the next."""

    global_update: Arrays = field(default_factory=dict)
    angles: dict[int, float] = field(default_factory=dict)
    """By client number, the angle between the client's update and the global one."""


class RoundUpdates:
    """How each client of one round moved the global model's parameters."""

    def __init__(
        self,
        model: Arrays,
        replies: Mapping[int, Arrays],
        sizes: Sequence[float],
        last_round: LastRound,
    ) -> None:
        """Subtract the global ``model`` from the trained ones, which are keyed by client number.

        ``sizes`` are the clients' numbers of examples. ``NotModels`` is raised unless every reply
        has the global model's arrays.
        """
        _check_replies(model, list(replies.values()))
        self.model = model
        self.clients = list(replies)
        self.sizes = np.array(sizes, dtype=float)
        trained = list(replies.values())
        # A variance can be told from other vectors only once it has been trained.
        buffers = set.intersection(*map(buffer_names, trained or [model]))
        self.moves: dict[str, np.ndarray] = {}
        """For each array of parameters, the clients' updates (clients, entries)."""
        self.buffers: dict[str, np.ndarray] = {}
        """For each other array, the clients' mean."""
        self.products = np.zeros((len(trained), len(trained)))
        for name, array in model.items():
            stacked = np.array([reply[name] for reply in trained]).reshape(len(trained), array.size)
            if name not in buffers:
                self.moves[name] = stacked - array.ravel()
                in_double = self.moves[name].astype(float)
                self.products += in_double @ in_double.T
            elif self.sizes.any():
                self.buffers[name] = np.average(stacked, axis=0, weights=self.sizes)
        angles = self._angles_to(last_round.global_update)
        self.replays = find_replays(angles, self.clients, last_round.angles)

    def step_weights(self) -> np.ndarray:
        """Return the rule's models for this round, as weights (clients + 2, clients) on updates."""
        weights = step_weights(self.products, self.sizes, self.replays)
        # Under secure aggregation every reply holds the mean of all. Nobody can be left out of
        # that, so all the models are the same, which is how a payout knows to refuse the round.
        if len(self.clients) > 1 and np.allclose(self.products, self.products[0, 0], 1e-9, 0):
            weights[:] = weights[0]
        return weights

    def stepped(self, weights: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the arrays of the global model plus the updates times ``weights``, by name.

        Buffers are the clients' mean, since those from before the round would not fit the step.
        """
        for name, array in self.model.items():
            if name in self.moves:
                entries = array.ravel() + weights @ self.moves[name]
            else:
                entries = self.buffers.get(name, array)
            if array.dtype.kind != "f" and name in self.buffers:
                entries = entries.round()
            yield name, entries.astype(array.dtype).reshape(array.shape)

    def remember(self, new_model: Arrays) -> LastRound:
        """Return what the next round must know, given the model that the strategy made."""
        if not has_same_arrays(new_model, self.model):
            return LastRound()
        update = {name: (new_model[name] - self.model[name]).ravel() for name in self.moves}
        angles = angles_to_remember(self._angles_to(update), self.clients, self.replays)
        return LastRound(update, angles)

    def _angles_to(self, global_update: Arrays) -> np.ndarray:
        """Return the angle between each client's update and a global one, or NaN without one."""
        products = np.zeros(len(self.clients))
        squared_length = 0.0
        for name, moves in self.moves.items():
            if name in global_update and global_update[name].size == moves.shape[1]:
                entries = global_update[name].astype(float)
                products += moves @ entries
                squared_length += entries @ entries
        return angles_between(products, np.diag(self.products), squared_length)


def is_finite(model: Arrays) -> bool:
    """Return whether none of a model's floating-point arrays holds NaN or infinity."""
    return all(np.isfinite(array).all() for array in model.values() if array.dtype.kind == "f")


def has_same_arrays(one: Arrays, other: Arrays) -> bool:
    """Return whether two models' arrays have the same names and shapes."""
    return one.keys() == other.keys() and all(one[name].shape == other[name].shape for name in one)


def _check_replies(model: Arrays, replies: list[Arrays]) -> None:
    """Raise ``NotModels`` unless the model has weights, and each reply has the same arrays."""
    kinds = {array.dtype.kind for array in model.values()}
    if "f" not in kinds or not kinds <= set("fiub"):
        raise NotModels("the global model is not made of arrays of floating-point weights")
    if not all(has_same_arrays(reply, model) for reply in replies):
        raise NotModels("a reply's arrays differ from the global model's in their names or shapes")
