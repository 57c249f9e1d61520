"""Measures the processor time that GPU shards of configs/paper.yaml spend on the host.

    python -m workflows.benchmarks.host [--rounds 3]

It needs no GPU. One real shard of each kind runs on a card whose kernels return at once. The
training sets have their real sizes, so that shuffling and packing cost what they would. The images,
the model and the test set are tiny, so that PyTorch's operators cost only their dispatch. Each
operator is then charged for a launch too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedsweep.data.dataset import Dataset
from fedsweep.results.record import Record
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import Shard, shards
from fedsweep.sweep.executor import FederationExecutor
from fedsweep.training.backends.cuda.backend import CudaKernels
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.tracing import trace

LAUNCH_SECONDS = 10e-6
"""The assumed cost to the host of launching one operator on a GPU, or of reading a result back."""
TRAINING_IMAGES = {"cifar10": 50_000, "cifar100": 50_000, "mnist": 60_000, "fashion-mnist": 60_000}
HOURS = 12
WORKERS = 4
SNAPSHOT_FRACTION = 1 / 30
"""A worker spends at most this part of its time on the results that it sends to MLflow."""


class IdleCard(Card):
    """An H100 whose kernels compute nothing."""

    def load(self, source: Any) -> Callable[..., None]:
        """Return a launcher that only zeroes the outputs of ``infer``."""

        def launch(name: str, blocks: int, *arguments: Any) -> None:
            if name == "infer":
                arguments[4].zero_()

        return launch


class OperatorCounter(TorchDispatchMode):
    """Counts PyTorch's operators, other than those that only view a tensor."""

    count = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Count an operator, and run it."""
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def seconds_of(work: Callable[[], Any]) -> float:
    """Return the processor time that a call takes."""
    began = time.process_time()
    work()
    return time.process_time() - began


def executor_for(shard: Shard) -> FederationExecutor:
    """Return the shard's executor, on tiny images and an idle card."""
    specs = [run.spec for run in shard.runs]
    labels = np.arange(TRAINING_IMAGES[specs[0].dataset]) % 2
    images = np.random.default_rng(0).integers(256, size=(len(labels), 1, 2, 2), dtype=np.uint8)
    dataset = Dataset(images, labels, images[:8], labels[:8], 2)
    executor = FederationExecutor(specs, dataset, 0, "plain")
    plain = executor.backend
    layers = trace(plain.network.module(), plain.network.shape)
    card = IdleCard("an idle card", 90, 132, 228 * 1024)
    executor.engine.backend = CudaKernels(plain.network, plain.data, plain.hardware, layers, card)
    return executor


def measure(shard: Shard, rounds: int, folder: Path) -> dict[str, float]:
    """Return the seconds that a whole shard spends on each kind of work, and on one checkpoint."""
    executor = executor_for(shard)
    states: list[Any] = [executor.start(spec) for spec in executor.specs]

    def play(count: int) -> None:
        for _ in range(count):
            states[:] = executor.advance(states)

    play(1)
    with OperatorCounter() as counter:
        play(1)
    playing = seconds_of(lambda: play(rounds)) / rounds
    all_rounds = executor.specs[0].rounds
    finished = [
        replace(state, games=tuple(replace(state.games[0]) for _ in range(all_rounds)))
        for state in states
    ]
    record = Record(folder)
    return {
        "rounds": all_rounds * playing,
        "launches": all_rounds * counter.count * LAUNCH_SECONDS,
        "storing": seconds_of(lambda: record.write_results("a", executor.results(finished))),
        "checkpoint": seconds_of(lambda: executor.dump({s.spec.run_id: s for s in finished})),
    }


def main() -> None:
    """Print the core-hours of each kind of work, for the whole sweep."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="to time in each kind of shard")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    study = read_study(
        Path(__file__).parents[2] / "configs" / "paper.yaml", {"training.model": "mlp"}
    )
    by_group: dict[Any, list[Shard]] = {}
    for shard in shards(study, study.grid(), on_gpu=True):
        by_group.setdefault(shard.runs[0].group, []).append(shard)
    hours = dict.fromkeys(("rounds", "launches", "storing"), 0.0)
    longest_checkpoint = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for group in by_group.values():
            seconds = measure(group[0], rounds, Path(folder))
            longest_checkpoint = max(longest_checkpoint, seconds["checkpoint"])
            for kind in hours:
                hours[kind] += seconds[kind] * len(group) / 3600
    worker_hours = WORKERS * HOURS
    hours["checkpoints, at most"] = (
        worker_hours * longest_checkpoint / study.config.resources.checkpoint_s
    )
    hours["live results, at most"] = worker_hours * SNAPSHOT_FRACTION
    for kind, figure in hours.items():
        print(f"{kind:<24}{figure:6.2f} core-hours")
    total = sum(hours.values())
    print(
        f"{'all':<24}{total:6.2f}, of the {worker_hours} that {WORKERS} workers have in {HOURS} h"
    )


if __name__ == "__main__":
    main()
