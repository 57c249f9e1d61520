"""Clients' training in a plain PyTorch loop, which the benchmarks and the tests compare with."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.jobs import PADDING, Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network


def train_plainly(
    network: Network,
    data: ResidentData,
    jobs: Sequence[Job],
    algorithm: Algorithm,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Run each job (one client's local training) in turn, and return the trained models.

    The result has shape (jobs, parameters). ``dtype`` is the type of the activations.
    """
    device = data.device
    objective = Loss.of(data, algorithm)
    trained = []
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        module = network.module().to(device)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        batch_norms = _batch_norms_in_training(module)
        for job in jobs:
            torch.manual_seed(job.seed)  # For dropout.
            network.load(module, job.start)
            optimizer = _new_optimizer(parameters, algorithm)
            for examples, labels in _batches(data, job, algorithm.batch_size):
                # BatchNorm has no statistics for one example, so that step uses the running ones.
                # Other layers must stay in training mode, without which cuDNN's RNNs cannot learn.
                for batch_norm in batch_norms:
                    batch_norm.train(len(labels) > 1)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = _mean_loss(objective, module(examples), labels)
                if algorithm.proximal_mu:
                    drift = _flatten(parameters) - job.start[: network.trainable]
                    loss = loss + algorithm.proximal_mu / 2 * drift.square().sum()
                if job.correction is not None:
                    # The gradient of this term is the correction itself.
                    loss = loss + _flatten(parameters) @ job.correction[: network.trainable]
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            trained.append(network.flatten(module))
    return torch.stack(trained)


def _batch_norms_in_training(module: nn.Module) -> list[nn.Module]:
    """Return the module's batch normalisation layers that are in training mode."""
    return [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
    ]


def _batches(data: ResidentData, job: Job, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the examples and labels of each of a job's training steps, on the device."""
    host_rows, host_labels, host_keys = job.batches(batch_size)
    rows = torch.from_numpy(host_rows).to(data.device).long()
    labels = torch.from_numpy(host_labels).to(data.device).long()
    keys = torch.from_numpy(host_keys).to(data.device).long()
    sizes = (host_labels != PADDING).sum(1)
    for step, size in enumerate(sizes):
        examples = data.batch(rows[step : step + 1, :size], keys[step : step + 1])[0]
        yield examples, labels[step, :size]


def _mean_loss(objective: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return a batch's mean loss, from outputs (examples, classes) and labels (examples,)."""
    if objective.table is None:
        return functional.cross_entropy(outputs, labels)
    return -objective.negated(outputs, labels).mean()


def _flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Return the parameters as one vector, through which gradients flow."""
    return torch.cat([parameter.flatten() for parameter in parameters])


def _new_optimizer(parameters: list[nn.Parameter], algorithm: Algorithm) -> torch.optim.Optimizer:
    """Return a fresh SGD, Adam or AdamW optimiser with the algorithm's settings."""
    decay = algorithm.weight_decay
    if algorithm.optimizer == "sgd":
        return torch.optim.SGD(parameters, algorithm.lr, algorithm.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if algorithm.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, algorithm.lr, weight_decay=decay)
