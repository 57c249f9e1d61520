"""Time the fused kernels on one core, beside the other ways to do the same work.

    PYTHONPATH=. python workflows/benchmarks/kernels.py [--images N] [--repeats N] [--no-compile]

The paths take turns, and each one's best time counts. LeNet sees synthetic images in MNIST's and
CIFAR's shapes, the latter augmented. The MLP runs the quickstart's federations on digits.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsweep.data.builtin import BUILTINS, load_builtin
from fedsweep.data.partition import Client
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.runner.configs import read_study
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.backends.cpu import vectors
from fedsweep.training.backends.cpu.compiler import CPU, INSTRUCTIONS, Floats, kernel
from fedsweep.training.backends.cpu.layout import LANES
from fedsweep.training.backends.cpu.program import allocate
from fedsweep.training.hardware import Hardware, arithmetic
from fedsweep.training.jobs import Job
from fedsweep.training.models import MLP, LeNet
from workflows.benchmarks.baseline import PlainLoop
from workflows.benchmarks.engine import PAPER_ALGORITHM, TOLERANCE, synthetic
from workflows.benchmarks.plain_training import train_plainly

CONFIGS = Path(__file__).parents[2] / "configs"
SHAPES = {"MNIST": (1, 28, 28), "CIFAR": (3, 32, 32)}
DEFAULT, PAPERS, SCORE = "train, batch 64", "train, batch 256", "score"
COALITIONS = 31
SHAPLEY_ONLY: dict[str, Any] = {"valuation": {"rule": "own"}}

Rates = dict[str, float]
"""Units of work a second, by path."""


def rates(paths: Mapping[str, Callable[[], Any]], work: float, repeats: int) -> Rates:
    """The first turn, which compiles, does not count."""
    best = dict.fromkeys(paths, 0.0)
    for turn in range(repeats + 1):
        for name, path in paths.items():
            start = time.perf_counter()
            path()
            best[name] = max(best[name], bool(turn) * work / (time.perf_counter() - start))
    return best


@kernel
def multiply_adds(rows: int, steps: int) -> Any:
    """Nothing but independent multiply-adds, on registers."""
    tile, one = vectors.grid(rows, LANES), vectors.grid(1, 0)

    def run(numbers: Annotated[Floats, (rows + 1) * LANES]) -> None:
        sums, operand = vectors.load_tile(numbers, tile), vectors.load_tile(numbers, one)
        for step in range(steps):
            sums = vectors.add_products(sums, numbers + step % 8, tile, operand)
        vectors.store_tile(numbers, tile, sums)

    return run


def peak() -> float:
    rows, steps = vectors.room() * 3 // 4, 2_000_000
    call = multiply_adds(rows, steps).on(allocate((rows + 1) * LANES))
    return rates({"": call}, rows * LANES * steps, 30)[""]


def lenet_multiply_adds(channels: int, training: bool) -> float:
    """Of direct convolutions, whose backward passes need only the outputs that won their pool."""
    first, second, dense = 28 * 28 * 6 * 25 * channels, 10 * 10 * 16 * 150, 58_920
    return first + second + dense + training * (first / 4 + second / 2 + 2 * dense)


class CompiledLeNet(LeNet):
    @cached_property
    def _module(self) -> nn.Module:
        module = super().module()
        module.compile()
        return module

    def module(self) -> nn.Module:
        return self._module


def lenet(shape: tuple[int, ...], options: argparse.Namespace) -> tuple[dict[str, Rates], Rates]:
    """Images a second for each task, and the accuracy that each path trains to and scores."""
    dataset, cpu = synthetic(shape, 10, options.images, options.images // 4), Hardware.claim(0)
    data, network = ResidentData(dataset, cpu.device, shape[0] == 3), LeNet(shape, 10)
    trainers: dict[str, Any] = {}
    scorers: dict[str, Any] = {}
    loops = {"plain loop": network} | (
        {"torch.compile": CompiledLeNet(shape, 10)} if options.compile else {}
    )
    for name, model in loops.items():
        trainers[name] = partial(train_plainly, model, data)
        scorers[name] = partial(
            one_by_one, PlainLoop(Engine(choose_backend(model, data, cpu, "plain")))
        )
    for name, wanted in (("operators", "plain"), ("kernels", "auto")):
        backend = choose_backend(network, data, cpu, wanted)
        trainers[name], scorers[name] = backend.train, backend.score

    start, clients = network.initial(0), np.arange(options.images).reshape(4, -1)
    jobs = [Job(start, Client(rows, dataset.y_train[rows]), 1, 0) for rows in clients]
    found, accuracy = {}, {}
    with arithmetic("float32"):
        for task, algorithm in ((DEFAULT, Algorithm()), (PAPERS, PAPER_ALGORITHM)):
            paths = {name: partial(f, jobs, algorithm) for name, f in trainers.items()}
            found[task] = rates(paths, options.images, options.repeats)
        for name, train in trainers.items():
            trained = train([replace(jobs[0], epochs=6)], Algorithm())
            accuracy[name] = float(scorers[name](trained)[0, 0])
        models = trained.repeat(COALITIONS, 1)
        paths = {name: partial(score, models) for name, score in scorers.items()}
        found[SCORE] = rates(paths, COALITIONS * len(dataset.y_test), options.repeats)
    return found, accuracy


def one_by_one(loop: PlainLoop, models: Tensor) -> Tensor:
    return torch.stack([loop.score(model, torch.float32) for model in models])


def digits(epochs: int, repeats: int) -> tuple[Rates, Rates]:
    """Federation-rounds a second, with their games, and the mean final accuracy."""
    smaller = {"alphas": 1, "seeds": 1, "replicates": 1, "local_epochs": epochs}
    study = read_study(CONFIGS / "quickstart.yaml", smaller | SHAPLEY_ONLY)
    specs, cpu = [run.spec for run in study.identified()], Hardware.claim(0)
    data = ResidentData(load_builtin("digits"), cpu.device)
    network = MLP(data.dataset.shape, 10)
    paths = {
        name: partial(Engine(choose_backend(network, data, cpu, backend)).run, specs)
        for name, backend in (("operators", "plain"), ("kernels", "auto"))
    }
    accuracy = {name: float(np.mean([f.scores[0] for f in run()])) for name, run in paths.items()}
    return rates(paths, sum(spec.rounds for spec in specs), repeats), accuracy


def named_metrics(repeats: int) -> Rates:
    """Federation-rounds a second on the kernels, with the default metrics and with more."""
    smaller, cpu = {"alphas": 1, "seeds": 1, "replicates": 1}, Hardware.claim(0)
    data, paths = ResidentData(load_builtin("digits"), cpu.device), {}
    for metrics in (["accuracy"], ["f1"], ["auc"], ["f1", "auc", "average_precision"]):
        runs = read_study(
            CONFIGS / "quickstart.yaml", smaller | SHAPLEY_ONLY | {"metrics": metrics}
        ).identified()
        engine = Engine(choose_backend(MLP(data.dataset.shape, 10), data, cpu))
        paths["+".join(metrics)] = partial(engine.run, [run.spec for run in runs])
    return rates(paths, sum(run.steps for run in runs), repeats)


def core_hours(config: str, found: dict[str, dict[str, Rates]], path: str) -> float:
    study, seconds = read_study(CONFIGS / config), 0.0
    runs = study.grid()
    for name in study.config.datasets:
        work = study.work([run for run in runs if run.spec.dataset == name])
        rate = found[next(key for key, shape in SHAPES.items() if shape == BUILTINS[name].shape)]
        seconds += work["examples_trained"] / rate[PAPERS][path]
        seconds += work["examples_scored"] / rate[SCORE][path]
    return seconds / 3600


def row(title: str, values: Rates, form: str, more: str = "") -> None:
    cells = "  ".join(f"{name} {value:{form}}" for name, value in values.items())
    print(f"{title:<34}{cells}  {more}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=lambda n: -(-int(n) // 512) * 512, default=2048)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no C++")
    options, most = parser.parse_args(), peak()
    print(f"{CPU}, {INSTRUCTIONS}: a peak of {most / 1e9:.1f} G multiply-adds a second")
    found, accuracies = {}, {}
    for name, shape in SHAPES.items():
        found[name], accuracies[name] = lenet(shape, options)
        for task, rate in found[name].items():
            used = rate["kernels"] * lenet_multiply_adds(shape[0], task != SCORE) / most
            more = f"{rate['kernels'] / rate['plain loop']:.1f}× the loop, {used:.0%} of the peak"
            row(f"{name} {task}, images/s", rate, ",.0f", more)
    for epochs in (2, 10):
        name = f"digits, {epochs} epochs"
        rate, accuracies[name] = digits(epochs, options.repeats)
        row(f"{name}, rounds/s", rate, ",.0f", f"{rate['kernels'] / rate['operators']:.1f}×")
    row("digits by metrics, rounds/s", named_metrics(options.repeats), ",.0f")
    for name, accuracy in accuracies.items():
        row(f"{name} accuracy", accuracy, ".1%")
    for config in ("paper.yaml", "paper-cpu.yaml"):
        hours = {path: core_hours(config, found, path) for path in found["MNIST"][SCORE]}
        row(f"{config}, core-hours", hours, ",.0f")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    if any(np.ptp(list(accuracy.values())) > TOLERANCE for accuracy in accuracies.values()):
        sys.exit(f"The paths' accuracies differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
