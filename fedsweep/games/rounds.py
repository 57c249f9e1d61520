"""A round's game holds the scores of the model that each coalition of clients would have made."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.direction import AFTER, DIRECTION
from fedsweep.games.estimators import sample

Evaluate = Callable[[np.ndarray], np.ndarray]
"""Maps coalitions (C × players, boolean) to their scores (C × metrics)."""


@dataclass(frozen=True)
class RoundGame:
    """The coalitions that were scored in one round of training, and their scores.

    Checkpoints hold this class. Stored results are read back as a ``Game``.

    ``coalitions`` has a column for each entry of ``participants``, which are client numbers in
    rising order. An ``exact`` game lists every coalition in bit-mask order; a sampled one lists
    them as its estimator drew them. ``utilities`` holds their scores, a column for each metric.
    ``rule`` built their models, and ``outcome`` is the global model's scores after the round.
    """

    participants: tuple[int, ...]
    coalitions: np.ndarray
    utilities: np.ndarray
    method: str
    rule: str
    outcome: tuple[float, ...]


def why_clients_look_alike(coalitions: np.ndarray, losses: np.ndarray, method: str) -> str | None:
    """Return a phrase that says why a round's losses cannot tell the clients apart, or None.

    Such a round would pay all clients alike. Either only the coalition of all clients changes the
    model, as with a privacy accountant, or every coalition gives the same model, as under secure
    aggregation. ``coalitions`` is a boolean matrix (coalitions × clients), and ``losses`` has the
    loss of each coalition's model. ``method`` is what chose the coalitions. A round with one
    client, or in which the loss hardly changed, also gives None.
    """
    if method == DIRECTION:  # Its games also hold the strategy's own model, which is no coalition.
        coalitions = np.delete(coalitions, AFTER, axis=0)
        losses = np.delete(losses, AFTER)
    sizes = coalitions.sum(axis=1)
    before = losses[sizes.argmin()]
    after = losses[sizes.argmax()]
    if sizes.max() < 2 or not abs(after - before) > 1e-5 * abs(before):
        return None
    if (losses[sizes < sizes.max()] == before).all():
        return (
            "the strategy makes a model only of all the clients together, as it does with a "
            "privacy accountant. Neutral valuation builds the coalitions' models by FedAvg "
            "instead, but no privacy budget covers its scores"
        )
    if np.ptp(losses[sizes > 0]) <= 1e-4 * abs(after - before):
        return (
            "every client's reply gives the same model, as under secure aggregation (SecAgg+), "
            "where the server sees no single update. Only a federation without it can be valued"
        )
    return None


def play(
    evaluate: Evaluate, players: int, method: str, budget: int, seed: int, guide: int = 0
) -> tuple[np.ndarray, np.ndarray, str]:
    """Score every coalition of a round's clients, or a sample if there are more than ``budget``.

    ``evaluate`` maps a boolean matrix (coalitions × players) to scores (coalitions × metrics).
    ``method`` names the Shapley estimator that draws the sample. One that looks at the scores as it
    draws sees the metric in column ``guide``.

    Returns the coalitions, their scores, and the method really used, which is ``exact`` if all were
    scored. Scores that are not finite are passed on, for the caller to see that the run has
    diverged.
    """
    if 2**players <= budget:
        return all_coalitions(players), evaluate(all_coalitions(players)), "exact"

    scores_by_coalition: dict[bytes, np.ndarray] = {}

    def guiding_utility(coalitions: np.ndarray) -> np.ndarray:
        """Evaluate the coalitions, keep all their scores, and return the guiding metric's."""
        utilities = evaluate(coalitions)
        scores_by_coalition.update(zip(map(np.ndarray.tobytes, coalitions), utilities, strict=True))
        return utilities[:, guide]

    coalitions, _, method = sample(guiding_utility, players, budget, seed, method)
    scores = np.array([scores_by_coalition[coalition.tobytes()] for coalition in coalitions])
    return coalitions, scores, method
