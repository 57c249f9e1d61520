"""The backward pass of a convolution with its ReLU and max-pooling.

Only an output that won its pool and passed ReLU has a gradient, and about one in eight does. The
pass lists those *live* outputs, and each of them then touches one patch of the input. It takes one
example at a time, so activations and their gradients are in rows, with shape (16, numbers).
"""

from functools import reduce
from itertools import product
from typing import Annotated, Any

import numpy as np

from fedsweep.training.backends.cpu.compiler import Bytes, Floats, Ints, call_both, inlined, kernel
from fedsweep.training.backends.cpu.convolution import DEAD, winners_size
from fedsweep.training.backends.cpu.layout import LANES, NARROW_LANES, Convolution, ceil_divide
from fedsweep.training.backends.cpu.vectors import (
    add_products,
    add_scaled_tile,
    grid,
    grid_at,
    load_tile,
    room,
    store_tile,
)


def live_list_size(layer: Convolution) -> int:
    """Return the number of pixels in one channel of a convolution's output, plus one.

    That is the length of the buffers in which the backward pass lists the outputs that have a
    gradient. The spare entry lets it write without a branch.
    """
    return layer.target.height * layer.target.width + 1


@kernel
def backward(layer: Convolution, is_first_layer: bool) -> Any:
    """Return a kernel that backpropagates a block of 16 examples through a convolution.

    The kernel adds to the gradient of the weights. It also computes the gradient of the layer's
    input, unless this is the model's first layer.
    """
    source = layer.source
    target = layer.target
    pixels = target.height * target.width
    # A filter is held in registers, in several pieces if it is too large for them.
    vector_positions = list(product(range(layer.height), range(0, layer.line_size, NARROW_LANES)))
    piece_count = ceil_divide(len(vector_positions), room(NARROW_LANES) - 2)
    pieces = np.array_split(vector_positions, piece_count)
    list_live = _live_output_lister(layer)
    backpropagate = reduce(
        call_both, [_piece_backpropagator(layer, piece, is_first_layer) for piece in pieces]
    )

    def run(
        count: Annotated[Ints, 1],
        weights: Annotated[Floats, layer.size],
        x: Annotated[Floats, LANES * source.size],
        winners: Annotated[Bytes, winners_size(layer)],
        dy: Annotated[Floats, LANES * target.size],
        gradient: Annotated[Floats, layer.size],
        dx: Annotated[Floats, 0 if is_first_layer else LANES * source.size],
        values: Annotated[Floats, live_list_size(layer)],
        offsets: Annotated[Ints, live_list_size(layer)],
    ) -> None:
        """Add to ``gradient`` and fill ``dx``, from the input ``x`` and the output's gradient.

        ``count`` is the number of real examples. ``values`` and ``offsets`` are scratch space.
        """
        for n in range(count[0]):
            image = n * source.size
            for i in range(0 if is_first_layer else source.size):
                dx[image + i] = 0
            for o in range(target.channels):
                channel_winners, start = (
                    winners + o * pixels * LANES + n,
                    o * layer.height * layer.line_size,  # Where this channel's filter starts.
                )
                live = list_live(
                    dy + n * target.size + target.origin + o, channel_winners, values, offsets
                )
                live_list = live, values, offsets
                bias_gradient = backpropagate(
                    live_list, (weights + start, gradient + start), (x + image, dx + image)
                )
                if layer.bias:
                    gradient[layer.bias_offset + o] += bias_gradient

    return run


def _live_output_lister(layer: Convolution) -> Any:
    """Return an inlined function that lists a convolution's outputs that have a gradient.

    Those are the outputs that ReLU did not set to zero. The function is called as ``list_live(dy,
    winners, values, offsets)`` on one channel of one example. It reads the output's gradient ``dy``
    and the max-pool's choices ``winners``. It writes each such output's gradient to ``values`` and
    the position of its input patch to ``offsets``, and returns their count.
    """
    source = layer.source
    target = layer.target
    stride = 2 if layer.pool else 1
    # How far each of a pool's four pixels lies from its top left one.
    winner_offsets = np.array(
        [0, source.column_stride, source.row_stride, source.row_stride + source.column_stride],
        np.int32,
    )

    @inlined
    def list_live(dy: Any, winners: Any, values: Any, offsets: Any) -> int:
        """Write each live output's gradient and the offset of its input patch; return how many."""
        live = 0
        for row in range(target.height):
            for column in range(target.width):
                winner = winners[(row * target.width + column) * LANES]
                corner = stride * (row * source.row_stride + column * source.column_stride)
                # To avoid a branch, a dead output is written too, and the next one overwrites it.
                values[live] = dy[row * target.row_stride + column * target.column_stride]
                offsets[live] = corner + winner_offsets[winner & 3]
                live += winner != DEAD
        return live

    return list_live


def _piece_backpropagator(layer: Convolution, positions: np.ndarray, is_first_layer: bool) -> Any:
    """Return an inlined function that backpropagates one example through part of a filter.

    A filter is split into parts that fit in the CPU's registers. ``positions`` has a row for each
    SIMD vector of this part: the filter's row, and the offset in that row. The function adds to the
    gradient of those weights and, unless ``is_first_layer``, to that of the input. It returns the
    gradient of the bias.
    """
    filter_grid = grid_at(positions @ (layer.line_size, 1), NARROW_LANES)
    patch_grid = grid_at(positions @ (layer.source.row_stride, 1), NARROW_LANES)
    one_number = grid(1, 0)

    @inlined
    def backpropagate(live_list: Any, filter_pointers: Any, image_pointers: Any) -> Any:
        """Add to the gradients of the piece and of the input, and return that of the bias."""
        (live, values, offsets), (weights, gradient), (x, dx) = (
            live_list,
            filter_pointers,
            image_pointers,
        )
        sums, bias_gradient = load_tile(gradient, filter_grid), np.float32(0)
        for j in range(live):
            sums = add_products(sums, values + j, one_number, load_tile(x + offsets[j], patch_grid))
            bias_gradient += values[j]
        store_tile(gradient, filter_grid, sums)
        if not is_first_layer:
            tile = load_tile(weights, filter_grid)
            for j in range(live):
                add_scaled_tile(dx + offsets[j], patch_grid, values + j, tile)
        return bias_gradient

    return backpropagate
