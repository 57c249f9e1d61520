"""Checks of named clients beyond the loader's: those of arrays and images, and of the test set."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.clients.config import TableOptions
from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError, counted
from fedsweep.tables.clients import compare_clients, refuse_shared_rows
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Spelling
from fedsweep.tables.repeats import without_copies
from fedsweep.tables.table import Table

_FEW_TEST_ROWS, _FEW_OF_A_CLASS = 50, 20
_MOST_COLUMNS = 100


def checked_arrays(sites: Sites, options: TableOptions, log: Log, spell: Spelling) -> Sites:
    """The clients' examples without copies, checked as a table of x1, x2 and so on, and y.

    A larger example, such as an image, stands in that table as its hash.
    """
    (examples,) = sites.features()
    x = examples.reshape(len(examples), -1)
    if examples.ndim > 2 or x.shape[1] > _MOST_COLUMNS:
        hashes = b"".join(hashlib.blake2b(row.tobytes(), digest_size=12).digest() for row in x)
        x = np.frombuffer(hashes, np.uint32).reshape(len(x), -1)
    raw = pl.DataFrame({f"x{k}": column.astype(float) for k, column in enumerate(x.T, 1)})
    y = pl.Series("y", sites.labels).cast(pl.Float64)
    lines = pl.int_range(1, len(x) + 1, eager=True)
    table = Table(Path("the clients' examples"), raw.with_columns(y), lines, options, log=log)
    table = replace(table, spell=spell, owners=sites.owners)
    log.vouched.update(table.select(options.keep_columns))
    if not options.keep_duplicates:
        if len(rows := without_copies([table], raw.get_columns(), sites.labels)) < len(x):
            table, labels = table.keep(rows), sites.labels[rows]
            sites = replace(sites, owners=table.owners, examples=examples[rows], labels=labels)
        refuse_shared_rows(table, sites.clients, raw.columns, None)
    columns = [Column.of(table.raw[name]) for name in raw.columns]
    label = Labels("y", sites.labels, regression=sites.regression)
    compare_clients(table, sites.clients, columns, label, np.arange(len(table.raw)))
    log.stop_if_in_doubt()
    return sites


def check_test_set(sites: Sites, dataset: Dataset, log: Log) -> None:
    """Log the test set's size. ``dataset`` is that of any one seed."""
    rows = len(dataset.y_test)
    if not dataset.can_be_scored():
        where = " as the others of their client" * bool(sites.within)
        raise InputError(
            f"all {counted(rows, 'test row')} have the same label{where}, on which no score "
            "means anything; more rows are needed"
        )
    log.add("drawn test set" if sites.drawn else "test set", rows=rows, share=sites.test_share)
    if rows < _FEW_TEST_ROWS:
        log.add("few test rows", rows=rows)
    elif not dataset.regression:
        counts = np.bincount(dataset.y_test, minlength=dataset.classes)
        if counts.min() < _FEW_OF_A_CLASS:
            rarest = f"that class is {dataset.names[counts.argmin()]!r:.40}"
            log.add("few of a class", example=rarest, rows=int(counts.min()))
