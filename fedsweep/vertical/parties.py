"""Who holds which columns of which rows: from a user's files to arrays."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.metrics import METRICS
from fedsweep.tables.cells import all_plain
from fedsweep.tables.columns import check_width
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.joins import check_lengths, joined
from fedsweep.tables.labels import Labels, holds_amounts, read_amounts, read_classes, two_sided
from fedsweep.tables.leaks import warn_of_leaks
from fedsweep.tables.log import Log
from fedsweep.tables.rows import REPEATED, with_values, without_duplicates
from fedsweep.tables.table import Table
from fedsweep.vertical.config import PayoutConfig
from fedsweep.vertical.holders import Files, open_files

MAX_CLASSES = 100
_MANY_DUPLICATES = 0.02
"""Of any class. With fewer, or only one or two, keeping them does little but draw other splits."""


@dataclass(frozen=True)
class ColumnRead:
    name: str
    file: str
    holder: str | None
    type: str
    missing: int


@dataclass(frozen=True)
class VerticalData:
    labels: Labels
    active: list[Column]
    parties: dict[str, list[Column]]
    log: Log = field(default_factory=Log)
    groups: np.ndarray | None = None
    unmatched: dict[str, int] = field(default_factory=dict)
    """Per joined file, the rows left out because another file lacks their id."""
    columns: list[ColumnRead] = field(default_factory=list)
    with_duplicates: "VerticalData | None" = None
    """Where so many rows repeat that keeping them could change the money."""


def load_data(config: PayoutConfig) -> VerticalData:
    files = open_files(config)
    main, scored = files.tables[0], METRICS[config.metric or "loss"].labels
    if scored == "any" and files.label in main.select(config.categorical):
        scored = "classes"
    amounts = scored == "amounts"
    if scored == "any" and not config.positive and holds_amounts(main, files.label):
        main.note(f"{files.label!r} is read as amounts; if it names classes, pass --metric f1.")
        amounts = True
    try:
        data = _lined_up(files, config, amounts)
    except InputError as error:
        if _with_duplicates(files, config, amounts) is None:
            raise
        raise InputError(
            f"{error}. That is without the rows that repeat an earlier one; if they are different "
            "people, pass --keep-duplicates"
        ) from None
    names = list(data.labels.classes)
    if scored == "any" and data.labels.outputs > 2 and all_plain(pl.Series(names)):
        main.note(f"{files.label!r} is read as classes; if it holds amounts, pass --metric r2.")
    if (kept := _with_duplicates(files, config, amounts)) is not None:
        before, after = (d.labels.classes or {"": len(d.labels.values)} for d in (kept, data))
        if any(n - after.get(key, 0) > max(2, _MANY_DUPLICATES * n) for key, n in before.items()):
            return replace(data, with_duplicates=kept)
    return data


def _with_duplicates(files: Files, config: PayoutConfig, amounts: bool) -> VerticalData | None:
    """None if no row was dropped as one, or if ids show that they are the same people."""
    if files.ids[0] or not any(d.reason == REPEATED for d in files.tables[0].log.dropped):
        return None
    log = Log()
    unlogged = replace(files, tables=[replace(table, log=log) for table in files.tables])
    try:
        return _lined_up(unlogged, config.model_copy(update={"keep_duplicates": True}), amounts)
    except InputError:
        return None


def _lined_up(files: Files, config: PayoutConfig, amounts: bool) -> VerticalData:
    tables, unmatched = _joined(files, config)
    if amounts:
        rows, labels = read_amounts(tables[0], files.label)
    else:
        rows, labels = read_classes(tables[0], files.label, config.positive)
    labels, tables = trainable(labels), [table.keep(rows) for table in tables]
    active, *passive = held = [share.features.read(tables[share.file]) for share in files.shares]
    check_width([column for columns in held for column in columns])
    groups = group_numbers(tables[0], files.group) if files.group else None
    sources = [tables[share.file] for share in files.shares]
    warn_of_leaks(tables, list(zip(sources, held, strict=True)), labels, groups)
    parties = dict(zip(config.parties, passive, strict=True))
    read = _columns_read(files, tables, held, ["active party", *parties], labels)
    return VerticalData(labels, active, parties, tables[0].log, groups, unmatched, read)


def trainable(labels: Labels) -> Labels:
    if labels.outputs > MAX_CLASSES:
        raise InputError(
            f"the label {labels.name!r} has {labels.outputs:,} classes, and the limit is "
            f"{MAX_CLASSES}; name some with --positive, to set them against the rest"
        )
    return two_sided(labels)


def _joined(files: Files, config: PayoutConfig) -> tuple[list[Table], dict[str, int]]:
    tables = files.tables
    if len(tables) == 1 or config.join == "row-order":
        check_lengths(tables)
        return tables if config.keep_duplicates else without_duplicates(tables, advise=False), {}
    if not config.keep_duplicates:
        tables = [without_duplicates([table], advise=False)[0] for table in tables]
    main = with_values(tables[0], tables[0].present(files.label))
    if main.raw.is_empty():
        raise main.error(f"the label {files.label!r} has no values")
    return joined([main, *tables[1:]], files.ids, config.join)


def _columns_read(
    files: Files, tables: list[Table], held: list[list[Column]], holders: list[str], labels: Labels
) -> list[ColumnRead]:
    """Every column of every file, in the files' order."""
    kind = "amounts" if labels.amounts else f"{len(labels.classes)} classes"
    known: dict[tuple[int, str], tuple[str | None, str, int | None]] = {
        (place, name): (None, "the id to join on", None)
        for place, names in enumerate(files.ids)
        for name in names
    }
    known[0, files.label] = holders[0], f"the label: {kind}", 0
    if files.group:
        known[0, files.group] = None, "the group", None
    for share, holder, columns in zip(files.shares, holders, held, strict=True):
        for name, what in share.features.ids.items():
            known[share.file, name] = holder, f"{what}, left out", None
        for column in columns:
            known[share.file, column.name] = holder, column.kind, column.missing
    read = []
    for place, table in enumerate(tables):
        if unused := [name for name in table.raw.columns if (place, name) not in known]:
            more = f" and {len(unused) - 10} more" if len(unused) > 10 else ""
            table.note(f"nobody holds {', '.join(unused[:10])}{more}.")
        for name in table.raw.columns:
            who, kind, missing = known.get((place, name), (None, "not used", None))
            missing = table.comparable(name).null_count() if missing is None else missing
            read.append(ColumnRead(name, table.path.name, who, kind, missing))
    return read
