"""Defines the loss that clients minimise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm


@dataclass(frozen=True)
class Loss:
    """The training loss: cross-entropy for classification, and squared error for regression.

    For classification, ``table`` may hold a weight for each class. For regression, it holds the
    standardised target of each training row, and a label is a position in it.
    """

    table: Tensor | None = None
    regression: bool = False

    @classmethod
    def of(cls, data: ResidentData, algorithm: Algorithm) -> "Loss":
        """Return the training loss: cross-entropy, or squared error for a regression dataset.

        Cross-entropy is weighted by ``algorithm.class_weights``, if there are any. Squared error is
        measured against the standardised targets. The weights or targets are put on the data's
        device.
        """
        dataset = data.dataset
        if dataset.regression:
            mean, deviation = dataset.label_moments
            table = (data.y_train - mean) / deviation
        elif algorithm.class_weights:
            table = dataset.class_weights(algorithm.class_weights)
        else:
            return cls()
        return cls(torch.from_numpy(table).float().to(data.device), dataset.regression)

    def negated(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return minus each example's loss, from outputs (..., classes) and labels (...).

        The loss is cross-entropy, times any class weight. For regression it is squared error, and a
        label is the index of the training row that holds the target. The result has the shape of
        ``labels``.
        """
        if self.table is not None and self.regression:
            return -(outputs[..., 0].float() - self.table[labels]).square()
        likelihood = outputs.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return likelihood if self.table is None else likelihood * self.table[labels]
