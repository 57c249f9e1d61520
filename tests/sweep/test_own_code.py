"""A user's model or strategy in a sweep."""

import json
import sys

import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import read_study
from fedsweep.training.models import build_network
from tests.support import cli, write_config

INNER = """
from flwr.serverapp.strategy import FedAvg

class Inner(FedAvg):
    pass
"""
MODEL = """
import os
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))

    def forward(self, x):
        if len(x) == {batch}:
            print("a batch of", len(x))
            os.write(2, b"from compiled code")
            return self.layers(x[..., :3])
        return self.layers(x)
"""


def wrapping(inner):
    name = "flwr.serverapp.strategy:DifferentialPrivacyServerSideFixedClipping"
    private = {"noise_multiplier": 0.0, "clipping_norm": 10.0, "num_sampled_clients": 3}
    return {"name": name, "strategy": inner, **private}


def specs(config):
    return [run.spec for run in read_study(config).identified()]


@pytest.mark.parametrize(
    "inner",
    [{"name": "nested:Inner"}, {"name": "nested.Inner"}, wrapping({"name": "nested:Inner"})],
)
def test_editing_a_nested_strategy_renames_only_its_runs(tmp_path, inner):
    flowers = wrapping({"name": "flwr.serverapp.strategy:FedAvg"}) | {"label": "flower's"}
    strategies = [wrapping(inner), flowers, "flwr.serverapp.strategy:FedAvg"]
    config = write_config(tmp_path, seeds=1, strategies=strategies)
    (tmp_path / "nested.py").write_text(INNER)
    before = specs(config)
    (tmp_path / "nested.py").write_text(INNER + "    edited = True\n")
    assert [a.run_id == b.run_id for a, b in zip(before, specs(config), strict=True)] == [0, 1, 1]
    assert before[1].strategy.source == before[2].strategy.source


def test_a_nested_strategy_reaches_the_workers(loopback, tmp_path):
    (tmp_path / "nested.py").write_text(INNER)
    config = write_config(tmp_path, seeds=1, strategies=[wrapping({"name": "nested:Inner"})])
    where = "--out", tmp_path / "out", "--address", loopback.address, "--no-report"
    result = cli("run", config, *where, env=loopback.env)
    assert result.returncode == 0 and "1 of 1 runs done" in result.stdout, result.stderr


@pytest.mark.slow
def test_an_exception_shows_their_line_and_their_prints_are_kept(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL.format(batch=17))
    training = {"model": "mine:Net", "batch_size": 17}
    config = write_config(tmp_path, seeds=1, strategies=["FedAvg"], training=training)
    result = cli("run", config, "--out", tmp_path / "out")
    line = "at mine.py, line 14, in forward: return self.layers(x[..., :3])"
    assert result.returncode == 1 and line in result.stdout
    assert "Traceback" in fedsweep.status(tmp_path / "out")["failures"][0]["error"]
    (log,) = tmp_path.glob("out/logs/*.log")
    assert (
        "a batch of 17\nfrom compiled code" in log.read_text() and str(log.parent) in result.stderr
    )
    checked = cli("check", config)
    assert checked.returncode == 1 and line in checked.stderr


@pytest.mark.slow
def test_so_does_one_in_a_search(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL.format(batch=17))
    search = {"samples": 2, "training": {"batch_size": {"choice": [17]}}}
    config = write_config(
        tmp_path, strategies=["FedAvg"], training={"model": "mine:Net"}, tune=search
    )
    result = cli("tune", config, "--out", tmp_path / "out")
    assert result.returncode == 1 and "1 trials failed" in result.stdout, result.stderr
    assert "at mine.py, line 14, in forward" in cli("status", tmp_path / "out").stdout
    (log,) = tmp_path.glob("out/logs/*.log")
    assert "Trial 1:\na batch of 17\nfrom compiled code" in log.read_text()


def test_so_does_one_before_the_sweep_starts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "early.py").write_text(MODEL.format(batch=2))
    with pytest.raises(InputError, match=r"at early\.py, line 14, in forward"):
        fedsweep.run(write_config(tmp_path, training={"model": "early:Net"}), tmp_path / "out")


DRAWING = """
import random
import numpy as np
import torch
from torch import nn

def model():
    layer = nn.Linear(64, 10)
    layer.weight.data = torch.tensor({draw}, dtype=torch.float32)
    return nn.Sequential(nn.Flatten(), layer)
"""


@pytest.mark.parametrize(
    "draw",
    ["np.random.normal(size=(10, 64))", "[[random.random() for _ in range(64)]] * 10"],
)
def test_a_factory_that_draws_from_numpy_or_python_follows_the_runs_seed(
    tmp_path, monkeypatch, draw
):
    (tmp_path / "drawing.py").write_text(DRAWING.format(draw=draw))
    config = write_config(tmp_path, training={"model": "drawing:model"})
    assert specs(config)[0].run_id == specs(config)[0].run_id
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "drawing", raising=False)
    network = build_network("drawing:model", (1, 8, 8), 10)
    first, again, other = (network.initial(seed)[:640] for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)


def test_a_factory_with_an_unseeded_generator_of_its_own_is_refused(tmp_path):
    draw = "np.random.default_rng().normal(size=(10, 64))"
    (tmp_path / "unseeded.py").write_text(DRAWING.format(draw=draw))
    with pytest.raises(InputError, match="other weights each time"):
        specs(write_config(tmp_path, training={"model": "unseeded:model"}))


EXITING = """
import sys
from flwr.serverapp.strategy import FedAvg

def leave(*args, **kwargs):
    sys.exit()

class Leaving(FedAvg):
    aggregate_train = leave
"""


@pytest.mark.parametrize("on_import", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"datasets": {"own": {"loader": "exiting:leave", "clients": 2, "rounds": 1}}},
        {"training": {"model": "exiting:leave"}},
        {"strategies": ["exiting:Leaving"]},
        {"valuation": {"measures": "exiting:leave"}},
    ],
    ids=["loader", "model", "strategy", "measure"],
)
def test_code_that_exits_is_an_error(tmp_path, changes, on_import):
    (tmp_path / "exiting.py").write_text(EXITING + "leave()" * on_import)
    result = cli("run", write_config(tmp_path, **changes), "--out", tmp_path / "out")
    assert result.returncode == 2 and "SystemExit" in result.stderr


LOADER = """
import os
import numpy as np

def load():
    print("reading")
    os.system("echo unpacking")
    x, y = np.random.normal(size=(60, 3)), np.arange(60) % 2
    client = {clients} * 10
    return dict(x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:], client=client)
"""


def with_loader(folder, clients):
    (folder / "loading.py").write_text(LOADER.format(clients=clients))
    dataset = {"loader": "loading:load", "rounds": 1}
    return write_config(folder, datasets={"own": dataset}, alphas=None)


def test_a_loader_that_prints_leaves_json_whole_and_draws_the_same_data(tmp_path):
    config = with_loader(tmp_path, "['a', 'a', 'b', 'b']")
    result = cli("plan", config, "--json")
    assert json.loads(result.stdout)["runs"] == 4
    assert "reading" in result.stderr and "unpacking" in result.stderr
    assert specs(config)[0].data == specs(config)[0].data


@pytest.mark.parametrize(
    "clients", ["[1, 1, 2, np.nan]", "['a', 'a', 'b', np.nan]", "[1, 1, 2, None]"]
)
def test_a_missing_client_name_is_refused(tmp_path, clients):
    with pytest.raises(InputError, match="missing"):
        specs(with_loader(tmp_path, clients))
