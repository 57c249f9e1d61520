"""Named metrics and further axes, from a config to a report, MLflow and a payout."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.runner.cluster import connected
from fedsweep.sweep.analysis.measures import Measures
from tests.support import TINY, cli_in_process, mlflow_runs, shapley_by_orders

pytestmark = pytest.mark.shared_ray


def sweep(folder, label, report=True, **changes):
    """On a table whose ``fraud`` is rare and sorts first, and whose ``price`` is an amount."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 3))
    signal = x[:, 0] + 0.3 * rng.normal(size=900)
    labels = {"fraud": np.where(signal > 1.2, "fraud", "ok"), "price": 2e5 + 5e4 * signal}
    pl.DataFrame(x).with_columns(y=labels[label]).write_csv(folder / "table.csv")
    dataset = {"path": folder / "table.csv", "label": "y", "clients": 3, "rounds": 3}
    config = TINY | {"datasets": {"own": dataset}, "training": {"lr": 0.01}} | changes
    state = fedsweep.run(config, folder / "out", report=report)
    assert state["runs"]["done"] == state["runs"]["total"] and not state["diverged"]
    return folder / "out"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    grid = {"training.lr": [1e-5, 0.01], "training.class_weights": ["none", "balanced"]}
    with connected(None):
        return (
            sweep(tmp_path_factory.mktemp("rare"), "fraud", metrics=["auc", "F1"], grid=grid),
            sweep(tmp_path_factory.mktemp("amounts"), "price", metrics=["rmse", "r2"]),
        )


def shares_by_hand(folder, run_id, metric, sign=1, empty=None):
    stored = fedsweep.export(folder, "utilities").filter(run_id=run_id)[metric].to_numpy()
    games = sign * stored.reshape(3, 8)
    games[:, 0] = games[:, 0] if empty is None else empty
    totals = np.array([3, 2, 1]) @ [shapley_by_orders(game) for game in games]
    return totals.clip(0) / totals.clip(0).sum()


def paid(folder, run_id, **options):
    return [c["share"] for c in fedsweep.payout(folder, 100, run=run_id, **options)["clients"]]


def test_the_first_metric_is_paid_on_and_any_other_can_be(folders):
    rare = folders[0]
    utilities, runs = fedsweep.export(rare, "utilities"), fedsweep.export(rare, "runs")
    assert utilities.columns[3:] == ["accuracy", "loss", "auc", "f1"]
    run = runs.sort("f1").row(-1, named=True)
    assert run["auc"] > 0.9 and 0.5 < run["f1"] < run["accuracy"]
    run_id = run["run_id"]
    assert paid(rare, run_id) == pytest.approx(shares_by_hand(rare, run_id, "auc"))
    assert paid(rare, run_id, utility="f1") == pytest.approx(shares_by_hand(rare, run_id, "f1"))
    by_chance = shares_by_hand(rare, run_id, "auc", empty=0.5)
    assert paid(rare, run_id, empty="chance") == pytest.approx(by_chance)
    (logged,) = (r.data.metrics for r in mlflow_runs(rare) if r.data.params["run_id"] == run_id)
    assert [logged[f"share/client_{k}"] for k in range(3)] == pytest.approx(paid(rare, run_id))
    assert (logged["auc"], logged["f1"]) == (run["auc"], run["f1"])
    assert "Final AUC, %" in (rare / "report" / "index.html").read_text()
    with pytest.raises(InputError, match=r"unknown utility 'r2'.* accuracy, loss, auc, f1"):
        fedsweep.payout(rare, 100, run=run_id, utility="r2")


def test_amounts_are_learnt_and_a_lower_error_is_worth_more(folders):
    folder = folders[1]
    run = fedsweep.export(folder, "runs").row(0, named=True)
    assert "accuracy" not in run and run["r2"] > 0.8 and 1e4 < run["rmse"] < 2.5e4
    wanted = shares_by_hand(folder, run["run_id"], "rmse", -1)
    assert paid(folder, run["run_id"]) == pytest.approx(wanted)
    statement = Path(fedsweep.payout(folder, 100, seed=0)["statement"]).read_text()
    assert "minus its model&#39;s test RMSE" in statement
    assert "Final RMSE" in (folder / "report" / "index.html").read_text()
    with pytest.raises(InputError, match="perfect model"):
        fedsweep.export(folder, "shapley", empty="zero")


def test_an_axis_is_in_exports_mlflow_and_the_report(folders):
    rare, axes = folders[0], ["training.lr", "training.class_weights"]
    runs, distances = fedsweep.export(rare, "runs"), fedsweep.export(rare, "distances")
    assert runs.group_by(axes).len()["len"].to_list() == [4] * 4
    assert distances.n_unique([*axes, "strategy"]) == len(distances) == 8
    slow, fast = distances.group_by("training.lr").agg(pl.mean("auc")).sort("training.lr")["auc"]
    assert slow < fast
    logged = {run.data.params["run_id"]: run for run in mlflow_runs(rare)}
    for run_id, lr, weights in runs.select("run_id", *axes).rows():
        params = logged[run_id].data.params
        assert (float(params[axes[0]]), params[axes[1]]) == (lr, weights)
        assert f"training.class_weights={weights}" in logged[run_id].info.run_name
    page = (rare / "report" / "index.html").read_text()
    assert "own, training.lr=0.01, training.class_weights=balanced" in page
    panels = pl.read_csv(rare / "report" / "tables" / "movement.csv")["panel"]
    assert panels.rle_id().n_unique() == panels.n_unique() == 4
    # Strategies are compared only where all else is equal: four settings, two seeds.
    assert len(Measures.of(rare).moves) == 8


def test_a_payout_chooses_by_an_axis(folders):
    rare = folders[0]
    with pytest.raises(InputError, match=r"--where training.lr=1e-05, training.lr=0.01\n"):
        fedsweep.payout(rare, 100, seed=0)
    where = "--where", "training.lr=1e-2", "--where", "training.class_weights=balanced"
    result = cli_in_process("payout", rare, "--budget", 100, "--seed", 1, *where, "--json")
    wanted = fedsweep.export(rare, "runs").filter(
        **{"training.lr": 0.01, "training.class_weights": "balanced", "seed": 1}
    )
    assert {run["run_id"] for run in json.loads(result.stdout)["runs"]} == set(wanted["run_id"])
    with pytest.raises(InputError, match=r"did you mean 'training\.lr'"):
        fedsweep.payout(rare, 100, where={"training.rl": 0.01})
    with pytest.raises(InputError, match=r"no run has training\.lr 0\.5; there is 1e-05, 0\.01"):
        fedsweep.payout(rare, 100, where={"training.lr": 0.5})


def test_rerun_finds_the_same_plan(folders):
    assert fedsweep.rerun(folders[0], report=False)["runs"]["done"] == 16


def test_a_search_ranks_by_the_first_metric(folders, tmp_path):
    config = json.loads((folders[1] / "sweep.json").read_text())["config"]
    search = {"samples": 2, "grace_rounds": 3, "training": {"lr": [1e-7]}}
    grid = {"training.lr": [0.01, 0.1], "training.batch_size": [32, 64]}
    config |= {"strategies": ["FedAvg"], "tune": search, "grid": grid}
    result = fedsweep.tune(config, tmp_path / "search")
    good, bad = fedsweep.export(tmp_path / "search", "runs").sort("trial")["validation_rmse"]
    assert good < bad and result["winners"] == {"FedAvg": {"training.lr": 0.01}}
    assert fedsweep.plan(result["config"])["runs"] == 2 * 2
