"""This module encodes columns as a matrix of features, fitted on the training rows alone."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl

MAX_CATEGORIES = 100
"""A column's commonest categories get an indicator each. The others, and unseen ones, get none."""


@dataclass(frozen=True)
class Column:
    """One column of a table as a NumPy array, with its kind and its count of missing cells."""

    name: str
    values: np.ndarray
    """Floats with NaN for missing, or integer codes of categories, of which missing is one."""
    kind: str = "numbers"
    missing: int = 0
    blank_code: int = -1
    """The category that stands for missing, if there is one."""

    @classmethod
    def of(cls, series: pl.Series) -> "Column":
        """Build a ``Column``, which holds a name and a NumPy array, from a polars series.

        Numbers become floats, with NaN for missing. Text becomes integer codes for its categories,
        in order of appearance, and missing cells get a code of their own.
        """
        if series.dtype.is_numeric():
            return cls(series.name, series.cast(pl.Float64).to_numpy())
        # Coded in order of appearance, so that how a category is spelt cannot affect a result.
        text = series.fill_null("")
        codes = text.cast(pl.Enum(text.unique(maintain_order=True))).to_physical()
        blank = codes.filter(series.is_null()).first() if series.has_nulls() else -1
        return cls(series.name, codes.cast(pl.Int64).to_numpy(), blank_code=cast(int, blank))

    def blank(self, rows: slice) -> np.ndarray:
        """Return a mask of the missing cells in a slice of the rows."""
        values = self.values[rows]
        return values == self.blank_code if values.dtype.kind == "i" else np.isnan(values)

    @property
    def categories(self) -> int:
        """The number of categories, counting missing as one, or 0 for a column of numbers."""
        return int(self.values.max()) + 1 if self.values.dtype.kind == "i" else 0


def encode(columns: list[Column], train: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the feature matrix (features × rows) for the rows at positions ``rows``.

    Every feature is centred on the rows at positions ``train``. Categories are one-hot encoded. A
    number is standardised, and where it is missing it is the median, with an indicator that says
    so.
    """
    features = []
    for column in columns:
        make_features = _category_features if column.categories else _numeric_features
        for feature in make_features(column.values, train):
            features.append(feature[rows] - feature[train].mean())
    return np.array(features).reshape(len(features), len(rows))


def _category_features(codes: np.ndarray, train: np.ndarray) -> list[np.ndarray]:
    """Return a mask over all rows for each of the commonest categories in the training rows."""
    counts = np.bincount(codes[train])
    commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
    return [codes == code for code in commonest if counts[code]]


def _numeric_features(values: np.ndarray, train: np.ndarray) -> list[np.ndarray]:
    """Return a numeric column's features: a mask of its missing cells, and its scaled values.

    Either is left out if it would be constant on the rows at positions ``train``.
    """
    missing = np.isnan(values)
    known = values[train][~missing[train]]
    features = [missing] if 0 < len(known) < len(train) else []
    if len(known) and known.min() < known.max():
        # Dividing by the largest first keeps the squares in the standard deviation finite.
        scaled = np.where(missing, np.median(known), values) / np.abs(known).max()
        features.append(scaled / scaled[train].std())
    return features
