"""Turns a partner's columns or images into features, by scales that all partners share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsweep.seeds import generator

MAX_NONLINEAR_FEATURES = 100
"""The most random non-linear features that are added to a table's own."""

_FILTERS = 32
_MAX_FILTER_SIDE = 7
_POOLED_SIDE = 4
_IMAGE_SIDE = 32
"""Larger images are shrunk by a whole factor, to between this many pixels and twice as many."""
_IMAGES_AT_ONCE = 128


@dataclass(frozen=True)
class Variable:
    """How one column becomes features: a number is standardised, and a category is one-hot encoded.

    ``levels`` is the number of categories, or 0 for a numeric column. Numeric cells are floats,
    with NaN for a missing value. Categorical cells hold a level's number, or −1 for no level.
    """

    name: str
    centre: float = 0.0
    scale: float = 1.0
    levels: int = 0
    flagged: bool = False
    """Whether a further feature says that the number is missing."""

    @property
    def width(self) -> int:
        """The number of model features that this column of a table is encoded as.

        A categorical column has one for each category. A numeric one has one, or two if missing
        values are flagged.
        """
        if self.levels:
            return self.levels
        return 2 if self.flagged else 1


@dataclass(frozen=True)
class Design:
    """A model's features: those of the ``variables``, and then ``nonlinear`` random ReLU units.

    The random units are never trained, so no label has shaped them.
    """

    variables: Sequence[Variable]
    nonlinear: int = 0

    @property
    def linear(self) -> int:
        """The number of model features that encode a table's columns, as numbers or one-hot.

        The random ReLU features that are computed from them are not counted.
        """
        return sum(variable.width for variable in self.variables)

    @property
    def width(self) -> int:
        """The model's total number of features: the encoded columns and the random ReLU units."""
        return self.linear + self.nonlinear

    @cached_property
    def _random_weights(self) -> np.ndarray:
        """The fixed Gaussian weights that map a table's encoded columns to random ReLU features.

        The shape is (encoded features, ReLU features). They are seeded by the columns' names, so
        every partner gets the same.
        """
        blocks = []
        for variable in self.variables:
            # They are drawn by the column's name, so that the columns' order decides nothing.
            rng = generator("features", variable.name)
            weights = rng.normal(size=(variable.width, self.nonlinear))
            if not variable.levels:
                weights[1:] *= 0  # The flag for a missing number has no part in the random units.
            blocks.append(weights)
        return np.concatenate(blocks) / np.sqrt(len(self.variables))

    def features(self, cells: Sequence[np.ndarray], rows: slice = slice(None)) -> np.ndarray:
        """Encode a slice of one partner's table as a matrix of (rows, features).

        ``cells`` has an array for each whole column of the table, and ``rows`` is the slice.
        Numbers are standardised and categories are one-hot encoded, and any random ReLU features of
        those follow. A missing number is replaced by the mean of its column.
        """
        features = np.empty((self.width, len(cells[0][rows])))
        ends = np.cumsum([variable.width for variable in self.variables])
        for variable, column, end in zip(self.variables, cells, ends, strict=True):
            start = end - variable.width
            values = column[rows]
            if variable.levels:
                features[start:end] = values == np.arange(variable.levels)[:, None]
                continue
            missing = np.isnan(values)
            if missing.any():
                values = np.where(missing, _mean_of_known(column, variable.centre), values)
            features[start] = (values - variable.centre) / variable.scale
            if variable.flagged:
                features[start + 1] = missing
        if self.nonlinear:
            biases = generator("bends").normal(0, 0.5, (self.nonlinear, 1))
            activations = self._random_weights.T @ features[: self.linear] + biases
            np.maximum(activations, 0, out=features[self.linear :])
        return features.T


def _mean_of_known(column: np.ndarray, default: float) -> float:
    """Return the mean of the values that are not NaN, or ``default`` if there are none."""
    known = column[~np.isnan(column)]
    return float(known.mean()) if len(known) else default


def image_features(images: np.ndarray) -> np.ndarray:
    """Return the responses of random convolutional filters to images, as (images, features).

    ``images`` is (images, channels, height, width). Each filter's response goes through a ReLU, and
    is then summed over the cells of a 4 × 4 grid.
    """
    count, channels, *sides = images.shape
    factors = [max(1, side // _IMAGE_SIDE) for side in sides]
    shrunk_sides = [side // factor for side, factor in zip(sides, factors, strict=True)]
    window = [min(_MAX_FILTER_SIDE, max(1, side // 2 - 1)) for side in shrunk_sides]
    filters = generator("filters").normal(size=(channels * window[0] * window[1], _FILTERS))
    sample = images[:: max(1, count // 1000)]
    centre = float(sample.mean())
    scale = float(sample.std()) or 1.0

    features = []
    for batch in np.array_split(images, math.ceil(count / _IMAGES_AT_ONCE)):
        standardised = (_shrink(batch, factors) - centre) / scale
        responses = _convolve(standardised, filters, window)
        features.append(_pool(responses).reshape(len(batch), -1))
    return np.concatenate(features)


def _shrink(images: np.ndarray, factors: list[int]) -> np.ndarray:
    """Divide images' height and width by two whole ``factors``, by averaging blocks of pixels."""
    down, across = factors
    channels = images.shape[1]
    height = images.shape[2] // down
    width = images.shape[3] // across
    cropped = images[:, :, : height * down, : width * across].astype(np.float32)
    return cropped.reshape(-1, channels, height, down, width, across).mean(axis=(3, 5))


def _convolve(images: np.ndarray, filters: np.ndarray, window: list[int]) -> np.ndarray:
    """Return the filters' responses after a ReLU, as (images, height, width, filters).

    ``filters`` has a column for each filter, with a weight for each channel and pixel of a window.
    """
    patches = sliding_window_view(images, window, axis=(2, 3)).transpose(0, 2, 3, 1, 4, 5)
    responses = patches.reshape(-1, len(filters)) @ filters.astype(np.float32)
    return np.maximum(responses, 0).reshape(*patches.shape[:3], _FILTERS)


def _pool(responses: np.ndarray) -> np.ndarray:
    """Sum (images, height, width, filters) over the cells of a grid of at most 4 × 4."""
    for axis in (1, 2):
        starts = np.unique(np.arange(_POOLED_SIDE) * responses.shape[axis] // _POOLED_SIDE)
        responses = np.add.reduceat(responses, starts, axis)
    return responses
