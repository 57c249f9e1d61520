"""Turns a vertical study's stored runs into MLflow runs."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.tracking.entry import MlflowRun, as_params
from fedsweep.vertical.study.analysis import solve
from fedsweep.vertical.study.stored import VerticalRun, stored_runs
from fedsweep.vertical.trials import STUDY_METRICS


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    """Yield the name, parameters, tags and metrics to log to MLflow for each finished run.

    ``frame`` is a sweep's table of stored results, in which each row is one vertical federation.
    """
    rows = frame.select("status", "settings", "provenance").iter_rows(named=True)
    for row, run in zip(rows, stored_runs(frame), strict=True):
        settings = json.loads(row["settings"])
        method = settings.pop("method")
        params = as_params(method | settings) | {"run_id": run.run_id}
        tags = {
            "status": row["status"],
            "dataset": run.dataset,
            "positive": ", ".join(run.positive)[:4000],
            "provenance": row["provenance"],
        }
        name = f"{run.dataset} parties={run.parties} seed={run.seed}"
        yield MlflowRun(run.run_id, name, params, tags, list(_mlflow_metrics(run)))


def _mlflow_metrics(run: VerticalRun) -> Iterator[tuple[str, float, int]]:
    """Yield a vertical federation's results as MLflow metrics, each as (name, value, step 0).

    For F1 the names are "f1/active" (the label holder's score alone), "f1/federated" (with all
    passive parties), "f1/estate" (the difference), and for each party such as H1 "f1/claim/H1" (its
    gain alone), "f1/award/H1" (its part of the estate) and "f1/shapley/H1". Accuracy and AUC have
    the same.
    """
    # A run does not depend on which metric the config reports, so every metric's payout is logged.
    for metric in STUDY_METRICS:
        solution = solve(run, metric)
        active_score = run.trials.scores[metric][:, 0].mean()
        estate = solution.division.estate
        figures = {"active": active_score, "federated": active_score + estate, "estate": estate}
        for i, party in enumerate(solution.names):
            figures[f"claim/{party}"] = solution.claims[i]
            figures[f"award/{party}"] = solution.division.awards[i]
            figures[f"shapley/{party}"] = solution.shapley[i]
        for name, value in figures.items():
            yield f"{metric}/{name}", float(value), 0
