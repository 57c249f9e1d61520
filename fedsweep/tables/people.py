"""This module finds which rows belong to one person.

A model that meets a person in both training and testing can score well just by remembering.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.tables.agreement import Agreement, neighbours, one_row_per_unit
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import named_like_id, named_like_person
from fedsweep.tables.labels import Labels
from fedsweep.tables.options import Option
from fedsweep.tables.stacking import TEST
from fedsweep.tables.table import NEGLIGIBLE, Table

_FEWEST_GROUPS = 10
_LARGEST_GROUP = 0.2
"""The largest fraction of the rows that can be one person's."""
_IN_COMMON = 0.2
"""If more of the ids than this occur at several clients, each may have numbered its own."""
_MOST_TRAITS = 100
_MOST_ROWS = 50_000


def find_repeating_id(tables: Sequence[Table], label: str) -> tuple[int, str] | None:
    """Find a column of people's ids in which some people have several rows.

    Returns the position of its table and its name, or None. The column ``label`` is never chosen.
    Of several such columns, the one with the largest groups is chosen, provided that it splits none
    of the smallest groups. So a household's id is preferred to a person's.
    """
    candidates = {}
    for place, table in enumerate(tables):
        for name in filter(named_like_person, table.plain_columns):
            ids = group_numbers(table, [name])
            sizes = np.bincount(ids)
            people = len(np.bincount(_split_by_owner(ids, table.owners)))
            repeats = len(sizes) <= (1 - NEGLIGIBLE) * len(ids)
            many = people >= _FEWEST_GROUPS and sizes.max() <= _LARGEST_GROUP * len(ids)
            may_be_person = name not in (label, *table.log.vouched)
            if repeats and many and may_be_person and not _names_clients(table, name):
                candidates[place, name] = ids
    if not candidates:
        return None
    finest = max(candidates.values(), key=np.max)
    # A column keeps the finest groups together if splitting them by it makes no more groups.
    nested = [
        key for key, ids in candidates.items() if _split_by_owner(finest, ids).max() == finest.max()
    ]
    return min(nested, key=lambda key: candidates[key].max())


def _names_clients(table: Table, name: str) -> bool:
    """Return whether a column has one value at each client, so that it describes the clients."""
    if table.owners is None:
        return False
    rows = pl.DataFrame({"owner": table.owners, "value": table.raw[name]})
    rows = rows.filter(pl.col("owner") != TEST)
    return rows.n_unique() == rows["owner"].n_unique()


def _split_by_owner(ids: np.ndarray, owners: np.ndarray | None) -> np.ndarray:
    """Renumber the ids so that rows get the same number only if both id and client are the same.

    ``owners`` gives each row's client by number. If it is None, the ids are returned unchanged.
    """
    if owners is None:
        return ids
    return Column.of(pl.Series(ids * (owners.max() + 2) + owners).cast(pl.String)).values


def groups_by(
    table: Table, names: Sequence[str], traits: Sequence[Column], asked: bool
) -> np.ndarray | None:
    """Return a group number for each row, equal for rows that agree in the columns ``names``.

    The same ids may occur at several clients. If those rows are not alike in any of the feature
    columns ``traits``, each client is taken to number its own people, and its rows get separate
    groups. ``asked`` says whether the user named these columns. If not, and no group has two rows,
    the result is None.
    """
    groups = group_numbers(table, names)
    numbered_by_client = False
    if table.owners is not None and any(map(named_like_id, names)):
        client_groups = _split_by_owner(groups, table.owners)
        rows = one_row_per_unit(client_groups)
        first, second = _equal_pairs(Column("", groups), rows)
        ids_recur = len(np.unique(client_groups[[*first, *second]])) > _IN_COMMON * len(rows)
        numbered_by_client = ids_recur and not _share_a_trait(first, second, traits, 0.7)
        if numbered_by_client:
            groups = client_groups
    if not asked and groups.max() + 1 == len(groups):
        return None
    if numbered_by_client or not asked:
        what = "own ids" if numbered_by_client else "repeating id"
        table.note(what, columns=list(names), rows=len(groups), count=int(groups.max()) + 1)
    return groups


def check_people_in_test(table: Table, groups: np.ndarray | None, traits: Sequence[Column]) -> None:
    """Log a failed data check if the same people are both in the test table and at a client.

    A given test table cannot be split anew to keep them apart. ``groups`` has each row's person.
    Equal ids count only if their rows are also alike in one of the features ``traits``.
    """
    if groups is None:
        return
    tested = table.owners == TEST
    first, second = _equal_pairs(Column("", groups), one_row_per_unit(2 * groups + tested))
    many = len(first) > NEGLIGIBLE * len(set(groups[tested]))
    if many and _share_a_trait(first, second, traits, 0.4):
        table.note("people in test set", Option("keep_duplicates"), count=len(first))


def _equal_pairs(column: Column, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair up those of ``rows`` that have equal values in a column, as two arrays of positions."""
    first, second = neighbours(column, rows)
    same = column.values[first] == column.values[second]
    return first[same], second[same]


def _share_a_trait(
    first: np.ndarray, second: np.ndarray, traits: Sequence[Column], least: float
) -> bool:
    """Return whether pairs of rows are alike in some feature, as one person's rows would be.

    Pair i is the rows at positions ``first[i]`` and ``second[i]``, and ``traits`` holds the feature
    columns. Agreement in a column is 0 for random pairs and 1 for equal ones. It must be at least
    ``least``, and well beyond chance.
    """
    for trait in traits[:_MOST_TRAITS]:
        agreement = Agreement(trait)
        if agreement(first, second) >= max(least, 3.2 * agreement.standard_error(len(first))):
            return True
    return False


def suspected_groups(
    tables: Sequence[Table], traits: Sequence[Column], labels: Labels, rows: np.ndarray
) -> np.ndarray | None:
    """Return a group number for each row, from a column that seems to identify people, or None.

    A column is suspected if rows with equal values in it agree on the labels and on some of the
    feature columns ``traits``. Only the rows at positions ``rows`` are examined. A column that is
    named like an id and is not a feature is simply used. For any other, a failed data check is
    logged as well.
    """
    suspect = suspected_id_column(tables, traits, labels, rows)
    if not suspect:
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
    """Find the column whose equal values look most like one person's rows, or return None.

    Among the positions ``rows``, such rows agree on the label and on some of the features
    ``traits``. Returns the column's table, its name, and whether it is named like an id and is no
    feature.
    """
    agreement = Agreement(labels)
    feature_names = {trait.name for trait in traits}
    suspects = []
    for table in tables:
        for name in table.plain_columns:
            values = table.comparable(name)
            is_id = named_like_id(name) and name not in feature_names
            if name in (labels.name, *table.log.vouched):
                continue
            within = _agreement_within_groups(values, is_id, agreement, traits, rows[:_MOST_ROWS])
            if within and not _names_clients(table, name):
                priority = (is_id, round(within, 1), values.dtype == pl.String)
                suspects.append((priority, table, name))
    if not suspects:
        return None
    (is_id, _, _), table, name = max(suspects, key=lambda suspect: suspect[0])
    return table, name, is_id


def _agreement_within_groups(
    values: pl.Series, is_id: bool, agreement: Agreement, traits: Sequence[Column], rows: np.ndarray
) -> float:
    """Return how well rows with equal ``values`` agree on the label, as one person's rows would.

    ``agreement`` scores pairs of rows by their labels, with 0 for random pairs and 1 for equal
    ones. Only the rows at positions ``rows`` are used. The result is 0 unless they agree clearly
    better than rows with neighbouring values. ``is_id`` says whether the column is named like an id
    and is not a feature. If not, the bar is higher, and the rows must also be alike in one of the
    feature columns ``traits``.
    """
    distinct = values.gather(rows).n_unique()
    if not _FEWEST_GROUPS <= distinct <= len(rows) - 10:
        return 0.0
    if not is_id and len(rows) > 30 * distinct:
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
    least_excess, standard_errors = (0.2, 2.5) if is_id else (0.7, 3.2)
    if excess < max(least_excess, standard_errors * agreement.standard_error(same.sum())):
        return 0.0
    return within if is_id or _share_a_trait(first[same], second[same], traits, 0.4) else 0.0
