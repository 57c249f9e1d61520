"""The interface through which the round loop trains and scores models on any back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.hardware import Hardware
from fedsweep.training.jobs import Job
from fedsweep.training.network import Network

_MAX_OUTPUTS_AT_ONCE = 2**22
"""How many output values (models × test examples × classes) to hold in memory at one time."""


class Backend(ABC):
    """A way to train and score models of one architecture on one dataset.

    A model is a flat vector of all its parameters, on the same device as the data.

    Attributes:
        name: The short name that a run's provenance records.
        title: The name that the user is shown.
        reason: Why this back end was chosen, worded to follow "since".
        verdict: The outcome of testing the CUDA kernels on this GPU, or None if none were tested.
        stacked: Whether it can compute many models at once, and so gains from being given them.
    """

    name: str
    title: str
    reason = ""
    verdict: str | None = None
    stacked = True

    def __init__(self, network: Network, data: ResidentData, hardware: Hardware) -> None:
        """Refuse a network whose input shape or number of classes is not the dataset's."""
        if (network.shape, network.classes) != (data.dataset.shape, data.dataset.classes):
            raise ValueError("the network was built for another dataset")
        self.network = network
        self.data = data
        self.hardware = hardware

    def __str__(self) -> str:
        """Return a phrase that tells the user which training code is in use, and why.

        An example is "plain PyTorch operators, since resources.backend is plain".
        """
        return f"{self.title}, since {self.reason}"

    @abstractmethod
    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        """Run each job (one client's local training) and return the models, (jobs, parameters)."""

    @abstractmethod
    def outputs(self, models: Tensor) -> Tensor:
        """Return the models' outputs on the test set, (models, examples, classes)."""

    @abstractmethod
    def score(self, models: Tensor) -> Tensor:
        """Return each model's test accuracy and mean cross-entropy, (models, 2), on the device."""

    def named_scores(
        self,
        models: Tensor,
        metrics: Sequence[str],
        positive: int | None,
        rows: np.ndarray | None = None,
    ) -> Tensor:
        """Return each model's test scores on the named metrics, (models, metrics).

        The metrics are computed on the CPU, and the result is moved to the models' device.

        Args:
            models: Flat parameter vectors, (models, parameters).
            metrics: The names of the metrics.
            positive: The positive class, for metrics of binary classification.
            rows: The indices of the test examples to score on, or None for all of them.
        """
        scores = [
            self.data.dataset.scores(self.outputs(chunk).cpu().numpy(), metrics, positive, rows)
            for chunk in self.split_into_chunks(models)
        ]
        return torch.from_numpy(np.concatenate(scores)).to(models.device)

    def split_into_chunks(self, models: Tensor) -> Sequence[Tensor]:
        """Split (models, parameters) into chunks whose test outputs take little memory."""
        outputs_per_model = len(self.data.y_test) * self.network.classes
        return models.split(max(1, _MAX_OUTPUTS_AT_ONCE // outputs_per_model))

    def check_jobs(self, jobs: Sequence[Job]) -> None:
        """Raise IndexError if a job's client has a row or a label that the dataset lacks.

        The fused kernels index memory by rows and labels, and do not check bounds themselves.
        """
        dataset = self.data.dataset
        row_count = len(self.data.y_train)
        # In regression, a client's label is the index of the row that holds the number to predict.
        label_count = row_count if dataset.regression else dataset.classes
        distinct_clients = {id(job.client): job.client for job in jobs}
        for client in distinct_clients.values():
            _check_indices("row", client.rows, row_count)
            _check_indices("label", client.labels, label_count)


def _check_indices(noun: str, indices: np.ndarray, count: int) -> None:
    """Raise IndexError unless every index is at least 0 and below ``count``."""
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise IndexError(f"a {noun} is outside the {count:,} that there are")


def sum_correct_and_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each model's number of correct predictions and summed cross-entropy, (models, 2).

    ``outputs`` are logits, (models, examples, classes), and ``labels`` has shape (examples,).
    """
    labels_per_model = labels.expand(len(outputs), -1)[..., None]
    log_likelihood = outputs.log_softmax(2).gather(2, labels_per_model)
    correct = (outputs.argmax(2) == labels).sum(1, dtype=torch.float64)
    return torch.stack([correct, -log_likelihood.sum((1, 2), dtype=torch.float64)], 1)
