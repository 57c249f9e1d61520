"""Time whole federations on the engine against the plain PyTorch loop.

    PYTHONPATH=. python workflows/benchmarks/engine.py [--precision tf32] [--seeds N] [--scale X]

It needs only numpy and torch. The images are synthetic, in the paper's four shapes, and learnable.
Each federation runs as in configs/paper.yaml (unpaired, LeNet, SGD, batch 32) at α = 1, but at a
higher learning rate. What a GPU's training step reads and writes is counted without a card.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.hardware import Hardware, activations
from fedsweep.federation.models import LeNet
from fedsweep.federation.settings import RunSpec, Training, Valuation
from fedsweep.federation.strategies import PAPER_STRATEGIES
from workflows.benchmarks.baseline import PlainLoop
from workflows.benchmarks.traffic import step_traffic

T = TypeVar("T")

# Shape, classes, clients, training images, total epochs.
PAPER = {
    "cifar10": ((3, 32, 32), 10, 3, 50_000, 600),
    "cifar100": ((3, 32, 32), 100, 3, 50_000, 1000),
    "mnist": ((1, 28, 28), 10, 5, 60_000, 120),
    "fashion-mnist": ((1, 28, 28), 10, 5, 60_000, 160),
}
LOCAL_EPOCHS, RUNS_PER_CELL = (2, 5, 10), 3 * 70 * 8
EPOCHS, ROUNDS, TOLERANCE = 2, 2, 0.05
TRAINING = Training(optimizer="sgd", lr=0.02, momentum=0.9, batch_size=32)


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


def measure(name: str, hardware: Hardware, options: argparse.Namespace) -> dict[str, float]:
    """Seconds per federation for each method, and the paper's hours for this dataset."""
    shape, classes, clients, train, total_epochs = PAPER[name]
    dataset = synthetic(shape, classes, int(train * options.scale), int(10_000 * options.scale))
    data = ResidentData(dataset, hardware.device, augment=name.startswith("cifar"))
    engine = Engine(data, LeNet(shape, classes), hardware)
    training = replace(TRAINING, precision=options.precision)
    specs = [
        RunSpec(
            name, clients, ROUNDS, 1.0, seed, EPOCHS, builtin(s), paired=False, training=training
        )
        for seed in range(options.seeds)
        for s in PAPER_STRATEGIES
    ]
    engine.run([replace(specs[0], rounds=1, local_epochs=1)])
    whole, federations = timed(partial(engine.run, specs))
    unvalued = [replace(spec, valuation=Valuation("none"), rounds=1) for spec in specs]
    training_round = timed(partial(engine.run, unvalued))[0] / len(specs)
    valuing_round = max(0.0, whole / len(specs) / ROUNDS - training_round)
    seconds = sum(
        total_epochs * (training_round / EPOCHS + valuing_round / epochs) for epochs in LOCAL_EPOCHS
    )
    traffic = step_traffic(engine.network, dataset, data.augment, training)
    print(
        f"{name:<14} runs on {engine.backend(activations(options.precision))}. A GPU's step is "
        f"{traffic.kernels_per_step} kernels and {traffic.bytes_per_example / 1e6:.2f} MB an image."
    )
    result = {
        "engine": whole / len(specs),
        "hours": seconds * RUNS_PER_CELL / options.scale / 3600,
    }

    # A baseline costs the same under every strategy, so FedAvg's federation stands for them all.
    result["accuracy"] = federations[0].scores[0]
    for method in ("plain", "graphed")[: 1 + (hardware.device.type == "cuda")]:
        loop = PlainLoop(engine, graphed=method == "graphed")
        loop.run(replace(specs[0], rounds=1, local_epochs=1))
        result[method], games = timed(partial(loop.run, specs[0]))
        result[f"{method} accuracy"] = games[-1, -1, 0]
    return result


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

    hours, agree = 0.0, True
    for name in options.datasets:
        result = measure(name, hardware, options)
        line = f"{name:<14} engine {result['engine']:.3f} s ({result['accuracy']:.1%})"
        for method in ("plain", "graphed"):
            if method in result:
                accuracy, ratio = result[f"{method} accuracy"], result[method] / result["engine"]
                line += f"  {method} {result[method]:.2f} s ({accuracy:.1%}), {ratio:.1f}×"
                agree &= abs(accuracy - result["accuracy"]) <= TOLERANCE
        hours += result["hours"]
        print(f"{line}  paper: {result['hours']:,.1f} h", flush=True)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    card = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU" if on_gpu else ""
    print(f"Times are per federation. Peak memory: {host:.1f} GiB on the host{card}.")
    print(f"These datasets of configs/paper.yaml project to {hours:,.1f} h on this device.")
    if not agree:
        sys.exit(f"The methods' accuracies differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
