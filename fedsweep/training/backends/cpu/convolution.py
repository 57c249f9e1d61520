"""The forward pass of a convolution with its ReLU and max-pooling, for a block of 16 examples.

Down the image it uses Winograd's F(m, h) (Lavin and Gray, 2016), for a filter of height h. It takes
h + m − 1 linear combinations of the input's rows, called *mixtures* here, and convolves each with
one mixture of the filter's rows. The results combine into a *strip* of m output rows. For h = 5 and
m = 4, that takes 8 products in place of 20.

In training the pass also records each output's *winner*, which the backward pass needs. That is the
pixel of its 2×2 pool that was largest, from 0 to 3, or ``DEAD``. Activations are in lanes.
"""

from typing import Annotated, Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from fedsweep.training.backends.cpu.compiler import Bytes, Floats, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES, Convolution, round_up
from fedsweep.training.backends.cpu.matrices import matrix_product
from fedsweep.training.backends.cpu.vectors import (
    at_least,
    constant_matrix,
    grid,
    load_tile,
    splat,
    store,
    store_tile,
    transform,
    where,
)

DEAD = -1
"""The winner that is recorded for an output that ReLU set to zero, and so has no gradient."""


def _mixture_count(layer: Convolution) -> int:
    """Return how many linear combinations of input rows Winograd's convolution needs.

    That is h + m − 1, for a filter of height h and m output rows computed at a time.
    """
    return layer.height + layer.strip - 1


def winograd_matrices(layer: Convolution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Winograd's transforms of the input's rows, of the filter's rows and of the products.

    For a filter of height h, a strip of m output rows and n = h + m − 1, their shapes are (n, n),
    (n, h) and (m, n). They evaluate polynomials at a few points and at infinity, and interpolate
    the product.
    """
    points = np.array([0, 1, -1, 2, -2, 0.5, -0.5][: _mixture_count(layer) - 1])

    def evaluation_matrix(coefficients: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at each point, and then at infinity."""
        at_points = np.vander(points, coefficients, increasing=True)
        return np.vstack([at_points, np.eye(coefficients)[-1]])

    # Each of these polynomials is zero at every point but one.
    basis = [polyfromroots(np.delete(points, i)) for i in range(len(points))]
    padded_basis = [np.append(polynomial, 0) for polynomial in basis]
    input_transform = np.array([*padded_basis, polyfromroots(points)])
    scales = [polyval(point, polynomial) for point, polynomial in zip(points, basis, strict=True)]
    filter_transform = evaluation_matrix(layer.height) / np.array([*scales, 1])[:, None]
    return input_transform, filter_transform, evaluation_matrix(layer.strip).T


def _pairing_matrix(mixtures: int) -> np.ndarray:
    """Return the matrix that replaces rows 1 and 2, 3 and 4, ... by their sum and difference.

    Each pair belongs to opposite points of Winograd's method, such as 1 and −1. Factoring this
    matrix out of the input and output transforms halves their work.
    """
    pairing = np.eye(mixtures)
    for first in range(1, mixtures - 2, 2):
        pairing[first : first + 2, first : first + 2] = [[1, 1], [1, -1]]
    return pairing


def _paired_transforms(layer: Convolution) -> tuple[Any, Any, Any]:
    """Return Winograd's input and output transforms, factored into (mix, pair_up, unmix).

    These are constant matrices for a kernel. The input transform is ``pair_up @ mix``, and the
    output transform is ``unmix @ pair_up``.
    """
    input_transform, _, output_transform = winograd_matrices(layer)
    pairing = _pairing_matrix(_mixture_count(layer))
    inverse = np.linalg.inv(pairing)
    return (
        constant_matrix(inverse @ input_transform),
        constant_matrix(pairing),
        constant_matrix(output_transform @ inverse),
    )


def mixed_filters_size(layer: Convolution) -> int:
    """Return the number of floats in the layer's filters after Winograd's transform."""
    return _mixture_count(layer) * layer.rows * layer.width * layer.source.channels


def scratch_size(layer: Convolution) -> int:
    """Return how many floats of scratch memory a convolution's forward kernel needs.

    They hold the Winograd-transformed input for the few output rows that are computed at a time,
    and four columns of its products with the filters.
    """
    columns = layer.source.row_stride // layer.source.column_stride
    return _mixture_count(layer) * (columns * layer.source.channels + 4 * layer.rows) * LANES


def winners_size(layer: Convolution) -> int:
    """Return the bytes needed to record which pixel won each pool, for a block of 16 examples."""
    return layer.rows * layer.target.height * layer.target.width * LANES


@kernel
def mix_filters(layer: Convolution) -> Any:
    """Return a kernel that applies Winograd's transform to a convolution's filters.

    The kernel must run before the forward pass whenever the weights have changed.
    """
    source = layer.source
    depth = layer.width * source.channels
    _, filter_transform, _ = winograd_matrices(layer)
    mixing = constant_matrix(filter_transform)
    line_grid = grid(layer.height, layer.line_size, width=1)
    mixture_grid = grid(_mixture_count(layer), layer.rows * depth, width=1)

    def run(
        weights: Annotated[Floats, layer.size], mixed: Annotated[Floats, mixed_filters_size(layer)]
    ) -> None:
        """Fill ``mixed``, whose shape is (mixtures, outputs, filter width, input channels)."""
        for o in range(layer.rows):
            for x in range(layer.width):
                for c in range(source.channels):
                    offset = o * layer.height * layer.line_size + x * source.column_stride + c
                    tile = transform(mixing, load_tile(weights + offset, line_grid))
                    store_tile(mixed + o * depth + x * source.channels + c, mixture_grid, tile)

    return run


@kernel
def forward(layer: Convolution, training: bool) -> Any:
    """Return a kernel that computes a convolution's output, with its bias, pooling and ReLU.

    With ``training``, the kernel also records which pixel won each pool, for the backward pass.
    """
    source = layer.source
    target = layer.target
    mixtures = _mixture_count(layer)
    # These are the sides of the output before pooling. Both are even.
    height = 2 * target.height if layer.pool else round_up(target.height, 2)
    width = 2 * target.width if layer.pool else round_up(target.width, 2)
    span = 4 if width % 4 == 0 else 2  # How many output columns are computed at a time.
    depth = layer.width * source.channels
    # The floats in one pixel of the input, in one mixture of its rows, and in that one's products.
    pixel_size = source.channels * LANES
    mixture_size = (width + layer.width - 1) * pixel_size
    product_size = layer.rows * span * LANES
    mix, pair_up, unmix = _paired_transforms(layer)
    row_grid = grid(mixtures, source.row_stride * LANES)
    mixture_grid = grid(mixtures, mixture_size)
    product_grid = grid(mixtures, product_size)
    multiply = matrix_product(
        shape=(layer.rows, depth, span),
        a_strides=(depth, 1),
        b_strides=(LANES, pixel_size),
        c_row_stride=span * LANES,
    )
    make_finisher = _pooling_finisher if layer.pool else _plain_finisher
    finish = make_finisher(layer, _output_writer(layer, training))

    def run(
        weights: Annotated[Floats, layer.size],
        mixed: Annotated[Floats, mixed_filters_size(layer)],
        x: Annotated[Floats, source.size * LANES],
        y: Annotated[Floats, target.size * LANES],
        winners: Annotated[Bytes, winners_size(layer)],
        scratch: Annotated[Floats, scratch_size(layer)],
    ) -> None:
        """Fill ``y`` with the output for the input ``x``. ``mixed`` comes from ``mix_filters``."""
        products = scratch + mixtures * mixture_size
        for top in range(0, height, layer.strip):
            ready = 0  # The input's columns before this one are already mixed.
            for left in range(0, width, span):
                # Mix the input's rows, in the further columns that these outputs need.
                for column in range(ready, left + span + layer.width - 1):
                    for c in range(source.channels):
                        at = (top * source.row_stride + column * source.column_stride + c) * LANES
                        tile = transform(pair_up, transform(mix, load_tile(x + at, row_grid)))
                        store_tile(scratch + column * pixel_size + c * LANES, mixture_grid, tile)
                ready = left + span + layer.width - 1
                # Convolve each mixture of the input with the same mixture of the filters.
                for m in range(mixtures):
                    inputs = scratch + m * mixture_size + left * pixel_size
                    multiply(mixed + m * layer.rows * depth, inputs, products + m * product_size)
                # Turn the products into the strip's output rows, two columns at a time.
                for o in range(target.channels):
                    for pair in range(0, span, 2):
                        sums = products + (o * span + pair) * LANES
                        first = transform(unmix, transform(pair_up, load_tile(sums, product_grid)))
                        second = transform(
                            unmix, transform(pair_up, load_tile(sums + LANES, product_grid))
                        )
                        bias = weights[layer.bias_offset + o]
                        finish(first, second, bias, o, top, left + pair, y, winners)

    return run


def _output_writer(layer: Convolution, training: bool) -> Any:
    """Return an inlined function that applies any ReLU to one output and stores the result.

    A convolution's forward kernel calls it. With ``training``, it also stores which pixel of the
    max-pool was the largest, or that ReLU zeroed the output.
    """
    target = layer.target

    @inlined
    def write_output(
        value: Any, winner: Any, o: int, row: int, column: int, y: Any, winners: Any
    ) -> None:
        """Store channel ``o`` of the output pixel (row, column) and, in training, its winner."""
        if layer.relu:
            value, winner = at_least(value, 0.0), where(value > 0.0, winner, DEAD)
        store(
            y
            + (target.origin + row * target.row_stride + column * target.column_stride + o) * LANES,
            value,
        )
        if training:
            store(winners + ((o * target.height + row) * target.width + column) * LANES, winner)

    return write_output


def _pooling_finisher(layer: Convolution, write_output: Any) -> Any:
    """Return an inlined function that max-pools part of a convolution's result and stores it.

    The part is two adjacent columns of the few rows that are computed at a time. The bias is added,
    and each pooled value is passed to ``write_output``, which applies any ReLU and stores it.
    """

    @inlined
    def pool_and_write(
        first: Any, second: Any, bias: float, o: int, top: int, left: int, y: Any, winners: Any
    ) -> None:
        """Pool the columns ``first`` and ``second`` of channel ``o``, starting at (top, left)."""
        for row in range(0, layer.strip, 2):
            if top + row < 2 * layer.target.height:
                a, b, c, d = first[row], second[row], first[row + 1], second[row + 1]
                upper, lower = at_least(a, b), at_least(c, d)
                # The first of equal pixels wins, as in PyTorch.
                winner = where(upper < lower, where(c < d, 3, 2), where(a < b, 1, 0))
                value = at_least(upper, lower) + bias
                write_output(value, winner, o, (top + row) // 2, left // 2, y, winners)

    return pool_and_write


def _plain_finisher(layer: Convolution, write_output: Any) -> Any:
    """Return an inlined function that stores part of a convolution's result, without pooling.

    The part is two adjacent columns of the few rows that are computed at a time. The bias is added,
    and each value is passed to ``write_output``, which applies any ReLU and stores it.
    """

    @inlined
    def write_all(
        first: Any, second: Any, bias: float, o: int, top: int, left: int, y: Any, winners: Any
    ) -> None:
        """Write the columns ``first`` and ``second`` of channel ``o``, starting at (top, left)."""
        for row in range(min(layer.strip, layer.target.height - top)):
            for column in range(min(2, layer.target.width - left)):
                value = (second if column else first)[row] + bias
                write_output(value, splat(0), o, top + row, left + column, y, winners)

    return write_all
