import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import fedsweep
from fedsweep import InputError
from fedsweep.sweep.capacity import resource_request
from fedsweep.sweep.cluster import connected, environment
from fedsweep.sweep.study import Resources
from tests.support import ROOT, wait_until, write_config


def test_cluster_yaml_passes_rays_validator():
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    head, worker = config["available_node_types"].values()
    assert "GPU" not in head["resources"] and worker["resources"]["accelerator_type:V100"] == 1
    assert worker["node_config"]["scheduling"]["preemptible"] and worker["min_workers"] == 0
    assert config["auth_mode"] == "token" and config["provider"]["use_internal_ips"]
    assert "0.0.0.0" not in str(config) and "torch==2.10" in str(config["worker_setup_commands"])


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


def test_a_sweep_as_a_detached_job(loopback, tmp_path):
    (tmp_path / "my configs").mkdir()
    config, out = write_config(tmp_path / "my configs", seeds=1), tmp_path / "out $HOME"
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
