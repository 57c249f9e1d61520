"""This module turns a user's files into labels and features, with the same checks in every command.

The files are one table; or one for each client, which are stacked; or one for each party of a
vertical federation, which are joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedsweep.tables import stacking
from fedsweep.tables.agreement import one_row_per_unit
from fedsweep.tables.cells import all_plain
from fedsweep.tables.clients import refuse_shared_rows
from fedsweep.tables.codes import check_label_codes
from fedsweep.tables.columns import Features, check_width
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import id_kind, named_like_person
from fedsweep.tables.joins import Join, check_lengths, joined
from fedsweep.tables.labels import (
    Labels,
    names_an_event,
    read_classes,
    read_numeric_labels,
    suits_regression,
)
from fedsweep.tables.leaks import check_leaks
from fedsweep.tables.matching import check_columns, with_common_names
from fedsweep.tables.notices import quoted
from fedsweep.tables.options import Option, TableUse
from fedsweep.tables.overrides import note_overrides
from fedsweep.tables.people import (
    check_people_in_test,
    find_repeating_id,
    groups_by,
    suspected_groups,
)
from fedsweep.tables.repeats import rows_without_copies, whole_row_hashes, without_equal_rows
from fedsweep.tables.table import Table


@dataclass(frozen=True)
class Target:
    """The label column to predict, and the columns to ``ignore`` in predicting it.

    If ``regression`` is None, the labels decide between regression and classification. ``positive``
    lists the values that count as the positive class.
    """

    label: str
    regression: bool | None = False
    positive: Sequence[str | bool] = ()
    ignore: Sequence[str] = ()
    time: str | None = None
    """The column with the time until the event that the label marks, or until it was last seen."""


@dataclass(frozen=True)
class Clients:
    """A division of the rows among clients, with an optional test table.

    Either there is one table for each of ``names``, or one table whose column ``by`` names them.
    """

    names: Sequence[str]
    by: str | None = None
    test: Table | None = None


@dataclass(frozen=True)
class Parties:
    """A division of the columns among the parties of a vertical federation.

    ``holders`` has each party's features, and ``ids`` has each table's columns to join on. ``join``
    says how to match ids, and ``min_matched`` is the least fraction of the first table's rows to
    keep.
    """

    holders: Sequence[Features]
    ids: Sequence[Sequence[str]]
    join: Join | None
    min_matched: float


@dataclass(frozen=True)
class Data:
    """The labels and features that were read from a user's tables, for the rows that are used.

    ``tables`` have those rows side by side. ``held`` has a list of feature columns for each party,
    or just one list if there are no parties. ``groups`` numbers the rows that must stay on one side
    of a split, and ``times`` has each row's time until its event.
    """

    tables: list[Table]
    labels: Labels
    held: list[list[Column]]
    groups: np.ndarray | None
    clients: Sequence[str]
    grouped_by: Sequence[tuple[int, str]] = ()
    """The table and name of each column that was given as the group, or is a repeating id."""
    times: np.ndarray | None = None

    def note_summary(self) -> None:
        """Log a note with the number of rows that were read, the label, and the feature columns.

        This is for a command whose output does not list every column.
        """
        columns = self.held[0]
        self.tables[0].note(
            "table",
            label=self.labels.name,
            labels=self.labels.describe(),
            rows=len(self.labels.values),
            count=len(columns),
            columns=[column.name for column in columns],
            text=sum(bool(column.categories) for column in columns),
        )


def load(
    tables: Sequence[Table], target: Target, use: TableUse, among: Clients | Parties | None = None
) -> Data:
    """Return the labels and features of the tables, after cleaning and checking them.

    ``target`` names the label to predict, and ``use`` has the user's options for columns, groups
    and duplicate rows. ``among`` says how the rows are divided among clients, or the columns among
    the parties of a vertical federation. What can be inferred is applied and logged. If a data
    check fails, such as that for a column which leaks the label, InputError is raised.
    """
    first = tables[0]
    label, group = label_and_group(first, target.label, use.group)
    positive_was_given = bool(target.positive)

    clients: tuple[str, ...] = ()
    if isinstance(among, Clients):
        table, features, clients, target = _stack_clients(tables, among, target, use)
        tables, holders = [table], [features]
    else:
        target = replace(target, regression=_is_regression([first], label, target, use))
        holders = list(among.holders) if among else [_choose_features(first, target, use)]
        tables = _align_rows(tables, label, use, among)
    tables, labels = _read_outcomes(tables, label, target, positive_was_given)

    # If the user has named no group, an id that repeats is the group, and no longer a feature.
    group_file, grouped_by = 0, group
    if not group and not first.log.as_in_paper:
        id_column = find_repeating_id(tables, label)
        if id_column:
            group_file, id_name = id_column
            grouped_by = [id_name]
            holders = [features.without(group_file, id_name) for features in holders]

    # Drop the rows that repeat another more often than chance explains.
    if not use.keep_duplicates and not first.log.as_in_paper:
        groups = group_numbers(tables[group_file], grouped_by) if grouped_by else None
        rows = rows_without_copies(
            tables, _used_columns(tables, holders, target), labels.values, groups
        )
        if len(rows) < len(labels.values):
            tables, labels = _read_labels([table.keep(rows) for table in tables], label, target)
    _check_clients_have_rows(tables[0], clients)
    note_overrides(tables[0], use)

    held = [features.read(tables[features.file], labels) for features in holders]
    columns = [column for party_columns in held for column in party_columns]
    check_width(columns)
    if not isinstance(among, Parties) and all(len(np.unique(c.values)) < 2 for c in columns):
        by = first.find(among.by) if among and among.by else None
        raise _no_features_error(first, target, use, by, [column.name for column in columns])

    groups = None
    if grouped_by:
        groups = groups_by(tables[group_file], grouped_by, columns, asked=bool(group))
    times = tables[0].column(target.time).to_numpy() if target.time else None
    group_columns = [(group_file, name) for name in grouped_by]
    return _run_checks(
        Data(tables, labels, held, groups, clients, group_columns, times), holders, use
    )


def _read_outcomes(
    tables: Sequence[Table], label: str, target: Target, positive_was_given: bool
) -> tuple[list[Table], Labels]:
    """Return the tables cut down to the rows that have a label, and those rows' labels.

    If ``target.time`` names a column of times until an event, rows without a time are dropped too.
    It must then be clear which label means that the event happened, so InputError is raised unless
    the classes are a yes and a no, or the user has named the positive ones
    (``positive_was_given``).
    """
    if not target.time:
        return _read_labels(tables, label, target)
    timed = _rows_with_time(tables[0], target.time)
    kept, labels = _read_labels([table.keep(timed) for table in tables], label, target)
    if not positive_was_given and not names_an_event(labels):
        advice = Option("positive", "VALUES")
        raise kept[0].error(f"say which values of {label!r} mean that the event came: ", advice)
    return kept, labels


def _used_columns(
    tables: Sequence[Table], holders: Sequence[Features], target: Target
) -> list[pl.Series]:
    """Return the feature columns, normalised so that duplicate rows can be found by equality.

    ``holders`` names each party's features and their table, or has one item if there are no
    parties. If ``target`` has a column of times until an event, that column comes last.
    """
    columns = []
    for features in holders:
        columns += [tables[features.file].comparable(name) for name in features.names]
    if target.time:
        columns.append(tables[0].column(target.time))
    return columns


def _check_clients_have_rows(table: Table, clients: Sequence[str]) -> None:
    """Raise InputError if a client has no rows left in the table that holds all clients' rows."""
    for number, client in enumerate(clients):
        if number not in table.owners:
            raise table.error(f"no row of the client {client!r} has a label")


def _rows_with_time(table: Table, name: str) -> np.ndarray:
    """Return the positions of the rows with a duration in the column ``name``, and log the rest.

    A column that holds anything but non-negative durations is refused.
    """
    times, kind = table.typed(name)
    if not kind.startswith(("numbers", "times")) or (times < 0).any():
        held = "negative numbers" if kind.startswith("numbers") else kind
        raise table.error(f"the time {name!r} must hold durations, and it has {held}")
    table.with_values(times)
    return np.flatnonzero(times.is_not_null())


def _read_labels(tables: Sequence[Table], label: str, target: Target) -> tuple[list[Table], Labels]:
    """Read the column ``label`` of the first table, and drop the rows without a usable label.

    The ``tables`` hold the same rows in the same order, so all lose the same rows. ``target`` says
    whether the task is regression, and which classes are positive. Returns the shortened tables and
    their rows' labels.
    """
    if target.regression:
        rows, labels = read_numeric_labels(tables[0], label)
    else:
        rows, labels = read_classes(tables[0], label, target.positive)
    return [table.keep(rows) for table in tables], labels


def _run_checks(data: Data, holders: Sequence[Features], use: TableUse) -> Data:
    """Check loaded data for leaked labels, codes for "unknown" and rows that clients share.

    Raises InputError if any data check has failed, here or earlier. Otherwise returns the data,
    with groups added if the labels reveal that several rows belong to one person. ``holders`` names
    each party's features and their table, and ``use`` says whether duplicate rows were kept.
    """
    tables, labels, groups = data.tables, data.labels, data.groups
    first = tables[0]
    held = []
    for features, party_columns in zip(holders, data.held, strict=True):
        held += [(tables[features.file], column) for column in party_columns]
    columns = [column for _, column in held]

    row_hashes = whole_row_hashes(tables)
    equal_rows = len(row_hashes) - pl.Series(row_hashes).n_unique()
    if equal_rows:
        first.note("equal rows", rows=equal_rows)
    check_label_codes(first, labels)
    if data.clients and not use.keep_duplicates:
        refuse_shared_rows(first, data.clients, holders[0].names, labels.values, groups)
        if any(named_like_person(name) for _, name in data.grouped_by):
            check_people_in_test(first, groups, columns)
    if groups is None:
        groups = suspected_groups(tables, columns, labels, one_row_per_unit(row_hashes))

    # Rows with the same number in `units` are not independent. Copies that were kept agree on the
    # label whatever the columns are, as one person's rows do.
    if groups is not None:
        units = groups
    elif use.keep_duplicates:
        units = row_hashes
    else:
        units = np.arange(len(row_hashes))
    check_leaks(held, labels, units)
    first.log.stop_if_in_doubt()
    return data if first.log.as_in_paper else replace(data, groups=groups)


def label_and_group(table: Table, label: str, group: Sequence[str] | None) -> tuple[str, list[str]]:
    """Return the table's exact names for the label and the group columns that a user gave.

    The label cannot be one of the group columns.
    """
    label = table.find(label)
    names = table.select(group or (), label)
    if label in names:
        raise table.error(f"the label {label!r} cannot also be the group")
    return label, names


def _is_regression(tables: Sequence[Table], label: str, target: Target, use: TableUse) -> bool:
    """Return whether the task is regression, and not classification.

    Where the user's options do not say, the labels decide, and an assumption about numeric labels
    is logged.
    """
    first = tables[0]
    if target.time and target.regression:
        raise first.error("with a time, the label marks an event, so it cannot be for regression")
    if (
        target.regression is not None
        or target.time
        or target.positive
        or label in first.select(use.categorical)
    ):
        return bool(target.regression)
    if any(suits_regression(table, label) for table in tables):
        first.note("assumed amounts", Option("categorical", repr(label)), column=label)
        return True
    values = first.present(label).drop_nulls().unique()
    if all_plain(values) and len(values) > 2:
        first.note("assumed classes", Option("metric", "r2"), column=label)
    return False


def _candidate_features(
    table: Table, target: Target, use: TableUse, by: str | None = None
) -> list[str]:
    """Return the columns that could be features: all that are not ignored and have no other role.

    The other roles are the label, the group, the time, and the column ``by`` that names the
    clients.
    """
    label, group = label_and_group(table, target.label, use.group)
    unused = {
        label,
        *group,
        by,
        target.time and table.find(target.time),
        *table.select(target.ignore, label),
    }
    return [name for name in table.raw.columns if name not in unused]


def _no_features_error(
    table: Table, target: Target, use: TableUse, by: str | None = None, constant: Sequence[str] = ()
) -> Exception:
    """Return the error for a table with no features left, which says what became of each column.

    ``by`` is the column that names the clients, and ``constant`` lists those with only one value.
    """
    label, group = label_and_group(table, target.label, use.group)
    roles: dict[str, Sequence[str]] = {
        "the label": [label],
        "the clients' names": [by] if by else [],
        "the time": [table.find(target.time)] if target.time else [],
        "the group": group,
        "ignored": table.select(target.ignore, label),
        "one value throughout": constant,
    }
    ids = [notice.facts for notice in table.log.notices if notice.kind in ("id", "unread")]
    for kind in dict.fromkeys(facts["kind"] for facts in ids):
        roles[f"taken for {kind}"] = [facts["column"] for facts in ids if facts["kind"] == kind]
    roles["an id that repeats"] = [
        name
        for name in _candidate_features(table, target, use, by)
        if not any(name in names for names in roles.values())
    ]
    fates = "; ".join(f"{quoted(names, 10)}: {role}" for role, names in roles.items() if names)
    if not ids:
        return table.error(f"no column is left to learn from ({fates})")
    remedy = Option("keep_columns", repr(ids[0]["column"]))
    return table.error(f"no column is left to learn from ({fates}). If one is data, pass ", remedy)


def _choose_features(table: Table, target: Target, use: TableUse) -> Features:
    """Choose which of a single table's columns a model uses as features, and return their names.

    The label, and columns that are ignored or have another role, are left out. ``target`` and the
    user's options ``use`` name those. Columns that look like ids are left out too, unless there is
    nothing else. The result also says which columns the user wants read as categories.
    """
    names = _candidate_features(table, target, use)
    if not names:
        raise _no_features_error(table, target, use)
    only_ids = all(id_kind(table, name) for name in names)
    if only_ids:
        table.note("only ids")
    return Features.of(table, names, use.categorical, names if only_ids else use.keep_columns)


def _align_rows(
    tables: Sequence[Table], label: str, use: TableUse, parties: Parties | None
) -> list[Table]:
    """Return the tables with the same people in the same order, joining parties' files by id.

    ``parties`` names the id columns of a vertical federation. Without it, or if it joins by row
    order, the tables need only have equally many rows. Before a join by id, repeated rows are
    dropped, and so are rows with no value in the column ``label``. ``use`` has the user's option to
    keep duplicates, which matters here only when tables are read as in the vertical study's paper.
    """
    if tables[0].log.as_in_paper and not use.keep_duplicates:
        return [without_equal_rows(tables[0], "duplicates")]
    if parties is None or len(tables) == 1 or parties.join == "row-order":
        check_lengths(tables)
        return list(tables)
    # Equal rows have the same id too, so they are one person's.
    main, *others = map(without_equal_rows, tables)
    main = main.with_values(main.present(label))
    if main.raw.is_empty():
        raise main.error(f"the label {label!r} has no values")
    return joined([main, *others], parties.ids, parties.join, parties.min_matched)


def _stack_clients(
    tables: Sequence[Table], among: Clients, target: Target, use: TableUse
) -> tuple[Table, Features, tuple[str, ...], Target]:
    """Stack the clients' rows, and then the test table's, into one table.

    ``among`` says whether each of ``tables`` is a client or a column names the clients, and has any
    test table. ``target`` names the label, and ``use`` has the user's options for columns.

    Returns the stacked table, the names of its feature columns, the clients' names, and a copy of
    ``target`` that says whether the task is regression and which classes are positive.
    """
    files, columns = with_common_names([*tables, among.test] if among.test else tables)
    owners = [*range(len(tables)), stacking.TEST]
    files = [
        replace(table, owners=np.full(len(table.raw), owner))
        for table, owner in zip(files, owners, strict=False)
    ]
    label, group = label_and_group(files[0], target.label, use.group)
    by = files[0].find(among.by) if among.by else None
    if by == label:
        raise files[0].error(f"the label {label!r} cannot also name the clients")
    for table in files:
        table.find(label)  # This refuses a file that lacks the label.
    clients = among.names
    if by:
        clients, files[0] = stacking.owned_by_column(files[0], by)

    client_files = files[: len(tables)]
    # The user's selections are resolved in a table with no rows and every file's columns.
    combined = replace(files[0], raw=pl.DataFrame(schema=columns))
    categorical = combined.select(use.categorical)
    names = _stacked_feature_names(combined, client_files, target, use, by, categorical)
    check_columns(files, names)
    check_columns(client_files, group)
    if target.time:
        check_columns(files, [combined.find(target.time)])

    regression = _is_regression(client_files, label, target, use)
    table = stacking.stacked(files, names, categorical, label, regression)
    positive = target.positive
    if not regression:
        table, positive = stacking.with_common_classes(table, label, clients, positive)
    features = Features(names, [name for name in names if table.raw[name].dtype == pl.String])
    target = replace(target, regression=regression, positive=positive)
    return table, features, tuple(clients), target


def _stacked_feature_names(
    combined: Table,
    client_files: Sequence[Table],
    target: Target,
    use: TableUse,
    by: str | None,
    categorical: Sequence[str],
) -> list[str]:
    """Return the columns of the clients' files that are features, or raise InputError if none is.

    ``combined`` has the columns of all the files, and ``by`` is the one that names the clients. Ids
    are left out, unless the user keeps them or lists them as ``categorical``.
    """
    vouched = combined.log.vouched
    vouched.update(combined.select(use.keep_columns))
    names = []
    for name in _candidate_features(combined, target, use, by):
        if not any(name in table.raw.columns for table in client_files):
            continue  # Only the test table has it.
        if name in categorical or name in vouched or not stacking.is_id(client_files, name):
            names.append(name)
    if not names:
        raise _no_features_error(combined, target, use, by)
    return names
