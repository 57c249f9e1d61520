"""Opening the parties' files, and settling who holds which of their columns."""

import re
from dataclasses import dataclass

from fedsweep.errors import InputError, about
from fedsweep.tables.columns import Features
from fedsweep.tables.groups import label_and_group
from fedsweep.tables.log import Log, config_keys
from fedsweep.tables.reader import open_table
from fedsweep.tables.table import Table
from fedsweep.vertical.config import PayoutConfig


@dataclass(frozen=True)
class Share:
    """A holder's columns. ``file`` is a place in ``Files.tables``."""

    file: int
    features: Features


@dataclass(frozen=True)
class Files:
    """The first table has the label and the group. The first share is the active party's."""

    tables: list[Table]
    ids: list[list[str]]
    label: str
    group: str | None
    shares: list[Share]


def open_files(config: PayoutConfig) -> Files:
    """Each file is read once. No column may be held twice."""
    log, in_order = Log(), config.join == "row-order"
    main = open_table(config.file, config.format, log, narrow=in_order)
    label, group = label_and_group(main, config.label, config.group)
    tables, ids, places = [main], [_ids(main, config.id)], {config.file.resolve(): 0}
    active = config.active
    if active is None:
        active = tuple(n for n in main.raw.columns if n not in (label, group, *ids[0]))
    wanted = [("the active party", 0, active, config.categorical, config.keep_columns)]
    for name, party in config.parties.items():
        place = places.setdefault((party.file or config.file).resolve(), len(tables))
        if party.file and place == len(tables):
            keys = config_keys(f"parties.{name}.format.", f"parties.{name}.")
            tables.append(
                open_table(party.file, party.format or config.format, log, keys, in_order)
            )
            ids.append(_ids(tables[-1], party.id or tuple(ids[0])))
        categorical, keep = party.categorical, party.keep_columns
        if place == 0:
            categorical, keep = categorical + config.categorical, keep + config.keep_columns
        wanted.append((f"party {name!r}", place, party.columns, categorical, keep))

    shares: list[Share] = []
    holders: dict[tuple[int, str], str] = {}
    for holder, place, given, categorical, keep in wanted:
        table = tables[place]
        with about(f"{holder} holds no such column"):
            # In another party's file the label is not passed over: holding it is worth a refusal.
            columns = table.select(given, *ids[place], group, label if place == 0 else None)
        features = Features.of(table, columns, categorical, keep)
        if shares and not columns:
            raise InputError(f"{holder} has no columns")
        for column in columns:
            # Files without headers share names such as column_5 by position alone.
            if column == label and (place == 0 or not re.fullmatch(r"column_\d+", label)):
                raise InputError(f"the label {label!r} is given to {holder} as a feature")
            if [column] == ids[place]:
                raise InputError(f"the id {column!r} is given to {holder} as a feature")
            if (first := holders.setdefault((place, column), holder)) != holder:
                raise InputError(f"the column {column!r} is given to both {first} and {holder}")
        if shares and not features.names:
            table.note(f"{holder} holds nothing but ids, so it is paid nothing.", warn=True)
        shares.append(Share(place, features))
    return Files(tables, ids, label, group, shares)


def _ids(table: Table, given: tuple[str, ...] | None) -> list[str]:
    return [table.find(name) for name in given or ()]
