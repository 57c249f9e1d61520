"""This module gives a result for a whole sweep, and again for each value of each varied setting."""

from collections.abc import Callable, Sequence

import polars as pl

from fedsweep.results.axes import as_text
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.sample import Sample

_LEAST_GAP = 0.02
"""An axis changes a result only if the result's values along it lie at least this far apart."""
_LEAST_RELATIVE_GAP = 1 / 3
"""The gap must also be at least this fraction of the largest value."""


def by_condition(
    sample: Sample, frame: pl.DataFrame, summary: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """Apply ``summary`` to all of a frame, and then to its rows at each value of each setting.

    ``frame`` has results of the finished runs in ``sample``, and the settings are those in which
    these runs differ. The summaries are stacked. The added columns ``axis`` and ``value`` name the
    setting and its value, and are null for the whole frame. A valuation rule says how a coalition's
    model is made: by the run's own strategy, by plain averaging ("neutral"), or by retraining.
    Rules are never pooled: except under the axis "valuation" itself, only the rows of the sample's
    main rule are summarised.
    """
    main_rows = frame.filter(valuation=sample.valuation) if "valuation" in frame else frame
    parts: list[tuple[str | None, str | None, pl.DataFrame]] = [(None, None, main_rows)]
    for axis in sample.conditions:
        if axis not in frame:
            continue
        rows = frame if axis == "valuation" else main_rows
        for (value,), part in rows.drop_nulls(axis).partition_by(axis, as_dict=True).items():
            parts.append((axis, as_text(value), part))
    return pl.concat(
        summary(part).select(
            pl.lit(axis, pl.String).alias("axis"), pl.lit(value, pl.String).alias("value"), pl.all()
        )
        for axis, value, part in parts
    )


def means_by_condition(
    sample: Sample, frame: pl.DataFrame, by: Sequence[str], *values: str
) -> pl.DataFrame:
    """Return group means with 95% intervals, for the whole sweep and at each setting's values.

    ``frame`` has results of the finished runs in ``sample``. Its rows are grouped by the columns
    ``by``, and the columns ``values`` are averaged. The added columns ``axis`` and ``value`` name a
    varied setting and its value, and are null for the whole sweep.
    """
    return by_condition(sample, frame, lambda part: means(part, by, *values))


def overall(table: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of a table of results that describe the whole sweep.

    ``table`` has a row for the whole sweep and for each value of each varied setting, which its
    columns ``axis`` and ``value`` name. Those two columns are dropped.
    """
    return table.filter(pl.col("axis").is_null()).drop("axis", "value")


def influential_axes(table: pl.DataFrame, column: str) -> list[str]:
    """Return the settings along which a result changes notably, the largest change first.

    ``table`` comes from ``by_condition``, and the result in its ``column`` is a fraction.
    """
    result = pl.col(column)
    gap = pl.col("gap")
    gaps = (
        table.filter(pl.col("axis") != "valuation")
        .group_by("axis", maintain_order=True)
        .agg(gap=result.max() - result.min(), largest=result.abs().max())
        .filter(gap >= _LEAST_GAP, gap >= _LEAST_RELATIVE_GAP * pl.col("largest"))
    )
    return gaps.sort("gap", descending=True, maintain_order=True)["axis"].to_list()
