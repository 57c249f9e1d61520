"""The kernels of a dense layer and its ReLU, for a block of 16 examples.

``x`` is the layer's input and ``y`` its output, and ``dx`` and ``dy`` are the loss's gradients with
respect to them. Unless a kernel says otherwise they are in lanes, with shape (numbers, 16).
"""

from typing import Annotated, Any

from fedsweep.training.backends.cpu.compiler import Floats, kernel
from fedsweep.training.backends.cpu.layout import LANES, Dense
from fedsweep.training.backends.cpu.matrices import matrix_product
from fedsweep.training.backends.cpu.vectors import at_least, load, store, sum_lanes, where


def _used_input_size(layer: Dense) -> int:
    """Return how many floats of a dense layer's input buffer precede its final padding."""
    return int(layer.source.offsets().max()) + 1


@kernel
def forward(layer: Dense) -> Any:
    """Return a kernel that computes a dense layer's output, with its bias and any ReLU."""
    size = layer.source.size
    multiply = matrix_product(
        shape=(layer.rows, _used_input_size(layer), 1),
        a_strides=(size, 1),
        b_strides=(LANES, 0),
        c_row_stride=LANES,
    )

    def run(
        weights: Annotated[Floats, layer.size],
        x: Annotated[Floats, size * LANES],
        y: Annotated[Floats, layer.rows * LANES],
    ) -> None:
        """Fill ``y`` with the layer's output for the input ``x``."""
        multiply(weights, x, y)
        for o in range(layer.target.channels):
            value = load(y + o * LANES) + weights[layer.bias_offset + o]
            store(y + o * LANES, at_least(value, 0.0) if layer.relu else value)

    return run


@kernel
def weight_gradient(layer: Dense) -> Any:
    """Return a kernel that adds a block of examples to the gradient of a dense layer's weights."""
    size = layer.source.size
    multiply = matrix_product(
        shape=(layer.rows, LANES, size // LANES),
        a_strides=(LANES, 1),
        b_strides=(size, LANES),
        c_row_stride=size,
        add=True,
    )

    def run(
        x: Annotated[Floats, LANES * size],
        y: Annotated[Floats, layer.rows * LANES],
        dy: Annotated[Floats, layer.rows * LANES],
        gradient: Annotated[Floats, layer.size],
    ) -> None:
        """Take ``dy`` back through any ReLU, in place, and then add to ``gradient``.

        Here ``x`` is in rows, with shape (16, numbers).
        """
        for o in range(layer.target.channels):
            output_gradient = load(dy + o * LANES)
            if layer.relu:
                output_gradient = where(load(y + o * LANES) == 0.0, 0.0, output_gradient)
                store(dy + o * LANES, output_gradient)
            if layer.bias:
                gradient[layer.bias_offset + o] += sum_lanes(output_gradient)
        multiply(dy, x, gradient)

    return run


@kernel
def input_gradient(layer: Dense) -> Any:
    """Return a kernel that computes the loss's gradient with respect to a dense layer's input."""
    size = layer.source.size
    outputs = layer.target.channels
    multiply = matrix_product(
        shape=(size, outputs, 1), a_strides=(1, size), b_strides=(LANES, 0), c_row_stride=LANES
    )

    def run(
        weights: Annotated[Floats, layer.size],
        dy: Annotated[Floats, outputs * LANES],
        dx: Annotated[Floats, size * LANES],
    ) -> None:
        """Fill ``dx`` from ``dy``, which ``weight_gradient`` has taken back through any ReLU."""
        multiply(weights, dy, dx)

    return run
