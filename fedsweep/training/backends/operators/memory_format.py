"""Run a convolutional module with channels last in memory, which CPUs and GPUs compute faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsweep.training.backends.operators.probing import behaves_as, behaviour


class _AsIfChannelsFirst(TorchFunctionMode):
    """Makes the two common operations that notice an image's memory format ignore it.

    ``view`` cannot flatten an image whose channels are last. Dropout fills its mask in the order of
    memory, and so would drop other activations.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Call a torch function, with ``reshape`` for ``view``, and dropout in the usual order."""
        if function is Tensor.view and not args[0].is_contiguous():
            function = Tensor.reshape
        elif function is functional.dropout and args[0].ndim == 4:
            dropped = function(args[0].contiguous(), *args[1:], **kwargs or {})
            return dropped.contiguous(memory_format=torch.channels_last)
        return function(*args, **kwargs or {})


class MemoryFormat:
    """Converts a module to channels last if that changes none of its results, and then runs it."""

    def __init__(self, module: nn.Module, examples: Tensor) -> None:
        """Try the module in training mode on a few ``examples``, and keep the best format."""
        self.channels_last = False
        self._needs_help = False
        if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
            return
        if any(tensor.ndim > 4 for tensor in module.state_dict().values()):
            return
        expected = behaviour(module.train(), module, examples)
        module.to(memory_format=torch.channels_last)
        self.channels_last = True
        for needs_help in (False, True):
            self._needs_help = needs_help
            if behaves_as(expected, module, lambda batch: self.run(module, batch), examples):
                return
        module.to(memory_format=torch.contiguous_format)
        self.channels_last = self._needs_help = False

    def run(self, forward: Callable[..., Any], *inputs: Tensor) -> Any:
        """Return what the module, or a part of it, makes of ``inputs`` in the chosen format."""
        if self.channels_last:
            inputs = tuple(
                tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
                for tensor in inputs
            )
        if not self._needs_help:
            return forward(*inputs)
        with _AsIfChannelsFirst():
            return forward(*inputs)
