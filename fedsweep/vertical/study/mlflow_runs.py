"""What MLflow shows of a vertical run."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.tracking.entry import MlflowRun, as_params
from fedsweep.vertical.study.analysis import solve
from fedsweep.vertical.study.stored import VerticalRun, stored_runs
from fedsweep.vertical.trials import STUDY_METRICS


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    rows = frame.select("status", "settings", "provenance").iter_rows(named=True)
    for row, run in zip(rows, stored_runs(frame), strict=True):
        settings = json.loads(row["settings"])
        params = as_params(settings.pop("method") | settings) | {"run_id": run.run_id}
        tags = {
            "status": row["status"],
            "dataset": run.dataset,
            "positive": ", ".join(run.positive)[:4000],
            "provenance": row["provenance"],
        }
        name = f"{run.dataset} parties={run.parties} seed={run.seed}"
        yield MlflowRun(run.run_id, name, params, tags, list(_metrics(run)))


def _metrics(run: VerticalRun) -> Iterator[tuple[str, float, int]]:
    """Every metric's payout, since a run does not depend on which one the config reports."""
    for metric in STUDY_METRICS:
        solution = solve(run, metric)
        alone, estate = run.trials.scores[metric][:, 0].mean(), solution.division.estate
        figures = {"active": alone, "federated": alone + estate, "estate": estate}
        for i, party in enumerate(solution.names):
            figures[f"claim/{party}"] = solution.claims[i]
            figures[f"award/{party}"] = solution.division.awards[i]
            figures[f"shapley/{party}"] = solution.shapley[i]
        yield from ((f"{metric}/{name}", float(value), 0) for name, value in figures.items())
