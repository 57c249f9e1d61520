"""Train models one at a time in an ordinary ``nn.Module``.

This is the path for models that cannot be stacked into one batched computation, or gain nothing by
it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsweep.errors import InputError
from fedsweep.seeds import seeded
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.operators.runner import ModuleRunner
from fedsweep.training.hardware import MIN_STEPS_FOR_GRAPH, captured
from fedsweep.training.jobs import PADDING, Job
from fedsweep.training.losses import Loss


def train_singly(runner: ModuleRunner, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
    """Run each job (one client's local training) in turn, and return the models (jobs, weights)."""
    network = runner.network
    device = runner.data.device
    trainer = _Trainer(runner, algorithm, jobs)
    steps = sum(job.steps(algorithm.batch_size) for job in jobs)
    if _replays_graphs(device) and network.capturable and steps >= MIN_STEPS_FOR_GRAPH:
        trainer.capture_step(jobs[0])
    trained = torch.empty(len(jobs), network.size, device=device)
    for model, job in zip(trained, jobs, strict=True):
        trainer.train(job)
        model.copy_(network.flatten(runner.module))
    trainer.optimizer.zero_grad()  # The gradients are as large as the model.
    if not network.still_fixed(runner.module):
        raise InputError(
            "the model changed a frozen parameter, or a buffer of a frozen layer, which it did not "
            "do in its first step. All clients share the frozen layers, which must stay as they are"
        )
    return trained


def _replays_graphs(device: torch.device) -> bool:
    """Return whether a training step can be captured as a graph on this device."""
    return device.type == "cuda"


class _Trainer:
    """Trains one job after another with the same optimiser.

    Whatever differs between jobs or steps is copied into tensors that stay in place, so that a GPU
    can replay a step as one CUDA graph.
    """

    def __init__(self, runner: ModuleRunner, algorithm: Algorithm, jobs: Sequence[Job]) -> None:
        """Prepare to train these jobs by ``algorithm``, in the runner's module."""
        self.runner = runner
        self.algorithm = algorithm
        device = runner.data.device
        module = runner.module.train()
        self.objective = Loss.of(runner.data, algorithm)
        self.parameters = [weight for weight in module.parameters() if weight.requires_grad]
        self.batch_norms = [
            layer
            for layer in module.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        ]
        self.optimizer = _new_optimizer(self.parameters, algorithm, device)
        count = runner.network.trainable
        self.anchor = torch.zeros(count, device=device) if algorithm.proximal_mu else None
        """The job's starting weights, towards which FedProx pulls."""
        has_corrections = any(job.correction is not None for job in jobs)
        self.correction = torch.zeros(count, device=device) if has_corrections else None
        self.full_step: Callable[[Tensor, Tensor, Tensor], None] = self.step
        """Takes a step on a batch of the full size."""

    def capture_step(self, job: Job) -> None:
        """Capture a step on a full batch as a CUDA graph, after warming up on the job's model."""
        self.runner.load(job.start, training=True)
        size = self.algorithm.batch_size
        batch = torch.zeros(2 * size + 1, dtype=torch.long, device=job.start.device).split(size)
        rows, labels, key = batch[0], batch[1], batch[2]
        replay = captured(lambda: self.step(rows, labels, key), self.optimizer.zero_grad)

        def copy_and_replay(*inputs: Tensor) -> None:
            for target, source in zip((rows, labels, key), inputs, strict=True):
                target.copy_(source)
            replay()

        self.full_step = copy_and_replay

    def train(self, job: Job) -> None:
        """Load the job's starting model into the module, and train it on the job's batches."""
        device = job.start.device
        self._begin(job)
        host_rows, host_labels, host_keys = job.batches(self.algorithm.batch_size)
        rows, labels, keys = (
            torch.from_numpy(array).to(device).long()
            for array in (host_rows, host_labels, host_keys)
        )
        with seeded(job.seed, device):  # For dropout, and whatever else the model draws.
            for step, size in enumerate((host_labels != PADDING).sum(axis=1).tolist()):
                take_step = self.full_step if size == self.algorithm.batch_size else self.step
                take_step(rows[step, :size], labels[step, :size], keys[step : step + 1])

    def _begin(self, job: Job) -> None:
        """Load the job's model, its anchor and its correction, and reset the optimiser."""
        self.runner.load(job.start, training=True)
        count = self.runner.network.trainable
        if self.anchor is not None:
            self.anchor.copy_(job.start[:count])
        if self.correction is not None:
            self.correction[:] = 0 if job.correction is None else job.correction[:count]
        for state in self.optimizer.state.values():
            for tensor in filter(torch.is_tensor, state.values()):
                tensor.zero_()

    def step(self, rows: Tensor, labels: Tensor, key: Tensor) -> None:
        """Take one optimiser step on these training rows. ``key`` (1,) decides any augmentation."""
        # BatchNorm has no statistics for one example, so that step uses the running ones. Other
        # layers must stay in training mode, without which cuDNN's RNNs cannot learn.
        for batch_norm in self.batch_norms:
            batch_norm.training = len(labels) > 1
        outputs = self.runner.training_outputs(rows, key).float()
        if self.objective.table is None:
            loss = functional.cross_entropy(outputs, labels)
        else:
            loss = -self.objective.negated(outputs, labels).mean()
        if self.anchor is not None:
            drift = _flatten(self.parameters) - self.anchor
            loss = loss + self.algorithm.proximal_mu / 2 * drift.square().sum()
        if self.correction is not None:
            # The gradient of this term is the correction itself.
            loss = loss + _flatten(self.parameters) @ self.correction
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def _flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Return the parameters as one vector, through which gradients flow."""
    return torch.cat([parameter.flatten() for parameter in parameters])


def _new_optimizer(
    parameters: list[nn.Parameter], algorithm: Algorithm, device: torch.device
) -> torch.optim.Optimizer:
    """Return an SGD, Adam or AdamW optimiser with the algorithm's settings."""
    decay = algorithm.weight_decay
    if algorithm.optimizer == "sgd":
        return torch.optim.SGD(parameters, algorithm.lr, algorithm.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if algorithm.optimizer == "adamw" else torch.optim.Adam
    on_gpu = device.type == "cuda"
    fused = on_gpu or device.type == "cpu"
    return adam(parameters, algorithm.lr, weight_decay=decay, fused=fused, capturable=on_gpu)
