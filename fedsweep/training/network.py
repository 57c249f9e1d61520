"""Defines what a back end needs of a model: flat weights, and a forward pass for many models.

A stack is several models of one architecture, whose tensors have the models along their first
dimension.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn


class Network(ABC):
    """An architecture whose weights are one flat vector: trainable parameters, then the rest.

    The vector has ``size`` entries, of which the first ``trainable`` are trained. ``names``,
    ``shapes`` and ``lengths`` describe the tensors in it, in order.
    """

    capturable = True
    """Whether a training step is known to replay as a CUDA graph."""

    cpu_lanes = 1
    """How many models a CPU trains at once; more would leave its cache."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        """Work out the flat vector's layout, for examples of this shape and ``classes`` outputs."""
        self.shape = shape
        self.classes = classes
        with torch.random.fork_rng(devices=[]):
            state = self.tensors(self.module())
        self.parameters = {
            name for name, tensor in state.items() if isinstance(tensor, nn.Parameter)
        }
        self.names = list(state)
        self.shapes = [tuple(tensor.shape) for tensor in state.values()]
        self.lengths = [tensor.numel() for tensor in state.values()]
        self.size = sum(self.lengths)
        self.trainable = sum(tensor.numel() for tensor in state.values() if tensor.requires_grad)

    @abstractmethod
    def module(self) -> nn.Module:
        """Return one freshly initialised model in plain PyTorch."""

    @abstractmethod
    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Run several models at once, and return their logits (models, batch, classes).

        ``weights`` lists the architecture's tensors, each with the models along its first
        dimension, as ``split`` returns them. ``inputs`` are examples that ``prepare`` has
        preprocessed, with a batch for each model or one batch for all.
        """

    def stacks_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether several models can train in one batched pass on this device and dtype.

        If not, each trains alone.
        """
        return True

    def prepare(self, examples: Tensor) -> Tensor:
        """Apply any preprocessing that does not depend on weights, so that models can share it.

        ``examples`` has shape (batches, batch, ...). By default they are returned unchanged. A
        subclass may override this, as LeNet does to pad images.
        """
        return examples

    def shared_logits(self, stacks: list[list[Tensor]], examples: Tensor) -> Tensor:
        """Return many models' logits (models, batch, classes) on one batch of test examples.

        Each of ``stacks`` is a group of models, as a list of weight tensors with the models along
        their first dimension. The groups' results are concatenated.
        """
        inputs = self.prepare(examples[None])
        return torch.cat([self.logits(weights, inputs) for weights in stacks])

    def floats_per_example(self) -> int:
        """Return roughly how many numbers a training step holds for each model and example."""
        return 4 * math.prod(self.shape) + 1024 + 4 * self.classes

    @staticmethod
    def tensors(module: nn.Module) -> dict[str, Tensor]:
        """Return a module's parameters and buffers by name, with the trainable ones first.

        A model's flat vector of weights holds them in this order.
        """
        named = [*module.named_parameters(), *module.named_buffers()]
        return dict(sorted(named, key=lambda item: not item[1].requires_grad))

    def flatten(self, module: nn.Module) -> Tensor:
        """Return a module's parameters and buffers as one flat float32 vector."""
        return torch.cat([t.detach().flatten().float() for t in self.tensors(module).values()])

    def load(self, module: nn.Module, model: Tensor) -> None:
        """Copy the flat vector ``model`` into a module's parameters and buffers."""
        with torch.no_grad():
            for target, part in zip(self.tensors(module).values(), self.split(model), strict=True):
                target.copy_(part if target.is_floating_point() else part.round())

    def split(self, models: Tensor) -> list[Tensor]:
        """Return views of flat vectors (..., size), one for each of the model's named tensors."""
        parts = models[..., : self.size].split(self.lengths, dim=-1)
        lead = models.shape[:-1]
        return [part.view(lead + shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def loaded_parameters(self) -> list[np.ndarray]:
        """Return the parameters that look pretrained: the same for any seed, yet not constant."""
        first, second = (self.split(self.initial(seed)) for seed in (0, 1))
        return [
            one.numpy()
            for name, one, other in zip(self.names, first, second, strict=True)
            if name in self.parameters
            and torch.equal(one, other)
            and (one != one.flatten()[:1]).any()
        ]

    def initial(self, seed: int) -> Tensor:
        """Return the flat weights of a model initialised from ``seed``, with no side effects."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.flatten(self.module())
