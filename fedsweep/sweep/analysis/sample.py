"""This module loads a sweep's finished runs for analysis, and counts the runs left out."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.direction import DIRECTION
from fedsweep.metrics import is_fraction
from fedsweep.results.axes import AXIS_DEFAULTS, Axes, as_text, has_recordings, paid_metric
from fedsweep.results.federations import StoredRun, read_runs
from fedsweep.results.record import Record, Scan
from fedsweep.results.recordings import under_default_rule
from fedsweep.sweep.equivalent_strategies import find_equivalent_strategies
from fedsweep.sweep.valuation.choice import filter_runs
from fedsweep.sweep.valuation.conventions import Conventions, shapley_options
from fedsweep.sweep.valuation.values import why_unsupported


@dataclass(frozen=True)
class Sample:
    """The runs of a sweep that have finished and can be valued.

    The table ``runs`` has a row for each run in ``stored``, in the plan's order. It has the plan's
    columns, and these:

    - ``index``: the run's position in ``stored``.
    - ``trial``: a number that runs share if they have the same clients and initial model.
    - ``client_set``: a number that runs share if a payout would pool them.
    - ``variant``: the run's unusual settings in words, such as "label skew".
    - ``panel``: the dataset's name, followed by the variant.
    - ``order``: a number that sorts the strategies as the config lists them.
    - ``twin_of``: an earlier strategy that is equivalent to the run's, or null.
    - ``score``: the final model's score in ``metric``, which the sweep pays on.
    - ``estimator`` and ``budget``: how the run sampled its coalitions, or null if it did not.
    """

    runs: pl.DataFrame
    stored: list[StoredRun]
    left_out: dict[str, int]
    """How many runs were left out, by the reason."""
    axes: Axes
    metric: str
    by_rows: dict[str, list[float]] = field(default_factory=dict)
    """For each dataset of named clients, their shares by the rule of ``fedsweep value``."""

    def with_metric_name(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return a frame with its column ``score`` renamed after the sweep's metric.

        For accuracy, ``score``, ``score_low`` and ``score_high`` become ``accuracy``,
        ``accuracy_low`` and ``accuracy_high``. The high end is capped at 1 if the metric is a
        fraction.
        """
        if is_fraction(self.metric):
            frame = frame.with_columns(pl.col("score_high").clip(upper_bound=1))
        return frame.rename({f"score{end}": self.metric + end for end in ("", "_low", "_high")})

    @cached_property
    def size_shares(self) -> np.ndarray:
        """Each client's fraction of its run's training examples (runs × most clients)."""
        return self.padded([run.sizes / max(1, run.sizes.sum()) for run in self.stored])

    @cached_property
    def took_part(self) -> np.ndarray:
        """Whether each client was in any round of its run, as 1 or 0 (runs × most clients)."""
        return self.padded([run.took_part for run in self.stored])

    def padded(self, rows: list[np.ndarray]) -> np.ndarray:
        """Stack a vector for each run into a matrix (runs × most clients), padded with zeros."""
        matrix = np.zeros((len(rows), max((run.clients for run in self.stored), default=1)))
        for target, row in zip(matrix, rows, strict=True):
            target[: len(row)] = row
        return matrix

    @property
    def has_partitioned_clients(self) -> bool:
        """Whether some runs made their clients by partitioning one dataset at random.

        Such clients' fractions of the examples can stand in for their true shares.
        """
        return "dealt" in self.runs["origin"]

    @cached_property
    def conditions(self) -> list[str]:
        """The names of the settings that vary between the runs, such as "dataset" or "alpha".

        The strategy, the seed and the replicate (the number of a repeat) are not included.
        """
        axes = (*self.axes.cell, *self.axes.variant)
        return [axis for axis in axes if self.runs[axis].drop_nulls().n_unique() > 1]

    @property
    def valuation(self) -> str:
        """The valuation rule that results use unless they name another: "own", if it was run.

        A valuation rule says how a coalition's model is made: by the run's own strategy, by plain
        averaging ("neutral"), or by retraining. The direction rule is the main one only if it is
        the only one.
        """
        rules = self.runs["valuation"].unique(maintain_order=True).to_list()
        if "own" in rules:
            return "own"
        return next((rule for rule in rules if rule != DIRECTION), DIRECTION)

    @property
    def recorded(self) -> bool:
        """Whether the runs were recorded from a real Flower federation."""
        return has_recordings(self.runs)

    @property
    def strategies(self) -> list[str]:
        """The names of the strategies, in the order of the config."""
        return self.runs.sort("order")["strategy"].unique(maintain_order=True).to_list()


def as_paid(scan: Scan, options: Mapping[str, Any]) -> Scan:
    """Return a sweep's runs, with recordings read by the rule that a payout uses by default.

    They keep their Shapley games if ``options`` choose a rule, or set what only those games have.
    """
    if shapley_options(options) or "valuation" in (options.get("where") or {}):
        return scan
    return replace(scan, runs=under_default_rule(scan.runs))


def apply_where(scan: Scan, options: Mapping[str, Any]) -> tuple[Scan, dict[str, Any]]:
    """Return the part of a sweep that the option ``where`` selects, and the remaining options.

    ``scan`` lists the sweep's planned runs with the status of each. ``options["where"]`` maps a
    setting's name to the value or values to keep.
    """
    other_options = dict(options)
    where = other_options.pop("where", None) or {}
    return replace(scan, runs=filter_runs(scan.runs, where)), other_options


def load_sample(record: Record, scan: Scan, conventions: Conventions | None) -> Sample:
    """Read the finished runs of a sweep that can be valued under the conventions.

    ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with the
    status of each. The conventions are the choices that turn coalitions' scores into shares, such
    as the metric, the rounds' weights and the solution concept. With None, no run is left out for
    how it was valued.
    """
    usable, left_out = _read_usable_runs(record, scan, conventions)
    axes = Axes(scan.runs)
    metric = paid_metric(scan.runs)
    runs = (
        _with_grouping_columns(scan.runs, axes)
        .filter(pl.col("run_id").is_in(list(usable)))
        .with_row_index("index")
    )
    runs = _with_equivalent_strategies(record, runs)
    runs = runs.drop("place", "shard", "status", "file", "error")
    stored = [usable[run_id] for run_id in runs["run_id"]]
    score = pl.Series("score", [run.curves[metric][-1] for run in stored], pl.Float64)
    runs = runs.with_columns(
        score,
        estimator=pl.Series([run.estimator for run in stored], dtype=pl.String),
        budget=pl.Series([run.budget for run in stored], dtype=pl.Int64),
    )
    datasets = record.manifest.get("read", {})
    by_rows = {name: facts["by_rows"] for name, facts in datasets.items() if facts.get("by_rows")}
    return Sample(runs, stored, left_out, axes, metric, by_rows)


def _read_usable_runs(
    record: Record, scan: Scan, conventions: Conventions | None
) -> tuple[dict[str, StoredRun], dict[str, int]]:
    """Return the usable runs, keyed by id, and how many were left out for each reason.

    ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with the
    status of each. The conventions are the choices that turn coalitions' scores into shares, such
    as the metric, the rounds' weights and the solution concept. An ``InputError`` is raised if some
    runs have finished but none can be valued under them.
    """
    left_out = Counter(
        {
            "diverged (NaN or infinity)": scan.count("diverged"),
            "failed": scan.count("failed"),
            "not finished, or in a damaged file": scan.count("pending"),
        }
    )
    usable = {}
    last_reason = None
    for run in read_runs(record, scan.runs.filter(status="done")):
        reason = None if run.rounds else "no round recorded"
        if conventions and not reason:
            reason = why_unsupported(run.games, conventions)
        if reason:
            left_out[reason] += 1
            last_reason = reason
        else:
            usable[run.run_id] = run
    if last_reason and not usable:
        raise InputError(f"no run can be valued this way: {last_reason}")
    return usable, {reason: count for reason, count in left_out.items() if count > 0}


def _with_grouping_columns(plan: pl.DataFrame, axes: Axes) -> pl.DataFrame:
    """Return the table of planned runs, with added columns by which to group and sort them.

    ``place`` is the row's number, and ``order`` sorts the strategies. ``trial`` is equal for runs
    with the same clients and initial model, and ``client_set`` for runs that a payout would pool.
    ``variant`` and ``panel`` name unusual settings, without and with the dataset. ``axes`` says
    which columns are settings.
    """
    variant = [_variant_labels(plan[name]) for name in axes.variant]
    # Recordings are of the same clients only if their names are the same.
    names = (
        [pl.col("names").list.unique().list.sort().list.join("\n")] if has_recordings(plan) else []
    )
    return plan.with_row_index("place").with_columns(
        order=pl.col("place").min().over("strategy"),
        trial=pl.col("place").min().over(*axes.trial, *names),
        client_set=pl.col("place").min().over(*axes.clients, *names),
        variant=pl.concat_str(variant, separator=", ", ignore_nulls=True),
        panel=pl.concat_str("dataset", *variant, separator=", ", ignore_nulls=True),
    )


def _with_equivalent_strategies(record: Record, runs: pl.DataFrame) -> pl.DataFrame:
    """Add the column ``twin_of``: an earlier strategy that is equivalent to the run's, or null."""
    examples = runs.unique(["panel", "strategy"], keep="first", maintain_order=True)
    settings_by_run = {}
    for frame in record.read(examples, lambda column: column == "settings"):
        for run_id, settings in frame["run_id", "settings"].rows():
            settings_by_run[run_id] = json.loads(settings)
    rows = []
    for (panel,), panel_runs in examples.sort("order").group_by("panel"):
        settings_by_strategy = {
            strategy: settings_by_run[run_id]
            for strategy, run_id in panel_runs["strategy", "run_id"].rows()
        }
        for strategy, earlier in find_equivalent_strategies(settings_by_strategy).items():
            rows.append((panel, strategy, earlier))
    schema = dict.fromkeys(("panel", "strategy", "twin_of"), pl.String)
    equivalents = pl.DataFrame(rows, schema, orient="row")
    return runs.join(equivalents, ["panel", "strategy"], "left", maintain_order="left")


def _variant_labels(axis: pl.Series) -> pl.Series:
    """Return each value of a setting as words for a figure's title, or null for its usual value."""
    return pl.Series([_variant_label(axis.name, value) for value in axis], dtype=pl.String)


def _variant_label(axis: str, value: object) -> str | None:
    """Return one value of a setting in words, or None if it is the usual value or is missing."""
    # Runs that only trained are never shown beside valued ones, so they need no label.
    if value in (None, AXIS_DEFAULTS.get(axis)) or (axis, value) == ("valuation", "none"):
        return None
    if axis not in AXIS_DEFAULTS:
        return f"{axis}={as_text(value)}"
    if axis == "split" and value == "label":
        return "label skew"
    return str(value)
