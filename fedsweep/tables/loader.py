"""From a user's files to labels and features, with the same checks for every command.

The files are one table; or one for each client, which are stacked; or one for each party of a
vertical federation, which are joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedsweep.tables import stacking
from fedsweep.tables.agreement import one_of_each
from fedsweep.tables.cells import all_plain
from fedsweep.tables.clients import compare_clients, refuse_shared_rows
from fedsweep.tables.codes import doubt_label_codes
from fedsweep.tables.columns import Features, check_width
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import id_kind, named_like_person
from fedsweep.tables.joins import Join, check_lengths, joined
from fedsweep.tables.labels import Labels, holds_amounts, names_an_event, read_amounts, read_classes
from fedsweep.tables.leaks import doubt_leaks
from fedsweep.tables.matching import check_columns, with_common_names
from fedsweep.tables.notices import quoted
from fedsweep.tables.options import Option, TableUse
from fedsweep.tables.people import doubt_people_in_test, groups_by, repeating_id, suspected_groups
from fedsweep.tables.repeats import whole_rows, without_copies, without_equal_rows
from fedsweep.tables.table import Table


@dataclass(frozen=True)
class Target:
    """What to predict, and from what. With ``regression`` None, the labels decide that."""

    label: str
    regression: bool | None = False
    positive: Sequence[str | bool] = ()
    ignore: Sequence[str] = ()
    time: str | None = None
    """The column with the time until the event that the label marks, or until it was last seen."""


@dataclass(frozen=True)
class Clients:
    """The tables are these clients', or else one whose column ``by`` names them."""

    names: Sequence[str]
    by: str | None = None
    test: Table | None = None


@dataclass(frozen=True)
class Parties:
    """The holders of the tables' columns, and each table's columns to join on."""

    holders: Sequence[Features]
    ids: Sequence[Sequence[str]]
    join: Join | None
    min_matched: float


@dataclass(frozen=True)
class Data:
    """``tables`` have the rows that are used, side by side. ``held`` has each holder's columns."""

    tables: list[Table]
    labels: Labels
    held: list[list[Column]]
    groups: np.ndarray | None
    clients: Sequence[str]
    grouped_by: Sequence[tuple[int, str]] = ()
    """The table and name of each column that was given as the group, or is a repeating id."""
    times: np.ndarray | None = None

    def note_summary(self) -> None:
        """Log how much was read, for a command that does not list every column."""
        names, labels = [column.name for column in self.held[0]], self.labels
        text = sum(bool(column.categories) for column in self.held[0])
        facts = {"rows": len(labels.values), "count": len(names), "columns": names, "text": text}
        self.tables[0].note("table", None, label=labels.name, labels=labels.describe(), **facts)


def load(
    tables: Sequence[Table], target: Target, use: TableUse, among: Clients | Parties | None = None
) -> Data:
    """Read tables whose rows are divided ``among`` clients, or whose columns are among parties.

    It infers what it can and logs that, and stops at any doubt that is left.
    """
    label, group = label_and_group(first := tables[0], target.label, use.group)
    log, clients, asked = tables[0].log, tuple[str, ...](), target.positive
    if isinstance(among, Clients):
        table, features, clients, target = _stacked(tables, among, target, use)
        tables, holders = [table], [features]
    else:
        target = replace(target, regression=_is_regression(tables[:1], label, target, use))
        holders = list(among.holders) if among else [_features(tables[0], target, use)]
        tables = _lined_up(tables, label, use, among)
    if target.time:
        timed = _timed(tables[0], target.time)
        tables = [table.keep(timed) for table in tables]
    tables, labels = _labelled(tables, label, target)
    if target.time and not (asked or names_an_event(labels)):
        advice = Option("positive", "VALUES")
        raise tables[0].error(f"say which values of {label!r} mean that the event came: ", advice)
    place, grouped_by = 0, group
    if not (group or log.as_in_paper) and (found := repeating_id(tables, label)):
        place, grouped_by = found[0], [found[1]]
        holders = [features.without(*found) for features in holders]
    if not (use.keep_duplicates or log.as_in_paper):
        groups = group_numbers(tables[place], grouped_by) if grouped_by else None
        used = [tables[own.file].comparable(name) for own in holders for name in own.names]
        used += [tables[0].column(target.time)] if target.time else []
        if len(rows := without_copies(tables, used, labels.values, groups)) < len(labels.values):
            tables, labels = _labelled([table.keep(rows) for table in tables], label, target)
    for client in (name for k, name in enumerate(clients) if k not in tables[0].owners):
        raise tables[0].error(f"no row of the client {client!r} has a label")
    held = [features.read(tables[features.file]) for features in holders]
    check_width(columns := [column for columns in held for column in columns])
    if not isinstance(among, Parties) and all(len(np.unique(c.values)) < 2 for c in columns):
        by = among and among.by and first.find(among.by)
        raise _no_columns(first, target, use, by or None, [column.name for column in columns])
    groups = groups_by(tables[place], grouped_by, columns, bool(group)) if grouped_by else None
    times = tables[0].column(target.time).to_numpy() if target.time else None
    data = Data(tables, labels, held, groups, clients, [(place, n) for n in grouped_by], times)
    return _checked(data, holders, use)


def _timed(table: Table, name: str) -> np.ndarray:
    """The rows that have a time."""
    times, kind = table.typed(name)
    if not kind.startswith(("numbers", "times")) or (times < 0).any():
        held = "negative numbers" if kind.startswith("numbers") else kind
        raise table.error(f"the time {name!r} must hold durations, and it has {held}")
    table.with_values(times)
    return np.flatnonzero(times.is_not_null())


def _labelled(tables: Sequence[Table], label: str, target: Target) -> tuple[list[Table], Labels]:
    if target.regression:
        rows, labels = read_amounts(tables[0], label)
    else:
        rows, labels = read_classes(tables[0], label, target.positive)
    return [table.keep(rows) for table in tables], labels


def _checked(data: Data, holders: Sequence[Features], use: TableUse) -> Data:
    """The data with any groups that its labels show, unless something about it is in doubt."""
    tables, labels, groups = data.tables, data.labels, data.groups
    held = [(tables[f.file], c) for f, own in zip(holders, data.held, strict=True) for c in own]
    columns, log, whole = [column for _, column in held], tables[0].log, whole_rows(tables)
    if equal := len(whole) - pl.Series(whole).n_unique():
        tables[0].note("equal rows", rows=equal)
    doubt_label_codes(tables[0], labels)
    if data.clients and not use.keep_duplicates:
        refuse_shared_rows(tables[0], data.clients, holders[0].names, groups)
        if any(named_like_person(name) for _, name in data.grouped_by):
            doubt_people_in_test(tables[0], groups, columns)
    if groups is None:
        groups = suspected_groups(tables, columns, labels, one_of_each(whole))
    # Copies that were kept agree on the label whatever the columns are, as one person's rows do.
    units = whole if use.keep_duplicates else np.arange(len(whole))
    doubt_leaks(held, labels, units := units if groups is None else groups)
    if data.clients:
        compare_clients(tables[0], data.clients, columns, labels, units)
    log.stop_if_in_doubt()
    return data if log.as_in_paper else replace(data, groups=groups)


def label_and_group(table: Table, label: str, group: Sequence[str] | None) -> tuple[str, list[str]]:
    """The table's own names for the label and group columns."""
    label = table.find(label)
    if label in (names := table.select(group or (), label)):
        raise table.error(f"the label {label!r} cannot also be the group")
    return label, names


def _is_regression(tables: Sequence[Table], label: str, target: Target, use: TableUse) -> bool:
    """Where no metric says so, judge from the labels, and say what was assumed of numbers."""
    first = tables[0]
    if target.time and target.regression:
        raise first.error("with a time, the label marks an event, and holds no amounts")
    if (
        target.regression is not None
        or target.time
        or target.positive
        or label in first.select(use.categorical)
    ):
        return bool(target.regression)
    if any(holds_amounts(table, label) for table in tables):
        first.note("assumed amounts", Option("metric", "f1"), column=label)
        return True
    if all_plain(values := first.present(label).drop_nulls().unique()) and len(values) > 2:
        first.note("assumed classes", Option("metric", "r2"), column=label)
    return False


def _candidates(table: Table, target: Target, use: TableUse, by: str | None = None) -> list[str]:
    """Every column that is neither ignored nor has another role."""
    label, group = label_and_group(table, target.label, use.group)
    unused = {
        label,
        *group,
        by,
        target.time and table.find(target.time),
        *table.select(target.ignore, label),
    }
    return [name for name in table.raw.columns if name not in unused]


def _no_columns(
    table: Table, target: Target, use: TableUse, by: str | None = None, constant: Sequence[str] = ()
) -> Exception:
    """The error for a table with nothing to learn from, which says what became of each column."""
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
        for name in _candidates(table, target, use, by)
        if not any(name in names for names in roles.values())
    ]
    fates = "; ".join(f"{quoted(names, 10)}: {role}" for role, names in roles.items() if names)
    if not ids:
        return table.error(f"no column is left to learn from ({fates})")
    remedy = Option("keep_columns", repr(ids[0]["column"]))
    return table.error(f"no column is left to learn from ({fates}). If one is data, pass ", remedy)


def _features(table: Table, target: Target, use: TableUse) -> Features:
    if not (names := _candidates(table, target, use)):
        raise _no_columns(table, target, use)
    if only_ids := all(id_kind(table, name) for name in names):
        table.note("only ids")
    return Features.of(table, names, use.categorical, names if only_ids else use.keep_columns)


def _lined_up(
    tables: Sequence[Table], label: str, use: TableUse, parties: Parties | None
) -> list[Table]:
    """The tables with the same people in the same order."""
    if tables[0].log.as_in_paper and not use.keep_duplicates:
        return [without_equal_rows(tables[0], "duplicates")]
    if parties is None or len(tables) == 1 or parties.join == "row-order":
        check_lengths(tables)
        return list(tables)
    main, *others = map(without_equal_rows, tables)  # With one id, they are one person's.
    if (main := main.with_values(main.present(label))).raw.is_empty():
        raise main.error(f"the label {label!r} has no values")
    return joined([main, *others], parties.ids, parties.join, parties.min_matched)


def _stacked(
    tables: Sequence[Table], among: Clients, target: Target, use: TableUse
) -> tuple[Table, Features, tuple[str, ...], Target]:
    """The clients' rows and then the test table's as one table."""
    files, columns = with_common_names([*tables, *filter(None, [among.test])])
    owners = zip(files, [*range(len(tables)), stacking.TEST], strict=False)
    files = [replace(table, owners=np.full(len(table.raw), owner)) for table, owner in owners]
    label, group = label_and_group(files[0], target.label, use.group)
    clients, by = among.names, among.by and files[0].find(among.by)
    if by == label:
        raise files[0].error(f"the label {label!r} cannot also name the clients")
    for table in files:
        table.find(label)
    if by:
        clients, files[0] = stacking.owned_by_column(files[0], by)
    own, whole = files[: len(tables)], replace(files[0], raw=pl.DataFrame(schema=columns))
    categorical, trusted = whole.select(use.categorical), whole.log.vouched
    trusted.update(whole.select(use.keep_columns))
    names = [
        name
        for name in _candidates(whole, target, use, by)
        if any(name in table.raw.columns for table in own)
        and (name in categorical or name in trusted or not stacking.is_id(own, name))
    ]
    if not names:
        raise _no_columns(whole, target, use, by)
    check_columns(files, names)
    check_columns(own, group)
    check_columns(files, [whole.find(target.time)] if target.time else [])
    regression, positive = _is_regression(own, label, target, use), target.positive
    table = stacking.stacked(files, names, categorical, label, regression)
    if not regression:
        table, positive = stacking.with_common_classes(table, label, clients, positive)
    features = Features(names, [name for name in names if table.raw[name].dtype == pl.String])
    return (
        table,
        features,
        tuple(clients),
        replace(target, regression=regression, positive=positive),
    )
