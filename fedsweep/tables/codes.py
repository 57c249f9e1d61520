"""This module finds values that stand for "unknown", such as −999, or a cholesterol of 0."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.tables.cells import UNKNOWN
from fedsweep.tables.encoding import Column
from fedsweep.tables.kinds import FEW
from fedsweep.tables.labels import NO, YES, Labels, canonical
from fedsweep.tables.options import Option
from fedsweep.tables.table import NEGLIGIBLE, Table

_CODE = re.compile(r"-?(?:9+[6789]?(?:\.9+)?|8{2,}|7{2,})|-[178]")
_MOST_CODES = 3


def without_codes(table: Table, column: Column, labels: Labels) -> Column:
    """Return a numeric column in which zeros and negative codes for "unknown" are set to NaN.

    This is done only where the real values lie far above zero, as with a blood pressure of 0 or −1.
    If the column has a code such as 999 far outside its other values, a failed data check is logged
    instead, and the column is returned unchanged. A categorical column, and one that the user has
    asked to keep as it is, are also returned unchanged.
    """
    if column.categories or column.name in table.log.vouched:
        return column
    codes = _outlying_codes(column.values)
    if codes:
        _report_codes(table, column.name, codes, np.isin(column.values, codes).sum())
        return column
    if table.log.as_in_paper:
        return column
    impossible = _impossible_cells(column.values, 1 / 3)
    if not impossible.any():
        return column
    if _zeros_were_measured(column.values, labels, table.owners):
        table.note("real zeros", Option("missing", repr(f"{column.name}=0")), column=column.name)
        return column
    # Nothing is lost if the zeros were real, since missing values get an indicator of their own.
    count = int(impossible.sum())
    remedy = Option("keep_columns", repr(column.name))
    example = f"those cells are {column.values[impossible][0]:g}"
    table.note("zeros", remedy, column=column.name, cells=count, example=example)
    values = np.where(impossible, np.nan, column.values)
    return replace(column, values=values, missing=column.missing + count)


def _zeros_were_measured(values: np.ndarray, labels: Labels, owners: np.ndarray | None) -> bool:
    """Return whether a column's zeros are real, although its other values lie far above zero.

    They are if a third of the cells are zero at every client, as in a count that many people lack.
    They also are if their rows' labels continue the trend of the other rows.
    """
    if (values < 0).any():
        return False
    known = ~np.isnan(values)
    x, zero = values[known], values[known] == 0
    clients = np.zeros(len(x)) if owners is None else owners[known]
    if min(zero[clients == client].mean() for client in np.unique(clients)) >= 1 / 3:
        return True
    y = labels.values[known].astype(float)
    if not labels.regression:
        y = (y == np.median(y).round()).astype(float)
    # Missing values would have the labels of an average row, and real zeros those of the trend.
    slope, intercept = np.polyfit(x[~zero], y[~zero], 1)
    by_trend = intercept if labels.regression else np.clip(intercept, 0, 1)
    at_zero = y[zero].mean()
    error = y.std() / np.sqrt(zero.sum())
    from_average = (at_zero - y[~zero].mean()) * -np.sign(slope)
    return bool(from_average > 2.5 * error and abs(at_zero - by_trend) < from_average)


def check_unlisted_codes(table: Table, column: Column) -> None:
    """Log a failed data check if a column has numbers that look like codes for "unknown".

    The column is not changed.
    """
    impossible = _impossible_cells(column.values, 1 / 3)
    zeros = np.unique(column.values[impossible]).tolist() if impossible.mean() > NEGLIGIBLE else []
    codes = _outlying_codes(column.values) or zeros
    if codes:
        _report_codes(table, column.name, codes, np.isin(column.values, codes).sum())


def check_label_codes(table: Table, labels: Labels) -> None:
    """Log a failed data check if the label has values that look like codes for "unknown".

    They are never simply read as missing: their rows would be dropped, which is too much to do on a
    guess.
    """
    if labels.regression:
        _check_numeric_label(table, labels)
    else:
        _check_class_label(table, labels)


def _check_numeric_label(table: Table, labels: Labels) -> None:
    """Log a failed data check if a numeric label has outlying codes or impossible zeros."""
    impossible = _impossible_cells(labels.values, 1 / 2)
    zeros = np.unique(labels.values[impossible]).tolist() if impossible.mean() < 1 / 3 else []
    codes = _outlying_codes(labels.values) or zeros
    if codes:
        _report_codes(table, labels.name, codes, np.isin(labels.values, codes).sum())


def _check_class_label(table: Table, labels: Labels) -> None:
    """Log a failed data check for classes such as "refused" or 999.

    Any other third class beside a yes and a no only gets a note.
    """
    names = list(labels.classes)
    counts = list(labels.classes.values())
    keys = canonical(pl.Series(names))
    numbers = keys.cast(pl.Float64, strict=False).to_numpy()
    outlying = _outlying_codes(np.repeat(numbers, counts))
    suspects = [k for k, key in enumerate(keys) if key in UNKNOWN or numbers[k] in outlying]
    suspects = [k for k in suspects if names[k] not in ("NA", *labels.positive)]
    if 0 < len(suspects) < len(names) - 1:
        _report_codes(
            table, labels.name, [names[k] for k in suspects], sum(counts[k] for k in suspects)
        )
        return
    neither_yes_nor_no = set(keys) - YES - NO
    if len(names) == 3 and len(neither_yes_nor_no) == 1 and np.isnan(numbers).any():
        name = names[keys.to_list().index(neither_yes_nor_no.pop())]
        if labels.outputs == 3:
            table.note("third class", Option("missing", f"{name!r:.200}"), name=name)


def _report_codes(table: Table, name: str, codes: list[float] | list[str], cells: int) -> None:
    """Log a failed data check for a column with values that seem to stand for "unknown".

    ``codes`` lists those values, such as 999, and ``cells`` counts the cells of the column ``name``
    that hold one.
    """
    texts = [code if isinstance(code, str) else f"{code:.12g}" for code in codes]
    options = " ".join(table.spell(Option("missing", repr(f"{name}={text}"))) for text in texts)
    table.doubt("code", name, cells=int(cells), example=f"to read it as missing, pass {options}")


def _outlying_codes(values: np.ndarray) -> list[float]:
    """Return up to three extreme values that look like codes for "unknown", such as −999.

    Each must lie at least as far from the other values as the range of those values is wide.
    """
    known = values[~np.isnan(values)]
    if len(known) < 10 or not any(_looks_like_code(end) for end in (known.min(), known.max())):
        return []
    distinct, counts = np.unique(known, return_counts=True)
    # Try the most codes first, with every way of taking them from the bottom and the top.
    for code_count in range(min(_MOST_CODES, len(distinct) - 2), 0, -1):
        for low_count in range(code_count + 1):
            high_start = len(distinct) - code_count + low_count
            ordinary = distinct[low_count:high_start]
            extremes = np.r_[:low_count, high_start : len(distinct)]
            codes = distinct[extremes]
            far = np.maximum(ordinary[0] - codes, codes - ordinary[-1]) >= np.ptp(ordinary)
            # A count may well reach 9 or 99 once, and a score may be −1, 0 or 1.
            frequent = counts[extremes] >= max(3, len(known) / 200)
            convincing = (abs(codes) > 100) | (codes < -1) | frequent
            end_of_scale = (abs(codes) == 1) & (ordinary[0] <= 0)
            if (far & convincing & ~end_of_scale).all() and all(map(_looks_like_code, codes)):
                return codes.tolist()
    return []


def _looks_like_code(value: float) -> bool:
    """Return whether a number is written like a code for "unknown", such as −1, 98, 888 or 999."""
    return bool(_CODE.fullmatch(f"{value:.7g}" if abs(value) < 1e6 else f"{value:.0f}"))


def _impossible_cells(values: np.ndarray, floor: float) -> np.ndarray:
    """Return a mask of the zeros and negative numbers that must stand for "unknown".

    An example is 0 or −1 in a column of blood pressures. The mask is all false unless the positive
    values lie well above zero, with a 5th percentile of at least ``floor`` times their median.
    """
    none = np.zeros(len(values), bool)
    non_positive = values <= 0
    if not non_positive.any():
        return none
    lowest = values[non_positive].min()
    if lowest != 0 and not _looks_like_code(lowest):
        return none
    codes = np.unique(values[non_positive])
    only_codes = len(codes) <= _MOST_CODES and all(
        code == 0 or _looks_like_code(code) for code in codes
    )
    if only_codes and lies_above_zero(values[values > 0], floor):
        return non_positive
    return none


def lies_above_zero(values: np.ndarray, floor: float) -> bool:
    """Return whether positive measurements lie so far above zero that 0 could not be one of them.

    They must have many distinct values, with a 5th percentile of at least ``floor`` times the
    median. The smallest must also be more than three times the least gap between the lowest
    distinct values.
    """
    distinct = np.unique(values)
    if len(distinct) <= FEW:
        return False
    fifth_percentile, median = np.quantile(values, [0.05, 0.5])
    return bool(
        fifth_percentile >= floor * median and distinct[0] > 3 * np.diff(distinct[:FEW]).min()
    )
