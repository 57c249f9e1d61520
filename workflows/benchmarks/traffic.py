"""What a GPU's training step reads and writes, counted on the meta device, which needs no card."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Client
from fedsweep.data.resident import ResidentData
from fedsweep.federation.network import Network
from fedsweep.federation.schedule import Job
from fedsweep.federation.settings import Training
from fedsweep.federation.stacked import train_stacked

_LANES = 64
_NO_WORK = {"empty", "empty_like", "new_empty", "detach", "_unsafe_view"}
_OVERWRITE = {"copy_", "zero_", "new_zeros"}
_LOOK_UP = {"index", "index_select", "gather"}


@dataclass(frozen=True)
class Traffic:
    kernels_per_step: int
    bytes_per_example: float


class Counter(TorchDispatchMode):
    """Every operator reads its arguments and writes its results once, and no cache helps."""

    kernels = moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.is_view or name in _NO_WORK:
            return result
        read, written = _tensors(args), _tensors(result)
        if name in _OVERWRITE:
            del read[0]
        elif name in _LOOK_UP:
            read[0] = written[0]  # It reads only what it picks.
            if len(read) > 2:  # CUDA first writes each of several indices out at the result's size.
                read[1:] = 2 * (len(read) - 1) * [torch.empty_like(written[0], dtype=torch.long)]
        self.kernels += 1
        self.moved += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in read + written)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def step_traffic(network: Network, dataset: Dataset, augment: bool, training: Training) -> Traffic:
    """That of one step with full lanes: the difference between a job of two steps and of one."""
    data, counts = ResidentData(dataset, torch.device("meta"), augment), []
    client = Client(*np.zeros((2, training.batch_size), int))
    for steps in (1, 2):
        jobs = [Job(torch.empty(network.size, device="meta"), client, steps, 0)] * _LANES
        with Counter() as counter:
            train_stacked(network, data, jobs, training, 0.0, torch.float32, _LANES)
        counts.append((counter.kernels, counter.moved))
    kernels, moved = np.diff(counts, axis=0)[0].tolist()
    return Traffic(kernels, moved / (_LANES * training.batch_size))
