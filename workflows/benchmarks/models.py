"""Time one round of models that the fused kernels do not cover, with its valuation, on one core.

    python -m workflows.benchmarks.models cifar10.npz [--repeats N] [--no-flower]

Five clients train for an epoch, and all 31 coalitions' models are scored. fedsweep is compared with
a plain PyTorch loop, with that loop tuned by hand, and with Flower's simulation of the plain loop.
Flower's rounds are valued by ``record``, which scores seven more models for the direction rule.
All run with fedsweep's settings of the memory allocator. The first round is timed apart, since it
runs a frozen backbone, and of the later ones the median is given.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

import fedsweep
from fedsweep.data.files import load_path
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training
from fedsweep.games.coalitions import all_coalitions
from fedsweep.runner.cluster import private_environment
from fedsweep.sweep.executor import build_engine
from fedsweep.training.hardware import Hardware
from fedsweep.training.image_models import resnet18

CLIENTS, BATCH_SIZE, LR = 5, 32, 0.001
MODELS = {
    "ResNet-8": "resnet8",
    "A head on a frozen ResNet-18": "workflows.benchmarks.models:HeadOnFrozenResNet",
}
State = dict[str, Tensor]


class HeadOnFrozenResNet(nn.Module):
    """A linear head on a frozen ResNet-18, whose weights are random here."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.backbone = resnet18(shape, 512).requires_grad_(False)
        self.head = nn.Linear(512, classes)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


@cache
def set_up(path: Path, model: str) -> tuple[Engine, RunSpec]:
    """Return an engine for this model on one core, and the settings of a run."""
    torch.set_num_threads(1)
    cpu = Hardware.claim(0)
    spec = RunSpec(
        dataset=path.stem,
        data="",
        clients=CLIENTS,
        rounds=1000,
        alpha=100,
        seed=0,
        local_epochs=1,
        strategy=builtin("FedAvg"),
        training=Training(model, lr=LR, batch_size=BATCH_SIZE),
    )
    return build_engine([spec], ResidentData(load_path(path), cpu.device), cpu), spec


class Loop:
    """A federation as a researcher would write it, with one module and its state dicts.

    If ``tuned``, images have their channels last, Adam is fused, scoring is in inference mode, and
    only the tensors that training changes are copied and averaged.
    """

    def __init__(self, engine: Engine, spec: RunSpec, tuned: bool, scoring_batch: int = 256):
        self.tuned = tuned
        self.scoring_batch = scoring_batch
        self.format = torch.channels_last if tuned else torch.contiguous_format
        self.module = engine.network.module()
        engine.network.load(self.module, engine.start(spec).model)
        self.module.to(memory_format=self.format)
        self.left_out = set(engine.network.fixed) if tuned else set()
        self.state = self.copy_of_state()
        data = engine.data
        self.clients = [
            (data.unaugmented(torch.tensor(client.rows)), torch.tensor(client.labels).long())
            for client in engine.clients(spec)
        ]
        self.x_test = data.x_test.contiguous(memory_format=self.format)
        self.y_test = data.y_test

    def copy_of_state(self) -> State:
        state = self.module.state_dict()
        return copy.deepcopy({name: state[name] for name in state if name not in self.left_out})

    def train(self, state: State, client: int) -> State:
        images, labels = self.clients[client]
        self.module.load_state_dict(state, strict=False)
        self.module.train()
        parameters = [weight for weight in self.module.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(parameters, LR, fused=self.tuned)
        for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
            if len(rows) > 1:
                optimizer.zero_grad()
                outputs = self.module(images[rows].contiguous(memory_format=self.format))
                functional.cross_entropy(outputs, labels[rows]).backward()
                optimizer.step()
        return self.copy_of_state()

    def score(self, state: State) -> tuple[float, float]:
        self.module.load_state_dict(state, strict=False)
        self.module.eval()
        with torch.inference_mode() if self.tuned else torch.no_grad():
            outputs = torch.cat([self.module(x) for x in self.x_test.split(self.scoring_batch)])
        accuracy = (outputs.argmax(1) == self.y_test).float().mean()
        return float(accuracy), float(functional.cross_entropy(outputs, self.y_test))

    def play_round(self) -> None:
        trained = [self.train(self.state, client) for client in range(CLIENTS)]
        sizes = [len(labels) for _, labels in self.clients]
        for coalition in all_coalitions(CLIENTS)[1:]:
            members = coalition.nonzero()[0]
            total = sum(sizes[client] for client in members)
            self.state = {  # The last coalition is that of all clients.
                name: torch.stack([trained[k][name] * (sizes[k] / total) for k in members]).sum(0)
                for name in self.state
            }
            self.score(self.state)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def tuned_loop(engine: Engine, spec: RunSpec) -> Loop:
    """Return the tuned loop, with the scoring batch that is fastest on this machine."""
    loop = Loop(engine, spec, tuned=True)
    times = {}
    for size in (16, 32, 64, 128, 256, 512):
        loop.scoring_batch = size
        times[size] = min(seconds(lambda: loop.score(loop.state)) for _ in range(3))
    loop.scoring_batch = min(times, key=times.__getitem__)
    return loop


@cache
def plain_loop(path: Path, model: str) -> Loop:
    return Loop(*set_up(path, model), tuned=False)


def flower_rounds(path: Path, model: str, scratch: Path, rounds: int) -> list[float]:
    """Return the seconds of each round of the plain loop in Flower's simulation, on one core."""
    os.environ.update(private_environment(scratch))
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    from fedsweep.flower import record

    client, server = ClientApp(), ServerApp()
    loop = plain_loop(path, model)
    round_ends: list[float] = []

    @client.train()
    def train(message: Any, context: Any) -> Any:
        # Ray's actor cannot refer to this script, but can import it and keep a loop of its own.
        loop = import_module("workflows.benchmarks.models").plain_loop(path, model)
        number = int(context.node_config["partition-id"])
        state = loop.train(message.content["arrays"].to_torch_state_dict(), number)
        size = MetricRecord({"num-examples": len(loop.clients[number][1])})
        return Message(
            RecordDict({"arrays": ArrayRecord(state), "metrics": size}), reply_to=message
        )

    def evaluate(server_round: int, arrays: Any) -> Any:
        accuracy, loss = loop.score(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": accuracy, "loss": loss})

    @server.main()
    def serve(grid: Any, context: Any) -> None:
        strategy = FedAvg(
            fraction_evaluate=0.0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS
        )
        record(strategy, scratch / "recording", evaluate).start(
            grid,
            ArrayRecord(loop.state),
            rounds,
            evaluate_fn=lambda *_: round_ends.append(time.perf_counter()),
        )

    backend: Any = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 1}}
    run_simulation(server, client, CLIENTS, backend_config=backend)
    scored = len(fedsweep.export(scratch / "recording", "utilities"))
    if scored != rounds * 2**CLIENTS:
        raise RuntimeError("some of Flower's clients failed, so its rounds were not whole")
    return [end - start for start, end in pairwise(round_ends)]


def time_model(path: Path, model: str, repeats: int, with_flower: bool) -> dict[str, list[float]]:
    """Return the seconds of each round, for each way to run it. The ways take turns."""
    engine, spec = set_up(path, model)
    states: list[Any] = []

    def play_round() -> None:
        states[:] = engine.advance(states or [engine.start(spec)])

    times = {"fedsweep": [seconds(play_round)]}  # Before a loop's set-up can run the backbone.
    ways = {
        "fedsweep": play_round,
        "tuned loop": tuned_loop(engine, spec).play_round,
        "plain loop": Loop(engine, spec, tuned=False).play_round,
    }
    for name in ("tuned loop", "plain loop"):
        times[name] = [seconds(ways[name])]
    for _ in range(repeats):
        for name, work in ways.items():
            times[name].append(seconds(work))
    if with_flower:
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn) as process:
            job = process.submit(flower_rounds, path, model, Path(scratch), 2)
            times["Flower's simulation"] = job.result()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-flower", action="store_true")
    options = parser.parse_args()
    for title, model in MODELS.items():
        times = time_model(options.data, model, options.repeats, not options.no_flower)
        ours = statistics.median(times["fedsweep"][1:])
        print(title)
        for name, (first, *later) in times.items():
            median = statistics.median(later)
            print(
                f"  {name}: first {first:.2f} s, then {median:.2f} s, {median / ours:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
