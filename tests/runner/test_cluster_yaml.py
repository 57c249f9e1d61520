"""cluster.yaml, as far as it can be tried without a cloud."""

import importlib
import os
import subprocess
import sys
import zipfile
from unittest.mock import MagicMock, patch

import pytest
import yaml
from ray._common.usage import usage_lib
from ray.autoscaler._private.util import prepare_config, validate_config

import fedsweep
from fedsweep.overrides import environment
from fedsweep.runner.cluster import private_environment
from tests.support import ROOT

CONFIG = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_it_passes_rays_validator():
    validate_config(config := prepare_config(CONFIG))
    head, worker = config["available_node_types"].values()
    assert "GPU" not in head["resources"] and worker["resources"]["accelerator_type:V100"] == 1
    scheduling = worker["node_config"]["scheduling"]
    assert scheduling["provisioningModel"] == "SPOT" and worker["min_workers"] == 0
    assert scheduling["instanceTerminationAction"] == "DELETE"
    assert all(disk["autoDelete"] for disk in worker["node_config"]["disks"])
    assert config["auth_mode"] == "token" and config["provider"]["use_internal_ips"]
    assert "0.0.0.0" not in str(config)


def test_ray_adds_no_public_address():
    google = "google_auth_httplib2 httplib2 googleapiclient googleapiclient.discovery"
    google += " googleapiclient.errors"
    with patch.dict(sys.modules, dict.fromkeys(google.split(), MagicMock())):
        gcp = importlib.import_module("ray.autoscaler._private.gcp.config")
    assert "accessConfigs" not in str(gcp._configure_subnet(CONFIG, MagicMock()))
    bare = CONFIG | {"available_node_types": {"any": {"node_config": {}}}}
    assert "accessConfigs" in str(gcp._configure_subnet(bare, MagicMock()))


def test_init_writes_the_pins_that_it_mounts(tmp_path):
    assert tmp_path / CONFIG["file_mounts"]["~/constraints.txt"] in fedsweep.init(tmp_path)


def wheel(folder, name, version, code="", requires=""):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", code or f"print({version!r})")
        head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", head + (requires and f"Requires-Dist: {requires}\n"))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")


def test_no_head_reports_that_usage_statistics_are_off(tmp_path):
    """Ray sends one report even then, unless it has nowhere to send it."""
    (start,) = (command for command in CONFIG["head_start_ray_commands"] if "--head" in command)
    (ray := tmp_path / "venv" / "bin" / "ray").parent.mkdir(parents=True)
    ray.write_text('#!/bin/sh\necho "[${RAY_USAGE_STATS_REPORT_URL-unset}]"')
    ray.chmod(0o700)
    started = subprocess.run(["/bin/sh", "-c", start], env={"HOME": str(tmp_path)}, stdout=-1)
    assert started.stdout == b"[]\n" and usage_lib._usage_stats_report_url()
    with environment(private_environment(tmp_path)):
        assert usage_lib._usage_stats_report_url() == ""


@pytest.mark.slow
def test_nodes_follow_the_pins_and_take_a_rebuilt_wheel(tmp_path):
    """The real commands, on toy packages."""
    offered = [("torch", "2.10.0"), ("torchvision", "0.25.0"), ("polars", "1.0"), ("polars", "2.0")]
    for name, version in offered:
        wheel(tmp_path / "index", name, version)
    (tmp_path / "constraints.txt").write_text("polars==1.0\ntorch==2.14.1\ntorchvision==0.29.1\n")
    commands = [c for c in CONFIG["setup_commands"] if not c.startswith(("sudo", "cloud-init"))]
    commands.append("~/venv/bin/python -Bc 'import fedsweep, polars, torch'")
    env = {"HOME": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "index")}
    env |= {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
    for build in ("first", "rebuilt"):
        wheel(tmp_path / "dist", "fedsweep", "0.1.0", f"print({build!r})", "polars")
        script = ["bash", "-ec", "\n".join(commands)]
        result = subprocess.run(script, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout.split() == [build, "1.0", "2.10.0"], result.stderr
