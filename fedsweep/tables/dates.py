"""This module parses dates as days since 1970, under each order of day, month and year.

It also parses times of day and durations, as numbers of days.
"""

import numpy as np
import polars as pl

from fedsweep.tables.spelling import narrow

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = "|".join(_MONTHS)
_PART = rf"\d{{4}}|\d\d?|{_MONTH}"
_CLOCK = r"(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?(?: ?(?<half>[ap])\.?m\.?)?"
_ZONE = r"(?: ?(?:utc|gmt)?(?<sign>[+-])(?<hours>\d\d?):?(?<minutes>\d\d)?)?(?: ?[a-z\[(].*)?"
_DATE = (
    rf"^(?<a>{_PART})(?:[-/.年] ?|,? )(?<b>{_PART})(?:[-/.月] ?|,? )(?<c>\d{{4}}|\d\d?)[.日]?"
    rf"(?:[t ,]+(?:at )?{_CLOCK}{_ZONE})?$"
)


def _normalise(cells: pl.Series) -> pl.Series:
    """Rewrite dates that are given as text in one style, so that they are easier to parse.

    The text is put in lower case, and loses any weekday and any ending such as "st". A month's name
    is cut short and set off by dashes. So "Fri 1st March 2024" becomes "1-mar-2024".
    """
    return (
        narrow(cells)
        .str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", "")
        .str.replace(r"(\d)(?:st|nd|rd|th)\b", "${1}")
        .str.replace(rf"(?:^|(\d)[-/. ]*)({_MONTH})[a-z]*[-/., ]*", "${1}-${2}-")
        .str.replace(r"^-([a-z])", "${1}")
    )


def with_days(cells: pl.Series) -> pl.Series:
    """Rewrite months such as 2024-03, 03/2024 and Mar 2024 as the date of their first day.

    Other cells come back as text in a normalised form, which parses to the same date.
    """
    year_first = _normalise(cells).str.replace(rf"^(\d\d?|{_MONTH})[-/](\d{{4}})$", "${2}-${1}")
    return year_first.str.replace(rf"^(\d{{4}})[-/](\d\d?|{_MONTH})-?$", "${1}-${2}-01")


def date_readings(cells: pl.Series, near_year: float | None = None) -> dict[str, np.ndarray]:
    """Parse text cells as dates under each of the orders "dmy", "mdy" and "ymd".

    Returns, for each order, an array of days since 1970, with NaN where a cell is no date. A cell
    that shows its own order, such as 2024-03-01, is read in that order under all three.

    A year of two digits gets the century that brings it closest to ``near_year``. Without one, the
    other cells decide.
    """
    parts = _normalise(cells).str.extract_groups(_DATE).struct.unnest()
    # The three fields of a date, as they are written from left to right, are a, b and c.
    months = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
    a, b, c = (_to_floats(parts[part].replace(months)) for part in "abc")
    named_a, named_b = (parts[part].is_in(_MONTHS).fill_null(False).to_numpy() for part in "ab")
    digits_a, digits_c = (_to_floats(parts[part].str.len_chars()) for part in "ac")
    time = _time_of_day(parts)
    readings = {}
    for order in ORDERS:
        year_first = (digits_a == 4) | ((order == "ymd") & (digits_c < 4) & ~named_a)
        month_first = ~year_first & (named_a | ((order == "mdy") & ~named_b))
        year = np.where(year_first, a, c)
        year_digits = np.where(year_first, digits_a, digits_c)
        month = np.where(month_first, a, b)
        day = np.where(year_first, c, np.where(month_first, b, a))
        possible = (year_digits > 1) & ~(named_a & named_b)
        if order == "ymd":
            possible &= year_first | named_a | named_b
        if near_year is None:
            full_year = _add_century(year, year_digits == 2)
        else:
            full_year = year + 100 * np.round((near_year - year) / 100)
        year = np.where(possible, np.where(year_digits == 2, full_year, year), np.nan)
        readings[order] = _days_since_1970(year, month, day) + time
    return readings


def clock_times(cells: pl.Series) -> np.ndarray:
    """Parse times of day, and durations such as ``2 days 03:00:00``, as numbers of days.

    Any other cell gives NaN.
    """
    parts = _normalise(cells).str.extract_groups(rf"^(?:(?<days>\d+) days?,? )?{_CLOCK}$")
    fields = parts.struct.unnest()
    return np.where(
        fields["hour"].is_null(), np.nan, _clock_to_days(fields) + _to_floats(fields["days"], 0)
    )


def _to_floats(text: pl.Series, default: float = np.nan) -> np.ndarray:
    """Convert text to an array of floats, with ``default`` where a cell is no number."""
    return text.cast(pl.Float64, strict=False).fill_null(default).to_numpy()


def _clock_to_days(parts: pl.DataFrame) -> np.ndarray:
    """Convert each row's clock time to a number of days, such as 0.75 for 6 p.m.

    ``parts`` has the text columns ``hour``, ``minute``, ``second`` and ``half``, which is "a" for
    a.m., "p" for p.m. or null. The result is NaN where the minutes or seconds are out of range.
    """
    hour, minute, second = (_to_floats(parts[part], 0) for part in ("hour", "minute", "second"))
    half = parts["half"].fill_null("").to_numpy()
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    seconds = 3600 * hour + 60 * minute + second
    return np.where((minute < 60) & (second < 61), seconds / 86400, np.nan)


def _time_of_day(parts: pl.DataFrame) -> np.ndarray:
    """Return each timestamp's time of day as a fraction of a day, or NaN if it is invalid.

    ``parts`` has the pieces of each timestamp as text: the clock time in ``hour``, ``minute``,
    ``second`` and ``half`` (a.m. or p.m.), and any offset from UTC in ``sign``, ``hours`` and
    ``minutes``. The offset is subtracted, which gives the time in UTC.
    """
    offset = (60 * _to_floats(parts["hours"], 0) + _to_floats(parts["minutes"], 0)) / 1440
    clock = _clock_to_days(parts)
    return np.where(clock <= 1, clock, np.nan) - offset * _to_floats(parts["sign"] + "1", 0)


def _add_century(years: np.ndarray, short: np.ndarray) -> np.ndarray:
    """Add a century to two-digit years, so that those marked ``short`` span the fewest years.

    For example, years of birth of 55 and 05 become 1955 and 2005.
    """
    seen = np.unique(years[short])
    if not len(seen):
        return years
    # The latest year is the one before the widest gap, counting round from 99 to 00.
    last = seen[np.diff(seen, append=seen[0] + 100).argmax()]
    return years + (1900 if last > 68 else 2000) - 100 * (years > last)


def _days_since_1970(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Convert arrays of year, month and day to days since 1970, with NaN for impossible dates."""
    valid = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(valid, 12 * (year - 1970) + month - 1, 0).astype("M8[M]")
    month_start = months.astype("M8[D]").astype(float)
    next_month_start = (months + 1).astype("M8[D]").astype(float)
    return np.where(valid & (day <= next_month_start - month_start), month_start + day - 1, np.nan)
