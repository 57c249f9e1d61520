"""Defines what a back end needs of a model: flat weights, and a forward pass for many models.

A stack is several models of one architecture, whose tensors have the models along their first
dimension.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsweep.seeds import seeded

_SEED_DIGITS = 4
_SEED_BASE = 2**16
"""A seed is stored as digits of this base, which survive being averaged in single precision."""


class Network(ABC):
    """An architecture whose weights are one flat vector: trainable parameters, then the rest.

    The vector has ``size`` entries, of which the first ``trainable`` are trained. ``names``,
    ``shapes`` and ``lengths`` describe the tensors in it, in order.

    Frozen tensors that training never changes are named in ``fixed``, and are left out of the
    vector, so that they are not copied for each client and coalition. In their place the vector
    ends with the seed of the module that has them.
    """

    capturable = True
    """Whether a training step is known to replay as a CUDA graph."""

    cpu_lanes = 1
    """How many models a CPU trains at once; more would leave its cache."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        """Work out the flat vector's layout, for examples of this shape and ``classes`` outputs."""
        self.shape = shape
        self.classes = classes
        self.identity: Hashable = object()
        """Equal only for networks that are known to come from the same code and files."""
        with seeded(0):
            module = self.module()
            self.fixed = self._find_fixed(module)
        state = self._varying_tensors(module)
        self.all_weights = sum(tensor.numel() for tensor in self.tensors(module).values())
        """The number of weights in a module, with the fixed ones."""
        self._seeds_of_modules: weakref.WeakKeyDictionary[nn.Module, int] = (
            weakref.WeakKeyDictionary()
        )
        self._fixed_by_seed: dict[int, dict[str, Tensor]] = {}
        self.names = list(state)
        self.shapes = [tuple(tensor.shape) for tensor in state.values()]
        self.lengths = [tensor.numel() for tensor in state.values()]
        self.size = sum(self.lengths) + (_SEED_DIGITS if self.fixed else 0)
        self.trainable = sum(tensor.numel() for tensor in state.values() if tensor.requires_grad)

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled, as for the trial of a GPU. It leaves out the two caches."""
        return {**vars(self), "_seeds_of_modules": None, "_fixed_by_seed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled network, with empty caches."""
        vars(self).update(state, _seeds_of_modules=weakref.WeakKeyDictionary())

    @abstractmethod
    def module(self) -> nn.Module:
        """Return one freshly initialised model in plain PyTorch."""

    def _find_fixed(self, module: nn.Module) -> list[str]:
        """Return the names of the module's frozen tensors that training never changes."""
        return []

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

    def _varying_tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """Return those of a module's tensors that the flat vector holds, by name and in order."""
        tensors = self.tensors(module)
        return {name: tensors[name] for name in tensors if name not in self.fixed}

    def trainable_layers(self) -> list[tuple[str, tuple[int, ...]]]:
        """Return the name and shape of each trainable tensor, in the order of the flat vector."""
        layers = zip(self.names, self.shapes, accumulate(self.lengths), strict=True)
        return [(name, shape) for name, shape, end in layers if end <= self.trainable]

    def flatten(self, module: nn.Module) -> Tensor:
        """Return the flat float32 vector of the model that a module holds."""
        parts = [t.detach().flatten().float() for t in self._varying_tensors(module).values()]
        if self.fixed:
            seed = self._seeds_of_modules[module]
            digits = [seed // _SEED_BASE**place % _SEED_BASE for place in range(_SEED_DIGITS)]
            parts.append(parts[0].new_tensor(digits))
        return torch.cat(parts)

    def seed_of(self, model: Tensor) -> int:
        """Return the seed that gives a flat model's fixed tensors, or 0 if no seed changes them."""
        if not self.fixed:
            return 0
        digits = model[self.size - _SEED_DIGITS : self.size].nan_to_num().round().tolist()
        return sum(int(digit) * _SEED_BASE**place for place, digit in enumerate(digits))

    @torch.no_grad()
    def load(self, module: nn.Module, model: Tensor) -> None:
        """Copy the flat vector ``model`` into a module, with its fixed tensors if need be."""
        tensors = self.tensors(module)
        for name, part in zip(self.names, self.split(model), strict=True):
            tensors[name].copy_(part if tensors[name].is_floating_point() else part.round())
        seed = self.seed_of(model)
        if self.fixed and self._seeds_of_modules.get(module) != seed:
            for name, tensor in self._fixed_tensors(seed).items():
                tensors[name].copy_(tensor)
            self._seeds_of_modules[module] = seed

    def still_fixed(self, module: nn.Module) -> bool:
        """Return whether a module's fixed tensors are as ``load`` left them."""
        if not self.fixed:
            return True
        tensors = self.tensors(module)
        loaded = self._fixed_tensors(self._seeds_of_modules[module])
        return all(tensors[name].cpu().equal(tensor) for name, tensor in loaded.items())

    def _fixed_tensors(self, seed: int) -> dict[str, Tensor]:
        """Return the fixed tensors that a seed gives, by name. Only the latest seed's are kept."""
        if seed not in self._fixed_by_seed:
            tensors = self.tensors(self._seeded_module(seed))
            self._fixed_by_seed = {seed: {name: tensors[name].detach() for name in self.fixed}}
        return self._fixed_by_seed[seed]

    @cached_property
    def _seed_changes_fixed(self) -> bool:
        """Whether the fixed tensors are drawn at random, and not loaded or constant."""
        other = self._fixed_tensors(1)
        return not all(other[name].equal(one) for name, one in self._fixed_tensors(0).items())

    def _seeded_module(self, seed: int) -> nn.Module:
        """Return a module that is initialised from ``seed``, with no side effects."""
        with seeded(seed):
            return self.module()

    def split(self, models: Tensor) -> list[Tensor]:
        """Return views of flat vectors (..., size), one for each of the model's named tensors."""
        parts = models[..., : sum(self.lengths)].split(self.lengths, dim=-1)
        lead = models.shape[:-1]
        return [part.view(lead + shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def loaded_parameters(self) -> list[np.ndarray]:
        """Return the parameters that look pretrained: the same for any seed, yet not constant."""
        first, second = (self.tensors(self._seeded_module(seed)).values() for seed in (0, 1))
        return [
            one.detach().float().contiguous().numpy()
            for one, other in zip(first, second, strict=True)
            if isinstance(one, nn.Parameter)
            and torch.equal(one, other)
            and (one != one.flatten()[:1]).any()
        ]

    def is_repeatable(self) -> bool:
        """Return whether building the module twice from the same seed gives the same weights."""
        first, second = (self.tensors(self._seeded_module(0)).values() for _ in range(2))
        pairs = zip(first, second, strict=True)
        return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)

    def initial(self, seed: int) -> Tensor:
        """Return the flat weights of a model initialised from ``seed``, with no side effects."""
        module = self._seeded_module(seed)
        if self.fixed:
            self._seeds_of_modules[module] = seed if self._seed_changes_fixed else 0
        return self.flatten(module)
