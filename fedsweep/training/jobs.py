"""The unit of training: one client's local epochs, from one model."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedsweep.data.partition import Client
from fedsweep.training.algorithm import LocalTraining

PADDING = -1
"""The label of a slot in a batch that holds no example."""


@dataclass(frozen=True)
class Job:
    """A ``correction`` has the shape of the ``start`` model, and is added to every gradient.

    With ``most_steps``, the last epoch stops early.
    """

    start: Tensor
    client: Client
    epochs: int
    seed: int
    correction: Tensor | None = None
    most_steps: int | None = None

    @classmethod
    def of(
        cls,
        start: Tensor,
        client: Client,
        work: LocalTraining,
        seed: int,
        correction: Tensor | None,
    ) -> "Job":
        epochs = -(-work.steps // work.batches(len(client.rows))) if work.steps else work.epochs
        return cls(start, client, epochs, seed, correction, work.steps)

    @property
    def batch_key(self) -> Hashable:
        """Equal for jobs that train on the same batches, as paired strategies do."""
        return id(self.client), self.epochs, self.most_steps, self.seed

    def steps_each_epoch(self, batch_size: int) -> int:
        return -(-len(self.client.rows) // batch_size)

    def steps(self, batch_size: int) -> int:
        return self.most_steps or self.epochs * self.steps_each_epoch(batch_size)

    def draws(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each epoch's order of the client's examples, and each step's augmentation key."""
        rng = np.random.default_rng(self.seed)
        orders = np.empty((self.epochs, len(self.client.rows)), np.int32)
        for order in orders:
            order[:] = rng.permutation(len(order))
        return orders, rng.integers(2**32, size=self.steps(batch_size))

    def batches(self, batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows and labels (steps × batch), and the keys. An epoch's last batch may be short."""
        (orders, keys), count = self.draws(batch_size), len(self.client.rows)
        rows = np.zeros((self.epochs, self.steps_each_epoch(batch_size) * batch_size), np.int32)
        labels = np.full_like(rows, PADDING)
        rows[:, :count], labels[:, :count] = self.client.rows[orders], self.client.labels[orders]
        rows, labels = (part.reshape(-1, batch_size)[: len(keys)] for part in (rows, labels))
        return rows, labels, keys
