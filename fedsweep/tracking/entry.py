"""A run as MLflow shows it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import polars as pl

from fedsweep.kinds import part_of
from fedsweep.results.record import Record


@dataclass(frozen=True)
class MlflowRun:
    """``metrics`` are (name, value, step), each curve in the order of its steps.

    ``seconds`` are what it cost to compute, where that was recorded.
    """

    run_id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str] = field(default_factory=dict)
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    status: str = "FINISHED"
    seconds: float | None = None


def entries(record: Record, frame: pl.DataFrame) -> Iterator[MlflowRun]:
    """What MLflow shows of a record's stored rows, which come with their plan columns."""
    return part_of(record.kind, "entries")(frame)


@lru_cache(maxsize=4096)
def mlflow_key(name: str) -> str:
    """MLflow takes few characters in a name, and none that reads as another path."""
    return re.sub(r"[^\w ./-]|^[./]+|/\.*(?=/|$)", "_", name)[:250]


def as_params(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested settings as flat text, leaving out those that do not apply. 1.0 reads as 1."""
    params: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict) and all(str(inner).isidentifier() for inner in value):
            params |= as_params(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
            params[f"{prefix}{key}"] = text[:5000]
    return params
