"""Finding which rows are one person's, since a model that meets a person twice only remembers."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.tables.agreement import Agreement, neighbours, one_of_each
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import named_like_id, named_like_person
from fedsweep.tables.labels import Labels
from fedsweep.tables.options import Option
from fedsweep.tables.stacking import TEST
from fedsweep.tables.table import NEGLIGIBLE, Table

_FEWEST_GROUPS, _LARGEST_GROUP = 10, 0.2
_IN_COMMON = 0.2
"""If more of the ids than this occur at several clients, each may have numbered its own."""
_MOST_TRAITS, _MOST_ROWS = 100, 50_000


def repeating_id(tables: Sequence[Table], label: str) -> tuple[int, str] | None:
    """The table and name of a column that numbers people, of whom some have several rows.

    Of several such, it is the coarsest that keeps the finest's rows together, such as a household.
    """
    found = {}
    for place, table in enumerate(tables):
        for name in filter(named_like_person, table.plain_columns):
            sizes = np.bincount(ids := group_numbers(table, [name]))
            people = len(np.bincount(_by_owner(ids, table.owners)))
            repeats = len(sizes) <= (1 - NEGLIGIBLE) * len(ids)
            many = people >= _FEWEST_GROUPS and sizes.max() <= _LARGEST_GROUP * len(ids)
            if repeats and many and name not in (label, *table.log.vouched):
                found[place, name] = ids
    if not found:
        return None
    finest = max(found.values(), key=np.max)
    whole = [key for key, ids in found.items() if _by_owner(finest, ids).max() == finest.max()]
    return min(whole, key=lambda key: found[key].max())


def _by_owner(ids: np.ndarray, owners: np.ndarray | None) -> np.ndarray:
    """Numbers that differ wherever the ids or their owners do."""
    if owners is None:
        return ids
    return Column.of(pl.Series(ids * (owners.max() + 2) + owners).cast(pl.String)).values


def groups_by(
    table: Table, names: Sequence[str], traits: Sequence[Column], asked: bool
) -> np.ndarray | None:
    """The groups that these columns make. None if none was ``asked`` for and none has two rows."""
    groups, apart = group_numbers(table, names), False
    if table.owners is not None and any(map(named_like_id, names)):
        rows = one_of_each(own := _by_owner(groups, table.owners))
        first, second = _equal_pairs(Column("", groups), rows)
        recur = len(np.unique(own[[*first, *second]])) > _IN_COMMON * len(rows)
        if apart := recur and not _share_a_trait(first, second, traits, 0.7):
            groups = own
    if not asked and groups.max() + 1 == len(groups):
        return None
    if apart or not asked:
        what = "own ids" if apart else "repeating id"
        table.note(what, columns=list(names), rows=len(groups), count=int(groups.max()) + 1)
    return groups


def doubt_people_in_test(table: Table, groups: np.ndarray | None, traits: Sequence[Column]) -> None:
    """A test table cannot be split anew, so its people must not be the clients' too."""
    if groups is None:
        return
    tested = table.owners == TEST
    first, second = _equal_pairs(Column("", groups), one_of_each(2 * groups + tested))
    many = len(first) > NEGLIGIBLE * len(set(groups[tested]))
    if many and _share_a_trait(first, second, traits, 0.4):
        table.note("people in test set", Option("keep_duplicates"), count=len(first))


def _equal_pairs(column: Column, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = neighbours(column, rows)
    same = column.values[first] == column.values[second]
    return first[same], second[same]


def _share_a_trait(
    first: np.ndarray, second: np.ndarray, traits: Sequence[Column], least: float
) -> bool:
    """Whether these pairs of rows are alike in some column, as one person's would be."""
    agreements = map(Agreement, traits[:_MOST_TRAITS])
    return any(a(first, second) >= max(least, 3.2 * a.error(len(first))) for a in agreements)


def suspected_groups(
    tables: Sequence[Table], traits: Sequence[Column], labels: Labels, rows: np.ndarray
) -> np.ndarray | None:
    """The groups of a column whose equal values look like one person's, among these ``rows``.

    An id that no model is given is taken at its word. Any other such column is a doubt.
    """
    if not (suspect := suspected_id_column(tables, traits, labels, rows)):
        return None
    table, name, is_id = suspect
    if is_id and not table.log.as_in_paper:
        return groups_by(table, [name], traits, asked=False)
    groups = group_numbers(table, [name])
    remedy = tables[0].spell(Option("group", repr(name)))
    table.doubt("grouped", name, group=remedy, rows=len(groups), count=int(groups.max()) + 1)
    return groups


def suspected_id_column(
    tables: Sequence[Table], traits: Sequence[Column], labels: Labels, rows: np.ndarray
) -> tuple[Table, str, bool] | None:
    """Find the column whose equal values look most like one person's, among these ``rows``.

    Returns its table, its name, and whether it is named like an id and given to no model.
    """
    agreement, used, suspects = Agreement(labels), {trait.name for trait in traits}, []
    for table in tables:
        for name in table.plain_columns:
            values, is_id = table.comparable(name), named_like_id(name) and name not in used
            if name in (labels.name, *table.log.vouched):
                continue
            if within := _grouping(values, is_id, agreement, traits, rows[:_MOST_ROWS]):
                suspects.append(((is_id, round(within, 1), values.dtype == pl.String), table, name))
    if not suspects:
        return None
    (is_id, _, _), table, name = max(suspects, key=lambda suspect: suspect[0])
    return table, name, is_id


def _grouping(
    values: pl.Series, is_id: bool, agreement: Agreement, traits: Sequence[Column], rows: np.ndarray
) -> float:
    """The agreement of rows with equal values if it is high enough for groups, and else zero."""
    distinct = values.gather(rows).n_unique()
    if not _FEWEST_GROUPS <= distinct <= len(rows) - 10 or (
        not is_id and len(rows) > 30 * distinct
    ):
        return 0.0
    rows = rows[values.is_not_null().to_numpy()[rows]]
    if not is_id and (values.gather(rows).unique_counts() > len(rows) / 10).any():
        return 0.0
    numeric = values.dtype.is_numeric() and not is_id
    column = Column.of(values if numeric else values.cast(pl.String))
    first, second = neighbours(column, rows)
    same = column.values[first] == column.values[second]
    within = agreement(first[same], second[same])
    excess = within - max(0, agreement(first[~same], second[~same]))
    least, sureness = (0.2, 2.5) if is_id else (0.7, 3.2)
    if excess < max(least, sureness * agreement.error(same.sum())):
        return 0.0
    return within if is_id or _share_a_trait(first[same], second[same], traits, 0.4) else 0.0
