"""Computes the clients' control variates for SCAFFOLD (Karimireddy et al., 2020).

The controls have a row for each of a federation's clients, which is zero until that client first
trains. They are kept as the strategy's state, so checkpoints hold them and valuation cannot advance
them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.partition import Client
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend
from fedsweep.training.jobs import Job

_WEIGHTS_AT_ONCE = 2**24
_LEAST_RATE = 1e-30
"""A schedule can take the learning rate to zero, and the model then does not move."""


def corrections(controls: Tensor, sizes: np.ndarray, args: Mapping[str, Any]) -> Tensor:
    """Return what each client adds to its gradients: the server's control less its own, c − cᵢ.

    ``controls`` and the result are (clients, weights). The server's control is the mean of the
    clients', weighted by their ``sizes`` if the strategy's argument ``weighted`` is set.
    """
    weights = sizes if args["weighted"] else np.ones_like(sizes)
    shares = torch.from_numpy(weights / weights.sum()).to(controls)
    return (shares[:, None] * controls).sum(0) - controls


def new_control(backend: Backend, job: Job, algorithm: Algorithm, trained: Tensor) -> Tensor:
    """Return a client's new SCAFFOLD control variate, a flat estimate of its gradient.

    ``job`` is the client's local training, ``algorithm`` its optimiser, and ``trained`` the
    resulting model. With SGD the mean gradient is read off the distance travelled (option II of
    Karimireddy et al., 2020). Adam's steps are no multiple of the gradient, so with Adam
    ``backend`` computes the gradient at the starting model (option I).
    """
    if algorithm.optimizer == "sgd":
        steps = algorithm.effective_steps(job.steps(algorithm.batch_size))
        control = (job.start - trained) / max(algorithm.lr * steps, _LEAST_RATE)
        if job.correction is not None:
            control -= job.correction
    else:
        control = _full_gradient(backend, job, algorithm)
    control[backend.network.trainable :] = 0
    return control


def _full_gradient(backend: Backend, job: Job, algorithm: Algorithm) -> Tensor:
    """Return the flat gradient of a client's mean loss over all of its examples.

    ``job`` gives the client and the model, ``job.start``, at which the gradient is taken.
    ``backend`` computes it, with the batch size and class weights of ``algorithm``.
    """
    client = job.client
    size = algorithm.batch_size
    # One step of plain SGD at rate 1 moves a model by exactly one batch's gradient.
    plain_sgd = Algorithm("sgd", 1.0, size, class_weights=algorithm.class_weights)
    batches = [
        replace(client, rows=client.rows[i : i + size], labels=client.labels[i : i + size])
        for i in range(0, len(client.rows), size)
    ]

    def summed_gradients(part: Sequence[Client], first: int) -> Tensor:
        """Sum the examples' gradients over some batches, which start at number ``first``."""
        jobs = [Job(job.start, batch, 1, job.seed + first + n) for n, batch in enumerate(part)]
        counts = job.start.new_tensor([len(batch.rows) for batch in part])
        return (counts[:, None] * (job.start - backend.train(jobs, plain_sgd))).sum(0)

    batches_at_once = max(1, _WEIGHTS_AT_ONCE // len(job.start))
    total = torch.zeros_like(job.start)
    for first in range(0, len(batches), batches_at_once):
        total += summed_gradients(batches[first : first + batches_at_once], first)
    return total / len(client.rows)
