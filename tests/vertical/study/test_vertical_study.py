import runpy
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError, games
from fedsweep.games.division import divide
from fedsweep.results.record import Record
from fedsweep.runner.configs import read_study
from fedsweep.tracking.store import Store

pytestmark = pytest.mark.shared_ray

ROOT = Path(__file__).parents[3]
HOSTILE = "=<b>$x_&"
CONFIG = f"""
kind: vertical
datasets:
  synthetic: {{rows: 400, features: 8}}
  "{HOSTILE}": {{path: own.csv, label: y, positive: no, ignore: id}}
parties: [2, 3]
seeds: 2
repeats: 4
retrain: true
"""


def write_inputs(folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5)).round(3)
    y = np.where(x.sum(axis=1) + rng.logistic(size=300) > 0, "yes", "no")
    table = pl.DataFrame(x, list("abcde")).with_columns(y=y).with_row_index("id")
    table.write_csv(folder / "own.csv")
    (folder / "study.yaml").write_text(CONFIG)
    return folder / "study.yaml"


@pytest.fixture
def config(tmp_path):
    return write_inputs(tmp_path)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Run on a real Ray, logged to a real MLflow."""
    folder = tmp_path_factory.mktemp("vertical")
    state = fedsweep.run(write_inputs(folder), folder / "sweep")
    assert state["runs"] == {"total": 8, "done": 8, "failed": 0, "pending": 0}
    assert f"{HOSTILE}: no" in state["summary"]
    return folder / "sweep"


def test_a_run_measures_what_the_command_measures_for_the_same_columns(sweep):
    rows = fedsweep.export(sweep, "parties").filter(dataset=HOSTILE, parties=3, seed=1)
    parties = dict(rows["party", "columns"].rows())
    active = sorted(set("abcde") - set(", ".join(parties.values()).split(", ")))
    settings = {"label": "y", "positive": "no", "repeats": 4, "seed": 1, "retrain": True}
    settings["metric"] = "f1"
    statement = fedsweep.vertical_payout(
        sweep.parent / "own.csv", active=active, parties=parties, **settings
    )
    assert len(active) == 2 and rows["estate"][0] == pytest.approx(statement.estate)
    for column in "raw_claim", "retrained_shapley":
        expected = [getattr(party, column) for party in statement.parties.values()]
        assert rows[column].to_list() == pytest.approx(expected)
    # The study follows its paper, and so discounts no claim.
    undiscounted = divide(statement.estate, rows["raw_claim"].to_numpy())
    assert rows["award"].to_list() == pytest.approx(undiscounted.awards)


def test_another_metric_needs_no_training(sweep):
    scores = fedsweep.export(sweep, "scores").group_by("run_id", "coalition").mean()
    for run in fedsweep.export(sweep, "runs", utility="auc").iter_rows(named=True):
        auc = dict(scores.filter(run_id=run["run_id"])["coalition", "auc"].rows())
        assert run["estate"] == pytest.approx(auc[2 ** run["parties"] - 1] - auc[0])
    with pytest.raises(InputError, match="no option 'weights'"):
        fedsweep.export(sweep, "runs", weights="uniform")


def test_the_axioms_hold_for_a_trained_noise_party_and_clone(sweep):
    axioms = fedsweep.export(sweep, "axioms")
    for (_, axiom), rows in axioms.group_by("run_id", "axiom"):
        game = games.bankruptcy_game(rows["estate"][0], rows["claim"])
        assert rows["award"].to_list() == pytest.approx(games.nucleolus(game), abs=1e-12)
        if axiom == "symmetry":
            assert rows["award"][-1] == rows["award"][-2] and rows["like_copy"][-1]
    noise = axioms.filter(party="noise")
    assert noise["raw_claim"].n_unique() == 8 and noise["like_noise"].all()


def test_the_report_has_the_papers_figures_and_keeps_names_as_text(sweep):
    report = sweep / "report"
    page = (report / "index.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page and HOSTILE not in page
    for name in "figure-1-payoffs", "figure-2-shapley":
        assert (report / "figures" / f"{name}.pdf").stat().st_size > 1000
    assert r"\$x\_\&" in (report / "tables" / "axioms.tex").read_text()
    summary = pl.read_csv(report / "tables" / "summary.csv")
    assert summary["dataset"][-1] == f"'{HOSTILE}"
    runs = fedsweep.export(sweep, "runs").filter(dataset="synthetic", parties=2)
    assert summary["estate"][0] == pytest.approx(runs["estate"].mean())


@pytest.mark.slow
def test_the_papers_third_figure_times_each_rule(tmp_path, monkeypatch):
    from workflows.benchmarks import rule_times

    monkeypatch.setattr(sys, "argv", ["rule_times.py", str(tmp_path)])
    rule_times.main()
    assert (tmp_path / "figure-3-time.pdf").stat().st_size > 1000
    times = pl.read_csv(tmp_path / "rule-times.csv")
    assert times.filter(parties=10).height == 7 and times["parties"].max() == 100_000


def test_mlflow_mirrors_the_record(sweep):
    from mlflow import MlflowClient

    client = MlflowClient(Store(Record.open(sweep)).uri)
    logged = client.search_runs([found.experiment_id for found in client.search_experiments()])
    by_id = {run.data.params.get("run_id"): run.data for run in logged}
    for run in fedsweep.export(sweep, "runs").iter_rows(named=True):
        data = by_id[run["run_id"]]
        assert [data.params[axis] for axis in ("dataset", "parties", "seed")] == [
            str(run[axis]) for axis in ("dataset", "parties", "seed")
        ]
        assert data.metrics["f1/estate"] == pytest.approx(run["estate"])


def test_rerun_restores_a_lost_shard_exactly(sweep):
    before = fedsweep.export(sweep, "scores")
    next((sweep / "shards").glob("*.parquet")).unlink()
    assert fedsweep.status(sweep)["runs"]["pending"] > 0
    assert fedsweep.export(sweep, "runs")["estate"].has_nulls()
    assert fedsweep.rerun(sweep, report=False)["runs"]["done"] == 8
    assert fedsweep.export(sweep, "scores").equals(before)


def test_the_split_noise_job_reads_a_sweep(sweep, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["job", str(sweep)])
    runpy.run_path(str(ROOT / "analysis" / "vertical_split_noise.py"), run_name="__main__")
    moved = pl.read_csv(capsys.readouterr().out.encode())
    assert moved["splits"].to_list() == [1, 2, 1, 2]
    assert moved["budget_moved"].is_between(0, 1, closed="none").all()


def ids(config, **overrides):
    return [run.run_id for run in read_study(config, overrides).identified()]


def test_a_run_is_named_by_its_content(config):
    first = ids(config)
    assert first[0] == "2b46225d71f43b85" and len(set(first)) == 8
    assert ids(config, metric="auc") == first and set(first) < set(ids(config, seeds=3))
    assert not set(first) & set(ids(config, c=2))
    table = config.parent / "own.csv"
    table.write_text(table.read_text().replace(",", ";"))
    assert ids(config) == first
    table.write_text(table.read_text().replace("yes", "no", 1))
    assert ids(config)[:4] == first[:4] and not set(ids(config)[4:]) & set(first)


def test_the_shipped_configs_plan_without_data():
    assert fedsweep.plan(ROOT / "configs" / "vertical.yaml")["runs"] == 30
    paper = fedsweep.plan(ROOT / "configs" / "vertical-paper.yaml")
    # n + 2 trainings a split, and four for the noise party and the clone.
    assert (paper["runs"], paper["trainings"]) == (120, 4 * 10 * 10 * (9 + 10 + 11))


def test_the_papers_datasets_load(shared):
    study = read_study(ROOT / "configs" / "vertical-paper.yaml")
    paths = {
        f"datasets.{name}.path": str(shared / "data" / "tabular" / Path(dataset.path).name)
        for name, dataset in study.config.datasets.items()
        if dataset.path
    }
    pools = read_study(ROOT / "configs" / "vertical-paper.yaml", paths).pools
    shapes = [(len(pool.labels.values), len(pool.columns)) for pool in pools.values()]
    assert shapes == [(10_000, 20), (303, 13), (11_162, 16), (4_210, 57)]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"parties": 5}, "its 5 columns cannot be partitioned"),
        ({"parties": [3, 3]}, "twice"),
        ({"parties": 13}, "limit is 12"),
        ({"datasets.heart": None}, "datasets.heart needs a path"),
        ({"datasets.heart": "absent.csv"}, "datasets.heart: cannot read"),
        ({"datasets.synthetic.label": "y"}, "label needs a path"),
        ({"datasets.more": {"path": "own.csv", "rows": 99}}, "synthetic dataset only"),
    ],
)
def test_bad_configs_stop_before_anything_is_written(config, overrides, cause):
    with pytest.raises(InputError, match=cause):
        fedsweep.run(config, config.parent / "out", overrides=overrides)
    assert not (config.parent / "out").exists()


def test_several_classes_in_groups_are_scored_as_the_command_scores_them(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3)).round(3)
    y = np.digitize(x.sum(axis=1) + rng.normal(size=300), [-1, 1])
    table = pl.DataFrame(x, list("abc")).with_columns(ward=np.arange(300) // 4, y=y)
    table.write_csv(path := tmp_path / "own.csv")
    datasets = {"own": {"path": path, "group": "ward"}}
    config = {"kind": "vertical", "datasets": datasets, "parties": 2, "seeds": 1, "repeats": 3}
    assert "Positive class" not in fedsweep.run(config, tmp_path / "out")["summary"]
    rows = fedsweep.export(tmp_path / "out", "parties")
    parties = dict(rows["party", "columns"].rows())
    (active,) = set("abc") - set(parties.values())
    settings = {"label": "y", "group": "ward", "repeats": 3, "metric": "f1"}
    statement = fedsweep.vertical_payout(path, active=active, parties=parties, **settings)
    assert [*rows["raw_claim"]] == pytest.approx([p.raw_claim for p in statement.parties.values()])
