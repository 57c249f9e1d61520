"""A labelled dataset whose columns have yet to be dealt to parties."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsweep.seeds import digest
from fedsweep.tables.columns import check_width, read_columns
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels, binary_labels
from fedsweep.tables.reader import open_table
from fedsweep.tables.rows import with_values, without_duplicates
from fedsweep.tables.selection import one_column, select
from fedsweep.vertical.config import Reading


@dataclass(frozen=True)
class Pool:
    labels: Labels
    columns: list[Column]
    notes: list[str]
    fingerprint: str
    """Of the content, so it survives moving the file or saving it another way."""


def load_pool(path: Path, label: str | None, ignore: Sequence[str], reading: Reading) -> Pool:
    """A table's label, which defaults to its last column, and all its columns not ignored."""
    table = open_table(path, reading.format)
    names, notes = table.raw.columns, list(table.notes)
    label = names[-1] if label is None else one_column(label, names)
    spare = {label, *select(ignore, names)}
    if not reading.keep_duplicates:
        table = without_duplicates(table, notes)
    table = with_values(table, table.categories(label), notes)
    labels = binary_labels(table.categories(label), reading.positive)
    used = [name for name in names if name not in spare]
    columns = read_columns(table, used, select(reading.categorical, names), notes)
    check_width(columns)
    arrays = [labels.values, *(column.values for column in columns)]
    hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
    return Pool(labels, columns, notes + labels.warnings, digest(label, used, hashes)[:16])


def synthetic_pool(rows: int, features: int, noise: float) -> Pool:
    """scikit-learn's ``make_classification`` plus Gaussian noise with this standard deviation.

    Half the columns are informative and a quarter are mixtures of those; the rest say nothing.
    """
    from sklearn.datasets import make_classification

    x, y = make_classification(
        rows, features, n_informative=features // 2, n_redundant=features // 4, random_state=0
    )
    x += np.random.default_rng(0).normal(scale=noise, size=x.shape)
    columns = [Column(f"x{i}", np.ascontiguousarray(values)) for i, values in enumerate(x.T, 1)]
    labels = Labels("class", y == 1, ["1"], ["0"], [])
    return Pool(labels, columns, [], f"synthetic {rows} {features} {noise}")
