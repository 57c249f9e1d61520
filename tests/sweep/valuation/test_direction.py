"""Sweeps with the direction rule, from the config to the payout and the report."""

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from tests.support import TINY, mlflow_runs

pytestmark = pytest.mark.shared_ray

TRAINING = {"lr": 0.003, "batch_size": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = TINY | {
        "datasets": {"digits": {"clients": 5, "rounds": 4}},
        "seeds": 1,
        "local_epochs": 2,
        "splits": ["size", {"kind": "classes", "per_client": 2}],
        "strategies": ["FedAvg", "Krum", {"name": "flwr.serverapp.strategy:FedYogi", "label": "Y"}],
        "valuation": {"rule": ["own", "direction"]},
        "training": TRAINING,
    }
    folder = tmp_path_factory.mktemp("direction")
    fedsweep.run(config, folder)
    return folder


def test_it_pays_when_asked_to_and_every_output_agrees(folder):
    chosen = {"split": "size", "strategy": "Y"}
    default = fedsweep.payout(folder, 100, **chosen)
    assert default["federation"]["valuation"] == "own"
    assert "--valuation direction" in default["notes"][0]
    statement = fedsweep.payout(folder, 100, valuation="direction", **chosen)
    paid = [client["share"] for client in statement["clients"]]
    where = chosen | {"valuation": "direction"}
    totals = fedsweep.export(folder, "shapley", where=where).pivot(
        "client", index="round", values="value"
    )
    assert paid == pytest.approx(
        totals.drop("round").sum().row(0) / totals.drop("round").to_numpy().sum()
    )
    assert paid == pytest.approx(fedsweep.export(folder, "shares", where=where)["share"].to_list())
    (run_id,) = fedsweep.export(folder, "runs", where=where)["run_id"]
    (logged,) = (r for r in mlflow_runs(folder) if r.data.tags["fedsweep.run_id"] == run_id)
    assert paid == pytest.approx([logged.data.metrics[f"share/client_{k}"] for k in range(5)])
    assert logged.data.metrics["overlap"] == pytest.approx(statement["runs"][0]["overlap"])
    assert fedsweep.verify(folder)["holds"]


def test_the_report_says_how_much_of_the_strategys_effect_is_removed(folder, tmp_path):
    where = {"split": "size"}
    methods = fedsweep.export(folder, "methods", where=where)
    moved = dict(methods["method", "by_strategy"].rows())
    assert moved["direction"] < min(0.03, moved["shapley"] / 3)
    assert methods.filter(method="direction")["models_scored"].item() == 4 * (5 + 3)
    summary = " ".join(fedsweep.report(folder, out=tmp_path, where=where)["summary"].split())
    assert f"removes {1 - moved['direction'] / moved['shapley']:.0%} of the strategy's" in summary
    assert "do not add up" not in summary


def test_two_classes_each_are_refused_and_marked(folder):
    (split,) = set(fedsweep.export(folder, "runs")["split"]) - {"size"}
    with pytest.raises(InputError, match=r"very different data.*--valuation retrain"):
        fedsweep.payout(folder, 100, valuation="direction", split=split)
    runs = fedsweep.export(folder, "runs").filter(valuation="direction", strategy="FedAvg")
    marks = runs.join(fedsweep.export(folder, "contributions"), "run_id")
    assert (marks["adds_up"] == (marks["split"] == "size")).all()
    assert "must not pay the runs below" in (folder / "report" / "index.html").read_text("utf-8")


def test_alone_it_values_a_regression_among_200_clients_of_whom_some_sit_out(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4400, 4))
    y = x @ [3, 2, 1, 0] + rng.normal(size=len(x))
    np.savez(
        tmp_path / "data.npz", x_train=x[400:], y_train=y[400:], x_test=x[:400], y_test=y[:400]
    )
    config = TINY | {
        "datasets": {"own": {"path": str(tmp_path / "data.npz"), "clients": 200, "rounds": 3}},
        "alphas": 10,
        "seeds": 1,
        "strategies": "FedAvg",
        "participation": 150,
        "metrics": "r2",
        "valuation": {"rule": "direction", "budget": 2},
        "training": TRAINING,
    }
    fedsweep.run(config, tmp_path / "out")
    utilities = fedsweep.export(tmp_path / "out", "utilities")
    assert utilities["round"].value_counts()["count"].to_list() == [154] * 3
    statement = fedsweep.payout(tmp_path / "out", 1000)
    clients = pl.DataFrame([{"size": c["size"], "share": c["share"]} for c in statement["clients"]])
    assert statement["retained"] == 0 and clients.select(pl.corr("size", "share")).item() > 0.3
    assert fedsweep.verify(tmp_path / "out")["holds"]
    page = (tmp_path / "out" / "report" / "index.html").read_text("utf-8")
    assert "paid by the direction rule" in page and "empty = previous" not in page
