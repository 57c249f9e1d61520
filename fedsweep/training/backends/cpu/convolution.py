"""A convolution with its ReLU and pool: the forward pass, in lanes.

Down the image it uses Winograd's F(m, h) (Lavin and Gray, 2016): h + m - 1 mixtures of the input's
rows, each convolved with one mixture of the kernel's, give a strip of m output rows. For h = 5 and
m = 4 that is 8 products in place of 20.
"""

from typing import Annotated, Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from fedsweep.training.backends.cpu.compiler import Bytes, Floats, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES, Convolution, padded
from fedsweep.training.backends.cpu.matrices import multiplier
from fedsweep.training.backends.cpu.vectors import (
    at_least,
    grid,
    load_tile,
    matrix,
    splat,
    store,
    store_tile,
    transform,
    where,
)

DEAD = -1
"""The winner of an output that ReLU has cut off."""


def _mixtures(layer: Convolution) -> int:
    return layer.height + layer.strip - 1


def winograd(layer: Convolution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices that mix the input's rows, the kernel's rows and the products.

    They evaluate polynomials at a few points and at infinity, and interpolate the product.
    """
    points = np.array([0, 1, -1, 2, -2, 0.5, -0.5][: _mixtures(layer) - 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [polyfromroots(np.delete(points, i)) for i in range(len(points))]
    inputs = np.array([*(np.append(each, 0) for each in others), polyfromroots(points)])
    scales = [*(polyval(point, each) for point, each in zip(points, others, strict=True)), 1]
    return inputs, powers(layer.height) / np.c_[scales], powers(layer.strip).T


def _sums_and_differences(mixtures: int) -> np.ndarray:
    """Of the mixtures at opposite points. Taken first, they halve the other matrices' work."""
    pairing = np.eye(mixtures)
    for first in range(1, mixtures - 2, 2):
        pairing[first : first + 2, first : first + 2] = [[1, 1], [1, -1]]
    return pairing


def mixed_size(layer: Convolution) -> int:
    return _mixtures(layer) * layer.rows * layer.width * layer.source.channels


def scratch_size(layer: Convolution) -> int:
    """Room for the mixed input rows, and for the products of up to four columns."""
    columns = layer.source.down // layer.source.across
    return _mixtures(layer) * (columns * layer.source.channels + 4 * layer.rows) * LANES


def winners_size(layer: Convolution) -> int:
    return layer.rows * layer.target.height * layer.target.width * LANES


@kernel
def mix_kernels(layer: Convolution) -> Any:
    """Once for each set of weights. The result runs by mixture, output, column and channel."""
    source, depth = layer.source, layer.width * layer.source.channels
    mixing = matrix(winograd(layer)[1])
    lines = grid(layer.height, layer.line, width=1)
    mixtures = grid(_mixtures(layer), layer.rows * depth, width=1)

    def run(
        weights: Annotated[Floats, layer.size], mixed: Annotated[Floats, mixed_size(layer)]
    ) -> None:
        for o in range(layer.rows):
            for x in range(layer.width):
                for c in range(source.channels):
                    at = o * layer.height * layer.line + x * source.across + c
                    tile = transform(mixing, load_tile(weights + at, lines))
                    store_tile(mixed + o * depth + x * source.channels + c, mixtures, tile)

    return run


@kernel
def forward(layer: Convolution, training: bool) -> Any:
    """In training it also notes each output's winner: which of its pool's pixels, from 0 to 3."""
    source, target, mixtures = layer.source, layer.target, _mixtures(layer)
    height, width = (2 * n if layer.pool else padded(n, 2) for n in (target.height, target.width))
    span = 2 if width % 4 else 4
    pixel, depth = source.channels * LANES, layer.width * source.channels
    band, block = (width + layer.width - 1) * pixel, layer.rows * span * LANES
    (mixing, _, unmixing), pairing = winograd(layer), _sums_and_differences(mixtures)
    inverse = np.linalg.inv(pairing)
    mix, pair_up, unmix = map(matrix, (inverse @ mixing, pairing, unmixing @ inverse))
    rows, bands = grid(mixtures, source.down * LANES), grid(mixtures, band)
    blocks = grid(mixtures, block)
    multiply = multiplier((layer.rows, depth, span), (depth, 1), (LANES, pixel), span * LANES)
    finish = (_pool if layer.pool else _keep_all)(layer, _output(layer, training))

    def run(
        weights: Annotated[Floats, layer.size],
        mixed: Annotated[Floats, mixed_size(layer)],
        x: Annotated[Floats, source.size * LANES],
        y: Annotated[Floats, target.size * LANES],
        winners: Annotated[Bytes, winners_size(layer)],
        scratch: Annotated[Floats, scratch_size(layer)],
    ) -> None:
        products = scratch + mixtures * band
        for top in range(0, height, layer.strip):
            ready = 0
            for left in range(0, width, span):
                for column in range(ready, left + span + layer.width - 1):
                    for c in range(source.channels):
                        at = (top * source.down + column * source.across + c) * LANES
                        tile = transform(pair_up, transform(mix, load_tile(x + at, rows)))
                        store_tile(scratch + column * pixel + c * LANES, bands, tile)
                ready = left + span + layer.width - 1
                for m in range(mixtures):
                    inputs = scratch + m * band + left * pixel
                    multiply(mixed + m * layer.rows * depth, inputs, products + m * block)
                for o in range(target.channels):
                    for pair in range(0, span, 2):
                        own = products + (o * span + pair) * LANES
                        first = transform(unmix, transform(pair_up, load_tile(own, blocks)))
                        second = transform(
                            unmix, transform(pair_up, load_tile(own + LANES, blocks))
                        )
                        bias = weights[layer.biases + o]
                        finish(first, second, bias, o, top, left + pair, y, winners)

    return run


def _output(layer: Convolution, training: bool) -> Any:
    target = layer.target

    @inlined
    def output(value: Any, winner: Any, o: int, row: int, column: int, y: Any, won: Any) -> None:
        if layer.relu:
            value, winner = at_least(value, 0.0), where(value > 0.0, winner, DEAD)
        store(y + (target.origin + row * target.down + column * target.across + o) * LANES, value)
        if training:
            store(won + ((o * target.height + row) * target.width + column) * LANES, winner)

    return output


def _pool(layer: Convolution, output: Any) -> Any:
    @inlined
    def pool(
        first: Any, second: Any, bias: float, o: int, top: int, left: int, y: Any, won: Any
    ) -> None:
        """Max-pool a strip's two columns. The first of equal pixels wins, as in PyTorch."""
        for row in range(0, layer.strip, 2):
            if top + row < 2 * layer.target.height:
                a, b, c, d = first[row], second[row], first[row + 1], second[row + 1]
                upper, lower = at_least(a, b), at_least(c, d)
                winner = where(upper < lower, where(c < d, 3, 2), where(a < b, 1, 0))
                value = at_least(upper, lower) + bias
                output(value, winner, o, (top + row) // 2, left // 2, y, won)

    return pool


def _keep_all(layer: Convolution, output: Any) -> Any:
    @inlined
    def keep_all(
        first: Any, second: Any, bias: float, o: int, top: int, left: int, y: Any, won: Any
    ) -> None:
        for row in range(min(layer.strip, layer.target.height - top)):
            for column in range(min(2, layer.target.width - left)):
                value = (second if column else first)[row] + bias
                output(value, splat(0), o, top + row, left + column, y, won)

    return keep_all
