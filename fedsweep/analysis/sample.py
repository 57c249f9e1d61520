"""The finished runs of a sweep, held for analysis, and a count of those left out."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.values import unsupported
from fedsweep.errors import InputError
from fedsweep.results.horizontal import StoredRun, read_runs
from fedsweep.results.record import Record, Survey

VARIANT = ["split", "scenario", "valuation"]
"""Axes that change what a share means, so that nothing is pooled across them unannounced."""
CELL = ["dataset", "alpha", "local_epochs", *VARIANT]
"""One column block of the paper's tables."""
TRIAL = [*CELL, "seed"]
"""Runs that have the same clients and initial model, so that their shares can be compared."""


@dataclass(frozen=True)
class Sample:
    """``runs`` has a row for each of ``stored``, numbered by ``index``, in the plan's order.

    Beside the plan's columns it has ``trial``, a number for each TRIAL; ``panel``, the dataset with
    any variant; and ``order``, the strategy's place in the config.
    """

    runs: pl.DataFrame
    stored: list[StoredRun]
    left_out: dict[str, int]

    @cached_property
    def size_shares(self) -> np.ndarray:
        return self.matrix([run.sizes / max(1, run.sizes.sum()) for run in self.stored])

    def matrix(self, rows: list[np.ndarray]) -> np.ndarray:
        """A vector per run as (runs × most clients), padded with zeros."""
        matrix = np.zeros((len(rows), max((run.clients for run in self.stored), default=1)))
        for target, row in zip(matrix, rows, strict=True):
            target[: len(row)] = row
        return matrix

    @property
    def has_truth(self) -> bool:
        """Simulated splits have the size shares as ground truth; a real federation has none."""
        return self.runs["alpha"].count() > 0

    @property
    def strategies(self) -> list[str]:
        return self.runs.sort("order")["strategy"].unique(maintain_order=True).to_list()


def load_sample(record: Record, survey: Survey, conventions: Conventions) -> Sample:
    left_out = Counter(
        {
            "diverged (NaN or infinity)": survey.count("diverged"),
            "failed": survey.count("failed"),
            "not finished, or in a damaged file": survey.count("pending"),
        }
    )
    usable, reason = {}, None
    for run in read_runs(record, survey.runs.filter(status="done")):
        if why := unsupported(run, conventions) or (None if run.rounds else "no round recorded"):
            left_out[reason := why] += 1
        else:
            usable[run.run_id] = run
    if reason and not usable:
        raise InputError(f"no run can be valued this way: {reason}")
    variant = [
        pl.when(pl.col("split") == "label").then(pl.lit("label skew")),
        pl.when(~pl.col("split").is_in(["size", "label"])).then("split"),
        pl.when(pl.col("scenario") != "clean").then("scenario"),
        pl.when(pl.col("valuation") != "own").then("valuation"),
    ]
    runs = (
        survey.runs.with_row_index("place")
        .with_columns(
            order=pl.col("place").min().over("strategy"),
            trial=pl.col("place").min().over(TRIAL),
            panel=pl.concat_str("dataset", *variant, separator=", ", ignore_nulls=True),
        )
        .filter(pl.col("run_id").is_in(list(usable)))
        .drop("place", "shard", "status", "file", "error")
        .with_row_index("index")
    )
    stored = [usable[run_id] for run_id in runs["run_id"]]
    accuracy = pl.Series("accuracy", [run.round_accuracy[-1] for run in stored], pl.Float64)
    return Sample(runs.with_columns(accuracy), stored, dict(+left_out))
