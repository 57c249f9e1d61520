"""Wraps an ordinary ``nn.Module``, such as a user's, and stacks copies of it where that is safe."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsweep.errors import InputError
from fedsweep.guest_code import guest_code
from fedsweep.seeds import seeded
from fedsweep.training.network import Network


class CustomNetwork(Network):
    """A user's model, built by the factory function that ``module:factory`` names.

    The factory is passed ``shape`` and ``classes`` if it has parameters of those names. Examples
    are kept as floats. With ``integers`` the module gets them as int64, as an embedding needs.
    """

    capturable = False

    def __init__(
        self,
        path: str | Callable[..., Any],
        shape: tuple[int, ...],
        classes: int,
        args: dict[str, Any] | None = None,
        integers: bool = False,
    ) -> None:
        """Import the function that builds a user's model, and check the model with one pass.

        ``path`` is the function or its ``module:name``, and ``args`` are its keyword arguments. The
        model must map examples of this ``shape`` to ``classes`` logits. With ``integers`` it gets
        its examples as int64, as an embedding needs. Any failure raises ``InputError``.
        """
        self._path = path
        self._args = args
        self._integers = integers
        with guest_code(f"cannot use the model {getattr(path, '__name__', path)}"):
            factory = pkgutil.resolve_name(path) if isinstance(path, str) else path
            parameters = inspect.signature(factory).parameters
            offered = {"shape": shape, "classes": classes}
            wanted = {key: value for key, value in offered.items() if key in parameters}
            self._factory = partial(factory, **wanted | (args or {}))
            super().__init__(shape, classes)
            with seeded(0):
                self._template = self.module().eval()
                self._try_forward_pass()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the import path and the arguments, since the user's module may not pickle."""
        return type(self), (self._path, self.shape, self.classes, self._args, self._integers)

    def _find_fixed(self, module: nn.Module) -> list[str]:
        """Return the names of the module's frozen tensors that training never changes.

        They belong to layers that have no trainable parameter, or are frozen parameters. A frozen
        BatchNorm's statistics are among them only if the module keeps it in evaluation mode.
        """
        if all(parameter.requires_grad for parameter in module.parameters()):
            return []
        may_change = set()
        for layer in module.modules():
            is_updating = isinstance(layer, nn.modules.batchnorm._NormBase) and layer.training
            if is_updating or any(weight.requires_grad for weight in layer.parameters(False)):
                may_change |= {id(buffer) for buffer in layer.buffers(False)}
        before = {
            name: tensor.clone()
            for name, tensor in self.tensors(module).items()
            if not tensor.requires_grad and id(tensor) not in may_change
        }
        module(1.9 * torch.rand(3, *self.shape))  # As token ids these are 0 and 1.
        after = self.tensors(module)
        return [name for name, tensor in before.items() if tensor.equal(after[name])]

    def _try_forward_pass(self) -> None:
        """Run the module once, to check its output's shape and count the numbers that it holds."""
        examples = torch.zeros(2, *self.shape)
        self._floats = super().floats_per_example()

        def count(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                self._floats += 2 * output.numel()

        hooks = [layer.register_forward_hook(count) for layer in self._template.modules()]
        output = self._template(examples)
        for hook in hooks:
            hook.remove()
        returned = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if returned != (2, self.classes):
            raise InputError(
                f"it must map {tuple(examples.shape)} to logits (2, {self.classes}), not {returned}"
            )
        if not self.trainable:
            raise InputError("it has no trainable parameters")
        layers = [m for m in self._template.modules() if list(m.parameters(recurse=False))]
        # A stacked convolution's rounding depends on how many models are stacked.
        self.cpu_lanes = 32 if all(isinstance(layer, nn.Linear) for layer in layers) else 1

    def stacks_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether several copies of the user's model can train in one ``vmap`` call.

        This tries a forward and a backward pass with this device and dtype. A model with buffers or
        frozen parameters fails, and so does one whose output depends on the rest of the batch or on
        training mode.
        """
        if self.trainable != self.size:
            return False
        models = self.flatten(self._template).repeat(2, 1)
        # As token ids these are 0 and 1, which every vocabulary has.
        batches = 1.9 * torch.rand(2, 2, *self.shape, generator=torch.Generator().manual_seed(0))
        try:
            if not self._treats_examples_alone(self.split(models), batches):
                return False
            models = models.to(device, dtype)
            batches = batches.to(device, dtype)
            self.logits(self.split(models), batches)
            # Some layers fail under vmap only on a GPU and only backward, as attention does.
            with torch.enable_grad():
                self.logits(self.split(models.requires_grad_()), batches).sum().backward()
        except RuntimeError:
            return False
        return True

    def _treats_examples_alone(self, weights: list[Tensor], batches: Tensor) -> bool:
        """Return whether an example's output is independent of its batch and of training mode.

        ``weights`` lists the parameter tensors of two identical models, stacked along the first
        dimension. ``batches`` has a different batch for each. The first example of the second batch
        is overwritten with that of the first, and the two outputs for it are compared.
        """
        batches[1, 0] = batches[0, 0]
        try:
            self._template.train()
            trained = self.logits(weights, batches)
        finally:
            self._template.eval()
        independent = torch.allclose(trained[0, 0], trained[1, 0], atol=1e-6)
        return independent and torch.equal(trained, self.logits(weights, batches))

    def module(self) -> nn.Module:
        """Call the user's factory, and return the new module in training mode."""
        module = self._factory()
        if not isinstance(module, nn.Module):
            raise InputError(f"it returned {type(module).__name__}, not a torch.nn.Module")
        if self._integers:
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0].long(),))
        # Lazy layers get their shapes from a first forward pass.
        if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
            module.eval()(torch.zeros(2, *self.shape))
        return module.train()

    def logits(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Run several copies of the user's model at once, and return their logits.

        ``weights`` lists the model's tensors, each with the models along its first dimension.
        ``inputs`` is (models, batch, ...), or (1, batch, ...) if all share a batch. The result,
        computed through ``vmap``, is (models, batch, classes).
        """

        def logits_of_one(tensors: list[Tensor], batch: Tensor) -> Tensor:
            state = dict(zip(self.names, tensors, strict=True))
            return torch.func.functional_call(self._template, state, (batch,))

        batches = inputs.expand(len(weights[0]), *inputs.shape[1:])
        return torch.vmap(logits_of_one)(weights, batches)

    def floats_per_example(self) -> int:
        """Return roughly how many numbers a training step holds for each model and example."""
        return self._floats


class ImageNetwork(CustomNetwork):
    """A built-in model that is written as an ordinary module, such as a ResNet."""

    capturable = True

    def stacks_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return False, since these models are large enough to be faster one at a time."""
        return False
