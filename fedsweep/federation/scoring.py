"""What coalitions are worth in one round: the scores of the models that a rule makes of them."""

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

_COALITIONS_AT_ONCE = 64


def score(backend: Backend, spec: RunSpec, models: Tensor) -> Tensor:
    """Test scores (models × the run's metrics). Accuracy and loss alone need no outputs kept."""
    if spec.scoring is None:
        return backend.score(models)
    return backend.named_scores(models, **vars(spec.scoring))


@dataclass
class CoalitionScorer:
    """Scores coalitions, reusing what is known: the empty one, the grand one, a picked client."""

    aggregate: Callable[[np.ndarray], Any]
    score: Callable[[Tensor], Tensor]
    empty: Tensor
    grand: Tensor | None
    singles: Tensor | None = None

    def game(self, spec: RunSpec, number: int, players: int) -> tuple[np.ndarray, Tensor, str]:
        """The coalitions of the round of this number, their scores, and how they were chosen."""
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
        counts = members.sum(1).tolist()
        known = {0: self.empty}
        if self.grand is not None:
            known.setdefault(members.shape[1], self.grand)
        new = members[[count not in known for count in counts]]
        scores = [
            self._fresh(new[start : start + _COALITIONS_AT_ONCE])
            for start in range(0, len(new), _COALITIONS_AT_ONCE)
        ]
        fresh = iter(range(len(new)))
        source = [len(new) + bool(n) if n in known else next(fresh) for n in counts]
        index = torch.from_numpy(np.array(source, int)).to(self.empty.device, non_blocking=True)
        return torch.cat([*scores, *known.values()]).index_select(0, index)

    def _fresh(self, members: np.ndarray) -> Tensor:
        result = self.aggregate(members)
        if result.picks is None:
            return self.score(result.models)
        if self.singles is None:
            self.singles = self.score(result.models)
        return self.singles.index_select(0, result.picks)
