"""This module normalises text, so that different spellings of one name or value compare equal."""

import re
import unicodedata

import polars as pl

_NARROW = {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}
_LETTERS = {"ß": "ss", "ς": "σ", "\u0131": "i", "ø": "o", "ł": "l", "–": "-", "—": "-"}
_QUOTES = {"\u2018": "'", "\u2019": "'", "“": '"', "”": '"'}


def narrow(text: pl.Series) -> pl.Series:
    """Replace full-width digits, letters and signs by their ASCII forms, leaving 10² as it is."""
    return text.str.replace_many(_NARROW)


def fold(text: pl.Series) -> pl.Series:
    """Return a key for each text that ignores case, accents, width, spacing and a trailing dot."""
    folded = (
        pl.first()
        .str.normalize("NFKD")
        .str.replace_all(r"[\x{300}-\x{36f}\x{200b}\x{feff}\x00]", "")
        .str.to_lowercase()
        .str.replace_many(_LETTERS | _QUOTES)
        .str.replace_all(r"\s+", " ")
        .str.replace(r"([^.])[.。]$", "${1}")
        .str.strip_chars()
    )
    return text.to_frame().select(folded).to_series()


def respellings(text: pl.Series) -> dict[str, str]:
    """Map each value that is a rarer spelling of another to the commonest spelling."""
    values = text.drop_nulls()
    counted = pl.DataFrame({"value": values.unique(maintain_order=True)})
    counted = counted.with_columns(key=fold(counted["value"]), count=values.unique_counts())
    ranked = counted.sort("count", descending=True, maintain_order=True)
    pairs = ranked.select("value", usual=pl.col("value").first().over("key"))
    return dict(pairs.filter(pl.col("value") != pl.col("usual")).iter_rows())


def name_key(name: str) -> str:
    """Return a key for a column's name that is equal for ``weight_kg`` and ``Weight (kg)``."""
    plain = unicodedata.normalize("NFKD", name).casefold()
    return re.sub(r"[\s_\-.()\[\]\u0300-\u036f]", "", plain) or plain


def in_natural_order(name: str) -> tuple[str, str]:
    """Return a sort key that compares numbers by value, so that site-2 comes before site-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name
