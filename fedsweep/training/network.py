"""What a back end needs of a model: its weights as one flat vector, and a stacked forward pass."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn


class Network(ABC):
    """A model whose flat vector holds its trainable parameters first, and then its buffers."""

    capturable = True
    """Whether a training step is known to replay as a CUDA graph."""

    cpu_lanes = 1
    """How many models a CPU trains at once; more would leave its cache."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        self.shape, self.classes = shape, classes
        with torch.random.fork_rng(devices=[]):
            state = self.tensors(self.module())
        self.parameters = {name for name, each in state.items() if isinstance(each, nn.Parameter)}
        self.names = list(state)
        self.shapes = [tuple(tensor.shape) for tensor in state.values()]
        self.lengths = [tensor.numel() for tensor in state.values()]
        self.size = sum(self.lengths)
        self.trainable = sum(tensor.numel() for tensor in state.values() if tensor.requires_grad)

    @abstractmethod
    def module(self) -> nn.Module:
        """One such model in plain PyTorch, freshly initialised."""

    @abstractmethod
    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Logits (models, batch, classes). ``inputs`` has a batch per model, or one for all."""

    def stacks_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether ``logits`` can train there. If not, models train one at a time."""
        return True

    def prepare(self, examples: Tensor) -> Tensor:
        """The work on (batches, batch, ...) examples that needs no weights, so can be shared."""
        return examples

    def shared_logits(self, stacks: list[list[Tensor]], examples: Tensor) -> Tensor:
        """Logits (models, batch, classes) of several stacks on one batch, with no gradient."""
        inputs = self.prepare(examples[None])
        return torch.cat([self.logits(weights, inputs) for weights in stacks])

    def floats_per_example(self) -> int:
        """Roughly how many numbers a training step holds for each model and example."""
        return 4 * math.prod(self.shape) + 1024 + 4 * self.classes

    @staticmethod
    def tensors(module: nn.Module) -> dict[str, Tensor]:
        """A module's parameters and buffers, in the flat vector's order."""
        named = [*module.named_parameters(), *module.named_buffers()]
        return dict(sorted(named, key=lambda item: not item[1].requires_grad))

    def flatten(self, module: nn.Module) -> Tensor:
        return torch.cat([t.detach().flatten().float() for t in self.tensors(module).values()])

    def load(self, module: nn.Module, model: Tensor) -> None:
        """Copy a flat vector into a module."""
        with torch.no_grad():
            for target, part in zip(self.tensors(module).values(), self.split(model), strict=True):
                target.copy_(part if target.is_floating_point() else part.round())

    def split(self, models: Tensor) -> list[Tensor]:
        """Views of flat vectors (..., P), one for each named tensor."""
        parts = models[..., : self.size].split(self.lengths, dim=-1)
        lead = models.shape[:-1]
        return [part.view(lead + shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def loaded_parameters(self) -> list[np.ndarray]:
        """The parameters that no seed changes and that are no constant, as pretrained ones."""
        first, second = (self.split(self.initial(seed)) for seed in (0, 1))
        return [
            one.numpy()
            for name, one, other in zip(self.names, first, second, strict=True)
            if name in self.parameters
            and torch.equal(one, other)
            and (one != one.flatten()[:1]).any()
        ]

    def initial(self, seed: int) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.flatten(self.module())
