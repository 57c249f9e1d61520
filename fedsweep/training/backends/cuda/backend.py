"""The back end that runs on the fused CUDA kernels.

It builds the kernels' arguments and launches them, within the GPU memory that this process may use.
"""

import ctypes
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend, sum_correct_and_loss
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.cuda.source import BLOCKS_PER_MULTIPROCESSOR, generate_source
from fedsweep.training.backends.tracing import Layer
from fedsweep.training.hardware import Hardware
from fedsweep.training.jobs import Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network

_SCORING_BATCH_SIZE = 64
"""How many test examples a block of threads takes at a time. They fill a dense layer's tiles."""
_WORKSPACE_FRACTION = 0.4
_ORDERS_FRACTION = 0.2
"""The most of the memory that one launch takes for its workspaces, and for its batch orders."""
_MAX_ORDER_BYTES = 2**30
_ASSUMED_MEMORY = 2**32


class _AlgorithmStruct(ctypes.Structure):
    """The optimiser's settings, laid out as ``struct Algorithm`` in optimiser.cu."""

    _fields_ = [
        ("batch_size", ctypes.c_int),
        ("adam", ctypes.c_int),
        ("lr", ctypes.c_float),
        ("momentum", ctypes.c_float),
        ("proximal_mu", ctypes.c_float),
        ("penalty", ctypes.c_float),
        ("shrinkage", ctypes.c_float),
    ]

    @classmethod
    def of(cls, algorithm: Algorithm) -> "_AlgorithmStruct":
        """Copy an optimiser's settings into a C struct, to pass to the CUDA training kernel.

        They are the batch size, Adam or SGD, the learning rate, momentum, FedProx's μ and weight
        decay.
        """
        return cls(
            batch_size=algorithm.batch_size,
            adam=algorithm.optimizer != "sgd",
            lr=algorithm.lr,
            momentum=algorithm.momentum,
            proximal_mu=algorithm.proximal_mu,
            penalty=algorithm.penalty,
            shrinkage=algorithm.shrinkage,
        )


class CudaKernels(Backend):
    """The back end that trains and scores on an NVIDIA GPU with fused CUDA kernels.

    A block of threads works on one model at a time, so no result depends on which other models are
    computed with it.
    """

    name = "cuda"
    title = "fused CUDA kernels"

    def __init__(
        self,
        network: Network,
        data: ResidentData,
        hardware: Hardware,
        layers: Sequence[Layer],
        card: Card,
    ) -> None:
        """Compile the kernels for these layers and this GPU, or load them from the cache."""
        super().__init__(network, data, hardware)
        self.source = generate_source(network, layers, data, card.shared_bytes)
        self.blocks_at_once = card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        self._launch = card.load(self.source)
        # Each row is one channel's ``struct Moments`` in examples.cu.
        self._moments = torch.stack([data.mean.flatten(), 1 / data.deviation.flatten()], 1)

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        """Run each job (one client's local training) and return the models, (jobs, parameters)."""
        self.check_jobs(jobs)
        models = self._pad_models(torch.stack([job.start for job in jobs]))
        anchors = models.clone() if algorithm.proximal_mu else None
        corrections = self._corrections(jobs)
        settings = _AlgorithmStruct.of(algorithm)
        loss_table = Loss.of(self.data, algorithm).table
        largest_batch = min(algorithm.batch_size, max(len(job.client.rows) for job in jobs))
        # A block keeps the optimiser's two moments, and a workspace for each example of a batch.
        floats_per_block = 2 * self.source.weights + self.source.workspace * largest_batch
        for job_indices in self._split_into_launches(jobs):
            job_table, draws = map(
                self._to_device, _job_table_and_draws(jobs, job_indices, algorithm.batch_size)
            )
            jobs_taken = models.new_zeros(1, dtype=torch.int32)
            workspaces = self._workspaces(len(job_table), floats_per_block)
            # After the name and the number of blocks come the arguments of `train` in model.cu.
            self._launch(
                "train",
                len(workspaces),
                settings,
                len(job_table),
                job_table,
                jobs_taken,
                draws,
                self.data.x_train,
                self._moments,
                loss_table,
                models,
                anchors,
                corrections,
                workspaces,
                largest_batch,
            )
        return models[:, : self.network.size]

    def outputs(self, models: Tensor) -> Tensor:
        """Return the models' outputs on the test set, (models, examples, classes)."""
        models = self._pad_models(models)
        examples = self.data.x_test
        outputs = self._empty(len(models), len(examples), self.network.classes)
        tasks = len(models) * math.ceil(len(examples) / _SCORING_BATCH_SIZE)
        workspaces = self._workspaces(tasks, self.source.workspace * _SCORING_BATCH_SIZE)
        # After the name and the number of blocks come the arguments of `infer` in model.cu.
        self._launch(
            "infer",
            len(workspaces),
            len(models),
            models,
            len(examples),
            examples,
            outputs,
            workspaces,
            _SCORING_BATCH_SIZE,
        )
        return outputs

    def score(self, models: Tensor) -> Tensor:
        """Return each model's test accuracy and mean cross-entropy, (models, 2), on the device."""
        labels = self.data.y_test
        totals = [
            sum_correct_and_loss(self.outputs(chunk), labels)
            for chunk in self.split_into_chunks(models)
        ]
        return torch.cat(totals) / len(labels)

    @property
    def _memory(self) -> int:
        """The bytes of GPU memory that this process may use."""
        return self.hardware.memory or _ASSUMED_MEMORY

    def _corrections(self, jobs: Sequence[Job]) -> Tensor | None:
        """Return the vectors that the jobs add to their gradients, as in SCAFFOLD, one per row.

        Rows are padded with zeros to the length that the kernels expect, and a job without a vector
        gets zeros. The result is None if no job has one.
        """
        if all(job.correction is None for job in jobs):
            return None
        zero = torch.zeros_like(jobs[0].start)
        corrections = [zero if job.correction is None else job.correction for job in jobs]
        return self._pad_models(torch.stack(corrections))

    def _split_into_launches(self, jobs: Sequence[Job]) -> list[list[int]]:
        """Split clients' training jobs among kernel launches, and return each launch's indices.

        Within a launch the longest job is first. There are as few launches as have room in memory
        for their jobs' shuffled example indices.
        """
        # Each example takes a 4-byte integer for its row, for its label, and for each epoch.
        job_bytes = [4 * (job.epochs + 2) * len(job.client.rows) for job in jobs]
        longest_first = sorted(range(len(jobs)), key=lambda index: -job_bytes[index])
        allowance = min(_MAX_ORDER_BYTES, _ORDERS_FRACTION * self._memory)
        launches = min(len(jobs), math.ceil(sum(job_bytes) / allowance))
        return [longest_first[first::launches] for first in range(launches)]

    def _workspaces(self, tasks: int, floats_per_block: int) -> Tensor:
        """Allocate scratch memory for a kernel launch, of shape (blocks, ``floats_per_block``).

        Each CUDA thread block gets one uninitialised row. There are no more blocks than the GPU can
        run at once, than fit in memory, or than there are ``tasks``, which are independent pieces
        of work such as one client's training.
        """
        blocks_with_room = int(_WORKSPACE_FRACTION * self._memory) // (4 * floats_per_block)
        blocks = max(1, min(self.blocks_at_once, tasks, blocks_with_room))
        return self._empty(blocks, floats_per_block)

    def _pad_models(self, models: Tensor) -> Tensor:
        """Return a copy of the models, with zeros added to the length that the kernels expect."""
        if models.shape[1:] != (self.network.size,):
            raise ValueError(f"a model has {self.network.size:,} weights, not {models.shape[1:]}")
        padded = self._empty(len(models), self.source.weights).zero_()
        padded[:, : self.network.size] = models
        return padded

    def _empty(self, *shape: int) -> Tensor:
        """Return an uninitialised float32 tensor on the device."""
        return torch.empty(shape, device=self.data.device, dtype=torch.float32)

    def _to_device(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device without waiting for the copy to finish."""
        return torch.from_numpy(array).to(self.data.device, non_blocking=True)


def _job_table_and_draws(
    jobs: Sequence[Job], job_indices: list[int], batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pack some clients' training jobs into two int32 arrays for the CUDA training kernel.

    The first array has a row for each of ``job_indices``, laid out as ``struct Job`` in model.cu:
    the index in ``jobs``, the numbers of examples, epochs, steps per epoch and steps in all, and
    two offsets into the second array.

    The second array is flat. At the first offset it has the client's row indices and labels, and at
    the second the job's shuffled orders and augmentation seeds. What several jobs share is stored
    only once, such as a client, or the batches of strategies that are compared on the same seed.
    """
    parts: list[np.ndarray] = []
    offsets: dict[Hashable, int] = {}
    table = []
    length = 0

    def append_draws(key: Hashable, *arrays: np.ndarray) -> None:
        """Append the arrays to the draws, and note their offset under ``key``."""
        nonlocal length
        offsets[key] = length
        parts.extend(array.ravel() for array in arrays)
        length += sum(array.size for array in arrays)

    for index in job_indices:
        job = jobs[index]
        client = job.client
        if id(client) not in offsets:
            append_draws(id(client), client.rows, client.labels)
        if job.batch_key not in offsets:
            append_draws(job.batch_key, *job.draws(batch_size))
        row = (
            index,
            len(client.rows),
            job.epochs,
            job.steps_each_epoch(batch_size),
            job.steps(batch_size),
            offsets[id(client)],
            offsets[job.batch_key],
        )
        table.append(row)
    if length >= 2**31:
        raise MemoryError("a client's examples × local epochs must be under 2 billion on a GPU")
    # The augmentation keys are unsigned. The unsafe cast keeps all 32 of their bits.
    return np.array(table, np.int32), np.concatenate(parts, dtype=np.int32, casting="unsafe")
