import json
import shutil
import subprocess

import numpy as np
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import read_study
from tests.support import FEDSWEEP, cli, images, mlflow_runs, wait_until, write_config


def test_a_search_finds_better_settings_resumes_and_never_sees_the_test_set(tmp_path):
    arrays = images(train=400, shape=(8, 8, 1))
    arrays["y_test"] = (arrays["y_test"] + 1) % 4  # Any model that learns scores zero on these.
    np.savez(tmp_path / "own.npz", **arrays)
    config = write_config(
        tmp_path,
        datasets={"own": {"path": "own.npz", "clients": 3, "rounds": 6}},
        strategies=["FedAvg", {"name": "FedAdam", "eta": 1e-6, "label": "adam"}],
        resources={"cpus_per_task": 1},
        training={"lr": 1e-6},
        tune={
            "samples": 8,
            "grace_rounds": 1,
            "training": {"lr": {"loguniform": [1e-5, 0.1]}},
            "strategies": {"adam": {"eta": {"choice": [0.01, 0.03]}}},
        },
    )
    out = tmp_path / "search"
    with subprocess.Popen([*FEDSWEEP, "tune", config, "--out", out], stderr=-3) as interrupted:
        wait_until(lambda: len(list(out.glob("tune/*/experiment_state*"))) == 2)
        interrupted.terminate()
    theirs = shutil.copytree(out, tmp_path / "theirs")
    result = cli("tune", config, "--out", out)
    assert result.returncode == 0, result.stderr
    assert "1 of 2 strategies to do" in result.stderr and "afresh" not in result.stderr

    # Ray Tune's state is pickled, so that in a folder from elsewhere is not read.
    ran = tmp_path / "ran"
    pickles = list(theirs.glob("tune/*/*.pkl"))
    assert pickles
    for path in pickles:
        path.write_bytes(f"cos\nmkdir\n(V{ran}\ntR.".encode())
    result = cli("tune", config, "--out", theirs)
    assert result.returncode == 0 and "start afresh" in result.stderr and not ran.exists()

    trials = fedsweep.export(out, "runs")
    assert len(trials) == len(mlflow_runs(out, "sweep search")) == 16
    assert not trials["completed"].all()
    tuned = {run.axes["strategy"]: run.spec for run in read_study(out / "tuned.yaml").identified()}
    for label in ("FedAvg", "adam"):
        own = trials.filter(strategy=label)
        best = own.filter("completed").sort(
            "validation_accuracy", -own.filter("completed")["validation_loss"]
        )[-1]
        assert (
            own.filter(trial=0)["validation_accuracy"][0]
            < 0.6
            < 0.9
            < best["validation_accuracy"][0]
        )
        assert tuned[label].training.lr == json.loads(best["settings"][0])["training.lr"]
    assert tuned["adam"].strategy.args["eta"] in (0.01, 0.03)
    assert "0 of 2 strategies to do" in cli("tune", config, "--out", out).stderr


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"strategies": {"FedYogy": {}}}, "did you mean 'FedYogi'"),
        ({"strategies": {"FedYogi": {"beta_1": {"uniform": [0, 2]}}}}, "beta_1 must be"),
        ({"training": {"lr": {"loguniform": [0, 1]}}}, "above 0"),
        ({"training": {"batch_size": {"uniform": [8, 64]}}}, "choice of whole numbers"),
        ({"training": {"rate": [1, 2]}}, "unknown key in tune.training"),
    ],
)
def test_bad_searches(tmp_path, section, cause):
    with pytest.raises(InputError, match=cause):
        fedsweep.tune(write_config(tmp_path, tune=section), tmp_path / "out")
