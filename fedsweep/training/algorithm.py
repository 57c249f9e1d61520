"""Describes how a client trains. Every back end runs this one description."""

import math
from dataclasses import dataclass
from typing import NamedTuple

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class Algorithm:
    """The optimiser and the loss with which clients train in one round.

    The optimiser is ``adam``, ``adamw`` or ``sgd``, and starts afresh in each round. ``momentum``
    is SGD's. ``proximal_mu`` is FedProx's pull towards the round's first model. ``class_weights``
    is ``balanced``, or a weight for each class.
    """

    optimizer: str = "adam"
    lr: float = 0.001
    batch_size: int = 64
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    class_weights: str | tuple[float, ...] | None = None

    @property
    def penalty(self) -> float:
        """The weight decay that is added to the gradient, as Adam and SGD do. It is 0 for AdamW."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay

    @property
    def shrinkage(self) -> float:
        """The fraction of each weight that AdamW takes off before a step.

        That is the learning rate times the weight decay. It is 0 for Adam and SGD.
        """
        return self.lr * self.weight_decay if self.optimizer == "adamw" else 0.0

    def effective_steps(self, steps: int) -> float:
        """Return how many gradients are applied in ``steps`` steps, counting momentum's repeats.

        This is ‖a‖₁ in the FedNova paper. Without momentum, it equals ``steps``.
        """
        momentum = self.momentum if self.optimizer == "sgd" else 0.0
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class LocalTraining(NamedTuple):
    """One client's work in a round: ``steps`` steps of an algorithm, or else whole ``epochs``."""

    algorithm: Algorithm
    epochs: int
    steps: int | None = None

    def batches(self, examples: int) -> int:
        """Return the number of batches in one epoch over this many examples."""
        return math.ceil(examples / self.algorithm.batch_size)

    def examples(self, size: int) -> int:
        """Return about how many examples, with repeats, a client of ``size`` rows trains on."""
        if self.steps:
            return self.steps * min(size, self.algorithm.batch_size)
        return self.epochs * size

    def effective_steps(self, examples: int) -> float:
        """Return FedNova's effective number of local steps, for a client with so many examples.

        Without momentum that is the number of optimiser steps. With it the number is larger, since
        each gradient is applied again in later steps.
        """
        return self.algorithm.effective_steps(self.steps or self.epochs * self.batches(examples))
