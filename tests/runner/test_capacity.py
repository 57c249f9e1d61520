"""Requests against a real autoscaler, whose nodes are processes on this machine."""

import contextlib
import json
import sys

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.cluster_utils import Cluster

from fedsweep import InputError
from fedsweep.overrides import environment
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected, private_environment
from fedsweep.runner.study import Resources
from tests.support import FRESH_PYTHON, ROOT, free_port


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    import psutil  # Ray's own copy.
    from ray._raylet import AuthenticationTokenLoader

    home, port = tmp_path_factory.mktemp("home"), free_port()
    local = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    provider = {"type": "external", "module": local, "gcs_address": f"127.0.0.1:{port}"}
    provider |= {"head_node_id": FAKE_HEAD_NODE_ID, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    card = {"CPU": 1, "GPU": 1, "accelerator_type:V100": 1}
    kinds = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "v100": {"resources": card, "node_config": {}, "min_workers": 0, "max_workers": 1},
    }
    config = {"cluster_name": "test", "max_workers": 1, "provider": provider, "auth": {}}
    config |= {"file_mounts": {}, "cluster_synced_files": [], "idle_timeout_minutes": 5}
    steps = (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    )
    config |= {f"{step}_commands": [] for step in steps}
    config |= {"available_node_types": kinds, "head_node_type": "ray.head.default"}
    (home / "scaling.yaml").write_text(json.dumps(config))
    private = private_environment(home)
    scaling = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    scaling |= dict.fromkeys(
        ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID
    )
    node = {"num_cpus": 0, "num_gpus": 0, "gcs_server_port": port, "include_dashboard": False}
    node |= {"autoscaling_config": str(home / "scaling.yaml")}
    AuthenticationTokenLoader.instance().reset_cache()
    scaling["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
    with environment(private | scaling), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", FRESH_PYTHON)  # The autoscaler reads those on import.
        cluster = Cluster(
            True, head_node_args=node | {"_system_config": {"enable_autoscaler_v2": True}}
        )
    try:
        with environment(private), connected(cluster.address):
            yield home
    finally:
        monitor = psutil.Process(cluster.head_node.all_processes["monitor"][0].process.pid)
        started = monitor.children(recursive=True)
        cluster.shutdown()
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        AuthenticationTokenLoader.instance().reset_cache()


@pytest.mark.slow
def test_the_head_of_cluster_yaml_knows_its_workers_before_any_starts(head):
    bootstrap = head / "ray_bootstrap_config.yaml"
    bootstrap.write_text(yaml.safe_dump(yaml.safe_load((ROOT / "cluster.yaml").read_text())))
    try:
        assert resource_request(Resources(), True, joined=True) == {"num_cpus": 1, "num_gpus": 0.25}
    finally:
        bootstrap.write_text("{}")


@pytest.mark.slow
def test_the_autoscaler_refuses_one_card_and_starts_another(head):
    with pytest.raises(InputError, match=r"\(A100\), which no node has"):
        resource_request(Resources(accelerator="A100"), True, joined=True)
    request = resource_request(Resources(accelerator="V100"), True, joined=True)
    assert request["accelerator_type"] == "V100"
