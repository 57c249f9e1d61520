"""The table of built-in models. To add a model, add one entry to ``MODELS``.

Reading a config needs the table and must not load PyTorch, so an entry names its network by import
path.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

MOST_FEATURE_BYTES = 2**30
"""A frozen backbone's features on the training or the test set are kept only up to this size."""

Shape = tuple[int, ...]


class ModelSize(NamedTuple):
    """How many numbers a model holds, which decides the memory and the disk space that it needs."""

    weights: int
    """Those that each client and coalition has a copy of."""
    frozen: int
    """Those that training never changes, which all share."""
    activations: int
    """Roughly how many a training step holds for each example."""


@dataclass(frozen=True)
class BuiltinModel:
    """Everything that fedsweep knows about one built-in model."""

    network: str
    """The import path of its ``Network`` class, which is called with ``(shape, classes)``.

    A model that ``takes_norm`` names a function that builds an ``nn.Module`` instead."""
    description: str
    """How a sentence names the model."""
    size: Callable[[Shape, int], ModelSize]
    """Estimates its size for a shape of example and a number of classes, without building it."""
    takes_norm: bool = False
    """Whether ``training.norm`` chooses its normalisation layers."""
    default_norm: str | None = None
    needs_images: bool = False
    """Whether its examples must have the shape (channels, height, width)."""
    smallest_side: int = 1
    """The least height and width of those images."""
    small: bool = False
    """Whether it trains on a CPU in less time than a GPU's worker takes to start.

    ``value --method retrain`` keeps such a model on the CPU, trains it at a higher rate, and
    searches for its weight decay.
    """
    is_default_for: Callable[[tuple[int, ...]], bool] = lambda shape: False
    """Whether ``model: auto`` may choose it for examples of a shape. The first such entry wins."""


def _lenet_size(shape: Shape, classes: int) -> ModelSize:
    """Return LeNet's size, for images that it pads to at least 32×32."""
    height, width = (max(8, math.ceil(side / 4)) for side in shape[1:])
    weights = 150 * shape[0] + 1920 * (height - 3) * (width - 3) + 85 * classes + 12_706
    return ModelSize(weights, 0, 16 * height * width * (10 * shape[0] + 32))


def _mlp_size(shape: Shape, classes: int) -> ModelSize:
    """Return the size of the network with one hidden layer of 64 units."""
    features = math.prod(shape)
    return ModelSize(64 * (features + 1) + 65 * classes, 0, 4 * features + 1024)


def _cnn_size(shape: Shape, classes: int) -> ModelSize:
    """Return the size of the FedAvg paper's network."""
    channels, height, width = shape
    weights = 800 * channels + 32_768 * (height // 4) * (width // 4) + 513 * classes + 51_808
    return ModelSize(weights, 0, 250 * height * width)


def _resnet(name: str, stem: int, body: int, last_width: int, per_pixel: int) -> BuiltinModel:
    """Return the entry of a ResNet.

    It has ``stem`` weights for each channel of an image, ``body`` in its blocks, and ``last_width``
    features for its last layer. A training step holds ``per_pixel`` numbers for each pixel.
    """

    def size(shape: Shape, classes: int) -> ModelSize:
        weights = stem * shape[0] + body + (last_width + 1) * classes
        return ModelSize(weights, 0, per_pixel * shape[1] * shape[2])

    return BuiltinModel(
        network=f"fedsweep.training.image_models:{name}",
        description=name.replace("resnet", "ResNet-"),
        size=size,
        takes_norm=True,
        default_norm="batch",
        needs_images=True,
    )


MODELS: dict[str, BuiltinModel] = {
    "lenet": BuiltinModel(
        network="fedsweep.training.models:LeNet",
        description="LeNet",
        size=_lenet_size,
        needs_images=True,
        is_default_for=lambda shape: len(shape) >= 3 and min(shape[1:]) >= 16,
    ),
    "mlp": BuiltinModel(
        network="fedsweep.training.models:MLP",
        description="a neural network with one hidden layer",
        size=_mlp_size,
        small=True,
        is_default_for=lambda shape: True,
    ),
    "cnn": BuiltinModel(
        network="fedsweep.training.image_models:cnn",
        description="the convolutional network of the FedAvg paper",
        size=_cnn_size,
        takes_norm=True,
        needs_images=True,
        smallest_side=4,
    ),
    "resnet8": _resnet("resnet8", stem=144, body=77_641, last_width=64, per_pixel=400),
    "resnet20": _resnet("resnet20", stem=144, body=272_981, last_width=64, per_pixel=900),
    "resnet18": _resnet("resnet18", stem=3136, body=11_176_724, last_width=512, per_pixel=250),
}
"""The built-in models by their names in lower case, in the order in which messages list them."""
