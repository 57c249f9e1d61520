"""The back end that runs any model on any device, with PyTorch's own operators."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend, sum_correct_and_loss
from fedsweep.training.backends.operators.single import outputs_singly, train_singly
from fedsweep.training.backends.operators.stacked import train_stacked
from fedsweep.training.hardware import Hardware, activations
from fedsweep.training.jobs import Job
from fedsweep.training.network import Network


class Operators(Backend):
    """The back end that trains and scores with PyTorch's own operators.

    Where the network allows it, many models are stacked and computed in one batched pass, and
    ``stacked`` is true. Otherwise models are computed one at a time.
    """

    name = "plain"
    title = "plain PyTorch operators"

    def __init__(
        self, network: Network, data: ResidentData, hardware: Hardware, precision: str = "float32"
    ) -> None:
        """Set up the training and scoring of ``network`` on ``data`` with PyTorch's operators.

        ``precision`` is ``float32``, ``tf32`` or ``bf16``, and decides the activations' type. This
        also finds out whether several models can be computed in one batched pass on the device.
        """
        super().__init__(network, data, hardware)
        self.dtype = activations(precision)
        self.stacked = network.stacks_on(data.device, self.dtype)

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        """Run each job (one client's local training) and return the models, (jobs, parameters)."""
        if not self.stacked:
            return train_singly(self.network, self.data, jobs, algorithm, self.dtype)
        max_lanes = self.hardware.lanes(self.network, algorithm.batch_size)
        return train_stacked(self.network, self.data, jobs, algorithm, self.dtype, max_lanes)

    def outputs(self, models: Tensor) -> Tensor:
        """Return the models' outputs on the test set, (models, examples, classes)."""
        return torch.cat(list(self._outputs_by_batch(models)), 1)

    def score(self, models: Tensor) -> Tensor:
        """Return each model's test accuracy and mean cross-entropy, (models, 2), on the device."""
        totals = torch.zeros(len(models), 2, dtype=torch.float64, device=models.device)
        start = 0
        for outputs in self._outputs_by_batch(models):
            end = start + outputs.shape[1]
            totals += sum_correct_and_loss(outputs, self.data.y_test[start:end])
            start = end
        return totals / len(self.data.y_test)

    @cached_property
    def _module(self) -> nn.Module:
        """A module in evaluation mode, into which models that cannot be stacked are loaded."""
        with torch.random.fork_rng(devices=[]):
            return self.network.module().to(self.data.device).eval()

    @torch.no_grad()
    def _outputs_by_batch(self, models: Tensor) -> Iterator[Tensor]:
        """Yield all models' outputs, (models, batch, classes), for each batch of the test set."""
        network = self.network
        models_per_stack, batch_size = self.hardware.scoring_chunk(network, len(models))
        batches = self.data.x_test.split(batch_size)
        if not self.stacked:
            yield from outputs_singly(network, self._module, models, batches, self.dtype)
            return
        # Each stack is a fresh copy, so that rounding cannot depend on where it lay in memory.
        stacks = [
            network.split(stack.to(self.dtype, copy=True))
            for stack in models.split(models_per_stack)
        ]
        for batch in batches:
            yield network.shared_logits(stacks, batch.to(self.dtype)).float()
