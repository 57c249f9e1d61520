"""The finished runs of a sweep, held for analysis, and a count of those left out."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.metrics import is_fraction
from fedsweep.results.axes import USUAL, Axes, as_text, paid_metric, recorded
from fedsweep.results.federations import StoredRun, read_runs
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.equivalent_strategies import twins
from fedsweep.sweep.valuation.choice import part
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import unsupported


@dataclass(frozen=True)
class Sample:
    """``runs`` has a row for each of ``stored``, numbered by ``index``, in the plan's order.

    Beside the plan's columns it has ``trial``, a number for each trial; ``client_set``, one for the
    runs that a payout pools; ``variant``, its variants in words; ``panel``, the dataset with those;
    ``order``, the strategy's place in the config; ``twin_of``, an earlier strategy that is the same
    rule; and ``score``, the final model's in the ``metric`` that the sweep pays on.
    """

    runs: pl.DataFrame
    stored: list[StoredRun]
    left_out: dict[str, int]
    axes: Axes
    metric: str
    by_rows: dict[str, list[float]] = field(default_factory=dict)
    """For each dataset of named clients, their shares by the rule of ``fedsweep value``."""

    def named(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with ``score`` and its interval under the metric's name."""
        if is_fraction(self.metric):
            frame = frame.with_columns(pl.col("score_high").clip(upper_bound=1))
        return frame.rename({f"score{end}": self.metric + end for end in ("", "_low", "_high")})

    @cached_property
    def size_shares(self) -> np.ndarray:
        return self.matrix([run.sizes / max(1, run.sizes.sum()) for run in self.stored])

    @cached_property
    def took_part(self) -> np.ndarray:
        return self.matrix([run.took_part for run in self.stored])

    def matrix(self, rows: list[np.ndarray]) -> np.ndarray:
        """A vector per run as (runs × most clients), padded with zeros."""
        matrix = np.zeros((len(rows), max((run.clients for run in self.stored), default=1)))
        for target, row in zip(matrix, rows, strict=True):
            target[: len(row)] = row
        return matrix

    @property
    def has_truth(self) -> bool:
        """Whether some clients were dealt, so that their sizes stand in for a ground truth."""
        return "dealt" in self.runs["origin"]

    @cached_property
    def conditions(self) -> list[str]:
        """The axes, other than strategy, seed and replicate, in which the runs differ."""
        axes = (*self.axes.cell, *self.axes.variant)
        return [axis for axis in axes if self.runs[axis].drop_nulls().n_unique() > 1]

    @property
    def valuation(self) -> str:
        """The valuation that results are of, unless they name another."""
        return "own" if "own" in self.runs["valuation"] else str(self.runs["valuation"][0])

    @property
    def recorded(self) -> bool:
        return recorded(self.runs)

    @property
    def strategies(self) -> list[str]:
        return self.runs.sort("order")["strategy"].unique(maintain_order=True).to_list()


def within(scan: Scan, options: Mapping[str, Any]) -> tuple[Scan, dict[str, Any]]:
    """The part of a sweep that the option ``where`` chooses, and the other options."""
    others = dict(options)
    return replace(scan, runs=part(scan.runs, others.pop("where", None) or {})), others


def load_sample(record: Record, scan: Scan, conventions: Conventions) -> Sample:
    left_out = Counter(
        {
            "diverged (NaN or infinity)": scan.count("diverged"),
            "failed": scan.count("failed"),
            "not finished, or in a damaged file": scan.count("pending"),
        }
    )
    usable, reason = {}, None
    for run in read_runs(record, scan.runs.filter(status="done")):
        if why := unsupported(run.games, conventions) if run.rounds else "no round recorded":
            left_out[reason := why] += 1
        else:
            usable[run.run_id] = run
    if reason and not usable:
        raise InputError(f"no run can be valued this way: {reason}")
    axes, metric = Axes(scan.runs), paid_metric(scan.runs)
    variant = [_in_words(scan.runs[name]) for name in axes.variant]
    # Recordings are of the same clients only if their names are the same.
    names = [pl.col("names").list.sort().list.join("\n")] if recorded(scan.runs) else []
    runs = (
        scan.runs.with_row_index("place")
        .with_columns(
            order=pl.col("place").min().over("strategy"),
            trial=pl.col("place").min().over(*axes.trial, *names),
            client_set=pl.col("place").min().over(*axes.clients, *names),
            variant=pl.concat_str(variant, separator=", ", ignore_nulls=True),
            panel=pl.concat_str("dataset", *variant, separator=", ", ignore_nulls=True),
        )
        .filter(pl.col("run_id").is_in(list(usable)))
        .with_row_index("index")
    )
    runs = _with_twins(record, runs).drop("place", "shard", "status", "file", "error")
    stored = [usable[run_id] for run_id in runs["run_id"]]
    score = pl.Series("score", [run.curves[metric][-1] for run in stored], pl.Float64)
    read = record.manifest.get("read", {})
    by_rows = {name: found["by_rows"] for name, found in read.items() if found.get("by_rows")}
    return Sample(runs.with_columns(score), stored, dict(+left_out), axes, metric, by_rows)


def _with_twins(record: Record, runs: pl.DataFrame) -> pl.DataFrame:
    firsts = runs.unique(["panel", "strategy"], keep="first", maintain_order=True)
    stored = {
        run_id: json.loads(settings)
        for frame in record.read(firsts, lambda column: column == "settings")
        for run_id, settings in frame["run_id", "settings"].rows()
    }
    rows = [
        (panel, *pair)
        for (panel,), own in firsts.sort("order").group_by("panel")
        for pair in twins({name: stored[i] for name, i in own["strategy", "run_id"].rows()}).items()
    ]
    found = pl.DataFrame(
        rows, dict.fromkeys(("panel", "strategy", "twin_of"), pl.String), orient="row"
    )
    return runs.join(found, ["panel", "strategy"], "left", maintain_order="left")


def _in_words(axis: pl.Series) -> pl.Series:
    """A variant as a panel's title has it; null where it goes without saying."""

    def words(value: object) -> str | None:
        if value in (None, USUAL.get(axis.name)):
            return None
        if axis.name not in USUAL:
            return f"{axis.name}={as_text(value)}"
        return "label skew" if (axis.name, value) == ("split", "label") else str(value)

    return pl.Series([words(value) for value in axis], dtype=pl.String)
