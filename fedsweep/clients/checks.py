"""Checks named clients' arrays, images and test set, which the loader of tables does not see."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.clients.config import TableOptions
from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError, counted
from fedsweep.tables.clients import refuse_shared_rows
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Spelling
from fedsweep.tables.overrides import note_overrides
from fedsweep.tables.repeats import rows_without_copies
from fedsweep.tables.table import Table

_FEW_TEST_ROWS = 50
_FEW_TEST_ROWS_OF_A_CLASS = 20
_MAX_UNHASHED_COLUMNS = 100


def check_and_deduplicate(sites: Sites, options: TableOptions, log: Log, spell: Spelling) -> Sites:
    """Check clients' arrays or images for mistakes, and return them without duplicate rows.

    ``sites`` holds all clients' examples. They get the checks that tables get, such as that for
    rows that two clients share, as a table with the columns x1, x2 and so on, and the label y. With
    ``options.keep_duplicates``, duplicates are kept.

    Findings go to ``log``. A failed check raises an error that names the option that overrides it,
    which ``spell`` writes as a command's flag or as a config's key.
    """
    (examples,) = sites.input_arrays()
    features = _as_frame(examples)
    y = pl.Series("y", sites.labels).cast(pl.Float64)
    lines = pl.int_range(1, len(examples) + 1, eager=True)
    table = Table(Path("the clients' examples"), features.with_columns(y), lines, options, log=log)
    table = replace(table, spell=spell, owners=sites.owners)
    log.vouched.update(table.select(options.keep_columns))
    note_overrides(table, options)

    if not options.keep_duplicates:
        kept = rows_without_copies([table], features.get_columns(), sites.labels)
        if len(kept) < len(examples):
            table = table.keep(kept)
            sites = replace(
                sites, owners=table.owners, examples=examples[kept], labels=sites.labels[kept]
            )
        refuse_shared_rows(table, sites.clients, features.columns, sites.labels, None)

    log.stop_if_in_doubt()
    return sites


def _as_frame(examples: np.ndarray) -> pl.DataFrame:
    """Return examples as the columns x1, x2 and so on. An image or a wide row becomes its hash."""
    x = examples.reshape(len(examples), -1)
    if examples.ndim > 2 or x.shape[1] > _MAX_UNHASHED_COLUMNS:
        hashes = b"".join(hashlib.blake2b(row.tobytes(), digest_size=12).digest() for row in x)
        x = np.frombuffer(hashes, np.uint32).reshape(len(x), -1)
    return pl.DataFrame({f"x{k}": column.astype(float) for k, column in enumerate(x.T, 1)})


def check_test_set(sites: Sites, dataset: Dataset, log: Log) -> None:
    """Refuse a test set with only one label. Otherwise log its size, and warn if it is small.

    ``sites`` holds all the clients' examples, and ``dataset`` is their split into training and test
    rows by any one seed. A warning goes to ``log`` if there are under 50 test rows, or under 20 of
    some class.
    """
    rows = len(dataset.y_test)
    if not dataset.can_be_scored():
        where = " as the others of their client" if sites.within else ""
        remedy = "use more rows, or pool the clients' rows" if sites.within else "use more rows"
        raise InputError(
            f"all {counted(rows, 'test row')} have the same label{where}, on which no score "
            f"means anything; {remedy}"
        )
    log.add("drawn test set" if sites.drawn else "test set", rows=rows, share=sites.test_share)
    if rows < _FEW_TEST_ROWS:
        log.add("few test rows", rows=rows)
    elif not dataset.regression:
        counts = np.bincount(dataset.y_test, minlength=dataset.classes)
        if counts.min() < _FEW_TEST_ROWS_OF_A_CLASS:
            rarest = f"that class is {dataset.names[counts.argmin()]!r:.40}"
            log.add("few of a class", example=rarest, rows=int(counts.min()))
