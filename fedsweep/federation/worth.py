"""What coalitions are worth in one round: the scores of the models that a rule makes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COALITIONS_AT_ONCE = 64


@dataclass
class Worth:
    """Scores coalitions, reusing what is known: the empty one, the grand one, a picked client."""

    aggregate: Callable[[np.ndarray], Any]
    score: Callable[[Tensor], Tensor]
    empty: Tensor
    grand: Tensor | None
    singles: Tensor | None = None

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
