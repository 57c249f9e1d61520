"""Exports how a search's trials ended."""

from collections.abc import Iterator

import polars as pl

from fedsweep.metrics import stored_metrics
from fedsweep.results.axes import paid_metric
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.tuning.trials import CURVE, schema

TABLES = ("runs",)


def final_scores(record: Record, scan: Scan) -> pl.DataFrame:
    """Return a row for each stored trial, with its settings and its last validation scores.

    A trial is one setting of hyperparameters that a search tried. ``record`` is the search's folder
    of results, and ``scan`` lists its trials with the status of each.
    """
    frames = list(record.read(scan.runs))
    if not frames:  # An empty table still needs its columns.
        metrics = stored_metrics([paid_metric(scan.runs)])
        no_trials = pl.DataFrame(schema=schema(metrics)).drop("status")
        frames = [scan.runs.clear().join(no_trials, on="run_id")]
    return pl.concat(frames).select(
        "run_id",
        "strategy",
        "trial",
        "status",
        "completed",
        pl.col(f"{CURVE}loss").list.len().alias("rounds"),
        pl.col(f"^{CURVE}.*$").list.last(),
        "settings",
    )


def export(record: Record, scan: Scan, table: str, options: object) -> Iterator[pl.DataFrame]:
    """Yield one table, with each hyperparameter trial's settings and last validation scores.

    ``record`` is the search's folder of results, and ``scan`` lists its trials with the status of
    each. ``table`` and ``options`` are not used.
    """
    yield final_scores(record, scan)
