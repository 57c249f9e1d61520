"""``check``. How near its estimate comes is measured by workflows/benchmarks/check.py."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import cli, write_config

SLOW = """
import time
from flwr.serverapp.strategy import FedAvg

class Slow(FedAvg):
    def configure_train(self, *args):
        time.sleep(0.25)
        return super().configure_train(*args)
"""


def test_it_tries_each_kind_of_node_and_keeps_nothing(loopback, tmp_path):
    other = loopback.add_node(num_cpus=2)
    (tmp_path / "slow.py").write_text(SLOW)
    config = write_config(
        tmp_path,
        datasets={"digits": {"clients": 3, "rounds": 100, "train_size": 500}},
        strategies=["slow:Slow"],
        seeds=30,
        resources={"gpus_per_task": 0},
    )
    try:
        where = "--address", loopback.address, "--json"
        result = cli("check", config, *where, env=loopback.env, cwd=tmp_path)
    finally:
        loopback.remove_node(other)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    digits = {"train": 500, "test": 360, "shape": [1, 8, 8], "classes": 10}
    assert found["datasets"] == {"digits": digits}
    kinds = sorted((node["kind"], node["count"], node["slots"]) for node in found["nodes"])
    assert kinds == [("1 CPU and 1 GPU (V100)", 1, 1), ("2 CPU and 0 GPU", 1, 2)]
    # A round sleeps twice, to train and to value: no machine does it sooner.
    sleeps = 30 * 100 * 0.5
    assert all(node["node_seconds"] * node["slots"] >= sleeps for node in found["nodes"])
    assert sleeps / 3 <= found["parts"]["training"] < min(n["node_seconds"] for n in found["nodes"])
    assert found["seconds"] == pytest.approx(sum(found["parts"].values()), abs=0.3)
    assert {path.name for path in tmp_path.iterdir()} <= {"slow.py", "sweep.yaml", "__pycache__"}


@pytest.mark.slow
def test_a_vertical_study(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "results/cfb244e/vertical", tmp_path / "v")
    result = cli("check", tmp_path / "v" / "sweep.yaml")
    assert result.returncode == 0, result.stderr
    assert "columns" in result.stdout and "on the nodes now running" in result.stdout


def test_bad_data_is_refused(tmp_path):
    config = write_config(tmp_path, datasets={"own": {"path": "no.npz", "clients": 2, "rounds": 1}})
    result = cli("check", config)
    assert result.returncode == 2 and "no.npz" in result.stderr
