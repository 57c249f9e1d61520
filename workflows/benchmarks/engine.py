"""Time whole federations on the fused kernels, on PyTorch's operators and in a plain loop.

    PYTHONPATH=. python workflows/benchmarks/engine.py [--precision tf32] [--seeds N] [--scale X]

The images are synthetic, in the paper's shapes, and learnable. Each federation runs as in
configs/paper.yaml (unpaired, LeNet, Adam, batch 256) at α = 1.
"""

import argparse
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training, ValuationSettings
from fedsweep.federation.strategies import PAPER_STRATEGIES
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import LeNet
from workflows.benchmarks.baseline import PlainLoop

T = TypeVar("T")

# Shape, classes, clients, training images, total epochs. The two MNISTs cost the same an epoch.
PAPER = {
    "cifar10": ((3, 32, 32), 10, 3, 50_000, 600),
    "cifar100": ((3, 32, 32), 100, 3, 50_000, 1000),
    "mnist": ((1, 28, 28), 10, 5, 60_000, 120 + 160),
}
LOCAL_EPOCHS, RUNS_PER_CELL = (2, 5, 10), 3 * 70 * 8
EPOCHS, ROUNDS, TOLERANCE = 2, 2, 0.05
PAPER_ALGORITHM = Algorithm("adam", lr=0.001, batch_size=256)


@dataclass(frozen=True)
class Timing:
    """One way's ``seconds`` for a federation, and its ``hours`` for the paper's runs of a dataset.

    ``memory`` is the most bytes that it held on a GPU.
    """

    seconds: float
    hours: float
    accuracy: float
    memory: int


def synthetic(shape: tuple[int, ...], classes: int, train: int, test: int) -> Dataset:
    """Each class is a coarse, mirror-symmetric pattern under noise, so it survives augmentation."""
    rng, (channels, side, _) = np.random.default_rng(0), shape
    half = rng.integers(0, 160, (classes, channels, 4, 2), dtype=np.uint8)
    patterns = np.concatenate([half, half[..., ::-1]], 3).repeat(side // 4, 2).repeat(side // 4, 3)
    labels = rng.integers(classes, size=train + test)
    images = patterns[labels] + rng.integers(0, 96, (len(labels), *shape), dtype=np.uint8)
    return Dataset(images[:train], labels[:train], images[train:], labels[train:], classes)


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Every result is read back to the host, so the device has finished when this returns."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def measure(run: Callable[[list[RunSpec]], float], specs: list[RunSpec], scale: float) -> Timing:
    """``run`` returns the first federation's accuracy. A round is timed with and without games."""
    run([replace(specs[0], rounds=1, local_epochs=1)])
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    whole, accuracy = timed(partial(run, specs))
    unvalued = [replace(spec, valuation=ValuationSettings("none"), rounds=1) for spec in specs]
    training_round = timed(partial(run, unvalued))[0] / len(specs)
    valuing_round = max(0.0, whole / len(specs) / ROUNDS - training_round)
    epoch = sum(training_round / EPOCHS + valuing_round / epochs for epochs in LOCAL_EPOCHS)
    hours = PAPER[specs[0].dataset][-1] * epoch * RUNS_PER_CELL / scale / 3600
    return Timing(whole / len(specs), hours, accuracy, on_gpu and torch.cuda.max_memory_allocated())


def compare(name: str, hardware: Hardware, options: argparse.Namespace) -> dict[str, Timing]:
    shape, classes, clients, train, _ = PAPER[name]
    dataset = synthetic(shape, classes, int(train * options.scale), int(10_000 * options.scale))
    data = ResidentData(dataset, hardware.device, augment=name.startswith("cifar"))
    own = PAPER_ALGORITHM
    training = Training("lenet", own.optimizer, own.lr, own.batch_size, precision=options.precision)
    specs = [
        RunSpec(
            name, clients, ROUNDS, 1.0, seed, EPOCHS, builtin(s), paired=False, training=training
        )
        for seed in range(options.seeds)
        for s in PAPER_STRATEGIES
    ]
    found, network = {}, LeNet(shape, classes)
    for way, wanted in (("kernels", "kernels"), ("operators", "plain")):
        engine = Engine(choose_backend(network, data, hardware, wanted, options.precision))
        if engine.backend.name == "plain" and wanted == "kernels":
            print(f"{name}: no kernels, since {engine.backend.reason}")
        else:
            found[way] = measure(partial(_on_engine, engine), specs, options.scale)
    # A loop costs the same under every strategy, so FedAvg's federation stands for them all.
    for way in ("plain loop", "graphed loop")[: 1 + (hardware.device.type == "cuda")]:
        loop = PlainLoop(engine, graphed=way == "graphed loop")
        found[way] = measure(partial(_in_loop, loop), specs[:1], options.scale)
    return found


def _on_engine(engine: Engine, specs: list[RunSpec]) -> float:
    return float(engine.run(specs)[0].scores[0])


def _in_loop(loop: PlainLoop, specs: list[RunSpec]) -> float:
    return float(loop.run(specs[0])[-1, -1, 0])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="tf32", choices=("float32", "tf32", "bf16"))
    parser.add_argument("--seeds", type=int, default=30 if on_gpu else 1, help="8 federations each")
    parser.add_argument("--scale", type=float, default=1 if on_gpu else 0.04, help="of the images")
    parser.add_argument("--gpu-fraction", type=float, default=1.0)
    parser.add_argument("--datasets", nargs="+", default=list(PAPER), choices=list(PAPER))
    options = parser.parse_args()
    hardware = Hardware.claim(options.gpu_fraction)
    print(f"{hardware.name}, torch {torch.__version__}, {vars(options)}")

    hours: dict[str, float] = defaultdict(float)
    agree = True
    for name in options.datasets:
        found = compare(name, hardware, options)
        for way, timing in found.items():
            ratio = found["plain loop"].seconds / timing.seconds
            memory = f", {timing.memory / 2**30:.1f} GiB on the GPU" if timing.memory else ""
            print(
                f"{name:<9} {way:<13} {timing.seconds:7.3f} s a federation, "
                f"{ratio:5.1f}× the loop, "
                f"accuracy {timing.accuracy:.1%}, paper {timing.hours:,.1f} h{memory}",
                flush=True,
            )
            hours[way] += timing.hours
        agree &= bool(np.ptp([timing.accuracy for timing in found.values()]) <= TOLERANCE)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"Peak memory on the host: {host:.1f} GiB. These datasets of configs/paper.yaml project to"
    )
    print(", ".join(f"{total:,.1f} h with the {way}" for way, total in hours.items()))
    if not agree:
        sys.exit(f"The methods' accuracies differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
