"""A client's algorithm, described once. Every back end runs this description."""

from dataclasses import dataclass
from typing import NamedTuple

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Algorithm:
    """How clients train in one round, starting with a fresh ``adam``, ``adamw`` or ``sgd``.

    ``momentum`` is SGD's, and ``proximal_mu`` is FedProx's pull towards the round's first model.
    ``class_weights`` is ``balanced``, or a weight for each class.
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
        """Weight decay as a term of the gradient, which is how Adam and SGD take it."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay

    @property
    def shrinkage(self) -> float:
        """The part of each weight that AdamW takes off before a step."""
        return self.lr * self.weight_decay if self.optimizer == "adamw" else 0.0

    def effective_steps(self, steps: int) -> float:
        """How many gradients so many steps add up, with momentum's repeats: FedNova's ‖a‖₁."""
        momentum = self.momentum if self.optimizer == "sgd" else 0.0
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class LocalTraining(NamedTuple):
    """One client's work in a round: so many ``steps`` of an algorithm, or else whole ``epochs``."""

    algorithm: Algorithm
    epochs: int
    steps: int | None = None

    def batches(self, examples: int) -> int:
        """The batches in one epoch."""
        return -(-examples // self.algorithm.batch_size)

    def examples(self, size: int) -> int:
        """About how many examples a client of this size trains on."""
        return (
            self.steps * min(size, self.algorithm.batch_size) if self.steps else self.epochs * size
        )

    def effective_steps(self, examples: int) -> float:
        return self.algorithm.effective_steps(self.steps or self.epochs * self.batches(examples))
