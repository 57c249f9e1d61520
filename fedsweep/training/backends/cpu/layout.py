"""Decide where a model's activations and weights lie in memory, for the CPU kernels.

The kernels take a block of 16 examples at a time, and hold an activation in one of two layouts:

- *In lanes*, there is a vector for each of the activation's numbers, with one example in each lane.
- *In rows*, one whole example comes after another. The backward pass needs this layout too.

In both, an example's numbers are ordered by image row, then by column, and then by channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.training.backends.tracing import Layer

LANES = 16
"""The number of floats in a vector, which is also the number of examples in a block."""
NARROW_LANES = 8
"""The number of floats in the shorter vectors that run along the channels of one example."""


def ceil_divide(count: int, divisor: int) -> int:
    """Return ``count / divisor``, rounded up."""
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``count``."""
    return ceil_divide(count, multiple) * multiple


class Plane(NamedTuple):
    """The memory layout of one example's activation, which is a layer's input or output.

    Channel c of pixel (y, x) is at ``origin + y * row_stride + x * column_stride + c``. ``size``
    counts all numbers including the padding, which stays zero.
    """

    channels: int
    height: int
    width: int
    origin: int
    row_stride: int
    column_stride: int
    size: int

    def offsets(self) -> np.ndarray:
        """Return where each number of one example's activation lies in its padded buffer.

        The result is a flat array of indices, listed in PyTorch's order (channel, row, column).
        """
        c, y, x = np.indices((self.channels, self.height, self.width)).reshape(3, -1)
        return self.origin + y * self.row_stride + x * self.column_stride + c


class Dense(NamedTuple):
    """The memory layout of a dense layer: a weight matrix, and then the biases.

    Attributes:
        source: The layout of the input. A row of the matrix has ``source.size`` numbers.
        target: The layout of the output.
        relu: Whether ReLU follows the layer.
        bias: Whether the biases are trained. If not, they stay zero.
        rows: The rows of the matrix: one for each output, and spare ones that stay zero.
        bias_offset: Where the biases start.
        size: The number of floats in all, including padding.
    """

    source: Plane
    target: Plane
    relu: bool
    bias: bool
    rows: int
    bias_offset: int
    size: int

    def weight_offsets(self) -> np.ndarray:
        """Return where each weight of a dense layer lies in the layer's padded weight buffer.

        The result is an array of indices with the shape of PyTorch's weight, (outputs, inputs).
        """
        return np.arange(self.target.channels)[:, None] * self.source.size + self.source.offsets()


class Convolution(NamedTuple):
    """The memory layout of a convolution: a filter for each output channel, and then the biases.

    Attributes:
        source: The layout of the input.
        target: The layout of the output, after any pooling.
        relu: Whether ReLU follows the layer.
        bias: Whether the biases are trained. If not, they stay zero.
        rows: The number of filters: one for each output channel, and spare ones that stay zero.
        bias_offset: Where the biases start.
        size: The number of floats in all, including padding.
        height: A filter's height, which is its number of lines.
        width: A filter's width in pixels.
        line_size: The floats in one line of a filter, which is laid out like the pixels under it.
        pool: Whether 2×2 max-pooling follows the layer.
        strip: How many rows of the output the forward pass computes at a time.
    """

    source: Plane
    target: Plane
    relu: bool
    bias: bool
    rows: int
    bias_offset: int
    size: int
    height: int
    width: int
    line_size: int
    pool: bool
    strip: int

    def weight_offsets(self) -> np.ndarray:
        """Return where each weight of a convolution lies in the layer's padded weight buffer.

        The result is an array of indices with the shape of PyTorch's weight, (output channels,
        input channels, height, width).
        """
        shape = self.target.channels, self.source.channels, self.height, self.width
        o, c, y, x = np.indices(shape)
        return (o * self.height + y) * self.line_size + x * self.source.column_stride + c


def lay_out(shape: tuple[int, ...], layers: Sequence[Layer]) -> list[Dense | Convolution]:
    """Return the memory layout of each layer, for a model whose examples have this shape.

    A layout says at which offsets the CPU kernels keep the layer's input, output, weights and
    biases, which are padded to suit SIMD instructions.
    """
    layouts: list[Dense | Convolution] = []
    source = _lay_out_plane(shape, shape[0], layers[0])
    for layer, next_layer in zip(layers, [*layers[1:], None], strict=True):
        target = _lay_out_plane(layer.shape, round_up(layer.shape[0], NARROW_LANES), next_layer)
        if layer.kernel is None:
            layouts.append(_lay_out_dense(layer, source, target))
        else:
            layouts.append(_lay_out_convolution(layer, layer.kernel, source, target))
        source = target
    return layouts


def _lay_out_dense(layer: Layer, source: Plane, target: Plane) -> Dense:
    """Work out where the CPU kernels keep a dense layer's weights and biases in memory.

    ``source`` and ``target`` are the memory layouts of its input and output. The result holds them,
    with the padded number of weight rows, the biases' offset and the total size.
    """
    rows = round_up(target.channels, 4)
    bias_offset = rows * source.size
    return Dense(
        source=source,
        target=target,
        relu=layer.relu,
        bias=layer.bias is not None,
        rows=rows,
        bias_offset=bias_offset,
        size=bias_offset + round_up(rows, LANES),
    )


def _lay_out_convolution(
    layer: Layer, filter_shape: tuple[int, int], source: Plane, target: Plane
) -> Convolution:
    """Work out where the CPU kernels keep a convolution's filters and biases in memory.

    ``filter_shape`` is (height, width), and ``source`` and ``target`` are the memory layouts of the
    input and output. The result holds them, with the padded number of filters, the biases' offset,
    the total size and the number of output rows to compute at a time.
    """
    height, width = filter_shape
    rows = round_up(target.channels, 2)
    line_size = round_up(width * source.column_stride, NARROW_LANES)
    bias_offset = rows * height * line_size
    return Convolution(
        source=source,
        target=target,
        relu=layer.relu,
        bias=layer.bias is not None,
        rows=rows,
        bias_offset=bias_offset,
        size=bias_offset + round_up(rows, LANES),
        height=height,
        width=width,
        line_size=line_size,
        pool=layer.pool,
        strip=_strip_height(layer),
    )


def _strip_height(layer: Layer) -> int:
    """Return how many output rows a convolution should compute at a time: 2 or 4.

    The choice is the one for which Winograd's method takes fewer products over the whole image.
    """
    filter_height = layer.kernel[0] if layer.kernel else 1
    rows_before_pooling = 2 * layer.shape[1] if layer.pool else layer.shape[1]
    # A strip takes filter_height + strip - 1 products, and more than eight would round badly.
    strips = (2, 4) if filter_height <= 5 else (2,)
    return min(
        strips,
        key=lambda strip: ceil_divide(rows_before_pooling, strip) * (filter_height + strip - 1),
    )


def _lay_out_plane(shape: tuple[int, ...], column_stride: int, reader: Layer | None) -> Plane:
    """Return the memory layout of one example's input to a layer, which has this ``shape``.

    ``column_stride`` is the distance between neighbouring pixels. The layout is padded to cover all
    that the layer ``reader`` will touch. ``reader`` is None for the model's output.
    """
    channels, height, width = (*shape, 1, 1)[:3]  # A flat activation has channels of one pixel.
    if reader is None or reader.kernel is None:
        origin = 0
        row_stride = width * column_stride
        size = round_up(height * row_stride, LANES)
    else:
        left, right, top, bottom = reader.padding
        filter_height, filter_width = reader.kernel
        # A convolution computes a strip of rows and two columns at a time, and it reads whole
        # vectors along a line. So it may read beyond the padded image.
        output_rows = round_up(top + height + bottom - filter_height + 1, _strip_height(reader))
        output_columns = round_up(left + width + right - filter_width + 1, 2)
        row_stride = (output_columns + filter_width - 1) * column_stride
        origin = top * row_stride + left * column_stride
        size = round_up((output_rows + filter_height - 1) * row_stride + NARROW_LANES, LANES)
    return Plane(channels, height, width, origin, row_stride, column_stride, size)
