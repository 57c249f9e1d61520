import os
from pathlib import Path

import pytest

import fedsweep  # noqa: F401  Switches telemetry off before any test imports Flower or MLflow.

# Read by Ray on import; it keeps every Ray that a test starts or joins on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Tests run side by side, and would starve Ray's workers at their usual low priority.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# Else each of the hundreds of processes that the tests start would compile fedsweep again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests share one cache of compiled kernels, and not the user's unless it is named."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("FEDSWEEP_KERNELS", str(folder / "kernels"))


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
