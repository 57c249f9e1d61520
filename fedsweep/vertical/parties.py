"""Reads a vertical federation's files, and gives each party its columns as arrays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedsweep.errors import InputError, errors_about
from fedsweep.metrics import implies_regression
from fedsweep.tables.columns import Features
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels, two_sided
from fedsweep.tables.loader import Data, Parties, Target, label_and_group, load
from fedsweep.tables.notices import Log
from fedsweep.tables.options import as_config_key
from fedsweep.tables.reader import open_table
from fedsweep.tables.selection import split_list
from fedsweep.tables.table import Table
from fedsweep.vertical.config import PayoutConfig

MAX_CLASSES = 100


@dataclass(frozen=True)
class VerticalData:
    """The labels, the active party's own columns, and each passive party's columns by its name.

    All have the same rows in the same order. Rows with the same number in ``groups`` stay on one
    side of every train/test split.
    """

    labels: Labels
    active: list[Column]
    parties: dict[str, list[Column]]
    log: Log = field(default_factory=Log)
    groups: np.ndarray | None = None
    columns: list[dict[str, object]] = field(default_factory=list)
    """The name, file, holder, type and number of missing cells of every column of every file."""


class _Holding(NamedTuple):
    """The columns that a config gives to one party, as the user wrote them."""

    holder: str
    """What messages call the party."""
    file: int
    """The index of the table that has the columns. The table with the label is 0."""
    columns: Sequence[str]
    categorical: Sequence[str]
    keep_columns: Sequence[str]


class _ColumnUse(NamedTuple):
    """Who holds a column, what kind it is, and its number of missing cells if that is known."""

    holder: str | None
    kind: str
    missing: int | None = None


def load_data(config: PayoutConfig) -> VerticalData:
    """Read, join and check the config's files, and return the labels and each party's columns."""
    tables, parties = _open_files(config)
    target = Target(config.label, implies_regression(config.metric), config.positive)
    data = load(tables, target, config, parties)
    passive = dict(zip(config.parties, data.held[1:], strict=True))
    for name, columns in passive.items():
        if not columns:
            tables[0].note("party of ids", holder=f"party {name!r}")
    descriptions = _describe_columns(data, parties, config)
    return VerticalData(
        labels=prepare_labels(data.labels),
        active=data.held[0],
        parties=passive,
        log=tables[0].log,
        groups=data.groups,
        columns=descriptions,
    )


def prepare_labels(labels: Labels) -> Labels:
    """Refuse too many classes. Return the labels, with one of two classes marked as positive."""
    if labels.outputs > MAX_CLASSES:
        raise InputError(
            f"the label {labels.name!r} has {labels.outputs:,} classes, and the limit is "
            f"{MAX_CLASSES}; name some with --positive, to set them against the rest"
        )
    return two_sided(labels)


def _open_files(config: PayoutConfig) -> tuple[list[Table], Parties]:
    """Return the tables, and who holds which of their columns. The active party's come first.

    Each file is read once, however many parties have columns in it.
    """
    log = Log([config.file, *(party.file for party in config.parties.values() if party.file)])
    by_row_order = config.join == "row-order"
    main = open_table(config.file, config.format, log, narrow=by_row_order)
    label, group = label_and_group(main, config.label, config.group)
    main_ids = [main.find(column) for column in config.id or ()]
    active = config.active
    if active is None:
        active = tuple(name for name in main.raw.columns if name not in (label, *group, *main_ids))

    tables = [main]
    ids = [main_ids]
    file_numbers = {config.file.resolve(): 0}
    holdings = [_Holding("the active party", 0, active, config.categorical, config.keep_columns)]
    for name, party in config.parties.items():
        file = file_numbers.setdefault((party.file or config.file).resolve(), len(tables))
        if party.file and file == len(tables):
            spell = as_config_key(f"parties.{name}.format.", f"parties.{name}.")
            table = open_table(party.file, party.format or config.format, log, spell, by_row_order)
            tables.append(table)
            ids.append([table.find(column) for column in party.id or main_ids])
        categorical = party.categorical
        keep_columns = party.keep_columns
        if file == 0:
            categorical = categorical + config.categorical
            keep_columns = keep_columns + config.keep_columns
        holdings.append(_Holding(f"party {name!r}", file, party.columns, categorical, keep_columns))

    features = _assign_columns(holdings, tables, ids, label, group)
    return tables, Parties(features, ids, config.join, config.min_matched)


def _assign_columns(
    holdings: list[_Holding],
    tables: list[Table],
    ids: list[list[str]],
    label: str,
    group: Sequence[str],
) -> list[Features]:
    """Return the feature columns that each party holds, found by name in its table.

    Each of the ``holdings`` has the column names or patterns that the config gives to one party,
    and the index of its table in ``tables``. The first is the active party's. ``ids`` has each
    table's join columns, ``label`` names the predicted column, and ``group`` names the columns that
    keep related rows on one side of a split.

    It is an error to give a party the label, an id, or a column that another party has.
    """
    assigned: list[Features] = []
    holder_of: dict[tuple[int, str], str] = {}
    for holder, file, patterns, categorical, keep_columns in holdings:
        table = tables[file]
        is_passive = bool(assigned)
        with errors_about(f"{holder} holds no such column"):
            # In another party's file the label is not passed over: holding it is worth a refusal.
            columns = table.select(patterns, *ids[file], *group, label if file == 0 else None)
        named = _select_without_wildcards(table, patterns)
        features = Features.of(
            table, columns, categorical, keep_columns, named if is_passive else None
        )
        if is_passive and not columns:
            raise InputError(f"{holder} has no columns")
        for column in columns:
            # Files without headers share names such as column_5 by position alone.
            if column == label and (file == 0 or not re.fullmatch(r"column_\d+", label)):
                raise InputError(f"the label {label!r} is given to {holder} as a feature")
            if [column] == ids[file]:
                raise InputError(f"the id {column!r} is given to {holder} as a feature")
            first = holder_of.setdefault((file, column), holder)
            if first != holder:
                raise InputError(f"the column {column!r} is given to both {first} and {holder}")
        assigned.append(replace(features, file=file))
    return assigned


def _select_without_wildcards(table: Table, patterns: Sequence[str]) -> list[str]:
    """Return the columns that the user listed explicitly, rather than by a pattern with ``*``."""
    items = [item for text in patterns for item in split_list(text, table.raw.columns)]
    return table.select([item for item in items if "*" not in item])


def _describe_columns(
    data: Data, parties: Parties, config: PayoutConfig
) -> list[dict[str, object]]:
    """Return a dict that describes each column of the parties' tables, and log unused columns.

    Its keys are "name", "file", "holder" (the party that has it, or None), "type" (its kind of
    value or its role, such as "not used") and "missing" (the number of empty cells). ``data`` holds
    the loaded tables, and ``parties`` says who has which columns.
    """
    uses = _column_uses(data, parties, config)
    descriptions: list[dict[str, object]] = []
    for file, table in enumerate(data.tables):
        unused = [name for name in table.raw.columns if (file, name) not in uses]
        if unused:
            table.note("unused", columns=unused)
        for name in table.raw.columns:
            use = uses.get((file, name), _ColumnUse(None, "not used"))
            missing = table.comparable(name).null_count() if use.missing is None else use.missing
            descriptions.append(
                {
                    "name": name,
                    "file": table.name,
                    "holder": use.holder,
                    "type": use.kind,
                    "missing": missing,
                }
            )
    return descriptions


def _column_uses(
    data: Data, parties: Parties, config: PayoutConfig
) -> dict[tuple[int, str], _ColumnUse]:
    """Return what each column with a role is used for, by its table's index and its name.

    A role is the label, an id, a grouping of rows, or a party's feature. Each result has the
    column's holder, its kind, and its number of missing cells if that is known.
    """
    labels = data.labels
    holders = ["active party", *config.parties]
    # Where a column has two roles, the later one below is the one that is shown.
    uses = {}
    for file, names in enumerate(parties.ids):
        for name in names:
            uses[file, name] = _ColumnUse(None, "the id to join on")
    label_kind = "numbers" if labels.regression else f"{len(labels.classes)} classes"
    uses[0, labels.name] = _ColumnUse(holders[0], f"the label: {label_kind}", 0)
    for features, holder in zip(parties.holders, holders, strict=True):
        for name, id_kind in features.ids.items():
            uses[features.file, name] = _ColumnUse(holder, f"{id_kind}, left out")
    for file, name in data.grouped_by:
        uses[file, name] = _ColumnUse(None, "the group")
    for features, holder, columns in zip(parties.holders, holders, data.held, strict=True):
        for column in columns:
            uses[features.file, column.name] = _ColumnUse(holder, column.kind, column.missing)
    return uses
