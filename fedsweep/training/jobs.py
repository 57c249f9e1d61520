"""Defines the unit of training: one client's local epochs, starting from one model."""

import math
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
    """One client's local training, from the flat weights ``start``.

    ``seed`` decides the order of the examples and their augmentation. A ``correction`` has the
    shape of ``start``, and is added to every gradient. With ``most_steps``, the last epoch stops
    early.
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
        """Return a job in which ``client`` trains from the flat weights ``start``.

        ``work`` gives the number of epochs, or a number of steps, for which enough epochs are then
        allowed. ``seed`` decides the batches, and any ``correction`` is added to every gradient.
        """
        epochs = work.epochs
        if work.steps:
            epochs = math.ceil(work.steps / work.batches(len(client.rows)))
        return cls(start, client, epochs, seed, correction, work.steps)

    @property
    def batch_key(self) -> Hashable:
        """A key that is equal for jobs that train on exactly the same batches.

        That happens when several strategies are compared on the same client and seed.
        """
        return id(self.client), self.epochs, self.most_steps, self.seed

    def steps_each_epoch(self, batch_size: int) -> int:
        """Return the number of batches in one pass over the client's examples."""
        return math.ceil(len(self.client.rows) / batch_size)

    def steps(self, batch_size: int) -> int:
        """Return how many optimiser steps this client's local training takes in all.

        That is ``most_steps`` if it is set, and otherwise the epochs times the batches in an epoch.
        """
        return self.most_steps or self.epochs * self.steps_each_epoch(batch_size)

    def draws(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the job's random choices: the shuffled orders and the augmentation seeds.

        The first array, (epochs, examples), has a permutation of the client's examples for each
        epoch. The second has an integer for each training step, which seeds its data augmentation.
        """
        rng = np.random.default_rng(self.seed)
        orders = np.empty((self.epochs, len(self.client.rows)), np.int32)
        for order in orders:
            order[:] = rng.permutation(len(order))
        return orders, rng.integers(2**32, size=self.steps(batch_size))

    def batches(self, batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (rows, labels, keys): the batches of every step of a client's training.

        ``rows`` has the examples' indices in the training set and ``labels`` their labels, both of
        shape (steps, batch size). ``keys`` has an integer for each step, which seeds its data
        augmentation. An epoch's last batch may be short, and its empty slots have the label
        ``PADDING`` (-1).
        """
        orders, keys = self.draws(batch_size)
        count = len(self.client.rows)
        rows = np.zeros((self.epochs, self.steps_each_epoch(batch_size) * batch_size), np.int32)
        labels = np.full_like(rows, PADDING)
        rows[:, :count] = self.client.rows[orders]
        labels[:, :count] = self.client.labels[orders]
        steps = len(keys)
        return rows.reshape(-1, batch_size)[:steps], labels.reshape(-1, batch_size)[:steps], keys
