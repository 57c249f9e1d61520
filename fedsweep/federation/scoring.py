"""Computes the utilities of a round's coalitions: the test scores of their aggregated models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsweep.federation.settings import RunSpec
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import play
from fedsweep.training.backends.base import Backend


def score_models(backend: Backend, spec: RunSpec, models: Tensor) -> Tensor:
    """Score flat ``models`` (models, weights) on the test set, and return (models, metrics).

    ``backend`` runs the models. The run's settings ``spec`` name the metrics, which are accuracy
    and loss by default.
    """
    if spec.scoring is None:  # Accuracy and loss alone need no outputs kept.
        return backend.score(models)
    return backend.named_scores(models, **vars(spec.scoring))


@dataclass
class CoalitionScorer:
    """Scores the coalitions of one round, reusing the scores that are already known.

    ``aggregate`` builds the models of a matrix of coalitions, and ``score`` scores models.
    ``empty`` and ``grand`` are the scores (1, metrics) of the empty and the grand coalition, the
    latter if known. ``singles`` caches each client's own scores, for rules that only pick a client.
    ``models_at_once`` are built before they are scored.
    """

    aggregate: Callable[[np.ndarray], Any]
    score: Callable[[Tensor], Tensor]
    empty: Tensor
    grand: Tensor | None
    models_at_once: int
    singles: Tensor | None = None

    def game(self, spec: RunSpec, number: int, players: int) -> tuple[np.ndarray, Tensor, str]:
        """Choose subsets of a round's clients, and score each subset's aggregated model.

        Round ``number`` had ``players`` clients. The run's settings ``spec`` say whether to take
        all subsets, a sample within a budget, or none. Return a boolean matrix (coalitions,
        clients), the test scores (coalitions, metrics), and the name of the method that chose them:
        ``exact``, ``none``, or an estimator such as ``regression``.
        """
        if spec.valuation.method == "none":
            return np.empty((0, players), dtype=bool), self.empty[:0], "none"
        if spec.valuation.budget is None:
            return all_coalitions(players), self(all_coalitions(players)), "exact"
        coalitions, utilities, method = play(
            lambda members: self(members).cpu().numpy(),
            players,
            spec.valuation.method,
            spec.valuation.budget,
            spec.seed_for("coalitions", spec.batch_seed(number, -1)),
            spec.metrics.index(spec.valuation.guide or spec.metrics[0]),
        )
        return coalitions, torch.from_numpy(utilities), method

    def __call__(self, members: np.ndarray) -> Tensor:
        """Return the test scores (coalitions, metrics) of each coalition's aggregated model.

        ``members`` is a boolean matrix (coalitions, clients) that marks who is in each. Scores that
        are already known, for no clients or for all, are reused.
        """
        sizes = members.sum(1).tolist()
        known_by_size = {0: self.empty}
        if self.grand is not None:
            known_by_size.setdefault(members.shape[1], self.grand)
        new = members[[size not in known_by_size for size in sizes]]
        scores = [
            self._aggregate_and_score(new[start : start + self.models_at_once])
            for start in range(0, len(new), self.models_at_once)
        ]
        # The new scores are followed by the known ones, and then all are put in the given order.
        known_rows = {size: len(new) + i for i, size in enumerate(known_by_size)}
        new_rows = iter(range(len(new)))
        rows = [known_rows[size] if size in known_rows else next(new_rows) for size in sizes]
        index = torch.from_numpy(np.array(rows, int)).to(self.empty.device, non_blocking=True)
        return torch.cat([*scores, *known_by_size.values()]).index_select(0, index)

    def _aggregate_and_score(self, members: np.ndarray) -> Tensor:
        """Aggregate each coalition's client models, and return test scores (coalitions, metrics).

        ``members`` is a boolean matrix (coalitions, clients), in which no coalition is empty. If
        the strategy only picks one client's model, as Krum does, each client is scored just once.
        """
        result = self.aggregate(members)
        if result.picks is None:
            return self.score(result.models)
        if self.singles is None:
            self.singles = self.score(result.models)
        return self.singles.index_select(0, result.picks)
