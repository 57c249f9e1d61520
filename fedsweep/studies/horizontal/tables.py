"""A labelled CSV or Parquet table as a dataset whose rows are dealt to the clients."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.data.holdout import TEST_SHARE, hold_out
from fedsweep.errors import InputError
from fedsweep.tables.columns import check_width, read_columns
from fedsweep.tables.encoding import Column, encode
from fedsweep.tables.labels import canonical
from fedsweep.tables.layout import TableFormat
from fedsweep.tables.reader import Table, open_table
from fedsweep.tables.rows import with_values, without_duplicates
from fedsweep.tables.selection import one_column, select
from fedsweep.yamlfile import Names


class TableOptions(TableFormat):
    """A dataset's ``table`` key: the file's format, and how its rows are used."""

    categorical: Names = ()
    keep_duplicates: bool = False
    test_share: float = Field(default=TEST_SHARE, gt=0, lt=1)


_FLAG = re.compile(
    rf"(?<= )--({'|'.join(TableOptions.model_fields).replace('_', '-')}|no-header)\b"
)


def load_table(
    path: Path, label: str, ignore: Sequence[str], options: TableOptions, amounts: bool = False
) -> tuple[Dataset, list[str]]:
    """The dataset, and notes on what was assumed or dropped. Encoding sees training rows only."""
    try:
        return _dataset(open_table(path, options), label, ignore, options, amounts)
    except InputError as error:
        # The reader words its advice for the command line.
        message = _FLAG.sub(lambda flag: f"table.{flag[1].replace('-', '_')}", str(error))
        message = message.replace("table.no_header", "table.header: false")
        raise InputError(message if str(path) in message else f"{path}: {message}") from None


def _dataset(
    table: Table, label: str, ignore: Sequence[str], options: TableOptions, amounts: bool
) -> tuple[Dataset, list[str]]:
    names, notes = table.raw.columns, list(table.notes)
    label = one_column(label, names)
    unused = {label, *select(ignore, names, {label})}
    if not (features := [name for name in names if name not in unused]):
        raise InputError("no column is left to learn from, besides the label and those ignored")
    if not options.keep_duplicates:
        table = without_duplicates(table, notes)
    table = with_values(table, table.categories(label), notes)
    if amounts:
        table = with_values(table, table.column(label), notes)
        labels, classes = _amounts(table, label), tuple[str, ...]()
    else:
        table = _in_classes(table, label, notes)
        text = canonical(table.categories(label))
        labels, classes = Column.of(text).values, tuple(text.unique(maintain_order=True))
    columns = read_columns(table, features, select(options.categorical, names), notes)
    check_width(columns)
    train, test = hold_out(np.zeros(len(labels)) if amounts else labels, options.test_share)
    x = encode(columns, train, np.arange(len(labels))).T
    if not x[train].any():
        raise InputError("every column but the label has one value throughout")
    dataset = from_arrays(x[train], labels[train], x[test], labels[test], amounts=amounts)
    return replace(dataset, names=classes), notes


def _amounts(table: Table, label: str) -> np.ndarray:
    values = table.column(label)
    if not values.dtype.is_numeric():
        raise InputError(
            f"the metrics score amounts, but the label {label!r} holds text, such as "
            f"{values[0]!r:.40}"
        )
    return Column.of(values).values


def _in_classes(table: Table, label: str, notes: list[str]) -> Table:
    """Keep the rows whose label another row shares. A lone one is often units or a total."""
    text = table.categories(label)
    classes = canonical(text)
    if classes.n_unique() > max(2, len(text) / 3):
        raise InputError(
            f"the label {label!r} has {classes.n_unique():,} different values in {len(text):,} "
            "rows; it must name classes, not amounts or ids. To learn amounts, set metrics: [r2]"
        )
    shared = classes.is_duplicated()
    if classes.filter(shared).n_unique() < 2:
        found = f"only one class, {text.filter(shared)[0]!r}," if shared.any() else "no class"
        raise InputError(f"the label {label!r} has {found} with two rows or more; two are needed")
    if lone := (~shared).arg_true().to_list():
        notes.append(
            f"{table.path.name}: dropped every row whose label occurs only once ({len(lone):,}), "
            f"such as {text[lone[0]]!r:.40} {table.place(lone[0])}."
        )
    return table.keep(shared.arg_true())
