"""Recording and paying need only what workflows/recorder installs."""

import subprocess
import tomllib

from packaging.requirements import Requirement

from tests.support import FRESH_PYTHON, ROOT

SCRIPT = """
import sys
heavy = "torch ray mlflow pandas matplotlib seaborn sklearn numba pyarrow opendp PIL cloudpickle"
sys.modules.update(dict.fromkeys(heavy.split()))
import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import SimpleClientManager
from flwr.server.strategy import FedAvg
from types import SimpleNamespace
import fedsweep
from fedsweep.flower import record

def evaluate(number, arrays, config):
    loss = float(np.square(arrays[0] - 1).mean())
    return loss, {"accuracy": 1 - loss}

strategy = record(FedAvg(min_fit_clients=0, min_available_clients=0), "out", evaluate)
manager = SimpleClientManager()
manager.register(SimpleNamespace(cid="a"))
strategy.configure_fit(1, ndarrays_to_parameters([np.zeros(2)]), manager)
replies = [
    (SimpleNamespace(cid=name), FitRes(Status(Code.OK, ""), ndarrays_to_parameters([model]), 5, {}))
    for name, model in (("a", np.array([0.5, 0.4])), ("b", np.array([0.4, 0.5])))
]
strategy.aggregate_fit(1, replies, [])
fedsweep.rename("out", {"a": "oslo"})
for rule in ("direction", "own"):
    print(fedsweep.payout("out", 10, valuation=rule)["parties"]["oslo"]["amount"])
print(fedsweep.verify("out")["holds"], len(fedsweep.export("out", "shares")))
"""


def test_recording_and_paying_import_nothing_heavy(tmp_path):
    command = [FRESH_PYTHON, "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split() == ["5.0", "5.0", "True", "2"], result.stderr


def test_the_light_install_takes_part_of_the_dependencies_and_no_ray():
    def names(folder):
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        return {Requirement(line).name for line in project["dependencies"]}

    assert names("workflows/recorder") < names(".") - {"ray", "mlflow", "torch"}
