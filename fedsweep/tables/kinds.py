"""What a column of text holds: dates, numbers, measurements, or else categories.

Most of a column's cells decide its kind. One that does not fit is named, and changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables import cells, dates
from fedsweep.tables.options import Option, TableFormat, either
from fedsweep.tables.spelling import fold, narrow

FEW = 20
"""So many different values serve well as categories."""
_MOST = 0.8
"""With this share of a kind among a column's cells or values, the others are mistakes."""

MEASURE = r"^(?<number>[-+−]?[\d.,'\s]*\d)\s*(?<unit>[\p{L}°℃℉][\p{L}°/²³.\s]{0,15}[23]?)$"
_UNITS = (
    r"^(?:[gmshlLVWkKM℃℉]|°\s?[CF]?|(?i:(?:sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr"
    r"|year|lb|mile|inche?|gram|meter|metre|liter|litre)s?|[kmµμ]g|[kcm]m|m[ls]|[kmgt]b|[kmg]?hz"
    r"|kwh?|k?cal|oz|ft|in|mi|mph|km/h|mmhg|bpm|cc|b?hp|m[2²3³]|kg/m[2²]|mg/dl|mmol/l)\.?)$"
)
LIMIT = r"^[<>≤≥]=?\s*"
_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£"}


class OddCell(InputError):
    """A cell that does not fit its column. A message names it between ``before`` and ``after``."""

    def __init__(self, value: str, before: str, *after: str | Option) -> None:
        super().__init__(before)
        self.value, self.before, self.after = value, before, after


def if_unknown(value: str) -> tuple[str, Option]:
    """The usual remedy for an odd cell."""
    return "; correct it, or if it is unknown pass ", Option("missing", f"{value!r:.200}")


@dataclass(frozen=True)
class Numbers:
    values: pl.Series
    kind: str
    detail: str = ""
    """What else shapes the numbers, such as a unit."""


@dataclass(frozen=True)
class Cells:
    """A column's cells, with null for missing. ``mark`` is the file's decimal mark, if known."""

    text: pl.Series
    format: TableFormat
    mark: Callable[[pl.Series], str | None]

    @cached_property
    def values(self) -> pl.Series:
        return self.text.drop_nulls().unique(maintain_order=True)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.text.drop_nulls().unique_counts().to_numpy()

    def as_numbers(self) -> Numbers | None:
        """None for categories."""
        if not self.values.str.contains(r"\d|(?i)^[+-]?inf$").any():
            return None
        return self._dates() or self._numbers() or self._measures() or self._times()

    def mixture(self) -> tuple[str, str] | None:
        """Among many categories of which a good part are numbers or dates: one such, and not.

        Where the others are many and have letters, as ticket numbers do, they are all just codes.
        """
        if len(self.values) <= FEW:
            return None
        dated = ~np.isnan(list(dates.date_readings(self.values).values())).all(axis=0)
        worded = self.values.str.contains(r"\pL").to_numpy()
        for fits in dated, cells.is_number(self.values).to_numpy():
            codes = fits is not dated and (worded & ~fits).sum() > FEW
            if 1 - _MOST <= self.counts[fits].sum() / self.counts.sum() < 1 and not codes:
                return self.values[int(fits.argmax())], self.values[int(fits.argmin())]
        return None

    def _mostly(self, fits: np.ndarray) -> bool:
        good, odd = self.counts[fits].sum(), self.counts[~fits].sum()
        return bool(good >= _MOST * (good + odd) or fits.mean() >= _MOST or odd == 1 < good)

    def _refuse(self, where: np.ndarray, before: str, *after: str | Option) -> None:
        if where.any():
            raise OddCell(self.values[int(where.argmax())], before, *after)

    def _refuse_mistake(
        self, where: np.ndarray, kind: str, fault: str, *more: str | Option
    ) -> None:
        """Refuse the first of these values as a mistake in a column of this kind."""
        remedy = if_unknown(self.values[int(where.argmax())])
        self._refuse(where, f"holds {kind}, but", fault, *remedy, *more)

    @property
    def _if_codes(self) -> tuple[str, Option]:
        return "; if it holds codes, pass ", Option("categorical", repr(self.text.name))

    def _spread(self, numbers: np.ndarray | pl.Series) -> pl.Series:
        """From one number per value to one per cell."""
        return self.text.replace_strict(self.values, pl.Series(numbers), return_dtype=pl.Float64)

    def _dates(self) -> Numbers | None:
        values = dates.with_days(self.values) if len(self.values) > FEW else self.values
        readings = dates.date_readings(values)
        fits = {order: ~np.isnan(days) for order, days in readings.items()}
        if not self._mostly(np.any(list(fits.values()), axis=0)):
            return None
        order = self._date_order(readings, fits)
        told = not np.array_equal(readings["dmy"], readings["mdy"], equal_nan=True)
        kind = f"dates, {dates.ORDERS[order]}" if told else "dates"
        self._refuse_mistake(~fits[order], kind, " is no such date")
        timed = (readings[order] % 1).any()
        return Numbers(self._spread(readings[order]), kind, "with the time of day" * int(timed))

    def _date_order(self, readings: dict[str, np.ndarray], fits: dict[str, np.ndarray]) -> str:
        """The one that fits most cells. A tie is for the user to settle, if it matters."""
        spans = {o: np.ptp(readings[o][fits[o]]) for o in fits if self._mostly(fits[o])}
        orders = list(readings)
        # 15/01/24 could be in 2015, but then the column would be strewn over 30 years.
        if self.format.date_order != "ymd" and min(spans.values(), default=0) < spans.get("ymd", 0):
            orders.remove("ymd")
        fitting = {order: self.counts[fits[order]].sum() for order in orders}
        best = [order for order in orders if fitting[order] == max(fitting.values())]
        if self.format.date_order in best:
            return str(self.format.date_order)
        differing = [abs(readings[order] - readings[best[0]]) > 0 for order in best]
        self._refuse(
            np.any(differing, axis=0),
            "has",
            f", which could be {' or '.join(dates.ORDERS[order] for order in best)}; pass ",
            *either(Option("date_order", order) for order in best),
            ", or write dates as YYYY-MM-DD",
        )
        return best[0]

    def _numbers(self) -> Numbers | None:
        bare = self.values.str.replace(LIMIT, "")
        numeric = cells.is_number(bare).to_numpy()
        limits = numeric & (bare != self.values).to_numpy()
        # A few values such as 1, 2 and >2 are categories.
        counted = len(bare) > FEW or self.format.detection_limits
        if not self._mostly(numeric if counted else numeric & ~limits):
            return None
        if not self.format.detection_limits:
            advice = ", which is a limit; to read < as half of it and > as all of it, pass "
            unknown = if_unknown(self.values[int(limits.argmax())])[1]
            self._refuse(
                limits,
                "has",
                advice,
                Option("detection_limits"),
                "; or else ",
                unknown,
                *self._if_codes,
            )
        self._refuse_mistake(~numeric, "numbers", " is no number", *self._if_codes)
        signs = self.values.str.extract(f"({cells.CURRENCY})").replace(_SIGNS)
        if signs.count():
            first = signs.drop_nulls()[0]
            others = (signs != first).fill_null(False).to_numpy()
            self._refuse_mistake(others, f"amounts in {first}", " is in another currency")
        halved = self._spread(np.where(self.values.str.contains("^[<≤]"), 0.5, 1.0))
        return Numbers(self._parsed(bare) * halved, "numbers")

    def _parsed(self, written: pl.Series) -> pl.Series:
        """Every cell's number, from each value's ``written`` one."""
        readings = cells.readings(written)
        fits = {mark: numbers.is_not_null().to_numpy() for mark, numbers in readings.items()}
        fitting = {mark: self.counts[fits[mark]].sum() for mark in readings}
        mark: str = self.format.decimal or ("," if fitting[","] > fitting["."] else ".")
        differs = (readings["."] != readings[","]).fill_null(False).to_numpy()
        if not self.format.decimal and fitting["."] == fitting[","] and differs.any():
            if (known := self.mark(written)) is None:
                marks = either(Option("decimal", repr(each)) for each in ".,")
                self._refuse(
                    differs, "has", ", which could have decimals or thousands; pass ", *marks
                )
            mark = str(known)
        other = "." if mark == "," else ","
        advice = ("; or for all cells, ", Option("decimal", repr(other))) * bool(fits[other].all())
        self._refuse_mistake(
            ~fits[mark], "numbers", f" does not fit the decimal mark {mark!r}", *advice
        )
        return self._spread(readings[mark])

    def _measures(self) -> Numbers | None:
        """Numbers with one unit. 4G and 5G are categories, and so are 1 year and 10+ years."""
        parts = narrow(self.values).str.extract_groups(MEASURE).struct.unnest()
        units = fold(parts["unit"]).str.replace(r"^(\w\w+?)(?:es|s|e)$", "${1}").fill_null("")
        by_unit = pl.DataFrame({"unit": units, "count": self.counts}).filter(pl.col("unit") != "")
        if by_unit.is_empty():
            return None
        totals = by_unit.group_by("unit", maintain_order=True).sum()
        same = (units == totals["unit"][totals["count"].arg_max() or 0]).to_numpy()
        known = parts["unit"].str.contains(_UNITS).fill_null(False).to_numpy()
        odd, many = self.counts[~same].sum(), len(self.values) > FEW
        if known[same].any():
            measured = (odd <= 1 < same.sum()) or (many and self._mostly(known))
        else:
            measured = many and odd <= max(1, 0.05 * self.counts.sum())
        if not measured:
            return None
        unit = parts["unit"].filter(same)[int(self.counts[same].argmax())]
        if (~same).sum() == 1:
            self._refuse_mistake(~same, f"numbers in {unit}", " is not", *self._if_codes)
        fault = " is not; write every cell in one unit"
        self._refuse(~same, f"holds numbers in {unit}, but", fault, *self._if_codes)
        return Numbers(self._parsed(parts["number"]), "numbers", f"in {unit}")

    def _times(self) -> Numbers | None:
        days = dates.clock_times(self.values)
        if len(days) <= min(FEW, self.counts.sum() / 2) or not self._mostly(~np.isnan(days)):
            return None
        self._refuse_mistake(np.isnan(days), "times", " is no time")
        return Numbers(self._spread(days), "times", "in days")
