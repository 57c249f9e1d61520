"""Dates and times as days since 1970, under each order of day, month and year."""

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


def _tidy(cells: pl.Series) -> pl.Series:
    """Dates in lower case, without weekdays and ordinals, and with month names between dashes."""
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
    """Months such as 2024-03, 03/2024 and Mar 2024 as their first day."""
    year_first = _tidy(cells).str.replace(rf"^(\d\d?|{_MONTH})[-/](\d{{4}})$", "${2}-${1}")
    return year_first.str.replace(rf"^(\d{{4}})[-/](\d\d?|{_MONTH})-?$", "${1}-${2}-01")


def date_readings(cells: pl.Series, near_year: float | None = None) -> dict[str, np.ndarray]:
    """By order, each cell's days; NaN where it is no date. A cell that shows its order keeps it.

    A year of two digits gets the century that brings it closest to ``near_year``. Without one, the
    other cells decide.
    """
    parts = _tidy(cells).str.extract_groups(_DATE).struct.unnest()
    months = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
    a, b, c = (_numbers(parts[part].replace(months)) for part in "abc")
    named_a, named_b = (parts[part].is_in(_MONTHS).fill_null(False).to_numpy() for part in "ab")
    digits_a, digits_c = (_numbers(parts[part].str.len_chars()) for part in "ac")
    time, readings = _time_of_day(parts), {}
    for order in ORDERS:
        year_first = (digits_a == 4) | ((order == "ymd") & (digits_c < 4) & ~named_a)
        month_first = ~year_first & (named_a | ((order == "mdy") & ~named_b))
        year, digits = np.where(year_first, a, c), np.where(year_first, digits_a, digits_c)
        day = np.where(year_first, c, np.where(month_first, b, a))
        possible = (digits > 1) & ~(named_a & named_b)
        if order == "ymd":
            possible &= year_first | named_a | named_b
        if near_year is None:
            in_full = _century(year, digits == 2)
        else:
            in_full = year + 100 * np.round((near_year - year) / 100)
        year = np.where(possible, np.where(digits == 2, in_full, year), np.nan)
        readings[order] = _days(year, np.where(month_first, a, b), day) + time
    return readings


def clock_times(cells: pl.Series) -> np.ndarray:
    """Times of day, and lengths of time such as ``2 days 03:00:00``, in days; else NaN."""
    parts = _tidy(cells).str.extract_groups(rf"^(?:(?<days>\d+) days?,? )?{_CLOCK}$")
    found = parts.struct.unnest()
    return np.where(found["hour"].is_null(), np.nan, _clock(found) + _numbers(found["days"], 0))


def _numbers(text: pl.Series, default: float = np.nan) -> np.ndarray:
    return text.cast(pl.Float64, strict=False).fill_null(default).to_numpy()


def _clock(parts: pl.DataFrame) -> np.ndarray:
    hour, minute, second = (_numbers(parts[part], 0) for part in ("hour", "minute", "second"))
    half = parts["half"].fill_null("").to_numpy()
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    seconds = 3600 * hour + 60 * minute + second
    return np.where((minute < 60) & (second < 61), seconds / 86400, np.nan)


def _time_of_day(parts: pl.DataFrame) -> np.ndarray:
    """Each cell's time of day, in UTC where it has an offset."""
    offset = (60 * _numbers(parts["hours"], 0) + _numbers(parts["minutes"], 0)) / 1440
    clock = _clock(parts)
    return np.where(clock <= 1, clock, np.nan) - offset * _numbers(parts["sign"] + "1", 0)


def _century(years: np.ndarray, short: np.ndarray) -> np.ndarray:
    """Two-digit years in their narrowest span, so that those born in 55 come before 05."""
    seen = np.unique(years[short])
    if not len(seen):
        return years
    last = seen[np.diff(seen, append=seen[0] + 100).argmax()]
    return years + (1900 if last > 68 else 2000) - 100 * (years > last)


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    valid = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(valid, 12 * (year - 1970) + month - 1, 0).astype("M8[M]")
    first, following = ((months + more).astype("M8[D]").astype(float) for more in (0, 1))
    return np.where(valid & (day <= following - first), first + day - 1, np.nan)
