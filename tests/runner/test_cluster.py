import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import ray

import fedsweep
from fedsweep import InputError
from fedsweep.overrides import environment
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.study import Resources
from tests.data.test_files import idx_bytes
from tests.support import ROOT, cli, images, wait_until, write_config


def test_four_quarter_gpu_tasks_share_a_card_and_a_fifth_waits(loopback, tmp_path):
    def hold(folder, number):
        Path(folder, f"{number}.started").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while not Path(folder, "release").exists():
            time.sleep(0.05)
        return os.getpid()

    hold.__module__ = "__main__"
    loopback.replace_worker(cpus=6)
    with environment(loopback.variables), connected(loopback.address):
        with pytest.raises(InputError, match=r"\(A100\), which no node has.*\(V100\)"):
            resource_request(Resources(accelerator="A100"), True, joined=True)
        request = resource_request(Resources(), True, joined=True)
        task = ray.remote(max_calls=0, **request)(hold)
        tasks = [task.remote(str(tmp_path), number) for number in range(5)]
        wait_until(lambda: len(list(tmp_path.glob("*.started"))) >= 4)
        time.sleep(2)
        assert [path.read_text() for path in tmp_path.glob("*.started")] == ["0"] * 4
        (tmp_path / "release").touch()
        assert len(ray.get(tasks)) == 5


@pytest.mark.parametrize("loopback", ["jobs"], indirect=True)
def test_a_sweep_as_a_detached_job(loopback, tmp_path):
    (tmp_path / "my configs").mkdir()
    (tmp_path / "my configs" / ".gitignore").write_text("*.npz\n")
    np.savez(tmp_path / "my configs" / "d.npz", **images(shape=(8, 8, 1)))
    datasets = {"d": {"path": "d.npz", "clients": 2, "rounds": 1}}
    config = write_config(tmp_path / "my configs", seeds=1, datasets=datasets)
    out = tmp_path / "out $HOME"
    env = loopback.env | {"RAY_API_SERVER_ADDRESS": loopback.dashboard}

    def recipe(name, *args):
        command = [ROOT / "workflows" / name, *args]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout

    job = re.search(r"raysubmit_\w+", recipe("submit.sh", config, out, "--no-report"))[0]
    assert "2 of 2 runs done" in recipe("follow.sh", job)
    next(out.glob("shards/*")).unlink()
    job = re.search(r"raysubmit_\w+", recipe("rerun.sh", out, "--no-report"))[0]
    assert "1 to do" in recipe("follow.sh", job)
    assert fedsweep.status(out)["runs"]["done"] == 2


def test_only_the_driver_needs_a_built_in_dataset(loopback, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        labels = np.arange(40, dtype=np.uint8) % 10
        pixels = np.broadcast_to(labels[:, None, None], (40, 28, 28))
        (raw / f"{part}-images-idx3-ubyte").write_bytes(idx_bytes(pixels))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    config = write_config(tmp_path, datasets={"mnist": {"clients": 2, "rounds": 1}}, seeds=1)
    where = "--out", tmp_path / "out", "--address", loopback.address, "--no-report"
    result = cli("run", config, *where, env=loopback.env | {"FEDSWEEP_DATA": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert fedsweep.export(tmp_path / "out", "clients")["size"].sum() == 2 * 40


@pytest.mark.parametrize(("card", "gpus"), [("M2-Pro", 0), ("M60", 0.25)])
def test_an_apple_chip_is_no_gpu(loopback, card, gpus):
    loopback.replace_worker(card=card)
    with environment(loopback.variables), connected(loopback.address):
        for resources in (Resources(), Resources(gpus_per_task=0.25)):
            said = []
            assert resource_request(resources, True, True, said.append)["num_gpus"] == gpus
            assert ["CPU cores" in note for note in said] == [True] * (gpus == 0)
