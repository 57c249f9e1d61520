"""Builds and scores the models that the direction rule compares in one simulated round."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.federation.strategies import Updates
from fedsweep.games.direction import angles_between, angles_to_remember, find_replays, step_weights


class DirectionScorer:
    """Scores the direction rule's steps for the updates of one round's clients."""

    def __init__(
        self,
        updates: Updates,
        clients: Sequence[int],
        last_update: Tensor | None,
        previous_angles: dict[int, float],
    ) -> None:
        """Work out how each client moved the parameters, and who only replayed the last update.

        Args:
            updates: The global model, and the clients' trained models.
            clients: The clients' numbers.
            last_update: How the previous round changed the global parameters, if there was one.
            previous_angles: What ``angles_to_remember`` returned in that round.
        """
        self.updates = updates
        self.clients = clients
        by_block = [moves @ moves.T for _, moves in updates.moves_by_block()]
        self.products = torch.stack(by_block).sum(0).cpu().numpy()
        self.replays = np.zeros(len(clients), dtype=bool)
        if last_update is not None:
            self.replays = find_replays(self._angles_to(last_update), clients, previous_angles)

    def _angles_to(self, global_update: Tensor) -> np.ndarray:
        """Return the angle in radians between each client's update and a global update."""
        other = global_update.double()
        by_block = [moves @ other[block] for block, moves in self.updates.moves_by_block()]
        products = torch.stack(by_block).sum(0).cpu().numpy()
        return angles_between(products, np.diag(self.products), float(other @ other))

    def angles_to_remember(self, global_update: Tensor) -> dict[int, float]:
        """Return, by client number, the angles to the global update that this round has made."""
        return angles_to_remember(self._angles_to(global_update), self.clients, self.replays)

    def scores(self, score: Callable[[Tensor], Tensor], models_at_once: int) -> Tensor:
        """Return the test scores (clients + 2, metrics) of the rule's steps.

        ``score`` maps flat models (models, weights) to their scores, ``models_at_once`` at a time.
        """
        weights = step_weights(self.products, self.updates.sizes, self.replays)
        # Leaving out a client that did not train changes nothing. Scoring equal models once keeps
        # its effect at exactly zero, even where rounding depends on a model's place in a batch.
        distinct, positions = np.unique(weights, axis=0, return_inverse=True)
        start = self._starting_model()
        scores = []
        for rows in self.updates.send(distinct).split(models_at_once):
            models = start.repeat(len(rows), 1)
            for block, moves in self.updates.moves_by_block():
                models[:, block] += (rows @ moves).to(models.dtype)
            scores.append(score(models))
        return torch.cat(scores).index_select(0, self.updates.send(positions))

    def _starting_model(self) -> Tensor:
        """Return the global model, with the clients' mean buffers in place of its own."""
        # BatchNorm's statistics from before the round would not fit the weights after a step.
        updates = self.updates
        model = updates.model.clone()
        if len(updates.sizes):
            weights = updates.send(updates.sizes / updates.sizes.sum())
            model[updates.trainable :] = weights @ updates.clients[:, updates.trainable :].double()
        return model
