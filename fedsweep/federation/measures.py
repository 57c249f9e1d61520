"""Scores clients from their updates alone, by cosine similarity or by a user's own function."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsweep.errors import InputError
from fedsweep.federation.strategies import Updates
from fedsweep.guest_code import guest_code
from fedsweep.seeds import seeded
from fedsweep.training.network import Network


def cosine(updates: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the cosine similarity between each client's update and the mean update.

    ``updates`` has the shape (clients, parameters), and the mean is weighted by ``sizes``. An
    update of all zeros scores 0.
    """
    mean = sizes @ updates / sizes.sum()
    lengths = np.linalg.norm(updates, axis=1) * np.linalg.norm(mean)
    return updates @ mean / np.where(lengths > 0, lengths, np.inf)


@cache
def measure_function(name: str) -> tuple[Callable[..., Any], set[str]]:
    """Return the function that scores clients' updates, and its parameters' names.

    ``name`` is ``cosine``, or the import path of a user's function.
    """
    function = cosine if name == "cosine" else pkgutil.resolve_name(name)
    return function, set(inspect.signature(function).parameters)


class Measurement(NamedTuple):
    """A measure's score for each of a round's clients, and the state that it keeps for the next."""

    values: np.ndarray
    state: dict[Any, Any]


def measure_clients(
    name: str,
    updates: Updates,
    clients: Sequence[int],
    network: Network,
    score: Callable[[Tensor], Tensor],
    metrics: Sequence[str],
    state: dict[Any, Any],
    seed: int = 0,
) -> Measurement:
    """Return a contribution score for each client, computed from its update in one round.

    The measure is passed copies, so it cannot disturb the run. If any update is not finite, all
    clients score 0.

    Args:
        name: ``cosine``, or the import path of a user's function.
        updates: The global model and the clients' trained models.
        clients: The numbers of the clients that sent them.
        network: The models' architecture.
        score: Maps flat models (models, weights) to test scores (models, metrics).
        metrics: The names of those scores.
        state: What the measure kept in the previous round. It is not changed.
        seed: The seed of the global random generators while the measure runs.
    """
    count = updates.trainable
    before = updates.model
    model = before[:count].cpu().double().numpy()
    steps = np.subtract(updates.clients[:, :count].cpu().numpy(), model)
    if not len(steps) or not np.isfinite(steps).all():  # Nobody took part, or the run diverges.
        return Measurement(np.zeros(len(steps)), state)

    def evaluate(moves: np.ndarray) -> dict[str, np.ndarray]:
        """Return the test scores, by metric, of the global model plus each row of ``moves``."""
        moves = np.atleast_2d(moves)
        models = before.repeat(len(moves), 1)
        models[:, :count] += torch.tensor(moves, dtype=before.dtype, device=before.device)
        return dict(zip(metrics, score(models).cpu().numpy().T, strict=True))

    function, parameters = measure_function(name)
    # A round that fails is tried again, and must then find the state as it was.
    state = copy.deepcopy(state)
    offered = {
        "model": model,
        "round": updates.round,
        "evaluate": evaluate,
        "clients": np.array(clients),
        "layers": network.trainable_layers(),
        "state": state,
    }
    keywords = {key: value for key, value in offered.items() if key in parameters}
    with seeded(seed):
        values = np.asarray(function(steps, updates.sizes.copy(), **keywords), dtype=float)
    if values.shape != (len(steps),) or not np.isfinite(values).all():
        raise InputError(
            f"the measure {name} must return a finite number for each of {len(steps)} clients, "
            f"not {values.tolist()!s:.80}"
        )
    return Measurement(values, state)


def check_measure(name: str, network: Network, clients: int, metrics: Sequence[str]) -> None:
    """Try a user's function for scoring clients' updates, so that a faulty one fails early.

    ``name`` is its import path. It is called for two rounds before any training, on random updates
    of ``network`` from this many ``clients``, with made-up test scores for ``metrics``. A failure
    raises ``InputError``.
    """
    models = torch.stack([network.initial(seed) for seed in range(clients + 1)])
    order = np.arange(clients)

    def made_up_scores(stack: Tensor) -> Tensor:
        return stack[:, : len(metrics)].double().sigmoid()

    state: dict[Any, Any] = {}
    with guest_code(f"cannot use the measure {name}"):
        for number in (1, 2):
            updates = Updates(models[0], models[1:], 10 + order, number, order, network.trainable)
            _, state = measure_clients(
                name, updates, range(clients), network, made_up_scores, metrics, state
            )
