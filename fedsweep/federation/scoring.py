"""Test accuracy and loss of many models, on inputs that they share."""

import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.federation.hardware import Hardware
from fedsweep.federation.network import Network


@torch.no_grad()
def score(
    network: Network, data: ResidentData, models: Tensor, dtype: torch.dtype, hardware: Hardware
) -> Tensor:
    """Accuracy and mean cross-entropy (models × 2) of flat models, left on the device."""
    together, examples = hardware.scoring_chunk(network, len(models))
    # A fresh copy, so that rounding cannot depend on where the models lay in memory.
    stacks = [network.split(stack.to(dtype, copy=True)) for stack in models.split(together)]
    totals = torch.zeros(len(models), 2, dtype=torch.float64, device=models.device)
    for x, y in zip(data.x_test.split(examples), data.y_test.split(examples), strict=True):
        logits = network.shared_logits(stacks, x.to(dtype)).float()
        likelihood = logits.log_softmax(2).gather(2, y.expand(len(models), -1)[..., None])
        totals[:, 0] += (logits.argmax(2) == y).sum(1)
        totals[:, 1] -= likelihood.sum((1, 2), dtype=torch.float64)
    return totals / len(data.y_test)
