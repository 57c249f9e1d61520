"""Time a whole `fedsweep run` on two cores against two processes of the plain PyTorch loop, and
against Flower's own simulation doing the same valuation.

    python workflows/benchmarks/cpu.py mnist.npz [--seeds N] [--rounds N] [--flower N]

All run LeNet under the paper's eight strategies with five clients. Every time includes start-up;
fedsweep's also includes Ray, the record, MLflow and the report. A file named cifar10 is augmented.
A sweep of one tiny run is timed first, to show what start-up costs.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

import fedsweep
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import PAPER_STRATEGIES
from fedsweep.runner.cluster import private_environment
from fedsweep.runner.configs import read_study

TINY = {
    "datasets": {"digits": {"clients": 2, "rounds": 1}},
    **{"alphas": [1], "seeds": 1, "local_epochs": [1], "strategies": ["FedAvg"]},
}


@cache
def plain_loop(data: Path, augment: bool) -> Any:
    """The baseline gets the engine's memory and thread settings too."""
    from fedsweep.data.files import load_path
    from fedsweep.data.resident import ResidentData
    from fedsweep.federation.engine import Engine
    from fedsweep.training.backends.operators.backend import Operators
    from fedsweep.training.hardware import Hardware
    from fedsweep.training.models import LeNet
    from workflows.benchmarks.baseline import PlainLoop

    dataset, cpu = load_path(data), Hardware.claim(0)
    network = LeNet(dataset.shape, dataset.classes)
    return PlainLoop(Engine(Operators(network, ResidentData(dataset, cpu.device, augment), cpu)))


def plainly(data: Path, spec: RunSpec) -> float:
    return float(plain_loop(data, spec.augment).run(spec)[-1, -1, 0])


def with_flower(data: Path, scratch: Path, spec: RunSpec) -> float:
    """One federation in Flower's simulation, with each round's game scored by the plain loop."""
    os.environ.update(private_environment(scratch))
    import torch
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp, strategy
    from flwr.simulation import run_simulation

    from fedsweep.flower import record
    from fedsweep.training.hardware import arithmetic
    from fedsweep.training.jobs import Job

    client, server, loop = ClientApp(), ServerApp(), plain_loop(data, spec.augment)

    @client.train()
    def train(message: Any, context: Any) -> Any:
        number = int(context.node_config["partition-id"])
        own = loop.engine.clients(spec)[number]
        start = torch.tensor(message.content["arrays"].to_numpy_ndarrays()[0]).float()
        seed = spec.batch_seed(message.content["config"]["server-round"], number)
        with arithmetic("float32"):
            model = loop.train([Job(start, own, spec.local_epochs, seed)], spec, torch.float32)[0]
        size = MetricRecord({"num-examples": len(own.rows)})
        reply = RecordDict({"arrays": ArrayRecord([model.numpy()]), "metrics": size})
        return Message(reply, reply_to=message)

    def evaluate(server_round: int, arrays: Any) -> Any:
        model = torch.tensor(arrays.to_numpy_ndarrays()[0]).float()
        accuracy, loss = loop.score(model, torch.float32).tolist()
        return MetricRecord({"accuracy": accuracy, "loss": loss})

    @server.main()
    def serve(grid: Any, context: Any) -> None:
        rule = getattr(strategy, spec.strategy.name)(
            fraction_evaluate=0.0, min_train_nodes=spec.clients, min_available_nodes=spec.clients
        )
        initial = ArrayRecord([loop.engine.start(spec).model.numpy()])
        record(rule, scratch / spec.run_id, evaluate).start(grid, initial, spec.rounds)

    backend: Any = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": 2},
    }
    run_simulation(server, client, spec.clients, backend_config=backend)
    return float(fedsweep.export(scratch / spec.run_id, "runs")["accuracy"][0])


def timed(work: Any, specs: list[RunSpec], **pool: Any) -> tuple[float, list[float]]:
    start = time.perf_counter()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), **pool) as processes:
        accuracies = list(processes.map(work, specs))
    return time.perf_counter() - start, accuracies


def run(config: Path, out: Path, *flags: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "fedsweep", "run", str(config), "--out", str(out), *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--flower", type=int, default=2, help="federations to simulate in Flower")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, config = Path(folder), Path(folder) / "benchmark.yaml"
        dataset = {"path": str(options.data), "clients": 5, "rounds": options.rounds}
        grid = {"alphas": [1], "seeds": options.seeds, "local_epochs": [2]}
        content = {
            "datasets": {options.data.stem: dataset},
            **grid,
            "strategies": list(PAPER_STRATEGIES),
        }
        config.write_text(yaml.safe_dump(content | {"resources": {"gpus_per_task": 0}}))
        specs = [each.spec for each in read_study(config).identified()]

        (scratch / "tiny.yaml").write_text(yaml.safe_dump(TINY))
        tiny = [run(scratch / "tiny.yaml", scratch / f"tiny{n}", "--no-report") for n in range(4)]
        print(f"one tiny run: {tiny[0]:.1f} s at first, then at best {min(tiny):.1f} s", flush=True)
        ours = run(config, scratch / "out")
        accuracy = fedsweep.export(scratch / "out", "runs")["accuracy"].to_list()
        print(f"fedsweep run: {len(specs)} federations in {ours:.0f} s", flush=True)

        baselines = {
            "plain loop, two processes": (
                partial(plainly, options.data),
                specs,
                {"max_workers": 2},
            ),
            "Flower's simulation": (
                partial(with_flower, options.data, scratch),
                specs[: options.flower],
                {"max_workers": 1, "max_tasks_per_child": 1},
            ),
        }
        for name, (work, some, pool) in baselines.items():
            if some:
                seconds, theirs = timed(work, some, **pool)
                ratio = seconds / len(some) / (ours / len(specs))
                means = [sum(values[: len(some)]) / len(some) for values in (theirs, accuracy)]
                print(
                    f"{name}: {len(some)} in {seconds:.0f} s, {ratio:.2f}× as long each; "
                    f"mean accuracy {means[0]:.1%} against {means[1]:.1%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
