"""Test on one GPU that the CUDA kernels agree with PyTorch's own operators and are faster.

``verdict.py`` runs this module in a process of its own. The examples are random, so the outcome
holds for any dataset of the same shape.
"""

import json
import pickle
import re
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Client
from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend
from fedsweep.training.backends.cuda.backend import CudaKernels
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.operators.backend import Operators
from fedsweep.training.backends.tracing import Layer, Unsupported
from fedsweep.training.hardware import Hardware, arithmetic
from fedsweep.training.jobs import Job
from fedsweep.training.network import Network

TOLERANCE = 1e-3
"""The largest relative error allowed in a layer's update or a model's outputs.

Rounding alone gives errors of about 1e-5.
"""

_CARD_IS_BUSY = re.compile(
    "out.of.memory|ALLOC_FAILED|STATUS_NOT_INITIALIZED|busy or unavailable|DEVICE_UNAVAILABLE", re.I
)
"""How CUDA and its libraries say that other processes have left no room for a context or handle."""

_DISTINCT_JOBS = 7
# Each job has one batch that is larger than a dense layer's tile, and then a short one.
_EXAMPLES_PER_JOB = 77
_BATCH_SIZE = 70
_TEST_EXAMPLES = 75


class Verdict(NamedTuple):
    """The result of testing the CUDA kernels on a GPU.

    Attributes:
        outcome: passed, unsupported, wrong, slower, crashed, hung, busy or interrupted.
        detail: An explanation for the user.
    """

    outcome: str
    detail: str


@dataclass(frozen=True)
class Workload:
    """The size of one round of training, on which two back ends' speeds are compared.

    Attributes:
        jobs: How many clients train in the round, over all the runs that are computed together.
        examples: How many examples each client trains on, over all its local epochs.
        batch_size: The number of examples in a training step.
    """

    jobs: int
    examples: int
    batch_size: int

    def rounded(self) -> "Workload":
        """Return a copy of this benchmark's size, with two counts rounded up to powers of two.

        They are ``jobs``, the number of clients that train, and ``examples``, the number that each
        trains on. Rounding lets similar sizes share one cached timing of the GPU. To keep the
        timing short, ``jobs`` is capped at 1,024, and ``examples`` at 4,096 or the batch size if
        that is larger.
        """
        jobs = min(_next_power_of_two(self.jobs), 1024)
        examples = min(_next_power_of_two(self.examples), max(4096, self.batch_size))
        return Workload(jobs, examples, self.batch_size)


def _next_power_of_two(number: int) -> int:
    """Return the smallest power of two that is at least this positive number."""
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True)
class Trial:
    """A test of the CUDA kernels against the PyTorch back end, for one model on one GPU.

    ``dtype`` is the NumPy name of the examples' type. Without a ``workload``, only the results are
    compared, and nothing is timed.
    """

    network: Network
    layers: tuple[Layer, ...]
    dtype: str
    augment: bool
    regression: bool
    hardware: Hardware
    card: Card
    precision: str
    workload: Workload | None

    @classmethod
    def of(
        cls,
        network: Network,
        layers: tuple[Layer, ...],
        dataset: Dataset,
        augment: bool,
        hardware: Hardware,
        card: Card,
        precision: str,
        workload: Workload | None,
    ) -> "Trial":
        """Return the trial for a model on this kind of data, with the workload rounded."""
        return cls(
            network=network,
            layers=layers,
            dtype=dataset.x_train.dtype.name,
            augment=augment,
            regression=dataset.regression,
            hardware=hardware,
            card=card,
            precision=precision,
            workload=workload.rounded() if workload else None,
        )

    def run(self) -> Verdict:
        """Test that the CUDA kernels agree with PyTorch's own operators, and are no slower.

        The result's outcome is ``passed``, ``wrong`` or ``slower``. Speed is compared only if there
        is a ``workload``.
        """
        kernels, operators = self._backends_on_random_data(
            _DISTINCT_JOBS * _EXAMPLES_PER_JOB, _TEST_EXAMPLES
        )
        with arithmetic("float32"):
            if problem := _find_disagreement(kernels, operators):
                return Verdict("wrong", problem)
        if self.workload is None:
            return Verdict("passed", "they agree with PyTorch's own operators")
        return self._compare_speed(self.workload)

    def _compare_speed(self, workload: Workload) -> Verdict:
        """Time the CUDA kernels and PyTorch's own operators on a training round of this size.

        The result's outcome is ``slower`` if the kernels take longer, and otherwise ``passed``.
        """
        kernels, operators = self._backends_on_random_data(
            workload.examples, -(-workload.examples // 2)
        )
        with arithmetic(self.precision):
            kernel_seconds = _time_round(kernels, workload)
            operator_seconds = _time_round(operators, workload)
        speedup = operator_seconds / kernel_seconds
        detail = f"they are {speedup:.2g} times as fast for {workload.jobs:,} clients at a time"
        return Verdict("passed" if kernel_seconds <= operator_seconds else "slower", detail)

    def _backends_on_random_data(
        self, train_size: int, test_size: int
    ) -> tuple[CudaKernels, Operators]:
        """Return the CUDA and the PyTorch back end, on one random dataset of this size."""
        network = self.network
        rng = np.random.default_rng(0)
        x = rng.integers(256, size=(train_size + test_size, *network.shape), dtype=np.uint8)
        if self.dtype != "uint8":
            x = (x / 255).astype(self.dtype)
        y: np.ndarray
        if self.regression:
            y = rng.normal(size=len(x))
        else:
            y = rng.integers(network.classes, size=len(x))
        dataset = Dataset(
            x_train=x[:train_size],
            y_train=y[:train_size],
            x_test=x[train_size:],
            y_test=y[train_size:],
            classes=network.classes,
            regression=self.regression,
        )
        data = ResidentData(dataset, self.hardware.device, self.augment)
        kernels = CudaKernels(network, data, self.hardware, self.layers, self.card)
        return kernels, Operators(network, data, self.hardware)


def _find_disagreement(kernels: CudaKernels, operators: Operators) -> str | None:
    """Return how the CUDA kernels' results differ from PyTorch's or from each other, or None.

    A data race need not touch most jobs. So every job runs many times side by side, and all its
    copies must have the same bits.
    """
    network = kernels.network
    starts = torch.stack([network.initial(seed) for seed in range(_DISTINCT_JOBS)])
    starts = starts.to(kernels.data.device)
    rows_by_job = np.arange(len(kernels.data.dataset.y_train)).reshape(_DISTINCT_JOBS, -1)
    jobs = [
        Job(starts[index], _client_with_rows(kernels, rows), epochs=1, seed=index)
        for index, rows in enumerate(rows_by_job)
    ]
    corrected_jobs = [replace(job, correction=job.start.flip(0) / 100) for job in jobs]
    copies = 2 + 2 * kernels.blocks_at_once // _DISTINCT_JOBS
    sgd = Algorithm(
        optimizer="sgd",
        lr=0.03,
        batch_size=_BATCH_SIZE,
        momentum=0.9,
        weight_decay=0.001,
        proximal_mu=0.5,
        class_weights=None if kernels.data.dataset.regression else "balanced",
    )
    adamw = Algorithm(optimizer="adamw", lr=0.001, batch_size=_BATCH_SIZE, weight_decay=1.0)
    return (
        _compare_training(kernels, operators, corrected_jobs, sgd, copies)
        or _compare_training(kernels, operators, jobs, adamw, copies)
        or _compare_outputs(kernels, operators, starts, copies)
    )


def _compare_training(
    kernels: CudaKernels, operators: Operators, jobs: list[Job], algorithm: Algorithm, copies: int
) -> str | None:
    """Train the jobs with the CUDA kernels and with PyTorch, and describe any mismatch.

    The kernels run each job ``copies`` times, and all copies must be identical. The result is None
    if nothing is wrong.
    """
    network = kernels.network
    actual = kernels.train(jobs * copies, algorithm).unflatten(0, (copies, -1))
    expected = operators.train(jobs, algorithm)
    starts = torch.stack([job.start for job in jobs])
    actual_updates = network.split(actual[0] - starts)
    expected_updates = network.split(expected - starts)
    for name, ours, theirs in zip(network.names, actual_updates, expected_updates, strict=True):
        # Where two of a pool's inputs are equal but for rounding, either may win, and that one
        # job's update then differs. So only the median job has to agree.
        error = _relative_errors(ours, theirs).median()
        if not error <= TOLERANCE:  # Written this way, a NaN fails too.
            return f"their update of {name} under {algorithm.optimizer} is off by {error:.2%}"
    if not (actual == actual[0]).all():
        return "they give different results for one job"
    return None


def _compare_outputs(
    kernels: CudaKernels, operators: Operators, models: Tensor, copies: int
) -> str | None:
    """Compute the models' test outputs with CUDA kernels and PyTorch; describe any mismatch.

    The kernels run each model ``copies`` times, and all copies must be identical. The result is
    None if nothing is wrong.
    """
    actual = kernels.outputs(models.repeat(copies, 1)).unflatten(0, (copies, -1))
    error = _relative_errors(actual[0], operators.outputs(models)).max()
    if not error <= TOLERANCE:  # Written this way, a NaN fails too.
        return f"their outputs are off by {error:.2%}"
    if not (actual == actual[0]).all():
        return "they give different outputs for one model"
    return None


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return ‖actual − expected‖ / ‖expected‖ for each index of the first axis."""
    expected_norms = expected.flatten(1).norm(dim=1).clamp_min(1e-30)
    return (actual - expected).flatten(1).norm(dim=1) / expected_norms


def _time_round(backend: Backend, workload: Workload) -> float:
    """Time a round of training and testing on ``backend``, and return the seconds.

    The round trains ``workload.jobs`` clients for one epoch of ``workload.examples`` examples each,
    and then runs their models on the test set, eight at a time. The best of three timings counts.
    """
    start = backend.network.initial(0).to(backend.data.device)
    client = _client_with_rows(backend, np.arange(workload.examples))
    jobs = [Job(start, client, epochs=1, seed=seed) for seed in range(workload.jobs)]
    algorithm = Algorithm(optimizer="sgd", lr=1e-4, batch_size=workload.batch_size, momentum=0.9)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        models = backend.train(jobs, algorithm)
        # Copying the sums to the host waits until the GPU has finished.
        torch.cat([backend.outputs(chunk).sum()[None] for chunk in models.split(8)]).cpu()
        times.append(time.perf_counter() - began)
    return min(times)


def _client_with_rows(backend: Backend, rows: np.ndarray) -> Client:
    """Return a client that holds these rows of the back end's training set, with true labels."""
    dataset = backend.data.dataset
    return Client(rows, rows if dataset.regression else dataset.y_train[rows])


def main(verdict_path: str, time_limit: str) -> None:
    """Run the test of the CUDA kernels that is pickled on standard input, as a ``Trial``.

    Its outcome and explanation are written to ``verdict_path`` as JSON. The process is ended after
    ``time_limit`` seconds.
    """
    signal.alarm(int(time_limit))  # The alarm ends this process even if its parent has died.
    try:
        verdict = pickle.load(sys.stdin.buffer).run()
    except Unsupported as reason:
        verdict = Verdict("unsupported", str(reason))
    except (RuntimeError, MemoryError) as error:
        is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_full and not _CARD_IS_BUSY.search(str(error)):
            raise
        verdict = Verdict("busy", "the card was in use, or had too little memory free to try them")
    Path(verdict_path).write_text(json.dumps(verdict), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
