"""The back end that runs any model on any device, with PyTorch's own operators."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend, sum_correct_and_loss
from fedsweep.training.backends.operators.runner import ModuleRunner
from fedsweep.training.backends.operators.single import train_singly
from fedsweep.training.backends.operators.stacked import train_stacked
from fedsweep.training.hardware import Hardware, activations
from fedsweep.training.jobs import Job
from fedsweep.training.network import Network


class Operators(Backend):
    """The back end that trains and scores with PyTorch's own operators.

    Where the network allows it and the device has room, many models are stacked and computed in one
    batched pass, and ``stacked`` is true. Otherwise models are computed one at a time.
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
        self.stacked = hardware.lanes(network, 1) > 1 and network.stacks_on(data.device, self.dtype)

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        """Run each job (one client's local training) and return the models, (jobs, parameters)."""
        if not self.stacked:
            return train_singly(self.runner, jobs, algorithm)
        max_lanes = self.hardware.lanes(self.network, algorithm.batch_size)
        return train_stacked(self.network, self.data, jobs, algorithm, self.dtype, max_lanes)

    def outputs(self, models: Tensor) -> Tensor:
        """Return the models' outputs on the test set, (models, examples, classes)."""
        if not self.stacked:
            return torch.stack([self.runner.test_outputs(model) for model in models])
        return torch.cat(list(self._outputs_by_batch(models)), 1)

    def score(self, models: Tensor) -> Tensor:
        """Return each model's test accuracy and mean cross-entropy, (models, 2), on the device."""
        if not self.stacked:
            by_model = (self.runner.test_outputs(model)[None] for model in models)
            sums = [sum_correct_and_loss(outputs, self.data.y_test) for outputs in by_model]
            return torch.cat(sums) / len(self.data.y_test)
        totals = torch.zeros(len(models), 2, dtype=torch.float64, device=models.device)
        start = 0
        for outputs in self._outputs_by_batch(models):
            end = start + outputs.shape[1]
            totals += sum_correct_and_loss(outputs, self.data.y_test[start:end])
            start = end
        return totals / len(self.data.y_test)

    @cached_property
    def runner(self) -> ModuleRunner:
        """The module into which models that are not stacked are loaded, one at a time."""
        return ModuleRunner(self.network, self.data, self.hardware, self.dtype)

    @torch.no_grad()
    def _outputs_by_batch(self, models: Tensor) -> Iterator[Tensor]:
        """Yield stacked models' outputs, (models, batch, classes), for each test batch."""
        network = self.network
        models_per_stack, batch_size = self.hardware.scoring_chunk(network, len(models))
        batches = self.data.x_test.split(batch_size)
        # Each stack is a fresh copy, so that rounding cannot depend on where it lay in memory.
        stacks = [
            network.split(stack.to(self.dtype, copy=True))
            for stack in models.split(models_per_stack)
        ]
        for batch in batches:
            yield network.shared_logits(stacks, batch.to(self.dtype)).float()
