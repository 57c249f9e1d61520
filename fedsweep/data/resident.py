"""Keep a whole dataset on the CPU or GPU, and hand out standardised training batches from it."""

import copy
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.augment import crop_and_flip, draws, jitter
from fedsweep.data.dataset import Dataset


class ResidentData:
    """A dataset whose examples are held as tensors on the device that trains on them.

    Examples of bytes are scaled to [0, 1]. With ``standardize``, every channel (or feature) is then
    standardised by its mean and standard deviation in the training set.

    Attributes:
        x_train: The training examples as they were given. ``batch`` prepares them as it goes.
        y_train: Their labels, as a NumPy array.
        x_test: The test examples, already scaled and standardised.
        y_test: The test labels.
        scale: The factor that examples are scaled by: 1/255 for bytes, and otherwise 1.
        mean: What is subtracted from each channel after scaling.
        deviation: What each channel is then divided by.
        features: What the last frozen backbone made of the examples, under a key that names it.
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device,
        augment: bool = False,
        standardize: bool = True,
    ) -> None:
        """Copy the dataset to the device. With ``augment``, training batches are augmented."""
        self.dataset = dataset
        self.device = device
        self.augment = augment
        self.x_train = _copy_to_device(dataset.x_train, device)
        self.y_train = dataset.y_train
        self.scale = 1 / 255 if dataset.x_train.dtype == np.uint8 else 1.0
        if standardize:
            mean, deviation = dataset.channel_moments
        else:
            # Once they are scaled, these are 0 and 1, which leave the examples as they are.
            shape = (dataset.shape[0],) + (1,) * (len(dataset.shape) - 1)
            mean = np.zeros(shape)
            deviation = np.full(shape, 1 / self.scale)
        self.mean = torch.tensor(mean * self.scale, dtype=torch.float32, device=device)
        self.deviation = torch.tensor(deviation * self.scale, dtype=torch.float32, device=device)
        self.x_test = self._standardise(_copy_to_device(dataset.x_test, device) * self.scale)
        self.y_test = torch.tensor(dataset.y_test, device=device)
        self.features: dict[Hashable, dict[bool, list[Tensor]]] = {}

    def with_examples(self, added: Sequence[tuple[np.ndarray, np.ndarray]]) -> "ResidentData":
        """Return a copy whose training set goes on with these pairs of (examples, labels).

        ``dataset`` stays as it is, and so do the standardisation and the classes' weights.
        """
        examples, labels = zip(*added, strict=True)
        data = copy.copy(self)
        data.x_train = torch.cat(
            [self.x_train, *(_copy_to_device(x, self.device) for x in examples)]
        )
        data.y_train = np.concatenate([self.y_train, *labels])
        data.features = {}
        return data

    def batch(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Return a batch of training examples for each of several models, (models, batch, ...).

        The examples are standardised, and first augmented if that was asked for.

        Args:
            rows: The examples' indices in the training set, (models, batch).
            keys: A random key for each model's batch, which decides its augmentation, (models,).
        """
        if self.augment:
            draw = draws(keys, rows.shape[1])
            images = jitter(crop_and_flip(self.x_train, rows.flatten(), draw), draw, self.scale)
            # For pixels within [0, 1], one pass standardises as precisely as two.
            examples = torch.addcmul(-self.mean / self.deviation, images, 1 / self.deviation)
        else:
            examples = self.unaugmented(rows.flatten())
        return examples.unflatten(0, rows.shape)

    def unaugmented(self, rows: Tensor) -> Tensor:
        """Return the standardised training examples that have these indices."""
        return self._standardise(self.x_train.index_select(0, rows) * self.scale)

    def _standardise(self, examples: Tensor) -> Tensor:
        """Standardise scaled examples in place, and return them."""
        return examples.sub_(self.mean).div_(self.deviation)


def _copy_to_device(examples: np.ndarray, device: torch.device) -> Tensor:
    """Return a copy of the examples on the device, with ordinary row-major strides."""
    # Copied in their own shape, images of one channel can pass for channels-last, and then
    # ``view`` fails on them.
    return torch.tensor(examples.reshape(-1), device=device).view(examples.shape)
