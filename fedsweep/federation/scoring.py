"""Test outputs and scores of many models, on inputs that they share."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.federation.hardware import Hardware
from fedsweep.federation.network import Network
from fedsweep.federation.settings import Scoring

_OUTPUTS_AT_ONCE = 2**22


@torch.no_grad()
def outputs(
    network: Network, data: ResidentData, models: Tensor, dtype: torch.dtype, hardware: Hardware
) -> Iterator[Tensor]:
    """Flat models' outputs (models × examples × classes), a part of the test set at a time."""
    together, examples = hardware.scoring_chunk(network, len(models))
    # A fresh copy, so that rounding cannot depend on where the models lay in memory.
    stacks = [network.split(stack.to(dtype, copy=True)) for stack in models.split(together)]
    for x in data.x_test.split(examples):
        yield network.shared_logits(stacks, x.to(dtype)).float()


def score(
    network: Network, data: ResidentData, models: Tensor, dtype: torch.dtype, hardware: Hardware
) -> Tensor:
    """Accuracy and mean cross-entropy (models × 2) of flat models, left on the device."""
    totals, done = torch.zeros(len(models), 2, dtype=torch.float64, device=models.device), 0
    for logits in outputs(network, data, models, dtype, hardware):
        y = data.y_test[done : (done := done + logits.shape[1])]
        likelihood = logits.log_softmax(2).gather(2, y.expand(len(models), -1)[..., None])
        totals[:, 0] += (logits.argmax(2) == y).sum(1)
        totals[:, 1] -= likelihood.sum((1, 2), dtype=torch.float64)
    return totals / len(data.y_test)


def named_scores(
    outputs_of: Callable[[Tensor], Tensor],
    models: Tensor,
    data: ResidentData,
    scoring: Scoring,
    rows: np.ndarray | None = None,
) -> Tensor:
    """Any metrics (models × metrics) on these test ``rows`` or all. The host computes them."""
    dataset, scores = data.dataset, []
    for part in models.split(max(1, _OUTPUTS_AT_ONCE // (len(dataset.y_test) * dataset.classes))):
        scores.append(dataset.scores(outputs_of(part).cpu().numpy(), **vars(scoring), rows=rows))
    return torch.from_numpy(np.concatenate(scores)).to(models.device)
