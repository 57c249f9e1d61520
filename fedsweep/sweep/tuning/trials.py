"""Defines how a search's trials are stored.

They are stored as a sweep's runs are, so ``status``, ``export``, ``sync`` and ``ui`` serve them.
"""

from collections.abc import Iterable
from typing import Any

import polars as pl

CURVE = "validation_"
"""The prefix that, with a metric's name, names the column of that metric's scores by round."""


def schema(metrics: Iterable[str]) -> dict[str, Any]:
    """Return the polars schema of the table that stores a hyperparameter search's trials.

    The columns are ``run_id``, ``status``, ``settings`` (as JSON), ``provenance`` (what computed
    the trial), ``completed`` (false if it was stopped early or diverged), and a list of scores by
    round for each of ``metrics``.
    """
    return {
        "run_id": pl.String,
        "status": pl.String,
        "settings": pl.String,
        "provenance": pl.String,
        "completed": pl.Boolean,
        **{CURVE + name: pl.List(pl.Float64) for name in metrics},
    }
