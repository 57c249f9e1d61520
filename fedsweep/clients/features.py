"""From a partner's columns to features, by scales that all partners share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedsweep.seeds import generator

NONLINEAR = 100
"""The most random features that are added."""
_FILTERS, _FILTER_SIDE, _GRID, _IMAGE_SIDE = 32, 7, 4, 32


@dataclass(frozen=True)
class Variable:
    """A column of numbers, or of so many ``levels``.

    Its cells are floats with NaN for missing, or else the numbers of levels, with −1 for none.
    """

    name: str
    centre: float = 0.0
    scale: float = 1.0
    levels: int = 0
    flagged: bool = False
    """Whether a further feature says that the number is missing."""

    @property
    def width(self) -> int:
        return self.levels or 1 + self.flagged


@dataclass(frozen=True)
class Design:
    """The variables' own features, and then ``nonlinear`` random ones that no label has shaped."""

    variables: Sequence[Variable]
    nonlinear: int = 0

    @property
    def linear(self) -> int:
        return sum(variable.width for variable in self.variables)

    @property
    def width(self) -> int:
        return self.linear + self.nonlinear

    @cached_property
    def _weights(self) -> np.ndarray:
        """Drawn by each column's name, so that the columns' order decides nothing."""
        parts = []
        for variable in self.variables:
            own = generator("features", variable.name).normal(size=(variable.width, self.nonlinear))
            own[1:] *= bool(variable.levels)  # A flag for missing has no part in them.
            parts.append(own)
        return np.concatenate(parts) / np.sqrt(len(self.variables))

    def features(self, cells: Sequence[np.ndarray], rows: slice = slice(None)) -> np.ndarray:
        """Some of one partner's rows × features. A missing number is that partner's mean."""
        found = np.empty((self.width, len(cells[0][rows])))
        ends = np.cumsum([variable.width for variable in self.variables])
        for variable, column, end in zip(self.variables, cells, ends, strict=True):
            start, own = end - variable.width, column[rows]
            if variable.levels:
                found[start:end] = own == np.arange(variable.levels)[:, None]
                continue
            if (missing := np.isnan(own)).any():
                own = np.where(missing, mean_of(column, variable.centre), own)
            found[start], found[start + 1 : end] = (own - variable.centre) / variable.scale, missing
        if self.nonlinear:
            bends = generator("bends").normal(0, 0.5, (self.nonlinear, 1))
            np.maximum(self._weights.T @ found[: self.linear] + bends, 0, out=found[self.linear :])
        return found.T


def mean_of(column: np.ndarray, otherwise: float) -> float:
    known = column[~np.isnan(column)]
    return float(known.mean()) if len(known) else otherwise


def image_features(images: np.ndarray) -> np.ndarray:
    """Images (N × channels × height × width) under random filters, each pooled to a 4 × 4 grid."""
    count, channels, *sides = images.shape
    down = [max(1, side // _IMAGE_SIDE) for side in sides]
    small = [side // by for side, by in zip(sides, down, strict=True)]
    window = [min(_FILTER_SIDE, max(1, side // 2 - 1)) for side in small]
    filters = generator("filters").normal(size=(channels * window[0] * window[1], _FILTERS))
    sample, found = images[:: max(1, count // 1000)], []
    centre, scale = float(sample.mean()), float(sample.std()) or 1.0
    for part in np.array_split(images, -(-count // 128)):
        part = part[:, :, : small[0] * down[0], : small[1] * down[1]].astype(np.float32)
        part = part.reshape(-1, channels, small[0], down[0], small[1], down[1]).mean(axis=(3, 5))
        patches = sliding_window_view((part - centre) / scale, window, axis=(2, 3))
        patches = patches.transpose(0, 2, 3, 1, 4, 5)
        maps = patches.reshape(-1, len(filters)) @ filters.astype(np.float32)
        maps = np.maximum(maps, 0).reshape(*patches.shape[:3], _FILTERS)
        for axis in 1, 2:
            starts = np.unique(np.arange(_GRID) * maps.shape[axis] // _GRID)
            maps = np.add.reduceat(maps, starts, axis)
        found.append(maps.reshape(len(part), -1))
    return np.concatenate(found)
