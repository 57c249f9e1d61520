"""A search's trials as a record, so that ``status``, ``export``, ``sync`` and ``ui`` serve it."""

from collections.abc import Iterable
from typing import Any

import polars as pl

CURVE = "validation_"
"""Followed by a metric's name, a column of its scores by round."""


def schema(metrics: Iterable[str]) -> dict[str, Any]:
    """``completed`` is false for a trial that was stopped early or diverged."""
    return {
        **dict.fromkeys(("run_id", "status", "settings", "provenance"), pl.String),
        "completed": pl.Boolean,
        **{CURVE + name: pl.List(pl.Float64) for name in metrics},
    }
