"""What programs, editors and type checkers see of fedsweep."""

import os
import subprocess
from dataclasses import fields

import numpy as np
import pytest

import fedsweep
from fedsweep.api import types
from fedsweep.clients.config import TableOptions
from fedsweep.results.axes import AXES
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.vertical.config import PayoutConfig
from tests.support import (
    FRESH_PYTHON,
    ROOT,
    TINY,
    partners,
    store,
    write_config,
)

WITHOUT_TRAINING = """
import sys
import fedsweep
from fedsweep.tables.loader import Clients, Target, load
from fedsweep.tables.options import TableUse
from fedsweep.tables.reader import open_table

data = load([open_table("a.csv"), open_table("b.csv")], Target("ill"), TableUse(), Clients("ab"))
fedsweep.payout("sweep", 10)
fedsweep.vertical_payout("a.csv", label="ill", active="age", parties={"x": "2"}, repeats=2, out="v")
print(len(data.labels.values), *(fedsweep.verify(folder)["holds"] for folder in ("sweep", "v")))
print(*{"torch", "ray", "mlflow", "flwr", "numba"} & sys.modules.keys())
"""
PROGRAM = """
import fedsweep

state = fedsweep.run({"seeds": 2}, "out", report=False)
done: int = state["runs"]["done"]
amount: float = fedsweep.payout("out", 10, utility="auc", seed=1)["clients"][0]["amount"]
fedsweep.run("sweep.yaml", adress="auto")
fedsweep.export("out", "runs", utilty="auc")
fedsweep.vertical_payout("table.csv", lable="y")
state["rnus"]
fedsweep.runn
"""


def test_dir_lists_the_commands():
    assert {"run", "payout", "vertical_payout", "InputError"} <= set(dir(fedsweep))
    assert all(getattr(fedsweep, name) for name in dir(fedsweep))


@pytest.mark.slow
def test_mypy_catches_each_misspelling(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = "--follow-imports=silent", "--no-site-packages", f"--cache-dir={os.devnull}"
    command = [FRESH_PYTHON, "-m", "mypy", *options, tmp_path / "program.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in said.splitlines() if ": error:" in line]
    wanted = "adress", "utilty", "lable", "rnus", "runn"
    assert all(word in line for word, line in zip(wanted, errors, strict=True)), said


def test_the_typed_keywords_are_the_real_ones():
    options = {field.name for field in fields(Conventions)} - {"rule"}
    assert types.ReportOptions.__optional_keys__ == options | {"where", "estimator_budget"}
    axes = {axis.name for axis in AXES if axis.key}
    assert (
        types.PayoutOptions.__optional_keys__ == options - {"halting_round", "round_scale"} | axes
    )
    assert types.VerticalSettings.__optional_keys__ == PayoutConfig.model_fields.keys() - {"file"}
    assert types.TableKeys.__optional_keys__ == TableOptions.model_fields.keys()


def test_results_are_dicts_with_the_typed_keys(tmp_path):
    folder = store(tmp_path, [{"values": [[0.1, 0.2]]}])
    payout = fedsweep.payout(folder, 1)
    for found, kind in (
        (fedsweep.status(folder), types.Status),
        (payout, types.Payout),
        (payout["clients"][0], types.ClientPayout),
    ):
        assert isinstance(found, dict) and found.keys() == kind.__required_keys__


def test_a_config_can_be_a_dict(tmp_path):
    given = TINY | {"seeds": range(2), "alphas": np.ones(1), "local_epochs": (1,)}
    assert fedsweep.plan(given, {"training.lr": 0.1}) == fedsweep.plan(write_config(tmp_path))
    assert "training" not in given


def test_reading_tables_paying_and_verifying_need_no_training_library(tmp_path):
    for name, frame in partners("ab").items():
        frame.write_csv(tmp_path / f"{name}.csv")
    store(tmp_path / "sweep", [{"values": [[0.1, 0.2]]}])
    command = [FRESH_PYTHON, "-c", WITHOUT_TRAINING]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == [
        "600",
        "True",
        "True",
    ]


def test_reading_a_folder_loads_nothing_that_runs_one(tmp_path):
    store(tmp_path, [{"values": [[0.1, 0.2]]}])
    script = "import sys, fedsweep; fedsweep.export(sys.argv[1], 'runs'); print(*sys.modules)"
    loaded = subprocess.check_output([FRESH_PYTHON, "-c", script, tmp_path], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("fedsweep.")}
    assert not {"runner", "studies", "federation", "data", "reports", "tracking"} & ours
    assert not {"pydantic", "torch", "ray", "mlflow", "matplotlib"} & set(loaded)
