"""Implements the built-in networks: LeNet, and an MLP for tiny images and tables."""

import math
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsweep.training.builtin_models import MODELS
from fedsweep.training.convolution import convolve_pool, convolve_pool_grouped, patches
from fedsweep.training.custom import CustomNetwork, ImageNetwork
from fedsweep.training.network import Network


def _dense_layers(hidden: Tensor, weights: list[Tensor]) -> Tensor:
    """Apply a stack of models' dense layers, with ReLU between them.

    ``hidden`` is (models or 1, batch, features). ``weights`` lists weight, bias, weight, bias, and
    so on, each with the models along its first dimension.
    """
    hidden = hidden.expand(len(weights[0]), -1, -1)
    for layer in range(0, len(weights), 2):
        if layer:
            hidden = hidden.relu_()
        hidden = torch.bmm(hidden, weights[layer].mT).add_(weights[layer + 1][:, None])
    return hidden


class MLP(Network):
    """A neural network with one hidden layer of 64 units."""

    cpu_lanes = 32

    def module(self) -> nn.Module:
        """Return one freshly initialised MLP in plain PyTorch."""
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(self.shape), 64),
            nn.ReLU(),
            nn.Linear(64, self.classes),
        )

    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Run several MLPs at once, and return their logits (models, batch, classes).

        ``weights`` lists each layer's weight and bias, with the models along the first dimension.
        ``inputs`` is (models, batch, ...), or (1, batch, ...) if all share a batch.
        """
        return _dense_layers(inputs.flatten(2), weights)


class LeNet(Network):
    """LeNet: two convolutions with max-pooling, followed by three dense layers.

    Images are padded to at least 32×32, and to a multiple of four.
    """

    cpu_lanes = 2

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        """Work out the padding and the layers' sizes for images of (channels, height, width)."""
        self.height, self.width = (max(32, 4 * math.ceil(side / 4)) for side in shape[1:])
        down = self.height - shape[1]
        across = self.width - shape[2]
        self.padding = (across // 2, across - across // 2, down // 2, down - down // 2)
        self.features = 16 * (self.height // 4 - 3) * (self.width // 4 - 3)
        super().__init__(shape, classes)

    def module(self) -> nn.Module:
        """Return one freshly initialised LeNet in plain PyTorch."""
        return nn.Sequential(
            nn.ZeroPad2d(self.padding),
            nn.Conv2d(self.shape[0], 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(self.features, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, self.classes),
        )

    def prepare(self, examples: Tensor) -> Tensor:
        """Pad images with zeros, and cut them into 6×6 patches for the first convolution.

        ``examples`` is (batches, batch, channels, height, width). The patches lie 2 pixels apart,
        and the result is (batches, channels × 36, patches down, patches across, batch).
        """
        images = examples.permute(0, 2, 3, 4, 1)
        if any(self.padding):
            images = functional.pad(images, (0, 0, *self.padding))
        return patches(images.contiguous())

    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Return the logits (models, batch, classes) of several LeNets at once.

        Each tensor of ``weights`` has the models along its first dimension. ``inputs`` are the
        image patches that ``prepare`` returns.
        """
        hidden = convolve_pool(inputs, *weights[0:2])
        hidden = convolve_pool(patches(hidden), *weights[2:4])
        return _dense_layers(hidden.flatten(1, 3).mT, weights[4:])

    def shared_logits(self, stacks: list[list[Tensor]], examples: Tensor) -> Tensor:
        """Return many LeNets' logits (models, batch, classes) on one batch of images.

        Each of ``stacks`` is a group of models, as a list of weight tensors with the models along
        their first dimension. The groups' results are concatenated.
        """
        if examples.device.type != "cpu":
            return super().shared_logits(stacks, examples)
        # With no backward pass, a CPU's own grouped convolution beats the patches by a third.
        images = functional.pad(examples, self.padding)
        images = torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
        logits = []
        for weights in stacks:
            hidden = convolve_pool_grouped(images, *weights[0:2])
            hidden = convolve_pool_grouped(hidden, *weights[2:4])
            features = hidden.reshape(len(images), -1, self.features).transpose(0, 1)
            logits.append(_dense_layers(features, weights[4:]))
        return torch.cat(logits)

    def floats_per_example(self) -> int:
        """Return roughly how many numbers a training step holds for each model and example."""
        return self.height * self.width * (10 * self.shape[0] + 32) + 4 * self.classes


def build_network(
    model: str,
    shape: tuple[int, ...],
    classes: int,
    args: dict[str, Any] | None = None,
    integers: bool = False,
) -> Network:
    """Return the network for a built-in model's name, or for a user's ``module:factory``.

    ``shape`` is that of one example. ``args`` are passed to a factory. Only a user's module gets
    its examples as integers if ``integers`` is set.
    """
    if ":" in model:
        return CustomNetwork(model, shape, classes, args, integers)
    entry = MODELS[model]
    if entry.takes_norm:
        return ImageNetwork(entry.network, shape, classes, args)
    return pkgutil.resolve_name(entry.network)(shape, classes)
