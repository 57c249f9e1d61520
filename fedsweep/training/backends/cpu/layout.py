"""Where a model's activations and weights lie in memory.

The kernels take a block of 16 examples at a time. An activation is held *in lanes*, a vector for
each of its numbers with an example in each lane; and for the backward pass also *in rows*, one
example after the other. Either way its numbers run by row, column and then channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.training.backends.tracing import Layer

LANES = 16
NARROW = 8
"""The width of the vectors that run along the channels of one example."""


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Plane(NamedTuple):
    """An activation of ``size`` numbers, of which those that are padding stay zero.

    Channel c of pixel (y, x) is at ``origin + y * down + x * across + c``.
    """

    channels: int
    height: int
    width: int
    origin: int
    down: int
    across: int
    size: int

    def places(self) -> np.ndarray:
        """Where each number is, in PyTorch's order."""
        c, y, x = np.indices((self.channels, self.height, self.width)).reshape(3, -1)
        return self.origin + y * self.down + x * self.across + c


class Dense(NamedTuple):
    """Its weights are ``rows`` of ``source.size``, then the biases. Spare rows stay zero."""

    source: Plane
    target: Plane
    relu: bool
    bias: bool
    rows: int
    biases: int
    size: int

    def weight_places(self) -> np.ndarray:
        return np.arange(self.target.channels)[:, None] * self.source.size + self.source.places()


class Convolution(NamedTuple):
    """A kernel is ``height`` lines of ``line`` numbers, each laid out like the pixels under it.

    Its weights are ``rows`` of kernels, then the biases. Spare rows stay zero. The forward pass
    makes a ``strip`` of so many output rows at a time.
    """

    source: Plane
    target: Plane
    relu: bool
    bias: bool
    rows: int
    biases: int
    size: int
    height: int
    width: int
    line: int
    pool: bool
    strip: int

    def weight_places(self) -> np.ndarray:
        counts = self.target.channels, self.source.channels, self.height, self.width
        o, c, y, x = np.indices(counts)
        return (o * self.height + y) * self.line + x * self.source.across + c


def lay_out(shape: tuple[int, ...], layers: Sequence[Layer]) -> list[Dense | Convolution]:
    """The layers of a model whose examples have this shape."""
    laid: list[Dense | Convolution] = []
    source = _plane(shape, shape[0], layers[0])
    for layer, reader in zip(layers, [*layers[1:], None], strict=True):
        outputs, bias = layer.shape[0], layer.bias is not None
        target = _plane(layer.shape, padded(outputs, NARROW), reader)
        if layer.kernel is None:
            rows = padded(outputs, 4)
            biases = rows * source.size
            size = biases + padded(rows, LANES)
            laid.append(Dense(source, target, layer.relu, bias, rows, biases, size))
        else:
            height, width = layer.kernel
            rows, line = padded(outputs, 2), padded(width * source.across, NARROW)
            biases = rows * height * line
            size = biases + padded(rows, LANES)
            common = source, target, layer.relu, bias, rows, biases, size
            laid.append(Convolution(*common, height, width, line, layer.pool, _strip(layer)))
        source = target
    return laid


def _strip(layer: Layer) -> int:
    """Two or four rows, whichever takes fewer products. More than eight would round badly."""
    height, rows = (layer.kernel or (1, 1))[0], layer.shape[1] * (1 + layer.pool)
    strips = (2, 4) if height <= 5 else (2,)
    return min(strips, key=lambda strip: -(-rows // strip) * (height + strip - 1))


def _plane(shape: tuple[int, ...], across: int, reader: Layer | None) -> Plane:
    """With room for all that the layer which reads it will touch."""
    channels, height, width = (*shape, 1, 1)[:3]
    if reader is None or reader.kernel is None:
        size = padded(height * width * across, LANES)
        return Plane(channels, height, width, 0, width * across, across, size)
    left, right, top, bottom = reader.padding
    # A convolution computes a strip by two columns at a time, and reads whole vectors along a line.
    sides = top + height + bottom, left + width + right
    rows, columns = (
        padded(side - kernel + 1, step) + kernel - 1
        for side, kernel, step in zip(sides, reader.kernel, (_strip(reader), 2), strict=True)
    )
    down = columns * across
    size = padded(rows * down + NARROW, LANES)
    return Plane(channels, height, width, top * down + left * across, down, across, size)
