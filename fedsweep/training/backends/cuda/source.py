"""Generate the CUDA source for one model and dataset.

The source defines the model's sizes and the training settings as C++ constants, and then includes
``model.cu``, whose kernels are written in terms of those constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from fedsweep.data import augment
from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import ADAM_BETAS, ADAM_EPSILON
from fedsweep.training.backends.tracing import Layer, Unsupported
from fedsweep.training.network import Network

FOLDER = Path(__file__).parent
"""The folder of the .cu files."""
THREADS = 256
"""The number of threads in a block."""
BLOCKS_PER_MULTIPROCESSOR = 2
"""With two blocks, one computes while the other waits for memory or at a barrier."""

# Within these limits, an index into a model, or into the workspace of a batch of 8,192 examples,
# fits in 32 bits.
_MAX_WEIGHTS = 2**24
_MAX_WORKSPACE = 2**17


@dataclass(frozen=True)
class KernelSource:
    """The CUDA source for one model, with the sizes of the memory that its kernels need.

    Attributes:
        text: The source code.
        shared_bytes: The shared memory that each block of threads needs.
        weights: The length of a model's flat vector, padded to whole cache lines.
        workspace: How many floats of global memory a block needs for each example of a batch.
    """

    text: str
    shared_bytes: int
    weights: int
    workspace: int


class _Workspace:
    """Lays out the arrays that a block of threads keeps in global memory for each example."""

    def __init__(self) -> None:
        """Start an empty layout of the CUDA kernels' scratch memory, with a size of 0 floats."""
        self.size = 0

    def reserve(self, floats: int) -> int:
        """Add an array of so many floats to the layout of the CUDA kernels' scratch memory.

        Return the array's offset in floats from the start. No memory is allocated.
        """
        offset = self.size
        self.size += 4 * math.ceil(floats / 4)  # Every array is aligned for vectors of four.
        return offset


def generate_source(
    network: Network, layers: Sequence[Layer], data: ResidentData, multiprocessor_shared: int
) -> KernelSource:
    """Return the CUDA source that trains and scores this network on this dataset.

    ``multiprocessor_shared`` is the bytes of shared memory in each of the GPU's multiprocessors.

    Raises:
        Unsupported: If the model is too large for the kernels' 32-bit indices.
    """
    workspace = _Workspace()
    structs = _layer_structs(network, layers, workspace)
    inputs_offset = workspace.reserve(math.prod(network.shape))
    column_sums_offset = workspace.reserve(network.shape[-1] if data.augment else 0)
    if network.size > _MAX_WEIGHTS or workspace.size > _MAX_WORKSPACE:
        raise Unsupported("it is too large for one block of threads")

    # The driver keeps a kilobyte of shared memory for each block.
    shared_bytes = multiprocessor_shared // BLOCKS_PER_MULTIPROCESSOR - 1024
    padded_weights = 32 * math.ceil(network.size / 32)
    sizes: dict[str, float] = {
        "THREADS": THREADS,
        "BLOCKS_PER_MULTIPROCESSOR": BLOCKS_PER_MULTIPROCESSOR,
        "SHARED_BYTES": shared_bytes,
        "LAYERS": len(layers),
        "WEIGHTS": padded_weights,
        "INPUTS_AT": inputs_offset,
        "COLUMN_SUMS_AT": column_sums_offset,
        "WORKSPACE": workspace.size,
    }
    number_type = "unsigned char" if data.dataset.x_train.dtype == np.uint8 else "float"
    parts = [
        f"using Number = {number_type};",
        _declare_constants(sizes | _training_constants(data)),
        *structs,
        '#include "model.cu"\n',
    ]
    return KernelSource("\n".join(parts), shared_bytes, padded_weights, workspace.size)


def _layer_structs(network: Network, layers: Sequence[Layer], workspace: _Workspace) -> list[str]:
    """Return C++ source for a struct ``Layer<N>`` of each layer's sizes and memory offsets.

    Room for each layer's outputs, gradients and pooling choices is reserved in ``workspace``, which
    lays out the kernels' scratch memory for one example.
    """
    parameter_offsets = dict(zip(network.names, accumulate([0, *network.lengths]), strict=False))
    structs = ["template <int N> struct Layer;"]
    input_shape = network.shape
    for number, layer in enumerate(layers):
        output_size = math.prod(layer.shape)
        members = _layer_geometry(input_shape, layer) | {
            "WEIGHTS_AT": parameter_offsets[layer.weight],
            "BIASES_AT": parameter_offsets[layer.bias or layer.weight],
            "OUTPUTS_AT": workspace.reserve(output_size),
            "GRADIENTS_AT": workspace.reserve(output_size),
            # A convolution keeps one byte for each output: which pixel won its pool.
            "WINNERS_AT": workspace.reserve(math.ceil(output_size / 4) if layer.kernel else 0),
        }
        structs.append(f"template <> struct Layer<{number}> {{\n{_declare_constants(members)}}};")
        input_shape = layer.shape
    return structs


def _layer_geometry(input_shape: tuple[int, ...], layer: Layer) -> dict[str, float]:
    """Return a layer's sizes and options, as constants for the CUDA source, by name.

    ``input_shape`` is that of one example's input to the layer. The keys include sizes such as
    ``INPUTS``, ``OUT_HEIGHT`` and ``KERNEL_WIDTH``, and flags such as ``BIAS``, ``POOL`` and
    ``RELU``.
    """
    # A flat input or output counts as channels of one pixel.
    inputs, height, width = (*input_shape, 1, 1)[:3]
    outputs, out_height, out_width = (*layer.shape, 1, 1)[:3]
    kernel_height, kernel_width = layer.kernel or (1, 1)
    return {
        "INPUTS": inputs,
        "HEIGHT": height,
        "WIDTH": width,
        "OUTPUTS": outputs,
        "OUT_HEIGHT": out_height,
        "OUT_WIDTH": out_width,
        "INPUT_SIZE": math.prod(input_shape),
        "OUTPUT_SIZE": math.prod(layer.shape),
        "KERNEL_HEIGHT": kernel_height,
        "KERNEL_WIDTH": kernel_width,
        "TAPS": kernel_height * kernel_width,
        "PADDED": any(layer.padding),
        "LEFT": layer.padding[0],
        "TOP": layer.padding[2],
        "CONVOLUTION": bool(layer.kernel),
        "BIAS": bool(layer.bias),
        "POOL": layer.pool,
        "RELU": layer.relu,
    }


def _training_constants(data: ResidentData) -> dict[str, float]:
    """Return the constants of the loss, the augmentation and Adam, by their names in C++.

    Examples are ``REGRESSION``, ``CROP_PADDING`` and ``ADAM_EPSILON``. ``data`` says whether the
    task is regression, whether to augment, and how to scale the inputs.
    """
    grey_red, grey_green, grey_blue = augment.GREY
    beta_1, beta_2 = ADAM_BETAS
    return {
        "REGRESSION": data.dataset.regression,
        "SCALE": data.scale,
        "AUGMENT": data.augment,
        "CROP_PADDING": augment.CROP_PADDING,
        "DRAWS": augment.DRAWS,
        "HUE": augment.HUE,
        "JITTER": augment.JITTER,
        "GREY_RED": grey_red,
        "GREY_GREEN": grey_green,
        "GREY_BLUE": grey_blue,
        "ADAM_EPSILON": ADAM_EPSILON,
        "ONE_LESS_BETA_1": 1 - beta_1,
        "LOG_BETA_1": math.log(beta_1),
        "ONE_LESS_BETA_2": 1 - beta_2,
        "LOG_BETA_2": math.log(beta_2),
    }


def _declare_constants(values: dict[str, float]) -> str:
    """Return a line of C++ for each value, which declares it as a ``static constexpr``."""
    # Python's bool, int and float have the same names in C++.
    return "".join(
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};\n"
        for name, value in values.items()
    )
