"""The kernels that follow a model's last layer, for a block of 16 examples.

They turn the model's outputs into the gradient of the loss or into test scores, or they copy them.
Outputs and their gradients have shape (classes, 16). ``weights`` are the examples' weights in the
loss, and ``count`` says how many of the 16 examples are real.
"""

import math
from typing import Annotated, Any

from fedsweep.training.backends.cpu.compiler import Doubles, Floats, Ints, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES
from fedsweep.training.backends.cpu.vectors import at_least, exp, load, splat, store, where


@inlined
def _max_and_argmax(logits: Any, classes: int) -> Any:
    """Return each example's largest logit, and the first class that has it, as two vectors."""
    top, best = load(logits), splat(0)
    for k in range(1, classes):
        logit = load(logits + k * LANES)
        top, best = at_least(top, logit), where(top < logit, k, best)
    return top, best


@kernel
def cross_entropy_gradient(classes: int) -> Any:
    """Return a kernel for the gradient of the weighted sum of 16 examples' cross-entropies."""

    def run(
        logits: Annotated[Floats, classes * LANES],
        labels: Annotated[Floats, LANES],
        weights: Annotated[Floats, LANES],
        gradient: Annotated[Floats, classes * LANES],
    ) -> None:
        """Fill ``gradient`` with each example's weight times (softmax − one-hot label)."""
        top, summed = _max_and_argmax(logits, classes)[0], splat(0.0)
        for k in range(classes):
            odds = exp(load(logits + k * LANES) - top)
            store(gradient + k * LANES, odds)
            summed += odds
        for k in range(classes):
            error = load(gradient + k * LANES) / summed - where(load(labels) == k, 1.0, 0.0)
            store(gradient + k * LANES, error * load(weights))

    return run


@kernel
def squared_error_gradient() -> Any:
    """Return a kernel for the gradient of the weighted sum of 16 examples' squared errors."""

    def run(
        outputs: Annotated[Floats, LANES],
        labels: Annotated[Floats, LANES],
        weights: Annotated[Floats, LANES],
        targets: Annotated[Floats, 1],
        gradient: Annotated[Floats, LANES],
    ) -> None:
        """Fill ``gradient``. A label is the index in ``targets`` of the number to predict."""
        for n in range(LANES):
            gradient[n] = 2 * weights[n] * (outputs[n] - targets[int(labels[n])])

    return run


@kernel
def apply_class_weights(classes: int) -> Any:
    """Return a kernel that multiplies each example's weight in the loss by that of its class."""

    def run(
        labels: Annotated[Floats, LANES],
        class_weights: Annotated[Floats, classes],
        weights: Annotated[Floats, LANES],
    ) -> None:
        """Scale ``weights`` in place."""
        for n in range(LANES):
            weights[n] *= class_weights[int(labels[n])]

    return run


@kernel
def add_correct_and_loss(classes: int) -> Any:
    """Return a kernel that adds up a model's correct predictions and its cross-entropy."""

    def run(
        count: Annotated[Ints, 1],
        logits: Annotated[Floats, classes * LANES],
        labels: Annotated[Floats, LANES],
        scratch: Annotated[Floats, 3 * LANES],
        totals: Annotated[Doubles, 2],
    ) -> None:
        """Add the block's correct predictions to ``totals[0]``, and its loss to ``totals[1]``."""
        top, best = _max_and_argmax(logits, classes)
        summed = label_logit = splat(0.0)
        for k in range(classes):
            logit = load(logits + k * LANES) - top
            summed, label_logit = summed + exp(logit), where(load(labels) == k, logit, label_logit)
        store(scratch, where(best == load(labels), 1.0, 0.0))
        store(scratch + LANES, label_logit)
        store(scratch + 2 * LANES, summed)
        correct, loss, product = 0.0, 0.0, 1.0
        for n in range(count[0]):
            correct += scratch[n]
            loss -= scratch[LANES + n]
            # One logarithm serves the whole block. The product cannot overflow, because each
            # factor lies between 1 and the number of classes.
            product *= scratch[2 * LANES + n]
        totals[0] += correct
        totals[1] += loss + math.log(product)

    return run


@kernel
def copy_outputs(classes: int) -> Any:
    """Return a kernel that copies a block's outputs into an array for the whole test set."""

    def run(
        count: Annotated[Ints, 1],
        rows: Annotated[Ints, LANES],
        outputs: Annotated[Floats, classes * LANES],
        all_outputs: Annotated[Floats, classes],
    ) -> None:
        """Copy each example's outputs to its row of ``all_outputs``, (examples, classes)."""
        for n in range(count[0]):
            for k in range(classes):
                all_outputs[rows[n] * classes + k] = outputs[k * LANES + n]

    return run
