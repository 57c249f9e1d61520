"""The form in which a run is logged to MLflow, and helpers that fit names and values to it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.kinds import part_of
from fedsweep.results.record import Record

LONGEST_NAME = 250
"""The most characters in the name of a run, a metric or a parameter."""
_LONGEST_PARAM_VALUE = 5000


@dataclass(frozen=True)
class MlflowRun:
    """Everything that is logged to MLflow about one run.

    Attributes:
        run_id: fedsweep's id for the run. MLflow gives it an id of its own as well.
        name: The run's title.
        params: Its settings, as text.
        tags: Further facts, as text.
        metrics: Points of the form (name, value, step), each curve in the order of its steps.
        status: MLflow's status, which is "RUNNING", "FINISHED" or "FAILED".
        seconds: How long the run took to compute, if that was recorded.
        files: Its artifacts, by their paths within the run. Each path ends in its file's own name.
    """

    run_id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str] = field(default_factory=dict)
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    status: str = "FINISHED"
    seconds: float | None = None
    files: dict[str, Path] = field(default_factory=dict)


def entries(record: Record, frame: pl.DataFrame) -> Iterator[MlflowRun]:
    """Convert a frame of stored results into each run's MLflow parameters, tags and metrics.

    ``record`` is the sweep's folder of results. ``frame`` comes from ``record.read``, and has a row
    per run. The conversion depends on the folder's kind of study.
    """
    return part_of(record.kind, "entries")(frame)


@lru_cache(maxsize=4096)
def mlflow_key(name: str) -> str:
    """Return a metric's or parameter's name with "_" in place of whatever MLflow would refuse."""
    # MLflow allows few characters, and no name that would read as another path, such as "../a".
    return re.sub(r"[^\w ./-]|^[./]+|/\.*(?=/|$)", "_", name)[:LONGEST_NAME]


def as_params(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested settings into MLflow parameters, with dotted keys and values as text.

    Settings that are None are left out, and 1.0 is written as "1". ``prefix`` starts every key.
    """
    params: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict) and all(str(inner_key).isidentifier() for inner_key in value):
            params |= as_params(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
            params[f"{prefix}{key}"] = text[:_LONGEST_PARAM_VALUE]
    return params
