"""From a user's files to labels and features, with the same checks for every command.

The files are one table; or one for each client, which are stacked; or one for each party of a
vertical federation, which are joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedsweep.tables import stacking
from fedsweep.tables.cells import all_plain
from fedsweep.tables.columns import Features, check_width
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import id_kind
from fedsweep.tables.joins import Join, check_lengths, joined
from fedsweep.tables.labels import Labels, holds_amounts, read_amounts, read_classes
from fedsweep.tables.leaks import warn_of_leaks
from fedsweep.tables.matching import check_columns, with_common_names
from fedsweep.tables.options import Option, TableUse
from fedsweep.tables.table import Table

REPEATED = "repeating an earlier row"


@dataclass(frozen=True)
class Target:
    """What to predict, and from what. With ``regression`` None, the labels decide that."""

    label: str
    regression: bool | None = False
    positive: Sequence[str | bool] = ()
    ignore: Sequence[str] = ()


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
    join: Join | None = None


@dataclass(frozen=True)
class Data:
    """``tables`` have the rows that are used, side by side. ``held`` has each holder's columns."""

    tables: list[Table]
    labels: Labels
    held: list[list[Column]]
    groups: np.ndarray | None
    clients: Sequence[str]

    def note_summary(self) -> None:
        """Log how much was read, for a command that does not list every column."""
        names, labels = [column.name for column in self.held[0]], self.labels
        text = sum(bool(column.categories) for column in self.held[0])
        facts = {"rows": len(labels.values), "count": len(names), "columns": names, "text": text}
        self.tables[0].note("table", None, label=labels.name, labels=labels.describe(), **facts)


def load(
    tables: Sequence[Table], target: Target, use: TableUse, among: Clients | Parties | None = None
) -> Data:
    """Read tables whose rows are divided ``among`` clients, or whose columns are among parties."""
    label, group = label_and_group(tables[0], target.label, use.group)
    clients: Sequence[str] = ()
    if isinstance(among, Clients):
        table, features, clients, target = _stacked(tables, among, target, use)
        tables, holders = [table], [features]
    else:
        target = replace(target, regression=_is_regression(tables[:1], label, target, use))
        holders = list(among.holders) if among else [_features(tables[0], target, use)]
        tables = _lined_up(tables, label, use, among)
    if target.regression:
        rows, labels = read_amounts(tables[0], label)
    else:
        rows, labels = read_classes(tables[0], label, target.positive)
    tables = [table.keep(rows) for table in tables]
    for client in (name for k, name in enumerate(clients) if k not in tables[0].owners):
        raise tables[0].error(f"no row of the client {client!r} has a label")
    held = [features.read(tables[features.file]) for features in holders]
    check_width([column for columns in held for column in columns])
    data = Data(tables, labels, held, group_numbers(tables[0], group) if group else None, clients)
    _check_leaks(data, holders, distinct=not (clients or use.keep_duplicates))
    return data


def label_and_group(table: Table, label: str, group: str | None) -> tuple[str, str | None]:
    """The table's own names for the label and group columns."""
    label, group = table.find(label), table.find(group) if group else None
    if group == label:
        raise table.error(f"the label {label!r} cannot also be the group")
    return label, group


def _is_regression(tables: Sequence[Table], label: str, target: Target, use: TableUse) -> bool:
    """Where no metric says so, judge from the labels, and say what was assumed of numbers."""
    first = tables[0]
    if target.regression is not None or target.positive or label in first.select(use.categorical):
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
    unused = {label, group, by, *table.select(target.ignore, label)}
    return [name for name in table.raw.columns if name not in unused]


def _no_columns(table: Table) -> Exception:
    return table.error("no column is left to learn from, besides the label and those ignored")


def _features(table: Table, target: Target, use: TableUse) -> Features:
    if not (names := _candidates(table, target, use)):
        raise _no_columns(table)
    if only_ids := all(id_kind(table, name) for name in names):
        table.note("only ids")
    return Features.of(table, names, use.categorical, names if only_ids else use.keep_columns)


def _lined_up(
    tables: Sequence[Table], label: str, use: TableUse, parties: Parties | None
) -> list[Table]:
    """The tables with the same people in the same order, and without repeated rows."""

    def distinct(beside: Sequence[Table]) -> list[Table]:
        if use.keep_duplicates:
            return list(beside)
        first = _first_of_equal_rows(beside)
        if parties:  # Their payout is tried with these rows too, and warns if that matters.
            beside[0].drop(~first, REPEATED, warn=False)
        else:
            beside[0].drop(~first, REPEATED, "duplicates", remedy=Option("keep_duplicates"))
        return [table.keep(np.flatnonzero(first)) for table in beside]

    if parties is None or len(tables) == 1 or parties.join == "row-order":
        check_lengths(tables)
        return distinct(tables)
    main, *others = (distinct([table])[0] for table in tables)
    if (main := main.with_values(main.present(label))).raw.is_empty():
        raise main.error(f"the label {label!r} has no values")
    return joined([main, *others], parties.ids, parties.join)


def _stacked(
    tables: Sequence[Table], among: Clients, target: Target, use: TableUse
) -> tuple[Table, Features, Sequence[str], Target]:
    """The clients' rows and then the test table's as one table. Equal rows are all kept."""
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
    categorical, trusted = whole.select(use.categorical), whole.select(use.keep_columns)
    names = [
        name
        for name in _candidates(whole, target, use, by)
        if any(name in table.raw.columns for table in own)
        and (name in categorical or name in trusted or not stacking.is_id(own, name))
    ]
    if not names:
        raise _no_columns(files[0])
    check_columns(files, names)
    check_columns(own, [group] if group else [])
    regression, positive = _is_regression(own, label, target, use), target.positive
    table = stacking.stacked(files, names, categorical, label, group, regression)
    if not regression:
        table, positive = stacking.with_common_classes(table, label, clients, positive)
    features = Features(names, [name for name in names if table.raw[name].dtype == pl.String])
    return table, features, clients, Target(label, regression, positive)


def _first_of_equal_rows(tables: Sequence[Table]) -> pl.Series:
    """Whether each row differs from all earlier rows in some column, used or not, of any table."""
    columns = [table.comparable(name) for table in tables for name in table.raw.columns]
    frame = pl.DataFrame([column.alias(str(place)) for place, column in enumerate(columns)])
    return frame.to_struct().is_first_distinct()


def _check_leaks(data: Data, holders: Sequence[Features], distinct: bool) -> None:
    """Equal rows count once here, since they agree on the label whatever the columns are."""
    first = np.ones(len(data.labels.values)) if distinct else _first_of_equal_rows(data.tables)
    rows = np.flatnonzero(first)
    tables = [table.keep(rows) for table in data.tables]
    held = [
        (tables[features.file], [replace(column, values=column.values[rows]) for column in columns])
        for features, columns in zip(holders, data.held, strict=True)
    ]
    labels = replace(data.labels, values=data.labels.values[rows])
    warn_of_leaks(tables, held, labels, None if data.groups is None else data.groups[rows])
