"""A labelled dataset whose columns have yet to be dealt to parties."""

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
from fedsweep.vertical.parties import trainable


@dataclass(frozen=True)
class Pool:
    labels: Labels
    columns: list[Column]
    log: Log
    fingerprint: str
    """A hash of the content, so it survives moving the file or saving it another way."""
    groups: np.ndarray | None = None


def load_pool(
    path: Path, label: str | None, ignore: Sequence[str], reading: LabelledReading
) -> Pool:
    """A table's label, which defaults to its last column, and all its columns not ignored."""
    spell = as_config_key("format.", "", metric="this table to `fedsweep vertical` --metric {}")
    table = open_table(path, reading.format, Log(as_in_paper=True), spell)
    label = table.raw.columns[-1] if label is None else label
    data = load([table], Target(label, False, reading.positive, ignore), reading)
    labels, grouped = trainable(data.labels), [] if data.groups is None else [data.groups]
    arrays = [labels.values, *(column.values for column in data.held[0]), *grouped]
    hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
    fingerprint = digest(labels.name, [column.name for column in data.held[0]], hashes)[:16]
    return Pool(labels, data.held[0], table.log, fingerprint, data.groups)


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
    labels = Labels("class", y == 1, ["1"], ["0"])
    return Pool(labels, columns, Log(), f"synthetic {rows} {features} {noise}")
