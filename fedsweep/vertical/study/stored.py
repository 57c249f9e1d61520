"""Stores a vertical run as one row, with every metric of every coalition on every split."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import polars as pl

from fedsweep.results.earlier import without_cells
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import STUDY_METRICS, Trials

PLAN_SCHEMA = {"dataset": pl.String, "parties": pl.Int64, "seed": pl.Int64, "metric": pl.String}

_MATRIX = pl.List(pl.List(pl.Float64))
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("run_id", "status", "settings", "provenance", "label"), pl.String),
    "positive": pl.List(pl.String),
    "rows": pl.Int64,
    "notes": pl.List(pl.String),
    "columns": pl.List(pl.List(pl.String)),
    "coalitions": pl.List(pl.Int64),
    **dict.fromkeys((*STUDY_METRICS, "likeness"), _MATRIX),
    "test_ratio": pl.Float64,
}


@dataclass(frozen=True)
class VerticalRun:
    """A finished run of the vertical study, as read back from its stored row."""

    run_id: str
    dataset: str
    parties: int
    """The number of passive parties, not counting the noise party and the clone after them."""
    seed: int
    label: str
    positive: list[str]
    rows: int
    notes: list[str]
    columns: list[list[str]]
    """The names of the active party's columns, and then those of each passive party."""
    trials: Trials


def to_frame(
    run_id: str, settings: str, provenance: str, data: VerticalData, trials: Trials
) -> pl.DataFrame:
    """Return a finished vertical federation's results as a one-row table, for storing.

    The row has the ``run_id``, the JSON texts ``settings`` and ``provenance`` (what computed the
    run), the label and each party's column names from ``data``, and from ``trials`` the coalitions'
    bit masks, a matrix of (splits, coalitions) for each metric, and the correlations between the
    parties' predictions.
    """
    holdings = [data.active, *data.parties.values()]
    row = {
        "run_id": run_id,
        "status": "done",
        "settings": settings,
        "provenance": provenance,
        "label": data.labels.name,
        "positive": data.labels.positive,
        "rows": len(data.labels.values),
        "notes": data.log.notes + data.log.warnings,
        "columns": [[column.name for column in columns] for columns in holdings],
        "coalitions": trials.coalitions,
        **{metric: scores.tolist() for metric, scores in trials.scores.items()},
        "likeness": trials.likeness.tolist(),
        "test_ratio": trials.test_ratio,
    }
    return pl.DataFrame([row], _SCHEMA)


def stored_runs(frame: pl.DataFrame) -> Iterator[VerticalRun]:
    """Turn each row of a sweep's table of stored results back into a ``VerticalRun``.

    A row holds one vertical federation's test scores. ``frame`` must also have the columns
    "dataset", "parties" and "seed", which come from the sweep's list of planned runs.
    """
    for row in frame.iter_rows(named=True):
        scores = {metric: np.array(row[metric]) for metric in STUDY_METRICS}
        trials = Trials(row["coalitions"], scores, np.array(row["likeness"]), row["test_ratio"])
        names = {field.name for field in fields(VerticalRun)} - {"trials"}
        row["notes"] = without_cells(row["notes"])
        yield VerticalRun(**{name: row[name] for name in names}, trials=trials)
