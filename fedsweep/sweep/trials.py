"""A search's trials as a record, so that ``status``, ``export``, ``sync`` and ``ui`` serve it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.results.record import Record, Survey
from fedsweep.sweep.study import Report, Views
from fedsweep.tracking.entry import Entry, as_params

SCHEMA: dict[str, Any] = {
    "run_id": pl.String,
    "status": pl.String,
    "settings": pl.String,
    "provenance": pl.String,
    "completed": pl.Boolean,
    "validation_accuracy": pl.List(pl.Float64),
    "validation_loss": pl.List(pl.Float64),
}
"""``completed`` is false for a trial that was stopped early or diverged."""

CURVES = ("validation_accuracy", "validation_loss")


def final_scores(record: Record, survey: Survey) -> pl.DataFrame:
    """A row per stored trial, with its last scores."""
    planned = survey.runs.clear().join(pl.DataFrame(schema=SCHEMA).drop("status"), on="run_id")
    return pl.concat([planned, *record.read(survey.runs)]).select(
        *("run_id", "strategy", "trial", "status", "completed"),
        pl.col(CURVES[0]).list.len().alias("rounds"),
        pl.col(CURVES).list.last(),
        "settings",
    )


class Trials(Views):
    tables = ("runs",)

    @classmethod
    def entries(cls, frame: pl.DataFrame) -> Iterator[Entry]:
        for row in frame.iter_rows(named=True):
            params = {
                "strategy": row["strategy"],
                "trial": row["trial"],
                **json.loads(row["settings"]),
            }
            tags = {"status": row["status"], "completed": str(row["completed"]).lower()}
            metrics = [(c, value, step) for c in CURVES for step, value in enumerate(row[c], 1)]
            name = f"{row['strategy']} trial {row['trial']}"
            yield Entry(row["run_id"], name, as_params(params), tags, metrics)

    @classmethod
    def export(
        cls, record: Record, survey: Survey, table: str, options: dict[str, Any]
    ) -> Iterator[pl.DataFrame]:
        yield final_scores(record, survey)

    @classmethod
    def report(
        cls, record: Record, survey: Survey, options: dict[str, Any], out: Path | None
    ) -> Report:
        raise InputError(f"{record.folder} holds a search; run its tuned.yaml to get a report")
