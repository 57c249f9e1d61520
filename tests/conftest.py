import atexit
import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedsweep  # noqa: F401  Switches telemetry off before any test imports Flower or MLflow.
from tests import warm

# Read by Ray on import; it keeps every Ray that a test starts or joins on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Tests run side by side, and would starve Ray's workers at their usual low priority.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# A process of warm.py is not the child of what started it, so Ray's agents watch a pipe instead.
os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
# Else each of the hundreds of processes that the tests start would compile fedsweep again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests run side by side, so a library's idle threads would only spin on another test's core.
for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ.setdefault(_name, "1")
# The libraries hold millions of objects, which Python would keep searching for cycles.
gc.set_threshold(100_000)
# Compiled kernels are kept from one run of the tests to the next, apart from the user's.
os.environ.setdefault("FEDSWEEP_KERNELS", str(Path(__file__).parents[1] / ".kernel_cache"))
if "PYTEST_XDIST_WORKER" not in os.environ:
    _server = contextlib.ExitStack()
    os.environ["WARM_PYTHON"] = _server.enter_context(warm.serving())
    atexit.register(_server.close)


_shared_ray = contextlib.ExitStack()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark further slow tests, and put those that share a Ray together so that it starts once."""
    for item in items:
        if "loopback" in item.fixturenames or item.get_closest_marker("emulated"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("shared_ray"))


@pytest.fixture(scope="module", autouse=True)
def shared_ray(request, warm_python, own_choices):
    """Keep one Ray running for all modules marked ``shared_ray``. Their sweeps find it and use it.

    Any other module starts without one, since it may need a cluster or send modules of its own.
    """
    if not request.node.get_closest_marker("shared_ray"):
        _shared_ray.close()
        return
    import ray

    from fedsweep.runner.cluster import connected

    if not ray.is_initialized():
        _shared_ray.enter_context(connected(None))


def pytest_sessionfinish():
    _shared_ray.close()


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def warm_python(request):
    """Whatever starts ``sys.executable``, as Ray and MLflow do, gets the Python of warm.py."""
    shares_ray = any(item.get_closest_marker("shared_ray") for item in request.session.items)
    if shares_ray:
        # Its first use imports the libraries, which can take longer than a starting Ray will wait.
        subprocess.run([os.environ["WARM_PYTHON"], "-c", "pass"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", os.environ["WARM_PYTHON"])
        yield


@pytest.fixture(scope="session", autouse=True)
def own_choices(tmp_path_factory):
    """The addresses and folders that tests trust are not added to the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real data and published answers in ../shared")
    return folder


@pytest.fixture(scope="module")
def loopback(request, tmp_path_factory):
    from ray._raylet import AuthenticationTokenLoader

    from tests.loopback import Loopback

    cluster = Loopback(tmp_path_factory.mktemp("home"), getattr(request, "param", "") == "jobs")
    try:
        cluster.replace_worker()
        yield cluster
    finally:
        cluster.cluster.shutdown()
        AuthenticationTokenLoader.instance().reset_cache()
