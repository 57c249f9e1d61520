"""Local training of one plain ``nn.Module`` at a time, for models that cannot be stacked."""

import torch
from torch import Tensor
from torch.nn import functional

from fedsweep.data.resident import ResidentData
from fedsweep.federation.losses import Loss
from fedsweep.federation.network import Network
from fedsweep.federation.schedule import PADDING, Job
from fedsweep.federation.settings import Training


def train_singly(
    network: Network,
    data: ResidentData,
    jobs: list[Job],
    training: Training,
    proximal_mu: float,
    dtype: torch.dtype,
    objective: Loss | None = None,
) -> Tensor:
    """Each job's model after local training with a fresh optimiser, as (jobs, P)."""
    trained, device = [], data.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        module = network.module().to(device)
        parameters = [p for p in module.parameters() if p.requires_grad]
        norms = any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in module.modules())
        for job in jobs:
            torch.manual_seed(job.seed)  # For dropout.
            network.load(module, job.start)
            optimizer = _optimizer(parameters, training)
            plan = job.batches(training.batch_size)
            rows, labels, keys = (torch.from_numpy(array).to(device).long() for array in plan)
            for step, count in enumerate((plan[1] != PADDING).sum(1)):
                # BatchNorm has no statistics for one example, so that step uses the running ones.
                module.train(bool(count > 1) or not norms)
                examples = data.batch(rows[step : step + 1, :count], keys[step : step + 1])[0]
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    if objective is None or objective.table is None:
                        loss = functional.cross_entropy(module(examples), labels[step, :count])
                    else:
                        loss = -objective.negated(module(examples), labels[step, :count]).mean()
                if proximal_mu:
                    drift = torch.cat([p.flatten() for p in parameters])
                    drift = drift - job.start[: network.trainable]
                    loss = loss + proximal_mu / 2 * drift.square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            trained.append(network.flatten(module))
    return torch.stack(trained)


def _optimizer(parameters: list[torch.nn.Parameter], training: Training) -> torch.optim.Optimizer:
    decay = training.weight_decay or 0.0
    if training.optimizer == "sgd":
        return torch.optim.SGD(parameters, training.lr, training.momentum or 0, weight_decay=decay)
    adam = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, training.lr, weight_decay=decay)
