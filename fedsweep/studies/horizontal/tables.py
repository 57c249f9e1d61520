"""A labelled table as a dataset whose rows are dealt to the clients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import Field

from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.data.holdout import TEST_SHARE, hold_out
from fedsweep.errors import InputError, counted
from fedsweep.tables.encoding import encode
from fedsweep.tables.groups import split_groups
from fedsweep.tables.labelled import Use, read_labelled
from fedsweep.tables.labels import canonical
from fedsweep.tables.layout import TableFormat
from fedsweep.tables.log import Log, config_keys
from fedsweep.tables.reader import open_table
from fedsweep.tables.table import Table


class TableOptions(TableFormat, Use):
    """A dataset's ``table`` key: the file's format, and how its rows are used."""

    test_share: float = Field(default=TEST_SHARE, gt=0, lt=1)


def load_table(
    path: Path, label: str, ignore: Sequence[str], options: TableOptions, amounts: bool = False
) -> tuple[Dataset, Log]:
    """The dataset, and what was assumed or dropped. Encoding sees training rows only."""
    wording = config_keys("table.", "table.", metric="metrics: [{}]")
    try:
        table = open_table(path, options, wording=wording)
        return _dataset(table, label, ignore, options, amounts), table.log
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _dataset(
    table: Table, label: str, ignore: Sequence[str], options: TableOptions, amounts: bool
) -> Dataset:
    data = read_labelled(table, label, ignore, options, amounts)
    y, split = data.labels.values, partial(hold_out, share=options.test_share)
    train, test = split_groups(split, data.labels.strata, data.groups)
    x = encode(data.columns, train, np.arange(len(y))).T
    if not x[train].any():
        raise InputError("every column but the label has one value throughout")
    text = sum(bool(column.categories) for column in data.columns)
    table.note(
        f"read {counted(len(y), 'row')} and {counted(len(data.columns), 'column')} ({text:,} of "
        f"categories). The label {data.labels.name!r} has {data.labels.describe()}."
    )
    dataset = from_arrays(x[train], y[train], x[test], y[test], amounts=amounts)
    return replace(
        dataset, names=tuple(canonical(pl.Series(list(data.labels.classes), dtype=pl.String)))
    )
