"""Local training of one plain ``nn.Module`` at a time, for models that cannot be stacked."""

import torch
from torch import Tensor
from torch.nn import functional

from fedsweep.data.resident import ResidentData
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
            optimizer = (
                torch.optim.Adam(parameters, training.lr)
                if training.optimizer == "adam"
                else torch.optim.SGD(parameters, training.lr, training.momentum or 0.0)
            )
            plan = job.batches(training.batch_size)
            rows, labels, keys = (torch.from_numpy(array).to(device).long() for array in plan)
            for step, count in enumerate((plan[1] != PADDING).sum(1)):
                # BatchNorm has no statistics for one example, so that step uses the running ones.
                module.train(bool(count > 1) or not norms)
                examples = data.batch(rows[step : step + 1, :count], keys[step : step + 1])[0]
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = functional.cross_entropy(module(examples), labels[step, :count])
                if proximal_mu:
                    drift = torch.cat([p.flatten() for p in parameters])
                    drift = drift - job.start[: network.trainable]
                    loss = loss + proximal_mu / 2 * drift.square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            trained.append(network.flatten(module))
    return torch.stack(trained)
