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
from fedsweep.tables.labelled import Labelled, Use, read_labelled
from fedsweep.tables.labels import Labels, canonical, two_sided
from fedsweep.tables.layout import TableFormat
from fedsweep.tables.log import Log, config_keys
from fedsweep.tables.reader import open_table
from fedsweep.tables.table import Table


class TableOptions(TableFormat, Use):
    """A dataset's ``table`` key: the file's format, and how its rows are used."""

    test_share: float = Field(default=TEST_SHARE, gt=0, lt=1)


WORDING = config_keys(
    "table.", "table.", metric="metrics: [{}]", ignore="ignore: {}", label="label: {}"
)


def load_table(
    path: Path,
    label: str,
    ignore: Sequence[str],
    options: TableOptions,
    amounts: bool = False,
    positive: Sequence[str | bool] = (),
) -> tuple[Dataset, Log]:
    """The dataset, and what was assumed or dropped. Encoding sees training rows only.

    Of more than two classes, the ``positive`` ones are set against the rest.
    """
    try:
        table = open_table(path, options, wording=WORDING)
        data = read_labelled(table, label, ignore, options, amounts)
        if positive and data.labels.outputs > 2:
            data = replace(data, labels=two_sided(data.labels, positive))
        return _dataset(table, data, options.test_share), table.log
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _dataset(table: Table, data: Labelled, test_share: float) -> Dataset:
    y, split = data.labels.values, partial(hold_out, share=test_share)
    train, test = split_groups(split, data.labels.strata, data.groups)
    x = encode(data.columns, train, np.arange(len(y))).T
    if not x[train].any():
        raise InputError("every column but the label has one value throughout")
    text = sum(bool(column.categories) for column in data.columns)
    table.note(
        f"read {counted(len(y), 'row')} and {counted(len(data.columns), 'column')} ({text:,} of "
        f"categories). The label {data.labels.name!r} has {data.labels.describe()}."
    )
    dataset = from_arrays(x[train], y[train], x[test], y[test], amounts=data.labels.amounts)
    return replace(dataset, names=class_names(data.labels), sided=bool(data.labels.positive))


def class_names(labels: Labels) -> tuple[str, ...]:
    """By class number. A side of several values is named by them all."""
    sides = [labels.negative, labels.positive] if labels.positive else [[c] for c in labels.classes]
    return tuple(", ".join(canonical(pl.Series(side))) for side in sides)
