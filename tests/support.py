"""Small sweeps to run, and hand-made records to analyse."""

import contextlib
import io
import itertools
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import yaml

import fedsweep
import fedsweep.cli
from fedsweep.data.dataset import from_arrays
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import PLAN_SCHEMA
from fedsweep.results.federations import to_frame, to_row
from fedsweep.results.record import Record
from fedsweep.seeds import digest
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network

ROOT = Path(__file__).parents[1]
CPU = Hardware(torch.device("cpu"))
FRESH_PYTHON = sys.executable
"""The real interpreter. During the tests, ``sys.executable`` is the one of warm.py."""
FRESH_FEDSWEEP = [FRESH_PYTHON, "-m", "fedsweep"]
FRESH_DRIVER = [
    *(FRESH_PYTHON, "-c"),
    "import os, sys; sys.executable = os.environ['WARM_PYTHON']; import fedsweep.__main__",
]
"""The command in a real interpreter, while the Ray that it starts has warm workers."""
FEDSWEEP = [os.environ["WARM_PYTHON"], "-m", "fedsweep"]

TINY = {
    "datasets": {"digits": {"clients": 3, "rounds": 3}},
    "alphas": [1],
    "seeds": 2,
    "local_epochs": [1],
    "strategies": ["FedAvg", "FedYogi"],
}


def write_config(folder, file="sweep.yaml", **changes):
    path = folder / file
    path.write_text(yaml.safe_dump(TINY | changes, sort_keys=False))
    return path


def cli(*args, fresh=False, **options):
    command = [*(FRESH_FEDSWEEP if fresh else FEDSWEEP), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def cli_in_process(*args, cwd="."):
    """Run a command in this process, which is quicker, and return what ``cli`` would.

    Use ``cli`` for a command that imports a user's code, reads the environment or is sent signals.
    """
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as stop,
    ):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["fedsweep", *map(str, args)])
        patch.setattr("fedsweep.cli.open_streams", lambda: None)  # It would undo the redirection.
        patch.setattr("typer.rich_utils.MAX_WIDTH", 200)
        fedsweep.cli.main()
    printed = [stream.detach().getvalue().decode() for stream in (stdout, stderr)]
    return subprocess.CompletedProcess(args, stop.value.code or 0, *printed)


def unshared(flag, *tools):
    """The start of a shell command that runs in a namespace of its own."""
    tools = ("unshare", *tools)
    if not all(map(shutil.which, tools)) or subprocess.run(["unshare", flag, "true"]).returncode:
        pytest.skip(f"needs {', '.join(tools)} and the right to make namespaces")
    return ["unshare", flag, "sh", "-c"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_text(folder):
    """Everything in a folder's files that a reader could find, by file."""
    found = {}
    for path, content in contents(folder).items():
        if path.suffix == ".parquet":
            content = repr(pl.read_parquet(content).to_dicts()).encode()
        found[path] = re.sub(r"base64,[^\"]*", "", content.decode("latin-1"))
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def mlflow_runs(folder=None, name="sweep", uri=None):
    """Every federation's MLflow run, asked of MLflow itself."""
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{folder}/mlflow.db")
    experiment = client.get_experiment_by_name(name)
    runs = client.search_runs([experiment.experiment_id], max_results=5000) if experiment else []
    return [run for run in runs if "fedsweep.run_id" in run.data.tags]


def images(train=150, test=40, shape=(28, 28, 1), classes=4):
    """Learnable images: a pattern for each class, under noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=train + test)
    x = rng.integers(0, 128, (classes, *shape))[labels] + rng.integers(
        0, 128, (len(labels), *shape)
    )
    x = x.astype(np.uint8)
    return {
        "x_train": x[:train],
        "y_train": labels[:train],
        "x_test": x[train:],
        "y_test": labels[train:],
    }


def partners(names="abc", rows=300, seed=0):
    """Tables of patients from one population. Their label depends on all but the ward."""
    rng, frames = np.random.default_rng(seed), {}
    for name in names:
        age, level = rng.normal(size=(2, rows))
        ill = 1.5 * age - 2 * level + rng.logistic(size=rows) > 0
        frames[name] = pl.DataFrame(
            {
                "age": (50 + 10 * age).round().astype(int),
                "blood_level": (5 + level).round(4),
                "ward": rng.choice(["east", "west"], rows),
                "ill": np.where(ill, "yes", "no"),
            }
        )
    return frames


def engine(model="mlp", shape=(8, 8, 1), augment=False, hardware=CPU, backend="auto", **more):
    dataset = from_arrays(**images(shape=shape))
    data = ResidentData(dataset, hardware.device, augment)
    network = build_network(model, dataset.shape, dataset.classes)
    return Engine(choose_backend(network, data, hardware, backend, **more))


def shapley_by_orders(game):
    """The definition itself: the mean marginal contribution over all orders of arrival."""
    players = len(game).bit_length() - 1
    values = np.zeros(players)
    for order in itertools.permutations(range(players)):
        mask = 0
        for player in order:
            values[player] += game[mask | 1 << player] - game[mask]
            mask |= 1 << player
    return values / math.factorial(players)


def additive(values, start=0.1):
    """Round games whose Shapley values are these (rounds × clients), with loss 1 − accuracy."""
    games = []
    for row in np.asarray(values, dtype=float):
        members = all_coalitions(len(row))
        accuracy = start + members @ row
        start, utilities = accuracy[-1], np.stack([accuracy, 1 - accuracy], axis=1)
        everyone = tuple(range(len(row)))
        games.append(
            RoundGame(everyone, members, utilities, "exact", "FedAvg", tuple(utilities[-1]))
        )
    return games


def store(folder, runs, name="sweep"):
    """A record of hand-made runs. Each has ``values`` or ``games``, and any axes that differ."""
    plan, rows, errors = [], [], {}
    for run in runs:
        games = run.get("games") or additive(run["values"])
        sizes = run.get("sizes", [100] * len(games[0].participants))
        axes = {"dataset": "toy", "alpha": 1.0, "seed": 0, "local_epochs": 1, "strategy": "FedAvg"}
        axes |= {"replicate": 0, "split": "size", "scenario": "clean", "valuation": "own"}
        axes |= {"rounds": len(games), "clients": len(sizes), "planted": None, "copy_of": None}
        axes |= {"algorithm": run.get("strategy", "FedAvg")}
        axes["origin"] = "named" if run.get("alpha", 1) is None else "dealt"
        axes |= {key: value for key, value in run.items() if key in PLAN_SCHEMA}
        if isinstance(axes["planted"], int):
            axes["planted"] = [axes["planted"]]
        run_id, status = digest(axes)[:16], run.get("status", "done")
        plan.append({"run_id": run_id, "shard": "s0", **axes})
        names = run.get("names", [str(client) for client in range(len(sizes))])
        if status == "failed":
            errors[run_id] = "RuntimeError: planted"
        elif status != "pending":
            rows.append(to_row(run_id, {}, "{}", names, sizes, 10, games, status == "diverged"))
    record = Record(folder)
    schema = {"run_id": pl.String, "shard": pl.String, **PLAN_SCHEMA}
    record.write_plan({"kind": "horizontal", "name": name}, pl.DataFrame(plan, schema))
    if rows:
        record.write_results("s0", to_frame(rows))
    record.write_failures("s0", errors)
    return folder


def reported_sweep(folder, runs):
    """A stored sweep with its report and its mlflow.db."""
    fedsweep.report(folder := store(folder, runs))
    fedsweep.sync(folder)
    return folder
