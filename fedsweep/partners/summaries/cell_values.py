"""Reading each cell of a partner's table from its own text, the dictionary and the options alone.

Other commands infer a column's type, decimal mark and order of dates from all of its cells. A
summary must not, because one person's row could then change how everybody else's is read, and move
the sums by far more than the noise hides.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.partners.summaries.dictionary import ColumnDescription
from fedsweep.tables import cells, dates
from fedsweep.tables.kinds import LIMIT, MEASURE
from fedsweep.tables.labels import NO, YES
from fedsweep.tables.matching import spelling_keys
from fedsweep.tables.options import TableFormat
from fedsweep.tables.spelling import narrow
from fedsweep.tables.table import Table

UNLISTED = -1
"""The position of a value that is none of the dictionary's levels."""


def read_levels(table: Table, name: str, levels: Sequence[str]) -> np.ndarray:
    """Return the index of each cell of the column ``name`` among the categories ``levels``.

    A missing cell gets ``len(levels)``, and a value that is not listed gets ``UNLISTED``, which is
    −1.
    """
    text = table.text(name)
    values = text.drop_nulls().unique().to_list()
    positions = level_positions(values, levels, table.markers(name), table.format)
    found = text.replace_strict(values, positions, default=len(levels), return_dtype=pl.Int64)
    return found.to_numpy()


def level_positions(
    values: Sequence[str], levels: Sequence[str], markers: Sequence[str], format: TableFormat
) -> list[int]:
    """Return the index of each value among the categories ``levels``.

    A missing value gets ``len(levels)``, and one that is not listed gets −1. ``markers`` are
    further codes for a missing value. Unless ``format.keep_spelling`` is set, case, accents and
    spacing do not matter, and if the levels are a yes and a no, any usual word for those will do,
    such as true or 1.
    """
    keys = spelling_keys(levels, format.keep_spelling)
    by_key = dict.fromkeys(spelling_keys(cells.MISSING, False), len(levels))
    if len(keys) == 2 and YES & set(keys) and NO & set(keys) and not format.keep_spelling:
        for position, key in enumerate(keys):
            by_key |= dict.fromkeys(YES if key in YES else NO, position)
    by_key |= {key: keys.index(key) for key in keys}
    marked = set(spelling_keys(markers, False))

    def position_of(value: str, key: str, loose_key: str) -> int:
        if loose_key in marked:
            return len(levels)
        if value in levels:
            return levels.index(value)
        return by_key.get(key, len(levels) if value.lower() in cells.MISSING else UNLISTED)

    own_keys = spelling_keys(values, format.keep_spelling)
    return list(map(position_of, values, own_keys, spelling_keys(values, False)))


def read_numbers(table: Table, name: str, entry: ColumnDescription | None) -> np.ndarray:
    """Return a column's numbers, with NaN for a cell that is missing or cannot be read by itself.

    Dates become days since 1970. ``entry`` has the column's agreed range and typical value, which
    settle an ambiguous decimal mark or century. It is None for a column of times to an event.
    """
    if table.raw[name].dtype.is_numeric():
        numbers = table.raw[name].cast(pl.Float64)
    else:
        text = cells.without_missing(table.text(name), [*table.markers(name), *cells.NO_NUMBER])
        numbers = parse_numbers(text, entry, table.format)
    return table.without_markers(name, numbers).to_numpy()


def parse_numbers(
    text: pl.Series, entry: ColumnDescription | None, format: TableFormat
) -> pl.Series:
    """Parse each text by itself as a number, a date or a time of day, or else return null for it.

    Dates become days since 1970. ``format`` has any decimal mark and order of dates that the user
    named. ``entry``, if given, has the column's agreed range and typical value, which settle an
    ambiguous decimal mark or century.
    """
    low, high = entry.range if entry and entry.range else (0.0, np.inf)
    # Nearly every cell is a plain number within the range, and needs none of the slow parsing.
    plain = text.cast(pl.Float64, strict=False)
    plain = plain.set(~plain.is_between(low, high).fill_null(False) | (format.decimal == ","), None)
    others = text.filter(plain.is_null()).drop_nulls().unique()
    if others.is_empty():
        return plain
    centre = entry.centre if entry else None
    centre_as_year = 1970 + (centre or 0.0) / 365.25
    parsed = _written_numbers(others, format, low, high)
    for attempt in _dates(others, format, centre_as_year), dates.clock_times(others):
        parsed = np.where(np.isnan(parsed), attempt, parsed)
    numbers = pl.Series(parsed, nan_to_null=True)
    return plain.fill_null(text.replace_strict(others, numbers, default=None))


def _written_numbers(values: pl.Series, format: TableFormat, low: float, high: float) -> np.ndarray:
    """Parse numbers that have thousands marks, a decimal comma, a unit or a detection limit.

    A value such as 1.234 fits both decimal marks. Unless ``format`` names one, it is read with a
    point, or with a comma if only that puts it within the column's agreed range, ``low`` to
    ``high``. A value that cannot be parsed is NaN.
    """
    bare, factors = values, np.ones(len(values))
    if format.detection_limits:
        bare, factors = (
            values.str.replace(LIMIT, ""),
            np.where(values.str.contains("^[<≤]"), 0.5, 1),
        )
    without_unit = narrow(bare).str.extract_groups(MEASURE).struct.field("number")
    readings = cells.readings(bare.zip_with(cells.is_number(bare), without_unit))
    by_mark = {mark: numbers.to_numpy() * factors for mark, numbers in readings.items()}
    if format.decimal:
        return by_mark[format.decimal]
    within = {mark: (low <= numbers) & (numbers <= high) for mark, numbers in by_mark.items()}
    needs_comma = np.isnan(by_mark["."]) | (within[","] & ~within["."])
    return np.where(needs_comma, by_mark[","], by_mark["."])


def _dates(values: pl.Series, format: TableFormat, near_year: float) -> np.ndarray:
    """Parse dates as days since 1970, with NaN for a value that cannot be read.

    Unless ``format`` names the order of day, month and year, an ambiguous date such as 03/04/2026
    is NaN too. A year of two digits is put in the century that brings it near ``near_year``.
    """
    readings = dates.date_readings(dates.with_days(values), float(np.clip(near_year, 1000, 3000)))
    if format.date_order:
        return readings[format.date_order]
    every = np.array(list(readings.values()))
    earliest, latest = np.fmin.reduce(every), np.fmax.reduce(every)
    return np.where(earliest == latest, earliest, np.nan)


def decode_value_labels(table: Table, name: str, entry: ColumnDescription | None) -> pl.Series:
    """Return a Stata, SPSS or SAS column as text, with codes replaced by their value labels.

    ``entry`` is the partners' agreed description of the column ``name``. A code is replaced if its
    label is one of the categories listed there, or is a number in a column of numbers. Otherwise it
    becomes null if its label says unknown, and else it stays as it is.
    """
    column, labels = table.raw[name], table.value_labels[name]
    codes = [code for code in column.drop_nulls().unique() if code in labels]
    texts = [labels[code].strip() for code in codes]
    if entry and entry.levels:
        positions = level_positions(texts, entry.levels, (), table.format)
        expected = [position != UNLISTED for position in positions]
    else:
        expected = [cells.all_plain(pl.Series([text])) for text in texts]
    decoded = table.text(name)
    for code, text, is_expected in zip(codes, texts, expected, strict=True):
        if is_expected or text.lower() in cells.UNKNOWN:
            decoded = decoded.set((column == code).fill_null(False), text if is_expected else None)
    return decoded
