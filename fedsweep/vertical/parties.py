"""Who holds which columns of which rows: from a user's files to arrays."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from fedsweep.errors import InputError, about
from fedsweep.tables.columns import check_width, read_columns
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels, binary_labels
from fedsweep.tables.reader import Table, open_table
from fedsweep.tables.rows import joined, with_values, without_duplicates
from fedsweep.tables.selection import one_column, select
from fedsweep.vertical.config import PayoutConfig


@dataclass(frozen=True)
class VerticalData:
    labels: Labels
    active: list[Column]
    parties: dict[str, list[Column]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unmatched: dict[str, int] = field(default_factory=dict)
    """Per joined file, the rows left out because another file lacks their id."""


def load_data(config: PayoutConfig) -> VerticalData:
    """Read each file once, settle who holds what, and line up the rows."""
    notes: list[str] = []
    warnings: list[str] = []
    main = config.file.resolve()
    tables = {main: open_table(config.file, config.format)}
    ids = {} if config.id is None else {main: _column_of(tables[main], config.id)}
    label = _column_of(tables[main], config.label)
    for party in config.parties.values():
        if party.file and (path := party.file.resolve()) not in tables:
            tables[path] = open_table(party.file, party.format or config.format)
            ids[path] = _column_of(tables[path], party.id or ids[main])
    shares = _shares(config, tables, ids, label)
    for path, table in tables.items():
        notes += table.notes
        held = {name for share in shares if share.path == path for name in share.columns}
        unused = [name for name in table.raw.columns if name not in {*held, label, ids.get(path)}]
        if unused:
            more = f" and {len(unused) - 10} more" if len(unused) > 10 else ""
            notes.append(f"{table.path.name}: nobody holds {', '.join(unused[:10])}{more}.")
        if not config.keep_duplicates:
            tables[path] = without_duplicates(table, notes)
    tables[main] = with_values(tables[main], tables[main].categories(label), notes)
    unmatched: dict[str, int] = {}
    if len(tables) > 1 and len(tables[main].raw):
        aligned, unmatched = joined(list(tables.values()), list(ids.values()), warnings)
        tables = dict(zip(tables, aligned, strict=True))
    labels = binary_labels(tables[main].categories(label), config.positive)
    active, *passive = held_columns = [
        read_columns(tables[share.path], share.columns, share.categorical, warnings)
        for share in shares
    ]
    check_width([column for columns in held_columns for column in columns])
    parties = dict(zip(config.parties, passive, strict=True))
    return VerticalData(labels, active, parties, notes, labels.warnings + warnings, unmatched)


@dataclass(frozen=True)
class _Share:
    path: Path
    columns: list[str]
    categorical: list[str]


def _shares(
    config: PayoutConfig, tables: dict[Path, Table], ids: dict[Path, str], label: str
) -> list[_Share]:
    """The active party's columns, then each passive party's. No column may be held twice."""
    main = config.file.resolve()
    with about("categorical"):
        forced = select(config.categorical, tables[main].raw.columns)
    active = config.active
    if active is None:
        active = tuple(n for n in tables[main].raw.columns if n not in (label, ids[main]))
    wanted = [("the active party", main, active, config.categorical)]
    for name, party in config.parties.items():
        path = (party.file or config.file).resolve()
        wanted.append((f"party {name!r}", path, party.columns, party.categorical))
    shares: list[_Share] = []
    holders: dict[tuple[Path, str], str] = {}
    for holder, path, given, categorical in wanted:
        names, key = tables[path].raw.columns, ids.get(path)
        with about(f"{holder} in {tables[path].path}"):
            # In another party's file the label is not passed over: holding it is worth a refusal.
            columns = select(given, names, {key or "", label if path == main else ""})
            categories = select(categorical, names) + (forced if path == main else [])
        if shares and not columns:
            raise InputError(f"{holder} has no columns")
        for column in columns:
            # Files without headers share names such as column_5 by position alone.
            if column == label and (path == main or not re.fullmatch(r"column_\d+", label)):
                raise InputError(f"the label {label!r} is given to {holder} as a feature")
            if column == key:
                raise InputError(f"the id {key!r} is given to {holder} as a feature")
            if (first := holders.setdefault((path, column), holder)) != holder:
                raise InputError(f"the column {column!r} is given to both {first} and {holder}")
        shares.append(_Share(path, columns, categories))
    return shares


def _column_of(table: Table, given: str) -> str:
    with about(str(table.path)):
        return one_column(given, table.raw.columns)
