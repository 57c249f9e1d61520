"""Values that stand for "unknown", such as −999, or a cholesterol of 0."""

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


def without_codes(table: Table, column: Column) -> Column:
    """The column with an impossible zero as missing, which loses nothing since that is marked too.

    A code that lies far outside the other values is a doubt.
    """
    if column.categories or column.name in table.log.vouched:
        return column
    if codes := _far_codes(column.values):
        _doubt(table, column.name, codes, np.isin(column.values, codes).sum())
    elif not table.log.as_in_paper and (blank := _impossible(column.values, 1 / 3)).any():
        keep = Option("keep_columns", repr(column.name))
        example = f"those cells are {column.values[blank][0]:g}"
        table.note("zeros", keep, column=column.name, cells=int(blank.sum()), example=example)
        values = np.where(blank, np.nan, column.values)
        return replace(column, values=values, missing=column.missing + int(blank.sum()))
    return column


def doubt_unlisted_codes(table: Table, column: Column) -> None:
    """Log a doubt about numbers that look like codes for unknown, and leave them as they are."""
    impossible = _impossible(column.values, 1 / 3)
    zeros = np.unique(column.values[impossible]).tolist() if impossible.mean() > NEGLIGIBLE else []
    if codes := _far_codes(column.values) or zeros:
        _doubt(table, column.name, codes, np.isin(column.values, codes).sum())


def doubt_label_codes(table: Table, labels: Labels) -> None:
    """A row without a label is dropped, which is too much to do on a guess."""
    if labels.regression:
        blank = _impossible(labels.values, 1 / 2)
        zeros = np.unique(labels.values[blank]).tolist() if blank.mean() < 1 / 3 else []
        if codes := _far_codes(labels.values) or zeros:
            _doubt(table, labels.name, codes, np.isin(labels.values, codes).sum())
        return
    names, counts = list(labels.classes), list(labels.classes.values())
    keys = canonical(pl.Series(names))
    numbers = keys.cast(pl.Float64, strict=False).to_numpy()
    far = _far_codes(np.repeat(numbers, counts))
    odd = [k for k, key in enumerate(keys) if key in UNKNOWN or numbers[k] in far]
    odd = [k for k in odd if names[k] not in ("NA", *labels.positive)]
    if 0 < len(odd) < len(names) - 1:
        _doubt(table, labels.name, [names[k] for k in odd], sum(counts[k] for k in odd))
    elif len(names) == 3 and len(other := set(keys) - YES - NO) == 1 and np.isnan(numbers).any():
        name = names[keys.to_list().index(other.pop())]
        if labels.outputs == 3:
            table.note("third class", Option("missing", f"{name!r:.200}"), name=name)


def _doubt(table: Table, name: str, codes: list[float] | list[str], cells: int) -> None:
    texts = [code if isinstance(code, str) else f"{code:.12g}" for code in codes]
    options = " ".join(table.spell(Option("missing", repr(f"{name}={text}"))) for text in texts)
    table.doubt("code", name, cells=int(cells), example=f"to read it as missing, pass {options}")


def _far_codes(values: np.ndarray) -> list[float]:
    """Values written like codes, which are further from the others than those are wide."""
    known = values[~np.isnan(values)]
    if len(known) < 10 or not any(_like_code(end) for end in (known.min(), known.max())):
        return []
    distinct, counts = np.unique(known, return_counts=True)
    for taken in range(min(_MOST_CODES, len(distinct) - 2), 0, -1):
        for low in range(taken + 1):
            rest = distinct[low : len(distinct) - taken + low]
            ends = np.r_[:low, len(distinct) - taken + low : len(distinct)]
            codes = distinct[ends]
            far = np.maximum(rest[0] - codes, codes - rest[-1]) >= np.ptp(rest)
            # A count may well reach 9 or 99 once, and a score may be −1, 0 or 1.
            sure = (abs(codes) > 100) | (codes < -1) | (counts[ends] >= max(3, len(known) / 200))
            scale = (abs(codes) == 1) & (rest[0] <= 0)
            if (far & sure & ~scale).all() and all(map(_like_code, codes)):
                return codes.tolist()
    return []


def _like_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{value:.7g}" if abs(value) < 1e6 else f"{value:.0f}"))


def _impossible(values: np.ndarray, floor: float) -> np.ndarray:
    """Cells of 0 or a negative code, in a measurement that hardly goes under ``floor`` × median."""
    if not (low := values <= 0).any() or not (
        (lowest := values[low].min()) == 0 or _like_code(lowest)
    ):
        return np.zeros(len(values), bool)
    codes = np.unique(values[low])
    coded = len(codes) <= _MOST_CODES and all(c == 0 or _like_code(c) for c in codes)
    return low & (coded and lies_above_zero(values[values > 0], floor))


def lies_above_zero(values: np.ndarray, floor: float) -> bool:
    """Whether these are measurements of which 0 could not be one."""
    if len(distinct := np.unique(values)) <= FEW:
        return False
    least, median = np.quantile(values, [0.05, 0.5])
    return bool(least >= floor * median and distinct[0] > 3 * np.diff(distinct[:FEW]).min())
