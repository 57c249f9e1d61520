"""Encodes new rows with the features that a model was trained on, so that it can predict them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.tables.cells import MISSING, without_missing
from fedsweep.tables.encoding import Feature, feature_matrix
from fedsweep.tables.spelling import fold

_UNKNOWN_CATEGORY = -1


def encode_new_rows(features: Sequence[Feature], table: pl.DataFrame) -> np.ndarray:
    """Return the matrix (rows × features) of a table that has the features' columns."""
    by_column: dict[str, list[Feature]] = {}
    for feature in features:
        by_column.setdefault(feature.column, []).append(feature)
    values = []
    for name, own in by_column.items():
        if name not in table.columns:
            raise InputError(f"the rows have no column {name!r}")
        categories = [feature for feature in own if feature.kind == "category"]
        cells = table[name]
        values.append(_category_codes(cells, categories) if categories else _numbers(cells))
    return feature_matrix(list(by_column.values()), values).T


def _numbers(cells: pl.Series) -> np.ndarray:
    """Return a column as floats, with NaN for missing, and refuse one that holds anything else."""
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return cells.cast(pl.Float64).to_numpy()
    text = without_missing(cells.cast(pl.String), MISSING)
    if text.count():
        raise InputError(f"the column {cells.name!r} must hold numbers, and not {cells.dtype}")
    return np.full(len(cells), np.nan)


def _category_codes(cells: pl.Series, categories: Sequence[Feature]) -> np.ndarray:
    """Return the code of each cell's category, among ``categories`` that are commonest first.

    A library that reads a file turns the category TRUE into a Boolean, and 01 into a number. So a
    cell that is not spelt exactly like a category is matched by its value.
    """
    names = pl.Series([category.category for category in categories])
    codes = [category.code for category in categories]
    text = cells.cast(pl.String).fill_null("")
    by_number = cells.dtype.is_numeric()
    if by_number and cells.count() and not names.cast(pl.Float64, strict=False).count():
        raise InputError(f"the column {cells.name!r} must hold categories such as {names.max()!r}")
    code_by_name = dict(zip(names, codes, strict=True))
    # The order is reversed, so that the commoner of two categories with one key is kept.
    keys = _keys(names, by_number)
    code_by_key = dict(zip(keys.reverse(), reversed(codes), strict=True))
    by_value = _keys(text, by_number).replace_strict(code_by_key, default=_UNKNOWN_CATEGORY)
    return text.replace_strict(code_by_name, default=by_value).to_numpy()


def _keys(text: pl.Series, by_number: bool) -> pl.Series:
    """Return a key for each text that is the same for all spellings of a value, or of missing."""
    keys = fold(without_missing(text, MISSING)).fill_null("")
    if by_number:
        keys = keys.cast(pl.Float64, strict=False).cast(pl.String).fill_null(keys)
    return keys
