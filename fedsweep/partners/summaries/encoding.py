"""The features of a private summary.

The noise grows with the number of features, so there are as few as possible, and each column has
about the same size. A row's features depend on that row and the dictionary alone.
"""

from collections.abc import Sequence

import numpy as np

from fedsweep.partners.summaries.dictionary import Dictionary, Predictor


def encode(dictionary: Dictionary, cells: Sequence[np.ndarray]) -> np.ndarray:
    """Return the features (rows × features) of some rows, with NaN where a value is missing.

    ``cells`` has an array of numbers or category indices for each column of ``dictionary``, the
    partners' agreed column definitions, in the order of their names. Numbers are standardised, and
    categories become Helmert contrasts. A column may add a feature of ±1 that says whether it is
    missing.
    """
    blocks = []
    for name, column in zip(dictionary.names, cells, strict=True):
        entry = dictionary.columns[name]
        if entry.levels:
            missing = (column < 0) | (column >= len(entry.levels))
            block = level_contrasts(len(entry.levels))[np.where(missing, 0, column)]
            block[missing] = np.nan
        else:
            missing = np.isnan(column)
            block = entry.standardised(column)[:, None]
        blocks.append(block)
        if entry.missing_indicator:
            blocks.append(np.where(missing, 1.0, -1.0)[:, None])
    return np.hstack(blocks)


def level_contrasts(levels: int) -> np.ndarray:
    """Return a vector of length 1 for each level (levels × (levels − 1)), all equally far apart.

    These are Helmert contrasts. They hold what an indicator for each level would, in one feature
    fewer. Two levels become 1 and −1.
    """
    contrasts = np.triu(np.ones((levels, levels - 1)))
    contrasts[np.arange(1, levels), np.arange(levels - 1)] = -np.arange(1, levels)
    contrasts /= np.linalg.norm(contrasts, axis=0)
    return contrasts * np.sqrt(levels / max(1, levels - 1))


def feature_ranges(dictionary: Dictionary) -> list[tuple[str, float, float]]:
    """Return (column name, least value, greatest value) for each encoded feature.

    ``dictionary`` has the partners' agreed column definitions. A numeric column's range is
    standardised. The features for categories and for missing values lie between −1 and 1.
    """
    ranges = []
    for name in dictionary.names:
        entry = dictionary.columns[name]
        if entry.range:
            low, high = entry.standardised(np.array(entry.range))
            ranges.append((name, float(low), float(high)))
        ranges += [(name, -1.0, 1.0)] * _features_of_unit_size(entry)
    return ranges


def _features_of_unit_size(entry: Predictor) -> int:
    """Return how many of a column's encoded features lie between −1 and 1 by construction.

    These are L − 1 contrasts for L categories, and any indicator of a missing value.
    """
    contrasts = len(entry.levels) - 1 if entry.levels else 0
    return contrasts + int(entry.missing_indicator)


def typical_squared_norm(dictionary: Dictionary) -> int:
    """Return the usual squared norm of a row's feature vector, given the agreed columns.

    Each column that can vary adds 1, and so does each indicator of a missing value.
    """
    entries = dictionary.columns.values()
    return sum(int(entry.can_vary) + int(entry.missing_indicator) for entry in entries)
