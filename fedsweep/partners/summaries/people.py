"""Telling which rows of a partner's table belong to one person, who is the unit of privacy."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.tables import cells
from fedsweep.tables.encoding import Column
from fedsweep.tables.ids import named_like_person
from fedsweep.tables.kinds import FEW
from fedsweep.tables.matching import spelling_keys
from fedsweep.tables.notices import quoted
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import name_key
from fedsweep.tables.table import Table

FEWEST_PEOPLE = 10
"""A drafted dictionary holds no value that fewer people have."""

_ENDS_LIKE_AN_ID = re.compile("(?:id|mrn|no|nr|number|key|code|patient|subject)$")


def person_numbers(table: Table, id_columns: Sequence[str]) -> np.ndarray:
    """Return each row's person, numbered from 0. Without id columns, each row is another person.

    Ids are compared exactly as they are written. Blank ids are refused, and so are ids that differ
    only in spelling, since taking them either for one person or for two could break the guarantee.
    """
    if not id_columns:
        return np.arange(len(table.raw))
    ids = [_checked_ids(table, name) for name in id_columns]
    return Column.of(pl.select(pl.concat_str(ids, separator="\x1f")).to_series()).values


def _checked_ids(table: Table, name: str) -> pl.Series:
    """Return the person ids in the column ``name`` as text, and refuse blank ones.

    Ids that differ only in spelling, such as in case or leading zeros, are refused too, unless the
    user has passed ``--keep-spelling``.
    """
    ids = cells.without_missing(table.text(name), [*table.markers(name), *cells.NO_NUMBER])
    if blank := ids.null_count():
        raise table.error(
            f"the person's id {name!r} is blank in {counted(blank, 'row')}, first "
            f"{table.place(ids.is_null().arg_true()[0])}. Fill it in, or remove those rows"
        )
    if table.format.keep_spelling:
        return ids
    distinct = ids.unique(maintain_order=True)
    keys = pl.Series(spelling_keys(distinct.to_list(), False)).str.strip_chars_start("0")
    if (twice := keys.filter(keys.is_duplicated())).len():
        raise table.error(
            f"the person's id {name!r} has {quoted(distinct.filter(keys == twice[0]))}, which may "
            "be one person. Write each id in one way, or if they are different people, pass ",
            Option("keep_spelling"),
        )
    return ids


def likely_id_columns(table: Table) -> list[str]:
    """Return the columns that are named like a person's id, those with the fewest people first.

    A column called just "household" or "case" may be a size or an outcome, so it counts only if it
    has many different values.
    """
    distinct = {}
    for name in filter(named_like_person, table.plain_columns):
        values = table.present(name).drop_nulls().n_unique()
        if values > (1 if _ENDS_LIKE_AN_ID.search(name_key(name)) else FEW):
            distinct[name] = values
    return sorted(distinct.keys() - table.log.vouched, key=lambda name: (distinct[name], name))


def people_by_value(values: pl.Series, persons: np.ndarray) -> pl.DataFrame:
    """Return each ``value`` with the number of ``people`` who have it, the commonest first.

    ``values`` is a column, and ``persons`` has each row's person as a number. Nulls are left out.
    """
    pairs = pl.DataFrame({"value": values, "person": persons}).drop_nulls().unique()
    return pairs.group_by("value").len("people").sort("people", "value", descending=True)
