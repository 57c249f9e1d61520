"""A traced model and its dataset as the CUDA source that ``model.cu`` is compiled for."""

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
THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 2
"""One block computes while the other waits for memory or at a barrier."""

_MOST_WEIGHTS, _MOST_WORKSPACE = 2**24, 2**17
"""With these, an index into a model or into the workspace of a batch of 8,192 fits in 32 bits."""


@dataclass(frozen=True)
class KernelSource:
    """``weights`` is a model's length, padded to whole cache lines.

    ``workspace`` is how many floats of global memory a block needs for each example.
    """

    text: str
    shared_bytes: int
    weights: int
    workspace: int


def describe(
    network: Network, layers: Sequence[Layer], data: ResidentData, multiprocessor_shared: int
) -> KernelSource:
    """The source for a card whose multiprocessors each have so many bytes of shared memory."""
    weights_at = dict(zip(network.names, accumulate([0, *network.lengths]), strict=False))
    shape, workspace = network.shape, 0

    def reserve(floats: int) -> int:
        nonlocal workspace
        workspace += floats
        return workspace - floats

    structs = ["template <int N> struct Layer;"]
    for number, layer in enumerate(layers):
        size = math.prod(layer.shape)
        members = _geometry(shape, layer) | {
            "WEIGHTS_AT": weights_at[layer.weight],
            "BIASES_AT": weights_at[layer.bias or layer.weight],
            "OUTPUTS_AT": reserve(size),
            "GRADIENTS_AT": reserve(size),
            "WINNERS_AT": reserve(math.ceil(size / 4) if layer.kernel else 0),
        }
        structs.append(f"template <> struct Layer<{number}> {{\n{_constants(members)}}};")
        shape = layer.shape

    # The driver keeps a kilobyte of shared memory for each block.
    shared_bytes = multiprocessor_shared // BLOCKS_PER_MULTIPROCESSOR - 1024
    weights = 32 * math.ceil(network.size / 32)
    constants = {
        "THREADS": THREADS,
        "BLOCKS_PER_MULTIPROCESSOR": BLOCKS_PER_MULTIPROCESSOR,
        "SHARED_BYTES": shared_bytes,
        "LAYERS": len(layers),
        "WEIGHTS": weights,
        "INPUTS_AT": reserve(0 if layers[0].kernel else math.prod(network.shape)),
        "COLUMN_SUMS_AT": reserve(network.shape[-1] if data.augment else 0),
        "WORKSPACE": workspace,
        "REGRESSION": data.dataset.regression,
        "SCALE": data.scale,
        "AUGMENT": data.augment,
        **{name: getattr(augment, name) for name in ("CROP_PADDING", "DRAWS", "HUE", "JITTER")},
        **dict(zip(("GREY_RED", "GREY_GREEN", "GREY_BLUE"), augment.GREY, strict=True)),
        "ADAM_EPSILON": ADAM_EPSILON,
    }
    for number, beta in enumerate(ADAM_BETAS, 1):
        constants |= {f"ONE_LESS_BETA_{number}": 1 - beta, f"LOG_BETA_{number}": math.log(beta)}
    if network.size > _MOST_WEIGHTS or workspace > _MOST_WORKSPACE:
        raise Unsupported("it is too large for one block of threads")
    number_type = "unsigned char" if data.dataset.x_train.dtype == np.uint8 else "float"
    parts = [f"using Number = {number_type};", _constants(constants), *structs]
    return KernelSource(
        "\n".join([*parts, '#include "model.cu"\n']), shared_bytes, weights, workspace
    )


def _geometry(source: tuple[int, ...], layer: Layer) -> dict[str, float]:
    """The sizes of a layer whose input has this shape."""
    inputs, height, width = (*source, 1, 1)[:3]
    outputs, out_height, out_width = (*layer.shape, 1, 1)[:3]
    kernel_height, kernel_width = layer.kernel or (1, 1)
    return {
        **{"INPUTS": inputs, "HEIGHT": height, "WIDTH": width},
        **{"OUTPUTS": outputs, "OUT_HEIGHT": out_height, "OUT_WIDTH": out_width},
        **{"INPUT_SIZE": math.prod(source), "OUTPUT_SIZE": math.prod(layer.shape)},
        **{"KERNEL_HEIGHT": kernel_height, "KERNEL_WIDTH": kernel_width},
        "TAPS": kernel_height * kernel_width,
        **{"PADDED": any(layer.padding), "LEFT": layer.padding[0], "TOP": layer.padding[2]},
        **{"CONVOLUTION": bool(layer.kernel), "BIAS": bool(layer.bias)},
        **{"POOL": layer.pool, "RELU": layer.relu},
    }


def _constants(values: dict[str, float]) -> str:
    """Python's ``bool``, ``int`` and ``float`` have the same names in C++."""
    return "".join(
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};\n"
        for name, value in values.items()
    )
