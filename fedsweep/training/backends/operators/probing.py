"""Check a faster way to run a module against the module itself, before relying on it.

A user's model can do anything, so no rewrite of it is assumed to be right. Each is tried on a few
real examples, and is used only if it gives the same outputs and gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsweep.seeds import seeded

Forward = Callable[[Tensor], Tensor]
"""Maps a batch of examples to a model's outputs."""

_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}
"""The relative error that rounding can explain. A GPU may compute in TF32."""


def unsettle(module: nn.Module, examples: Tensor) -> None:
    """Move a module's trainable weights and its running statistics off their initial values.

    A layer that starts at zero, or a variance that starts at one, would hide a wrong rewrite.
    """
    with seeded(0), torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape).to(parameter), alpha=0.02)
        module.train()(examples.clone())


def behaviour(module: nn.Module, forward: Forward, examples: Tensor) -> list[Tensor]:
    """Return the outputs of ``forward`` and, in training mode, the module's gradients as a vector.

    Random numbers are drawn alike in every call, and the module's buffers are put back afterwards.
    """
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        with seeded(0, examples.device), torch.set_grad_enabled(module.training):
            outputs = forward(examples.clone())
            if not module.training:
                return [outputs]
            gradients = torch.autograd.grad(
                outputs.sin().sum(), parameters, allow_unused=True, materialize_grads=True
            )
        return [outputs.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


def behaves_as(
    expected: list[Tensor], module: nn.Module, forward: Forward, examples: Tensor
) -> bool:
    """Return whether ``forward`` runs, and has the ``behaviour`` that is ``expected``."""
    try:
        found = behaviour(module, forward, examples)
        return all(map(is_close, found, expected))
    except Exception:  # The user's code can raise anything when it is run in another way.
        return False


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors have the same shape, and differ only by rounding."""
    if found.shape != expected.shape:
        return False
    error = (found.double() - expected.double()).norm()
    return bool(error <= _TOLERANCE[expected.device.type] * expected.double().norm())
