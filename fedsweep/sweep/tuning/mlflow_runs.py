"""Turns a search's stored trials into MLflow runs."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.sweep.tuning.trials import CURVE
from fedsweep.tracking.entry import MlflowRun, as_params


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    """Yield an MLflow run for each stored trial, with its settings and its validation curves."""
    curves = [column for column in frame.columns if column.startswith(CURVE)]
    for row in frame.iter_rows(named=True):
        params = {"strategy": row["strategy"], "trial": row["trial"], **json.loads(row["settings"])}
        tags = {"status": row["status"], "completed": str(row["completed"]).lower()}
        metrics = [
            (curve, value, step)
            for curve in curves
            for step, value in enumerate(row[curve], start=1)
        ]
        name = f"{row['strategy']} trial {row['trial']}"
        yield MlflowRun(row["run_id"], name, as_params(params), tags, metrics)
