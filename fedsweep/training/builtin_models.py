"""The table of built-in models. To add a model, add one entry to ``MODELS``.

Reading a config needs the table and must not load PyTorch, so an entry names its network by import
path.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltinModel:
    """Everything that fedsweep knows about one built-in model."""

    network: str
    """The import path of its ``Network`` class, which is called with ``(shape, classes)``."""
    description: str
    """How a sentence names the model."""
    needs_images: bool = False
    """Whether its examples must have the shape (channels, height, width)."""
    small: bool = False
    """Whether it trains on a CPU in less time than a GPU's worker takes to start.

    ``value --method retrain`` keeps such a model on the CPU, trains it at a higher rate, and
    searches for its weight decay.
    """
    is_default_for: Callable[[tuple[int, ...]], bool] = lambda shape: False
    """Whether ``model: auto`` may choose it for examples of a shape. The first such entry wins."""


MODELS: dict[str, BuiltinModel] = {
    "lenet": BuiltinModel(
        network="fedsweep.training.models:LeNet",
        description="LeNet",
        needs_images=True,
        is_default_for=lambda shape: len(shape) >= 3 and min(shape[1:]) >= 16,
    ),
    "mlp": BuiltinModel(
        network="fedsweep.training.models:MLP",
        description="a neural network with one hidden layer",
        small=True,
        is_default_for=lambda shape: True,
    ),
}
"""The built-in models by their names in lower case, in the order in which messages list them."""
