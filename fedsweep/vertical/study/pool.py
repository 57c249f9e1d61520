"""Loads or generates a labelled dataset whose columns a study will divide among parties."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsweep.seeds import digest
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels
from fedsweep.tables.loader import Target, load
from fedsweep.tables.notices import Log
from fedsweep.tables.options import as_config_key
from fedsweep.tables.reader import open_table
from fedsweep.vertical.config import LabelledReading
from fedsweep.vertical.parties import prepare_labels


@dataclass(frozen=True)
class Pool:
    """A dataset's labels and all its feature columns, before any party is given some."""

    labels: Labels
    columns: list[Column]
    log: Log
    fingerprint: str
    """A hash of the content, so it survives moving the file or saving it another way."""
    groups: np.ndarray | None = None


def load_pool(
    path: Path, label: str | None, ignore: Sequence[str], reading: LabelledReading
) -> Pool:
    """Read a table for classification, with every column but the label and ``ignore`` as features.

    The label defaults to the table's last column.
    """
    spell = as_config_key("format.", "", metric="this table to `fedsweep vertical` --metric {}")
    table = open_table(path, reading.format, Log(as_in_paper=True), spell)
    label = table.raw.columns[-1] if label is None else label
    data = load([table], Target(label, False, reading.positive, ignore), reading)
    labels = prepare_labels(data.labels)
    columns = data.held[0]
    return Pool(
        labels, columns, table.log, _hash_content(labels, columns, data.groups), data.groups
    )


def _hash_content(labels: Labels, columns: list[Column], groups: np.ndarray | None) -> str:
    """Return 16 hex digits that depend on the columns' names and values, and on any groups."""
    arrays = [labels.values, *(column.values for column in columns)]
    if groups is not None:
        arrays.append(groups)
    hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
    return digest(labels.name, [column.name for column in columns], hashes)[:16]


def synthetic_pool(rows: int, features: int, noise: float) -> Pool:
    """Generate a dataset of two classes with scikit-learn's ``make_classification``.

    Half the columns are informative and a quarter are mixtures of those; the rest say nothing.
    Every cell also gets Gaussian noise with the standard deviation ``noise``.
    """
    from sklearn.datasets import make_classification

    x, y = make_classification(
        rows, features, n_informative=features // 2, n_redundant=features // 4, random_state=0
    )
    x += np.random.default_rng(0).normal(scale=noise, size=x.shape)
    columns = [Column(f"x{i}", np.ascontiguousarray(values)) for i, values in enumerate(x.T, 1)]
    labels = Labels("class", y == 1, ["1"], ["0"])
    return Pool(labels, columns, Log(), f"synthetic {rows} {features} {noise}")
