"""How a search's trials ended."""

from collections.abc import Iterator

import polars as pl

from fedsweep.metrics import stored_metrics
from fedsweep.results.axes import paid_metric
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.tuning.trials import CURVE, schema

TABLES = ("runs",)


def final_scores(record: Record, scan: Scan) -> pl.DataFrame:
    """A row per stored trial, with its last scores."""
    none = pl.DataFrame(schema=schema(stored_metrics([paid_metric(scan.runs)]))).drop("status")
    frames = list(record.read(scan.runs)) or [scan.runs.clear().join(none, on="run_id")]
    return pl.concat(frames).select(
        *("run_id", "strategy", "trial", "status", "completed"),
        pl.col(f"{CURVE}loss").list.len().alias("rounds"),
        pl.col(f"^{CURVE}.*$").list.last(),
        "settings",
    )


def export(record: Record, scan: Scan, table: str, options: object) -> Iterator[pl.DataFrame]:
    yield final_scores(record, scan)
