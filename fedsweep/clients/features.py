"""Turns a partner's columns or images into features, by scales that all partners share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsweep.seeds import generator

_BENDS = 3
"""The number of non-linear features of one numeric column."""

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
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """A number beyond these is taken to lie at them."""
    two_valued: bool = False
    """Whether the column has no more than two different values."""

    @property
    def width(self) -> int:
        """The number of model features that this column of a table is encoded as.

        A categorical column has one for each category. A numeric one has one, or two if missing
        values are flagged.
        """
        if self.levels:
            return self.levels
        return 2 if self.flagged else 1


def bounds_of(values: np.ndarray) -> tuple[float, float]:
    """Return the bounds at which to winsorise a column's known values, so that no row decides.

    They lie half as far again as the middle 90% of the values are wide, which for normal values is
    3.3 standard deviations. They are widened so as to move at most 1% of the values at each end, or
    two values.
    """
    if len(values) < 10:
        return -math.inf, math.inf
    ordered = np.sort(values)
    low, high = np.quantile(ordered, [0.05, 0.95])
    margin = high / 2 - low / 2
    most_moved = max(2, len(values) // 100)
    return min(low - margin, ordered[most_moved]), max(high + margin, ordered[-1 - most_moved])


@dataclass(frozen=True)
class Design:
    """A model's features: those of the ``variables``, and then up to ``room`` non-linear ones.

    The non-linear features are bends of each numeric column, and then products of two columns. All
    columns are treated alike, so their names and order decide nothing, and no label has a say.
    """

    variables: Sequence[Variable]
    room: int = 0

    @property
    def linear(self) -> int:
        """The number of features that encode the columns as they are, as numbers or one-hot."""
        return sum(variable.width for variable in self.variables)

    @cached_property
    def _bent(self) -> list[int]:
        """The positions of the columns that get bends: all numeric ones, if there is room."""
        graded = [
            k for k, each in enumerate(self.variables) if not (each.levels or each.two_valued)
        ]
        return graded if _BENDS * len(graded) <= self.room else []

    @property
    def bends(self) -> int:
        """The number of features that bend one numeric column each."""
        return _BENDS * len(self._bent)

    @cached_property
    def _multiplied(self) -> dict[int, int]:
        """The columns that are multiplied in pairs, by position, each with its number of factors.

        They are all columns if there is room, or else those with one factor, or else none.
        """
        factors = {
            k: each.levels if each.levels > 2 else 1 for k, each in enumerate(self.variables)
        }
        for chosen in (factors, {k: count for k, count in factors.items() if count == 1}):
            if self.bends + _count_products(chosen) <= self.room:
                return chosen
        return {}

    @property
    def nonlinear(self) -> int:
        """The number of bends and products."""
        return self.bends + _count_products(self._multiplied)

    @property
    def width(self) -> int:
        """The total number of features."""
        return self.linear + self.nonlinear

    def features(self, cells: Sequence[np.ndarray], rows: slice = slice(None)) -> np.ndarray:
        """Encode a slice of one partner's table as a matrix of (rows, features).

        ``cells`` has an array for each whole column of the table, and ``rows`` is the slice.
        """
        blocks = [
            _encoded(variable, column, rows)
            for variable, column in zip(self.variables, cells, strict=True)
        ]
        bends = []
        for position in self._bent:
            z = blocks[position][:1]
            bends += [np.abs(z), np.maximum(z - 1, 0), np.maximum(-z - 1, 0)]
        factors = [_factors(self.variables[k], blocks[k]) for k in self._multiplied]
        products = [row * others for block, others in combinations(factors, 2) for row in block]
        return np.concatenate([*blocks, *bends, *products]).T


def _count_products(factors: dict[int, int]) -> int:
    """Return how many products of two different columns there are, given each one's factors."""
    return (sum(factors.values()) ** 2 - sum(count**2 for count in factors.values())) // 2


def _encoded(variable: Variable, column: np.ndarray, rows: slice) -> np.ndarray:
    """Return some rows of a partner's column as (features, rows), standardised or one-hot.

    A missing number is replaced by the mean of the partner's column.
    """
    values = column[rows]
    if variable.levels:
        return (values == np.arange(variable.levels)[:, None]).astype(float)
    missing = np.isnan(values)
    values = values.clip(*variable.bounds)
    if missing.any():
        mean = _mean_of_known(column.clip(*variable.bounds), variable.centre)
        values = np.where(missing, mean, values)
    standardised = (values - variable.centre) / variable.scale
    return np.array([standardised, missing] if variable.flagged else [standardised], float)


def _factors(variable: Variable, encoded: np.ndarray) -> np.ndarray:
    """Return a column's factors for products, (factors, rows), which lie between −1 and 1."""
    if not variable.levels:
        return np.tanh(1.5 * encoded[:1])
    return encoded if variable.levels > 2 else encoded[:1] - encoded[1:].sum(axis=0)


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
    batches = np.array_split(images, math.ceil(count / _IMAGES_AT_ONCE))
    centre = float(images.mean(dtype=float))
    scale = math.sqrt(sum(np.square(batch - centre).sum() for batch in batches) / images.size) or 1

    features = []
    for batch in batches:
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
