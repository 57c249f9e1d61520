"""This module encodes columns as a matrix of features, fitted on the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, cast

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
    names: tuple[str, ...] = ()
    """The text of each category, by its code."""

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
        names = text.unique(maintain_order=True)
        codes = text.cast(pl.Enum(names)).to_physical()
        blank = codes.filter(series.is_null()).first() if series.has_nulls() else -1
        values = codes.cast(pl.Int64).to_numpy()
        return cls(series.name, values, blank_code=cast(int, blank), names=tuple(names))

    def blank(self, rows: slice) -> np.ndarray:
        """Return a mask of the missing cells in a slice of the rows."""
        values = self.values[rows]
        return values == self.blank_code if values.dtype.kind == "i" else np.isnan(values)

    @property
    def categories(self) -> int:
        """The number of categories, counting missing as one, or 0 for a column of numbers."""
        return int(self.values.max()) + 1 if self.values.dtype.kind == "i" else 0


@dataclass(frozen=True)
class Feature:
    """How one input of a model is computed from a table's column.

    Attributes:
        column: The column's name.
        kind: A scaled "number", an indicator of a "missing" number or of a "category", or
            "padding", which is always zero.
        category: The text of the category, which is empty for missing cells.
        code: The category's code in the ``Column`` that the feature was fitted on.
        median: What stands in for a missing number.
        divisors: A number is divided by each of these in turn: the column's largest magnitude,
            which keeps its squares finite, and then its standard deviation.
        mean: What is subtracted at the end.
    """

    column: str
    kind: Literal["number", "missing", "category", "padding"]
    category: str = ""
    code: int = -1
    median: float = 0.0
    divisors: tuple[float, ...] = ()
    mean: float = 0.0

    def of(self, values: np.ndarray) -> np.ndarray:
        """Return the feature for some of a ``Column``'s values."""
        if self.kind == "padding":
            return np.zeros(len(values))
        if self.kind == "category":
            return (values == self.code) - self.mean
        if self.kind == "missing":
            return np.isnan(values) - self.mean
        filled = np.where(np.isnan(values), self.median, values)
        return reduce(np.divide, self.divisors, filled) - self.mean


def fit_features(column: Column, train: np.ndarray) -> list[Feature]:
    """Return a column's features, each centred on the rows at positions ``train``.

    Categories are one-hot encoded. A number is standardised, and where it is missing it is the
    median, with an indicator that says so.
    """
    values = column.values[train]
    make_features = _category_features if column.categories else _numeric_features
    features = make_features(column, values)
    return [replace(each, mean=float(each.of(values).mean())) for each in features]


def encode(columns: list[Column], train: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the feature matrix (features × rows) for the rows at positions ``rows``.

    The features are fitted on the rows at positions ``train``.
    """
    features = [fit_features(column, train) for column in columns]
    matrix = feature_matrix(features, [column.values[rows] for column in columns])
    # With no features the matrix has only one axis, so it is given its second.
    return matrix.reshape(len(matrix), len(rows))


def feature_matrix(
    features: Sequence[Sequence[Feature]], values: Sequence[np.ndarray], dtype: type = np.float64
) -> np.ndarray:
    """Return the matrix (features × rows), given each column's ``features`` and its ``values``."""
    encoded: list[np.ndarray] = []
    for own_features, own_values in zip(features, values, strict=True):
        encoded += [feature.of(own_values).astype(dtype, copy=False) for feature in own_features]
    return np.array(encoded)


def _category_features(column: Column, codes: np.ndarray) -> list[Feature]:
    """Return an indicator for each of the commonest categories among the training ``codes``."""
    counts = np.bincount(codes)
    commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES].tolist()
    names = dict(enumerate(column.names))
    return [
        Feature(column.name, "category", names.get(code, str(code)), code)
        for code in commonest
        if counts[code]
    ]


def _numeric_features(column: Column, values: np.ndarray) -> list[Feature]:
    """Return a numeric column's features: an indicator of missing cells, and its scaled values.

    Either is left out if it would be constant on the training ``values``.
    """
    known = values[~np.isnan(values)]
    features = [Feature(column.name, "missing")] if 0 < len(known) < len(values) else []
    if len(known) and known.min() < known.max():
        largest = float(np.abs(known).max())
        number = Feature(column.name, "number", median=float(np.median(known)), divisors=(largest,))
        features.append(replace(number, divisors=(largest, float(number.of(values).std()))))
    return features
