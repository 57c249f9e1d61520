"""A network on the CUDA kernels: their arguments, within the memory that a shard may use."""

import ctypes
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend, tally
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.cuda.source import BLOCKS_PER_MULTIPROCESSOR, describe
from fedsweep.training.backends.tracing import Layer
from fedsweep.training.hardware import Hardware
from fedsweep.training.jobs import Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network

_SCORED_TOGETHER = 32
"""The test examples that a block takes at a time: one tile of a dense layer."""
_MOST_BYTES = 2**30
"""The most that one launch takes for its draws, and again for its blocks' workspaces."""


class _Algorithm(ctypes.Structure):
    """As optimiser.cu declares it."""

    _fields_ = [(name, ctypes.c_int) for name in ("batch_size", "adam")] + [
        (name, ctypes.c_float) for name in ("lr", "momentum", "proximal_mu", "penalty", "shrinkage")
    ]


class CudaKernels(Backend):
    """A block of threads has one model at a time, so no result depends on what else is computed."""

    name, title = "cuda", "fused CUDA kernels"

    def __init__(
        self,
        network: Network,
        data: ResidentData,
        hardware: Hardware,
        layers: Sequence[Layer],
        card: Card,
    ) -> None:
        super().__init__(network, data, hardware)
        self.source = describe(network, layers, data, card.shared_bytes)
        self.blocks_at_once = card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        self._launch = card.load(self.source)
        self._moments = torch.stack([data.mean.flatten(), 1 / data.deviation.flatten()], 1)

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        self.check_jobs(jobs)
        models = self._padded(torch.stack([job.start for job in jobs]))
        anchors, corrections = models.clone() if algorithm.proximal_mu else None, None
        if any(job.correction is not None for job in jobs):
            zero = torch.zeros_like(jobs[0].start)
            given = [zero if job.correction is None else job.correction for job in jobs]
            corrections = self._padded(torch.stack(given))
        settings = _Algorithm(
            *(algorithm.batch_size, algorithm.optimizer != "sgd", algorithm.lr, algorithm.momentum),
            *(algorithm.proximal_mu, algorithm.penalty, algorithm.shrinkage),
        )
        table = Loss.of(self.data.dataset, algorithm, models.device).table
        capacity = min(algorithm.batch_size, max(len(job.client.rows) for job in jobs))
        floats = 2 * self.source.weights + self.source.workspace * capacity
        for numbers in self._launches(jobs):
            rows, draws = map(self._send, _draws(jobs, numbers, algorithm.batch_size))
            taken = models.new_zeros(1, dtype=torch.int32)
            work = self._workspaces(len(rows), floats)
            self._launch(
                *("train", len(work), settings, len(rows), rows, taken, draws),
                *(self.data.x_train, self._moments, table),
                *(models, anchors, corrections, work, capacity),
            )
        return models[:, : self.network.size]

    def outputs(self, models: Tensor) -> Tensor:
        models, examples = self._padded(models), self.data.x_test
        outputs = self._empty(len(models), len(examples), self.network.classes)
        tasks = len(models) * math.ceil(len(examples) / _SCORED_TOGETHER)
        work = self._workspaces(tasks, self.source.workspace * _SCORED_TOGETHER)
        given = len(models), models, len(examples), examples
        self._launch("infer", len(work), *given, outputs, work, _SCORED_TOGETHER)
        return outputs

    def score(self, models: Tensor) -> Tensor:
        labels = self.data.y_test
        totals = [tally(self.outputs(part), labels) for part in self.few_at_a_time(models)]
        return torch.cat(totals) / len(labels)

    @property
    def _allowance(self) -> int:
        """Bytes for the draws, and as many for the workspaces. The rest is for data and models."""
        return min(_MOST_BYTES, (self.hardware.memory or 4 * _MOST_BYTES) // 4)

    def _launches(self, jobs: Sequence[Job]) -> list[list[int]]:
        """The jobs' numbers, longest first, in as few launches as have room for their draws."""
        sizes = [4 * (job.epochs + 2) * len(job.client.rows) for job in jobs]
        order = sorted(range(len(jobs)), key=lambda number: -sizes[number])
        count = min(len(jobs), math.ceil(sum(sizes) / self._allowance))
        return [order[first::count] for first in range(count)]

    def _workspaces(self, tasks: int, floats: int) -> Tensor:
        """A row for each block to launch: as many as run at once, have a task, and have room."""
        blocks = max(1, min(self.blocks_at_once, tasks, self._allowance // (4 * floats)))
        return self._empty(blocks, floats)

    def _padded(self, models: Tensor) -> Tensor:
        if models.shape[1:] != (self.network.size,):
            raise ValueError(f"a model has {self.network.size:,} weights, not {models.shape[1:]}")
        padded = self._empty(len(models), self.source.weights).zero_()
        padded[:, : self.network.size] = models
        return padded

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.data.device, dtype=torch.float32)

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.data.device, non_blocking=True)


def _draws(
    jobs: Sequence[Job], numbers: list[int], batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """These jobs as model.cu's ``Job`` rows, and the draws that the rows point into.

    A client, and the batches of paired strategies, are there only once.
    """
    parts: list[np.ndarray] = []
    places: dict[Hashable, int] = {}
    rows, length = [], 0

    def add(key: Hashable, *arrays: np.ndarray) -> None:
        nonlocal length
        places[key] = length
        parts.extend(array.ravel() for array in arrays)
        length += sum(array.size for array in arrays)

    for number in numbers:
        job, client = jobs[number], jobs[number].client
        if id(client) not in places:
            add(id(client), client.rows, client.labels)
        if job.batch_key not in places:
            add(job.batch_key, *job.draws(batch_size))
        sizes = (
            len(client.rows),
            job.epochs,
            job.steps_each_epoch(batch_size),
            job.steps(batch_size),
        )
        rows.append((number, *sizes, places[id(client)], places[job.batch_key]))
    if length >= 2**31:
        raise MemoryError("a client's examples × local epochs must be under 2 billion on a GPU")
    # The keys are unsigned, and keep their 32 bits.
    return np.array(rows, np.int32), np.concatenate(parts, dtype=np.int32, casting="unsafe")
