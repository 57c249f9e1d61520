"""The Dockerfile and the RayJob, as far as they can be tried without Docker or Kubernetes."""

import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.scripts.scripts import start

import fedsweep
from tests.support import cli, write_config

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "workflows" / "kubernetes"
JOB = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]
CLUSTER = JOB["rayClusterSpec"]


def test_rays_autoscaler_reads_the_cluster_as_a_head_and_gpu_workers():
    resource = {"metadata": {"name": "fedsweep", "namespace": "default"}, "spec": CLUSTER}
    node_types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    assert node_types["headgroup"]["resources"]["CPU"] == 0
    worker = node_types["gpu"]
    assert (worker["resources"]["CPU"], worker["resources"]["GPU"]) == (4, 1)
    assert (worker["min_workers"], worker["max_workers"]) == (0, 16)
    assert CLUSTER["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    flags = {flag for parameter in start.params for flag in parameter.opts}
    assert {f"--{name}" for name in CLUSTER["headGroupSpec"]["rayStartParams"]} <= flags


@pytest.mark.slow
def test_a_resubmitted_job_finds_its_runs_on_the_volume(loopback, tmp_path):
    head = CLUSTER["headGroupSpec"]["template"]["spec"]
    claim = yaml.safe_load((FOLDER / "volume.yaml").read_text())["metadata"]["name"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": claim}} in head["volumes"]
    command = JOB["entrypoint"]
    for mount in head["containers"][0]["volumeMounts"]:
        (tmp_path / mount["name"]).mkdir()
        command = command.replace(f" {mount['mountPath']}/", f" {tmp_path / mount['name']}/")
    write_config(tmp_path / "config", seeds=1)
    arguments = [*shlex.split(command)[1:], "--no-report"]
    assert cli(*arguments, env=loopback.env).returncode == 0
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/sweep/shards/*")}
    assert cli(*arguments, env=loopback.env).returncode == 0
    assert stored and stored == {path: path.stat().st_mtime_ns for path in stored}
    assert set(fedsweep.export(tmp_path / "data" / "sweep", "runs")["status"]) == {"done"}


@pytest.mark.slow
def test_the_files_that_the_dockerfile_copies_make_the_package(tmp_path):
    allowed = (FOLDER / "Dockerfile.dockerignore").read_text().split()
    for line in (FOLDER / "Dockerfile").read_text().splitlines():
        for name in line.split()[1:-1] if line.startswith("COPY ") else ():
            assert f"!{name}" in allowed
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, tmp_path / name)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True
    )
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert "fedsweep/training/backends/cuda/model.cu" in zipfile.ZipFile(wheel).namelist()
