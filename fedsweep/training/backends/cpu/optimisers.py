"""Kernels that take an optimiser's step on all of a model's weights, as ``torch.optim`` does.

``size`` is the number of weights, padded to a multiple of 16. The kernels for regularisation run
first. ``sgd`` or ``adam`` runs last, and clears the gradient for the next batch.
"""

import math
from typing import Annotated, Any

from fedsweep.training.algorithm import ADAM_BETAS, ADAM_EPSILON
from fedsweep.training.backends.cpu.compiler import Doubles, Floats, kernel
from fedsweep.training.backends.cpu.layout import LANES
from fedsweep.training.backends.cpu.vectors import load, splat, sqrt, store


@kernel
def add_proximal_term(size: int) -> Any:
    """Return a kernel that adds a pull towards fixed weights to the gradient of ``size`` weights.

    A pull towards the round's first model is FedProx's term, and one towards zero is weight decay.
    """

    def run(
        mu: Annotated[Doubles, 1],
        weights: Annotated[Floats, size],
        anchor: Annotated[Floats, size],
        gradient: Annotated[Floats, size],
    ) -> None:
        """Add ``mu * (weights - anchor)`` to the gradient."""
        pull = splat(mu[0])
        for i in range(0, size, LANES):
            store(gradient + i, load(gradient + i) + pull * (load(weights + i) - load(anchor + i)))

    return run


@kernel
def add_correction(size: int) -> Any:
    """Return a kernel that adds a fixed vector, such as SCAFFOLD's correction, to the gradient."""

    def run(correction: Annotated[Floats, size], gradient: Annotated[Floats, size]) -> None:
        """Add ``correction`` to the gradient."""
        for i in range(0, size, LANES):
            store(gradient + i, load(gradient + i) + load(correction + i))

    return run


@kernel
def shrink_weights(size: int) -> Any:
    """Return a kernel that scales ``size`` weights by a factor, which is AdamW's weight decay."""

    def run(factor: Annotated[Doubles, 1], weights: Annotated[Floats, size]) -> None:
        """Multiply every weight by ``factor``."""
        kept = splat(factor[0])
        for i in range(0, size, LANES):
            store(weights + i, kept * load(weights + i))

    return run


@kernel
def sgd(size: int) -> Any:
    """Return a kernel that takes a step of SGD with momentum on ``size`` weights."""

    def run(
        settings: Annotated[Doubles, 2],
        weights: Annotated[Floats, size],
        gradient: Annotated[Floats, size],
        state: Annotated[Floats, size],
    ) -> None:
        """Update the weights and their velocities in ``state``, and clear the gradient.

        ``settings`` holds the learning rate and the momentum.
        """
        rate, momentum = splat(settings[0]), splat(settings[1])
        for i in range(0, size, LANES):
            velocity = momentum * load(state + i) + load(gradient + i)
            store(state + i, velocity)
            store(weights + i, load(weights + i) - rate * velocity)
            store(gradient + i, 0.0)

    return run


@kernel
def adam(size: int) -> Any:
    """Return a kernel that takes a step of Adam on ``size`` weights."""
    beta_1, beta_2 = ADAM_BETAS

    def run(
        settings: Annotated[Doubles, 3],
        weights: Annotated[Floats, size],
        gradient: Annotated[Floats, size],
        state: Annotated[Floats, 2 * size],
    ) -> None:
        """Update the weights, ``settings`` and ``state``, and clear the gradient.

        ``settings`` holds the learning rate, and then each beta to the power of the steps taken.
        ``state`` holds all first moments, and then all second moments.
        """
        settings[1] *= beta_1
        settings[2] *= beta_2
        # The bias corrections are folded into the step size and epsilon.
        root = math.sqrt(1 - settings[2])
        rate, epsilon = splat(settings[0] * root / (1 - settings[1])), splat(ADAM_EPSILON * root)
        for i in range(0, size, LANES):
            g, first, second = load(gradient + i), load(state + i), load(state + size + i)
            first += (1 - beta_1) * (g - first)
            second = beta_2 * second + (1 - beta_2) * g * g
            store(state + i, first)
            store(state + size + i, second)
            store(weights + i, load(weights + i) - rate * first / (sqrt(second) + epsilon))
            store(gradient + i, 0.0)

    return run
