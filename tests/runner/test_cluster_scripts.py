"""What submit.sh sends and fetch.sh brings back. `ray rsync-down` needs SSH, so cp stands in."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedsweep
from fedsweep.runner.cluster import connected
from tests.support import ROOT, images, store, write_config

# As rsync, it makes only the last folder of a path. It fails once, as when a file vanishes.
RAY = """#!/bin/bash
[ -d "$(dirname "$4")" ] || exit 11
[ -e "$0.tried" ] || { touch "$0.tried"; exit 24; }
mkdir -p "$4" && cp -R "$3." "$4"
"""
RUNS = [{"values": [[0.3, 0.1]], "seed": seed} for seed in range(2)]


def fetch(folder, *options):
    (folder / "ray").write_text(RAY)
    (folder / "ray").chmod(0o700)
    env = os.environ | {"PATH": f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [ROOT / "workflows" / "fetch.sh", *options, folder / "head", "sweeps/paper"]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_a_fetch_says_whole_only_of_a_whole_copy(tmp_path):
    store(tmp_path / "head", [RUNS[0], RUNS[1] | {"status": "pending"}])
    (tmp_path / "head" / "mlflow.db").write_text("half a database")
    running = fetch(tmp_path)
    assert (
        running.returncode == 0
        and "1 of 2 runs" in running.stdout
        and "whole" not in running.stdout
    )
    assert fedsweep.sync(tmp_path / "sweeps" / "paper") == 1
    assert fetch(tmp_path, "--finished").returncode == 3

    store(tmp_path / "head", RUNS)
    finished = fetch(tmp_path, "--finished")
    assert finished.returncode == 0 and "whole: all 2 runs" in finished.stdout

    for shard in (tmp_path / "head" / "shards").iterdir():
        shard.write_bytes(shard.read_bytes()[:-9])
    damaged = fetch(tmp_path)
    assert damaged.returncode == 1 and "NOT whole" in damaged.stderr


def pack(config, folder, *options):
    command = [sys.executable, ROOT / "workflows" / "pack.py", config, folder, *options]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def test_a_job_gets_what_its_config_needs_and_no_more(tmp_path):
    for name in ("data", "configs"):
        (tmp_path / name).mkdir()
    np.savez(tmp_path / "data" / "d.npz", **images(shape=(8, 8, 1)))
    (tmp_path / "data" / "width.txt").write_text("64")
    (tmp_path / "configs" / "unused.bin").write_text("x")
    layers = "nn.Flatten(), nn.Linear(int(open('../data/width.txt').read()), 4)"
    (tmp_path / "configs" / "net.py").write_text(
        f"from torch import nn\nnet = lambda: nn.Sequential({layers})"
    )
    dataset = {"d": {"path": "../data/d.npz", "clients": 2, "rounds": 1}}
    config = write_config(tmp_path / "configs", datasets=dataset, training={"model": "net:net"})
    assert pack(config, tmp_path / "up", "--no-report").stdout == "configs/sweep.yaml\n"
    sent = {str(path.relative_to(tmp_path / "up")) for path in (tmp_path / "up").rglob("*.*")}
    assert sent == {"configs/sweep.yaml", "configs/net.py", "data/d.npz", "data/width.txt"}

    os.truncate(tmp_path / "data" / "d.npz", 2**27)
    result = pack(config, tmp_path / "large", "--set", "training.model=mlp")
    assert result.returncode == 2 and "128 MiB" in result.stderr and "rsync-up" in result.stderr
    result = pack(config, tmp_path / "there", "--set", "datasets.d.path=/on/the/head.npz")
    assert result.returncode == 0 and "the head must have it" in result.stderr


def test_a_ray_that_cannot_be_kept_private_is_not_started(monkeypatch):
    from ray._private.node import Node

    monkeypatch.delattr(Node, "start_api_server")
    with (
        pytest.raises(OSError, match="version of ray, which has no start_api_server"),
        connected(None),
    ):
        pass
