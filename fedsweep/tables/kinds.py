"""This module infers whether a column of text holds dates, numbers, measurements or categories.

The majority of a column's cells decide its kind. A cell that does not fit is named in an error, and
never changes the kind.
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
"""A column with up to this many different values can well be read as categories."""
_MAJORITY = 0.8
"""If this share of a column's cells or distinct values are of one kind, the others are mistakes."""

MEASURE = r"^(?<number>[-+−]?[\d.,'\s]*\d)\s*(?<unit>[\p{L}°℃℉][\p{L}°/²³.\s]{0,15}[23]?)$"
_UNITS = (
    r"^(?:[gmshlLVWkKM℃℉]|°\s?[CF]?|(?i:(?:sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr"
    r"|year|lb|mile|inche?|gram|meter|metre|liter|litre)s?|[kmµμ]g|[kcm]m|m[ls]|[kmgt]b|[kmg]?hz"
    r"|kwh?|k?cal|oz|ft|in|mi|mph|km/h|mmhg|bpm|cc|b?hp|m[2²3³]|kg/m[2²]|mg/dl|mmol/l)\.?)$"
)
LIMIT = r"^[<>≤≥]=?\s*"
"""Matches the sign before a detection limit, as in <2.0."""
_CURRENCY_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£"}


class OddCell(InputError):
    """The error for a cell that does not fit the kind of its column."""

    def __init__(self, value: str, before: str, *after: str | Option) -> None:
        """Create the error for a cell that does not fit its column, such as "abc" among numbers.

        ``value`` is the cell's text. The final message quotes it between the words ``before``, such
        as "holds numbers, but", and the parts ``after``, which are texts and options to suggest.
        """
        super().__init__(before)
        self.value = value
        self.before = before
        self.after = after


def missing_value_advice(value: str) -> tuple[str, Option]:
    """Return the end of an error message about a bad cell whose text is ``value``.

    The result is the words "; correct it, or if it is unknown pass ", and the option that would
    declare that text to mean missing, such as ``--missing 'abc'``.
    """
    return "; correct it, or if it is unknown pass ", Option("missing", f"{value!r:.200}")


@dataclass(frozen=True)
class Numbers:
    """A column that was parsed as numbers, and its kind in words, such as "dates"."""

    values: pl.Series
    kind: str
    detail: str = ""
    """What else shapes the numbers, such as a unit."""


@dataclass(frozen=True)
class Cells:
    """A column of text cells, from which the column's kind is inferred.

    ``text`` has null for missing cells. Given numbers that fit either decimal mark, ``mark``
    returns the one that the rest of the file suggests, or None.
    """

    text: pl.Series
    format: TableFormat
    mark: Callable[[pl.Series], str | None]

    @cached_property
    def values(self) -> pl.Series:
        """The distinct non-null texts in this column of a table, in order of appearance."""
        return self.text.drop_nulls().unique(maintain_order=True)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many times each distinct text occurs in this column of a table, ignoring nulls.

        The counts are in order of first appearance, as the texts in ``self.values`` are. A column
        of "a", "b" and "a" gives [2, 1].
        """
        return self.text.drop_nulls().unique_counts().to_numpy()

    def as_numbers(self) -> Numbers | None:
        """Parse this column of text as numbers, or return None if it holds categories.

        It may hold dates, plain numbers, measurements such as "3.5 kg", or times. The result has a
        float for each row in ``values``, and a description such as "dates" in ``kind``. Raises
        OddCell if most cells are of one such kind and some cell does not fit.
        """
        if not self.values.str.contains(r"\d|(?i)^[+-]?inf$").any():
            return None
        return (
            self._as_dates()
            or self._as_plain_numbers()
            or self._as_measurements()
            or self._as_times()
        )

    def mixture(self) -> tuple[str, str] | None:
        """Return two example cells if the column mixes numbers or dates with text, or else None.

        The first example is a number or a date, and the second is not. This applies to a column of
        many distinct values, of whose cells at least a fifth, but not all, are numbers or dates.
        """
        if len(self.values) <= FEW:
            return None
        is_date = ~np.isnan(list(dates.date_readings(self.values).values())).all(axis=0)
        is_number = cells.is_number(self.values).to_numpy()
        has_letters = self.values.str.contains(r"\pL").to_numpy()
        # Where many of the others have letters, as ticket numbers do, they are all just codes.
        all_codes = (has_letters & ~is_number).sum() > FEW
        candidates = [is_date] if all_codes else [is_date, is_number]
        for fits in candidates:
            if 1 - _MAJORITY <= self.counts[fits].sum() / self.counts.sum() < 1:
                return self.values[int(fits.argmax())], self.values[int(fits.argmin())]
        return None

    def _is_majority(self, fits: np.ndarray) -> bool:
        """Return whether enough of the column parses as one type, such as dates, to be read as it.

        ``fits`` is a mask over the column's distinct values, of those that parse. They must make up
        most of the cells or most of the distinct values, or all cells but one.
        """
        good, odd = self.counts[fits].sum(), self.counts[~fits].sum()
        return bool(good >= _MAJORITY * (good + odd) or fits.mean() >= _MAJORITY or odd == 1 < good)

    def _refuse(self, where: np.ndarray, before: str, *after: str | Option) -> None:
        """Raise OddCell, the error for a cell that does not fit its column, if any value is marked.

        ``where`` is a mask over the column's distinct values. The message quotes the first marked
        value between the text ``before`` and the parts ``after``, which are texts and advised
        options.
        """
        if where.any():
            raise OddCell(self.values[int(where.argmax())], before, *after)

    def _refuse_mistake(
        self, where: np.ndarray, kind: str, fault: str, *more: str | Option
    ) -> None:
        """Raise OddCell for the first value that does not fit the column's type, if there is one.

        ``where`` is a mask over the column's distinct values, of those that do not fit. The message
        reads "holds <kind>, but <value><fault>". It goes on to advise correcting the cell or
        declaring it missing, and ends with the texts and options in ``more``.
        """
        remedy = missing_value_advice(self.values[int(where.argmax())])
        self._refuse(where, f"holds {kind}, but", fault, *remedy, *more)

    @property
    def _categorical_advice(self) -> tuple[str, Option]:
        """The end of an error message, which suggests reading this column as categories.

        It is the words "; if it holds codes, pass " and the option ``--categorical`` with the
        column's name.
        """
        return "; if it holds codes, pass ", Option("categorical", repr(self.text.name))

    def _map_to_cells(self, numbers: np.ndarray | pl.Series) -> pl.Series:
        """Expand a number for each distinct text in this column to a number for each row.

        ``numbers`` is in the order of the distinct texts, ``self.values``. Missing cells stay null.
        """
        return self.text.replace_strict(self.values, pl.Series(numbers), return_dtype=pl.Float64)

    def _as_dates(self) -> Numbers | None:
        """Parse the column as days since 1970, or return None if it is not mostly dates."""
        values = dates.with_days(self.values) if len(self.values) > FEW else self.values
        readings = dates.date_readings(values)
        fits = {order: ~np.isnan(days) for order, days in readings.items()}
        if not self._is_majority(np.any(list(fits.values()), axis=0)):
            return None
        order = self._date_order(readings, fits)
        order_matters = not np.array_equal(readings["dmy"], readings["mdy"], equal_nan=True)
        kind = f"dates, {dates.ORDERS[order]}" if order_matters else "dates"
        self._refuse_mistake(~fits[order], kind, " is no such date")
        detail = "with the time of day" if (readings[order] % 1).any() else ""
        return Numbers(self._map_to_cells(readings[order]), kind, detail)

    def _date_order(self, readings: dict[str, np.ndarray], fits: dict[str, np.ndarray]) -> str:
        """Return the order, "dmy", "mdy" or "ymd", under which the most cells are valid dates.

        For each order, ``readings`` has the column's distinct values parsed as dates, and ``fits``
        has a mask of the valid ones. If orders tie and give different dates, OddCell is raised
        unless the user has chosen an order.
        """
        spans = {
            order_name: np.ptp(readings[order_name][fits[order_name]])
            for order_name in fits
            if self._is_majority(fits[order_name])
        }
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

    def _as_plain_numbers(self) -> Numbers | None:
        """Parse the column as numbers without a unit, or return None if most cells are not."""
        bare = self.values.str.replace(LIMIT, "")
        numeric = cells.is_number(bare).to_numpy()
        limits = numeric & (bare != self.values).to_numpy()
        # A few values such as 1, 2 and >2 are categories.
        limits_are_numbers = len(bare) > FEW or self.format.detection_limits
        if not self._is_majority(numeric if limits_are_numbers else numeric & ~limits):
            return None
        if not self.format.detection_limits:
            self._refuse_limits(limits)
        self._refuse_mistake(~numeric, "numbers", " is no number", *self._categorical_advice)
        self._refuse_mixed_currencies()
        # A value below a detection limit is read as half of the limit.
        factors = self._map_to_cells(np.where(self.values.str.contains("^[<≤]"), 0.5, 1.0))
        return Numbers(self._parse_numbers(bare) * factors, "numbers")

    def _refuse_limits(self, limits: np.ndarray) -> None:
        """Raise OddCell if the column has a detection limit, such as <2.0, in place of a number.

        ``limits`` is a mask over the column's distinct values, of those that are such limits. The
        message quotes the first, and names the options that would let it be read.
        """
        _, declare_missing = missing_value_advice(self.values[int(limits.argmax())])
        self._refuse(
            limits,
            "has",
            ", which is a limit; to read < as half of it and > as all of it, pass ",
            Option("detection_limits"),
            "; or else ",
            declare_missing,
            *self._categorical_advice,
        )

    def _refuse_mixed_currencies(self) -> None:
        """Refuse a column of money in which a cell has another currency than the first."""
        signs = self.values.str.extract(f"({cells.CURRENCY})").replace(_CURRENCY_SIGNS)
        if signs.count():
            first = signs.drop_nulls()[0]
            others = (signs != first).fill_null(False).to_numpy()
            self._refuse_mistake(others, f"amounts in {first}", " is in another currency")

    def _parse_numbers(self, written: pl.Series) -> pl.Series:
        """Parse this column of text as floats, after choosing "." or "," as its decimal mark.

        ``written`` has each of the column's distinct texts, cut down to its numeric part, such as
        "3,5" for "3,5 kg". The result has a float for each row. Raises OddCell if the mark is
        ambiguous, or a value does not fit it.
        """
        readings = cells.readings(written)
        fits = {mark: numbers.is_not_null().to_numpy() for mark, numbers in readings.items()}
        fitting = {mark: self.counts[fits[mark]].sum() for mark in readings}
        mark: str = self.format.decimal or ("," if fitting[","] > fitting["."] else ".")
        differs = (readings["."] != readings[","]).fill_null(False).to_numpy()
        if not self.format.decimal and fitting["."] == fitting[","] and differs.any():
            file_mark = self.mark(written)
            if file_mark is None:
                options = either(Option("decimal", repr(choice)) for choice in ".,")
                self._refuse(
                    differs, "has", ", which could have decimals or thousands; pass ", *options
                )
            mark = str(file_mark)
        other = "." if mark == "," else ","
        advice: list[str | Option] = []
        if fits[other].all():
            advice = ["; or for all cells, ", Option("decimal", repr(other))]
        self._refuse_mistake(
            ~fits[mark], "numbers", f" does not fit the decimal mark {mark!r}", *advice
        )
        return self._map_to_cells(readings[mark])

    def _as_measurements(self) -> Numbers | None:
        """Parse the column as numbers with one unit, such as 3.5 kg, or return None if it is not.

        4G and 5G are categories, and so are "1 year" and "10+ years".
        """
        parts = narrow(self.values).str.extract_groups(MEASURE).struct.unnest()
        # Plural endings are dropped, so that "day" and "days" are one unit.
        units = fold(parts["unit"]).str.replace(r"^(\w\w+?)(?:es|s|e)$", "${1}").fill_null("")
        by_unit = pl.DataFrame({"unit": units, "count": self.counts}).filter(pl.col("unit") != "")
        if by_unit.is_empty():
            return None
        totals = by_unit.group_by("unit", maintain_order=True).sum()
        commonest_unit = totals["unit"][totals["count"].arg_max() or 0]
        in_unit = (units == commonest_unit).to_numpy()
        known_unit = parts["unit"].str.contains(_UNITS).fill_null(False).to_numpy()
        odd_cells = self.counts[~in_unit].sum()
        many_values = len(self.values) > FEW
        if known_unit[in_unit].any():
            measured = (odd_cells <= 1 < in_unit.sum()) or (
                many_values and self._is_majority(known_unit)
            )
        else:
            measured = many_values and odd_cells <= max(1, 0.05 * self.counts.sum())
        if not measured:
            return None
        unit = parts["unit"].filter(in_unit)[int(self.counts[in_unit].argmax())]
        if (~in_unit).sum() == 1:
            self._refuse_mistake(
                ~in_unit, f"numbers in {unit}", " is not", *self._categorical_advice
            )
        fault = " is not; write every cell in one unit"
        self._refuse(~in_unit, f"holds numbers in {unit}, but", fault, *self._categorical_advice)
        return Numbers(self._parse_numbers(parts["number"]), "numbers", f"in {unit}")

    def _as_times(self) -> Numbers | None:
        """Parse the column as times of day or durations, in days, or return None if it is not."""
        days = dates.clock_times(self.values)
        if len(days) <= min(FEW, self.counts.sum() / 2) or not self._is_majority(~np.isnan(days)):
            return None
        self._refuse_mistake(np.isnan(days), "times", " is no time")
        return Numbers(self._map_to_cells(days), "times", "in days")
