"""A Ray cluster of several nodes on this machine, for tests of what crosses between nodes."""

import contextlib
import os
import sys
from pathlib import Path

from fedsweep.overrides import environment, replaced
from fedsweep.runner.cluster import private_environment
from tests.support import free_port


class Loopback:
    """A real Ray cluster on this machine: a head without CPUs, a worker with a declared V100.

    Only one that takes ``jobs`` has the dashboard, whose processes keep a core busy.
    """

    def __init__(self, home, jobs):
        from ray._raylet import AuthenticationTokenLoader
        from ray.cluster_utils import Cluster

        self.jobs = jobs
        self.variables = private_environment(home) | {"no_proxy": "127.0.0.1"}
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        # A job would otherwise join whichever Ray on this machine it finds first.
        self.variables["RAY_ADDRESS"] = f"127.0.0.1:{(gcs := free_port())}"
        self.env = os.environ | self.variables
        self.dashboard = f"http://127.0.0.1:{(port := free_port())}"
        AuthenticationTokenLoader.instance().reset_cache()
        head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": jobs, "dashboard_port": port}
        head |= {"dashboard_host": "127.0.0.1", "gcs_server_port": gcs}
        head |= {"dashboard_agent_listen_port": free_port()}
        # Ray would take half a minute to notice that a node is gone.
        checks = {"initial_delay_ms": 0, "period_ms": 300, "failure_threshold": 3}
        head["_system_config"] = {f"health_check_{key}": value for key, value in checks.items()}
        with self._starting():
            self.cluster = Cluster(True, head_node_args=head)
        self.address = self.cluster.address
        self.worker = None

    @contextlib.contextmanager
    def _starting(self):
        from ray._private import utils

        lean = {} if self.jobs else {"get_dashboard_dependency_error": ImportError}
        with environment(self.variables), replaced(utils, **lean):
            yield

    def add_node(self, **resources):
        with self._starting():
            return self.cluster.add_node(**resources)

    def remove_node(self, node):
        with environment(self.variables):
            self.cluster.remove_node(node, allow_graceful=False)

    def replace_worker(self, cpus=1, gpus=1, card="V100"):
        if self.worker:
            self.remove_node(self.worker)
        resources = {f"accelerator_type:{card}": 1}
        self.worker = self.add_node(num_cpus=cpus, num_gpus=gpus, resources=resources)
