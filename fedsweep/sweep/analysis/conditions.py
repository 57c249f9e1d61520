"""A result over a whole sweep, and again at each value of each axis that the sweep varies."""

from collections.abc import Callable, Sequence

import polars as pl

from fedsweep.results.axes import as_text
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.sample import Sample

_LEAST_GAP, _LEAST_PART = 0.02, 1 / 3
"""An axis changes a result whose values lie this far apart, and by this part of the largest."""


def by_condition(
    sample: Sample, frame: pl.DataFrame, summary: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """A summary of all the rows, and of each condition's, which ``axis`` and ``value`` name.

    Valuations are never pooled: all but the rows for that axis are of the sample's main one.
    """
    main = frame.filter(valuation=sample.valuation) if "valuation" in frame else frame
    parts: list[tuple[str | None, str | None, pl.DataFrame]] = [(None, None, main)]
    for axis in (axis for axis in sample.conditions if axis in frame):
        rows = (frame if axis == "valuation" else main).drop_nulls(axis)
        groups = rows.partition_by(axis, as_dict=True)
        parts += [(axis, as_text(value), part) for (value,), part in groups.items()]
    return pl.concat(
        summary(part).select(
            pl.lit(axis, pl.String).alias("axis"), pl.lit(value, pl.String).alias("value"), pl.all()
        )
        for axis, value, part in parts
    )


def means_by_condition(
    sample: Sample, frame: pl.DataFrame, by: Sequence[str], *values: str
) -> pl.DataFrame:
    return by_condition(sample, frame, lambda part: means(part, by, *values))


def overall(table: pl.DataFrame) -> pl.DataFrame:
    """The rows of ``by_condition`` that are of the whole sweep."""
    return table.filter(pl.col("axis").is_null()).drop("axis", "value")


def changed_by(table: pl.DataFrame, column: str) -> list[str]:
    """The axes that change a fraction in ``by_condition``'s rows, the largest gap first."""
    gaps = (
        table.filter(pl.col("axis") != "valuation")
        .group_by("axis", maintain_order=True)
        .agg(gap=pl.col(column).max() - pl.col(column).min(), most=pl.col(column).abs().max())
        .filter(pl.col("gap") >= _LEAST_GAP, pl.col("gap") >= _LEAST_PART * pl.col("most"))
    )
    return gaps.sort("gap", descending=True, maintain_order=True)["axis"].to_list()
