"""This module recognises id columns, which only tell rows apart.

They must not be features, because in a file that is sorted by its label they seem to predict it.
"""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.kinds import FEW
from fedsweep.tables.notices import Log
from fedsweep.tables.table import Table

_WHO = (
    "account|case|client|customer|employee|household|member|participant|patient|person|student"
    "|subject|user"
)
_ID = re.compile(rf"(?:.* )?(?:id|[ug]uid|mrn)|id .*|(?:{_WHO})(?: ?(?:id|no|nr|number|key))?")
_PERSON = re.compile(
    rf"id|[ug]uid|mrn|pid|u?subjid|id (?:{_WHO})"
    rf"|(?:{_WHO}|pat|subj|respondent)(?: ?(?:id|no|nr|number|key|code))?"
)
_NUMBERING = re.compile(
    r"(?:.* )?(?:key|no|nr|number|idx|serial)|(?:row|record|sample|order|obs) ?(?:id|num|names?)?"
    r"|index(?: level \d)?|unnamed \d+(?: \d)?|level \d|1|"
)
_DISTINCT = 0.95
"""A column counts as unique if at least this fraction of its cells are distinct."""
UNIQUE_TEXT = "text that differs in every row"
COUNTER = "a row counter"


def _split_words(name: str) -> str:
    """Split a name into lower-case words: ``RowNumber`` and ``row_number`` give ``row number``."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def named_like_id(name: str) -> bool:
    """Return whether a column's name suggests an id of any kind, such as ``store_id``."""
    return bool(_ID.fullmatch(_split_words(name))) or named_like_person(name)


def named_like_person(name: str) -> bool:
    """Return whether a column's name suggests an id of people, such as ``patient_id``."""
    return bool(_PERSON.fullmatch(_split_words(name)))


def named_like_counter(name: str) -> bool:
    """Return whether a column's name, or its lack of one, suggests an id or a row number."""
    return (
        named_like_id(name) or bool(_NUMBERING.fullmatch(_split_words(name))) or name == "column_1"
    )


def id_kind(table: Table, name: str) -> str | None:
    """Return a phrase for the kind of id that the column ``name`` is, or None if it is data.

    The phrase is "an id", "a row counter" (``COUNTER``) or "text that differs in every row"
    (``UNIQUE_TEXT``). All of the table's rows are considered.
    """
    values = table.comparable(name).drop_nulls()
    if values.dtype == pl.Float64 and (values.head(99).to_numpy() % 1).any():
        return None
    rows, distinct = len(values), values.n_unique()
    if rows < 8 or distinct < min(FEW + 1, rows / 3):
        return None
    unique = distinct >= _DISTINCT * rows
    named_like_numbering = bool(_NUMBERING.fullmatch(_split_words(name)))

    if values.dtype != pl.Float64:
        if unique and (named_like_id(name) or named_like_numbering):
            return "an id"
        return UNIQUE_TEXT if unique and rows > FEW and _is_text(table, name) else None

    numbers = values.to_numpy()
    if not (np.isfinite(numbers) & (numbers == np.round(numbers))).all():
        return None
    unnamed = table.header and name == "column_1" == table.raw.columns[0]
    if _looks_like_counter(numbers, distinct) or (unnamed and distinct >= rows / 3):
        return COUNTER
    many = unique or distinct > max(FEW, rows / 50)
    if (named_like_id(name) and many) or (named_like_numbering and unique):
        return "an id"
    return None


def _looks_like_counter(numbers: np.ndarray, distinct: int) -> bool:
    """Return whether whole numbers, with ``distinct`` values, count up or leave few gaps."""
    rows = len(numbers)
    steps = np.diff(numbers)
    # Pasted exports count afresh, and sorting or filtering leaves a counter dense.
    counts_up = (steps == 1).mean() >= 0.9 and distinct >= rows / 3
    mean_gap = (np.ptp(numbers) + 1) / distinct
    largest_mean_gap = 3 if (steps > 0).mean() >= _DISTINCT else 1.5
    dense = distinct >= _DISTINCT * rows and rows > FEW and mean_gap <= largest_mean_gap
    return bool(counts_up or dense)


def _is_text(table: Table, name: str) -> bool:
    """Return whether a column's first rows are plain text, and not dates or numbers.

    Dates or numbers with a mistake among them are not text: reading them will report the mistake.
    """
    try:
        sample = replace(table.keep(np.arange(min(200, len(table.raw)))), log=Log())
        return sample.typed(name)[1] == "categories"
    except InputError:
        return False
