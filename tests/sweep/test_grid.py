"""What a config's ``grid`` and ``metrics`` make of its runs."""

import numpy as np
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import read_study
from tests.support import TINY, images


def runs(overrides=None, **changes):
    return read_study(TINY | {"seeds": 1} | changes, overrides).identified()


def ids(**changes):
    return {run.run_id for run in runs(**changes)}


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("training.lr", [0.001, 0.01]),
        ("training.optimizer", ["adam", "adamw", "sgd"]),
        ("training.weight_decay", [0, 0.1]),
        ("training.class_weights", ["none", "balanced", {"3": 2}]),
        ("datasets.digits.clients", [2, 5]),
        ("datasets.digits.train_size", [None, 500]),
        ("paired", [True, False]),
    ],
)
def test_an_axis_names_its_runs_as_the_setting_alone_does(key, values):
    wanted = {run.run_id for value in values for run in runs({key: value})}
    assert ids(grid={key: values}) == wanted and len(wanted) == 2 * len(values)
    assert ids(overrides={f"grid.{key}": values}) == wanted
    assert fedsweep.plan(TINY | {"seeds": 1, "grid": {key: values}})["runs"] == len(wanted)


def test_a_setting_that_makes_no_difference_to_a_run_has_no_value_there():
    grid = {"training.optimizer": ["adam", "sgd"], "training.momentum": [0, 0.9]}
    found = [[run.axes[key] for key in grid] for run in runs(strategies=["FedAvg"], grid=grid)]
    assert found == [["adam", None], ["sgd", 0], ["sgd", 0.9]]


def test_a_strategys_own_setting_makes_further_strategies():
    found = runs(grid={"strategies.FedYogi.eta": [0.01, 0.1]})
    assert [run.axes["strategy"] for run in found] == [
        *("FedAvg", "FedYogi eta=0.01", "FedYogi eta=0.1")
    ]
    assert found[2].spec.strategy.args["eta"] == 0.1


def test_only_further_metrics_rename_runs():
    assert (
        ids() == ids(metrics="loss") == ids(training={"weight_decay": 0, "class_weights": "none"})
    )
    assert ids() != ids(metrics=["auc", "f1"]) == ids(metrics=["f1", "accuracy", "auc"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"grid": {"training.batchsize": [1, 2]}}, "did you mean 'batch_size'"),
        ({"grid": {"training.lr": [0.1, -1]}}, r"at training\.lr = -1: .*greater than 0"),
        ({"grid": {"training.lr": [0.1, 0.1]}}, "lists 0.1 twice"),
        ({"grid": {"training.lr": []}}, "at least 1 item"),
        ({"grid": {"training.momentum": [0, 0.5]}}, "changes no run"),
        ({"grid": {"alphas": [1, 2]}}, "an axis already"),
        ({"grid": {"resources.retries": [1, 2]}}, "no setting of a run"),
        ({"grid": {"datasets.digit.clients": [2, 3]}}, "did you mean 'digits'"),
        ({"grid": {"training.batch_size": range(1, 1002)}}, "limit is 1,000"),
        ({"metrics": ["aucc"]}, "did you mean 'auc'"),
        ({"metrics": ["r2"]}, "its labels are classes"),
        ({"metrics": ["auc", "mae"]}, "auc is for classification and mae is for regression"),
        ({"report": {"utility": "f1"}}, "add that to metrics"),
        ({"metrics": "loss", "report": {"empty": "zero"}}, "perfect model"),
        ({"training": {"class_weights": {"cat": 2}}}, "unknown class 'cat'"),
        ({"training": {"class_weights": {"1": 0}}}, "above 0"),
        ({"seeds": {1, 2}}, "cannot be stored"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(InputError, match=cause):
        runs(**changes)


@pytest.mark.parametrize(
    ("names", "given", "wanted"),
    [
        (["ok", "fraud"], {}, "fraud"),
        (["yes", "no"], {}, "yes"),
        (["ok", "fraud"], {"positive": "OK"}, "ok"),
        (["yes", "no"], {"positive": False}, "no"),
        (["2.0", "4.0"], {"positive": 2}, "2"),
    ],
)
def test_the_positive_class(tmp_path, names, given, wanted):
    """The first name is the common one."""
    (tmp_path / "t.csv").write_text(
        "x,y\n" + "".join(f"{i},{names[i % 5 == 1]}\n" for i in range(50))
    )
    own = {"path": tmp_path / "t.csv", "label": "y", "clients": 2, "rounds": 1, **given}
    study = read_study(TINY | {"datasets": {"own": own}, "metrics": "f1"})
    run = study.identified()[0]
    assert study.data_for(run.group).names[run.spec.scoring.positive] == wanted


def test_a_test_set_of_one_class_is_refused_before_anything_is_written(tmp_path):
    arrays = images(shape=(8, 8, 1), classes=2)
    np.savez(tmp_path / "own.npz", **arrays | {"y_test": arrays["y_test"] * 0})
    own = {"path": tmp_path / "own.npz", "clients": 2, "rounds": 1}
    with pytest.raises(InputError, match="40 test rows have the same label"):
        fedsweep.run(TINY | {"datasets": {"own": own}, "metrics": "auc"}, tmp_path / "out")
    assert not (tmp_path / "out").exists()
