import os
import re
import subprocess
import sys
import zipfile

import pytest

import fedsweep
from fedsweep.cli import app
from fedsweep.runner.configs import read_study
from tests.support import FRESH_PYTHON, ROOT, cli_in_process

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def python(*args, fresh=False, **options):
    result = subprocess.run(
        [FRESH_PYTHON if fresh else sys.executable, *args],
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_command_line_loads_nothing_heavy():
    loaded = python("-c", "import sys, fedsweep.cli; print(*sys.modules)", fresh=True).split()
    assert not {"numpy", "torch", "ray", "mlflow", "polars", "pydantic", "flwr"} & set(loaded)


def test_valuing_by_rows_loads_nothing_of_a_sweep(tmp_path):
    clinics = str(ROOT / "configs" / "clinics.csv")
    value = f"fedsweep.value({clinics!r}, 'ill', by='clinic')"
    script = f"import sys, fedsweep; {value}; print(*sys.modules)"
    loaded = python("-c", script, fresh=True, cwd=tmp_path).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("fedsweep.")}
    assert "partners" in packages
    assert not packages & {"sweep", "runner", "tracking", "flower", "federation", "vertical"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_a_function(command):
    assert f"fedsweep {command}" in cli_in_process(command, "--help").stdout
    assert getattr(fedsweep, command.replace("vertical", "vertical_payout")).__doc__


def test_init_keeps_what_the_user_has_edited(tmp_path):
    assert tmp_path / "cluster.yaml" in fedsweep.init(tmp_path)
    (tmp_path / "configs" / "paper.yaml").write_text("mine")
    assert fedsweep.init(tmp_path) == []
    assert (tmp_path / "configs" / "paper.yaml").read_text() == "mine"


@pytest.mark.slow
def test_the_wheel_runs_the_quickstart_from_an_empty_folder(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT, fresh=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fedsweep"}
        wheel.extractall(tmp_path / "site")
    (tmp_path / "empty").mkdir()
    there = {"cwd": tmp_path / "empty", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    there["fresh"] = True
    del there["env"]["POLARS_MAX_THREADS"]  # As a user runs it.
    assert str(tmp_path) in python("-c", "import fedsweep; print(fedsweep.__file__)", **there)
    python("-m", "fedsweep", "init", **there)
    printed = python(
        "-m", "fedsweep", "run", "configs/quickstart.yaml", "--set", "seeds=1", **there
    )
    assert "144 of 144 runs done" in printed and "noise floor of a" in " ".join(printed.split())
    accuracy = fedsweep.export(tmp_path / "empty" / "sweeps" / "quickstart", "runs")["accuracy"]
    assert accuracy.min() > 0.8


@pytest.mark.slow
def test_the_engine_benchmark_runs_and_its_methods_agree():
    script = ROOT / "workflows" / "benchmarks" / "engine.py"
    printed = python(script, "--datasets", "mnist", "--scale", "0.01", "--seeds", "1")
    assert re.findall(r"mnist +(\D+?) +[\d.]+ s a", printed) == [
        "kernels",
        "operators",
        "plain loop",
    ]
    assert re.search(r"project to\s+[\d,.]+ h with the kernels", printed)


@pytest.mark.slow
def test_the_kernel_benchmark_runs_and_its_paths_agree():
    options = "--images", "1024", "--repeats", "1", "--no-compile"
    printed = python("-m", "workflows.benchmarks.kernels", *options, cwd=ROOT)
    assert len(re.findall(r"× the loop, \d+% of the peak", printed)) == 6
    assert re.search(r"MNIST accuracy .* kernels (9\d|100)\.\d%", printed)
    assert "paper.yaml, core-hours" in printed


def test_the_smaller_paper_config_is_a_slice_of_the_papers_grid():
    whole, *slices = (
        {run.run_id for run in read_study(ROOT / "configs" / f"{name}.yaml").identified()}
        for name in ("paper", "paper-cpu")
    )
    assert len(whole) == 20_160 and all(set() < ids < whole for ids in slices)
