"""How far a sweep has come."""

from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.results.record import Record


def status(folder: str | Path) -> dict[str, Any]:
    """Count a sweep's runs and give each failure's cause. Safe while the sweep runs.

    ``runs`` holds ``total``, ``done``, ``failed`` and ``pending``. Diverged runs count as done,
    and again under ``diverged``. ``damaged`` names result files that fail their checksum.
    """
    return status_of(Record.open(folder))


def status_of(record: Record) -> dict[str, Any]:
    survey = record.survey()
    failures = (
        survey.runs.filter(pl.col("status") == "failed")
        .group_by("shard", "error", maintain_order=True)
        .agg(runs="run_id")
    )
    return {
        "name": record.manifest["name"],
        "folder": str(record.folder),
        "runs": {
            "total": len(survey.runs),
            "done": survey.count("done", "diverged"),
            "failed": survey.count("failed"),
            "pending": survey.count("pending"),
        },
        "diverged": survey.count("diverged"),
        "superseded": survey.superseded,
        "failures": failures.to_dicts(),
        "damaged": [str(path) for path in survey.damaged],
    }
