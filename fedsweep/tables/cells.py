"""This module recognises missing cells, and parses numbers as people write them."""

from collections.abc import Iterable

import polars as pl

from fedsweep.tables.spelling import narrow

MISSING = ["", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
"""Texts that mean a missing value in any column, in any letter case."""
NO_NUMBER = {*MISSING, "none", "nil", "nat", "n.a.", "-", "--", "–", "—", "."}
"""Texts that mean a missing value among numbers.

Among categories the additional ones are real values: "none" is a kind of insurance.
"""
UNKNOWN = (NO_NUMBER - {"none", "nil", "-"}) | {
    "unknown",
    "unk",
    "missing",
    "refused",
    "declined",
    "pending",
    "no answer",
    "no data",
    "don't know",
    "dont know",
    "do not know",
    "dk",
    "n/k",
    "not known",
    "not recorded",
    "not stated",
    "not available",
    "not applicable",
    "not answered",
    "not asked",
}
"""Words by which a label, or a value's label in Stata or SPSS, says that nobody knows."""

CURRENCY = r"(?:\p{Sc}|USD|EUR|GBP|CHF)"


def without_missing(cells: pl.Series, markers: Iterable[str]) -> pl.Series:
    """Return the cells with null in place of any that equals a marker, ignoring letter case."""
    return cells.set(cells.str.to_lowercase().is_in([m.lower() for m in markers]), None)


def all_plain(cells: pl.Series) -> bool:
    """Return whether there are non-null cells, and all are plain numbers such as -1.5."""
    return cells.cast(pl.Float64, strict=False).count() == cells.count() > 0


def readings(cells: pl.Series) -> dict[str, pl.Series]:
    """Parse text cells as numbers twice: with a decimal point, and with a decimal comma.

    Returns a Float64 series for each of the keys "." and ",", with null where a cell is no number
    under that mark. Thousands separators, currencies, percentages and (250) for −250 are accepted.
    """
    if all_plain(cells) and not cells.str.contains(".", literal=True).any():
        return dict.fromkeys(".,", cells.cast(pl.Float64))
    cells = narrow(cells)
    bare = (
        cells.str.replace_all("[−–]", "-")
        .str.replace(rf"^([+(-]?)\s*{CURRENCY}\s*", "${1}")  # $5
        .str.replace(rf"\s*(?:{CURRENCY}|%)(\)?)$", "${1}")  # 5 € and 5%
        .str.replace(r"^\(([\d.,\s]+)\)$", "-${1}")  # (5) is negative,
        .str.replace(r"^([\d.,]+)-$", "-${1}")  # and so is 5-.
    )
    # A percentage is divided by 100, and any other number by 1.
    divisor = cells.str.ends_with("%").cast(pl.Float64) * 99 + 1
    numbers = {}
    for decimal, other in (".", ","), (",", "."):
        separator = rf"[{other}\s'\x{{2019}}]"
        whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}})"
        fits = bare.str.contains(rf"(?i)^[+-]?(?:{whole}(?:[{decimal}]\d*)?(?:e[+-]?\d+)?|inf)$")
        digits = bare.str.replace_all(separator, "").str.replace(",", ".", literal=True)
        numbers[decimal] = digits.cast(pl.Float64, strict=False).set(~fits, None) / divisor
    return numbers


def is_number(cells: pl.Series) -> pl.Series:
    """Return whether each text cell is a number, with either a decimal point or a decimal comma."""
    if all_plain(cells):
        return cells.is_not_null()
    numbers = readings(cells)
    return numbers["."].is_not_null() | numbers[","].is_not_null()
