"""The clients' side of SCAFFOLD (Karimireddy et al., 2020): their control variates.

``controls`` has a row for each of a federation's clients, zero until that client first trains. They
are kept as the strategy's state, so checkpoints hold them and valuation cannot advance them.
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
    """A client's control after its job, which estimates its own gradient.

    With SGD this is the paper's option II, which reads the mean gradient off the distance
    travelled. Adam's steps are no multiple of the gradient, so it takes option I.
    """
    if algorithm.optimizer == "sgd":
        steps = algorithm.effective_steps(job.steps(algorithm.batch_size))
        control = (job.start - trained) / max(algorithm.lr * steps, _LEAST_RATE)
        control -= 0 if job.correction is None else job.correction
    else:
        control = _gradient(backend, job, algorithm)
    control[backend.network.trainable :] = 0
    return control


def _gradient(backend: Backend, job: Job, algorithm: Algorithm) -> Tensor:
    """The gradient on all of a client's examples. One step of SGD at rate 1 gives a batch's."""
    size, client = algorithm.batch_size, job.client
    plain = Algorithm("sgd", 1.0, size, class_weights=algorithm.class_weights)
    batches = [
        replace(client, rows=client.rows[at : at + size], labels=client.labels[at : at + size])
        for at in range(0, len(client.rows), size)
    ]

    def summed(part: Sequence[Client], first: int) -> Tensor:
        jobs = [Job(job.start, batch, 1, job.seed + first + n) for n, batch in enumerate(part)]
        counts = job.start.new_tensor([len(batch.rows) for batch in part])
        return (counts[:, None] * (job.start - backend.train(jobs, plain))).sum(0)

    most, total = max(1, _WEIGHTS_AT_ONCE // len(job.start)), torch.zeros_like(job.start)
    for first in range(0, len(batches), most):
        total += summed(batches[first : first + most], first)
    return total / len(client.rows)
