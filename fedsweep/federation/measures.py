"""Scores clients from their updates alone, by cosine similarity or by a user's own function."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsweep.errors import InputError, explain
from fedsweep.federation.strategies import Updates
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
def _measure_function(name: str) -> tuple[Callable[..., Any], set[str]]:
    """Return the function that scores clients' updates, and its parameters' names.

    ``name`` is ``cosine``, or the import path of a user's function.
    """
    function = cosine if name == "cosine" else pkgutil.resolve_name(name)
    return function, set(inspect.signature(function).parameters)


def measure_clients(
    name: str, updates: Updates, score: Callable[[Tensor], Tensor], metrics: Sequence[str]
) -> np.ndarray:
    """Return a contribution score for each client, computed from its update in one round.

    ``updates`` holds the global model and the clients' trained models. ``name`` chooses the scoring
    function: ``cosine`` for similarity to the mean update, or the import path of a user's function.
    That function is passed copies, so it cannot disturb the run.

    It may also try updates out. For that, ``score`` maps flat models (models, weights) to test
    scores (models, metrics), whose columns ``metrics`` names. If any update is not finite, all
    clients score 0.
    """
    count = updates.trainable
    before = updates.model
    model = before[:count].cpu().double().numpy()
    steps = updates.clients[:, :count].cpu().double().numpy() - model
    if not len(steps) or not np.isfinite(steps).all():  # Nobody took part, or the run diverges.
        return np.zeros(len(steps))

    def evaluate(moves: np.ndarray) -> dict[str, np.ndarray]:
        """Return the test scores, by metric, of the global model plus each row of ``moves``."""
        moves = np.atleast_2d(moves)
        models = before.repeat(len(moves), 1)
        models[:, :count] += torch.tensor(moves, dtype=before.dtype, device=before.device)
        return dict(zip(metrics, score(models).cpu().numpy().T, strict=True))

    function, parameters = _measure_function(name)
    offered = {"model": model, "round": updates.round, "evaluate": evaluate}
    keywords = {key: value for key, value in offered.items() if key in parameters}
    values = np.asarray(function(steps, updates.sizes.copy(), **keywords), dtype=float)
    if values.shape != (len(steps),) or not np.isfinite(values).all():
        raise InputError(
            f"the measure {name} must return a finite number for each of {len(steps)} clients, "
            f"not {values.tolist()!s:.80}"
        )
    return values


def check_measure(name: str, network: Network, clients: int, metrics: Sequence[str]) -> None:
    """Try a user's function for scoring clients' updates, so that a faulty one fails early.

    ``name`` is its import path. It is called before any training, on random updates of ``network``
    from this many ``clients``, with made-up test scores for ``metrics``. A failure raises
    ``InputError``.
    """
    models = torch.stack([network.initial(seed) for seed in range(clients + 1)])
    order = np.arange(clients)
    updates = Updates(models[0], models[1:], 10 + order, 1, order, network.trainable)

    def made_up_scores(stack: Tensor) -> Tensor:
        return stack[:, : len(metrics)].double().sigmoid()

    try:
        measure_clients(name, updates, made_up_scores, metrics)
    except InputError:
        raise
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"cannot use the measure {name}: {explain(error)}") from error
