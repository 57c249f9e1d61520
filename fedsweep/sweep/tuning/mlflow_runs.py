"""What MLflow shows of a search's trial."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.sweep.tuning.trials import CURVE
from fedsweep.tracking.entry import MlflowRun, as_params


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    curves = [column for column in frame.columns if column.startswith(CURVE)]
    for row in frame.iter_rows(named=True):
        params = {"strategy": row["strategy"], "trial": row["trial"], **json.loads(row["settings"])}
        tags = {"status": row["status"], "completed": str(row["completed"]).lower()}
        metrics = [(c, value, step) for c in curves for step, value in enumerate(row[c], 1)]
        name = f"{row['strategy']} trial {row['trial']}"
        yield MlflowRun(row["run_id"], name, as_params(params), tags, metrics)
