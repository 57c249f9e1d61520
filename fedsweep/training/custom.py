"""A user's own ``nn.Module``, stacked with ``vmap`` where that is safe."""

import inspect
import pkgutil
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsweep.errors import InputError, explain
from fedsweep.training.network import Network


class CustomNetwork(Network):
    """Built by ``module:factory``, which is passed ``shape`` and ``classes`` if it names them.

    Examples are kept as floats. With ``integers`` the module gets them as int64, as an embedding
    needs.
    """

    capturable = False

    def __init__(
        self,
        path: str,
        shape: tuple[int, ...],
        classes: int,
        args: dict[str, Any] | None = None,
        integers: bool = False,
    ) -> None:
        self._path, self._args, self._integers = path, args, integers
        try:
            factory = pkgutil.resolve_name(path)
            named = inspect.signature(factory).parameters
            offered = {"shape": shape, "classes": classes}
            given = {key: value for key, value in offered.items() if key in named} | (args or {})
            self._factory = partial(factory, **given)
            super().__init__(shape, classes)
            with torch.random.fork_rng(devices=[]):
                self._template = self.module().eval()
                self._probe()
        except Exception as error:  # The user's code can raise anything.
            cause = error if isinstance(error, InputError) else explain(error)
            raise InputError(f"cannot use the model {path}: {cause}") from error

    def __reduce__(self) -> tuple[object, ...]:
        """Another process builds it again, since the user's module may not pickle."""
        return CustomNetwork, (self._path, self.shape, self.classes, self._args, self._integers)

    def _probe(self) -> None:
        examples = torch.zeros(2, *self.shape)
        self._floats = super().floats_per_example()

        def count(module: nn.Module, inputs: object, output: object) -> None:
            self._floats += 2 * output.numel() if isinstance(output, Tensor) else 0

        hooks = [layer.register_forward_hook(count) for layer in self._template.modules()]
        output = self._template(examples)
        for hook in hooks:
            hook.remove()
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if found != (2, self.classes):
            raise InputError(
                f"it must map {tuple(examples.shape)} to logits (2, {self.classes}), not {found}"
            )
        if not self.trainable:
            raise InputError("it has no trainable parameters")
        layers = [m for m in self._template.modules() if list(m.parameters(recurse=False))]
        # A stacked convolution's rounding depends on how many models are stacked.
        self.cpu_lanes = 32 if all(isinstance(layer, nn.Linear) for layer in layers) else 1

    def stacks_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Some layers fail under ``vmap`` only on a GPU and only backward, as attention does."""
        if self.trainable != self.size:
            return False
        models = self.flatten(self._template).repeat(2, 1)
        # As token ids these are 0 and 1, which every vocabulary has.
        batches = 1.9 * torch.rand(2, 2, *self.shape, generator=torch.Generator().manual_seed(0))
        try:
            if not self._treats_examples_alone(self.split(models), batches):
                return False
            models, batches = models.to(device, dtype), batches.to(device, dtype)
            self.logits(self.split(models), batches)
            with torch.enable_grad():
                self.logits(self.split(models.requires_grad_()), batches).sum().backward()
        except RuntimeError:
            return False
        return True

    def _treats_examples_alone(self, weights: list[Tensor], batches: Tensor) -> bool:
        """Whether an example's output depends neither on its batch nor on the training mode."""
        batches[1, 0] = batches[0, 0]
        try:
            self._template.train()
            trained = self.logits(weights, batches)
        finally:
            self._template.eval()
        independent = torch.allclose(trained[0, 0], trained[1, 0], atol=1e-6)
        return independent and torch.equal(trained, self.logits(weights, batches))

    def module(self) -> nn.Module:
        module = self._factory()
        if not isinstance(module, nn.Module):
            raise InputError(f"it returned {type(module).__name__}, not a torch.nn.Module")
        if self._integers:
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0].long(),))
        if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
            module.eval()(torch.zeros(2, *self.shape))
        return module.train()

    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        def one(own: list[Tensor], batch: Tensor) -> Tensor:
            state = dict(zip(self.names, own, strict=True))
            return torch.func.functional_call(self._template, state, (batch,))

        return torch.vmap(one)(weights, inputs.expand(len(weights[0]), *inputs.shape[1:]))

    def floats_per_example(self) -> int:
        return self._floats
