"""A dataset that lives on the device and hands out standardised batches."""

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.augment import crop_and_flip, draws, jitter
from fedsweep.data.dataset import Dataset


class ResidentData:
    """Bytes are scaled to [0, 1]. With ``standardize``, every channel (or feature) is then
    standardised by the training set's mean and deviation.
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device,
        augment: bool = False,
        standardize: bool = True,
    ) -> None:
        self.dataset, self.device, self.augment = dataset, device, augment
        self.x_train = _tensor(dataset.x_train, device)
        self.scale = 1 / 255 if dataset.x_train.dtype == np.uint8 else 1.0
        shape = (dataset.shape[0], *[1] * (len(dataset.shape) - 1))
        unchanged = np.zeros(shape), np.full(shape, 1 / self.scale)
        mean, deviation = _moments(dataset.x_train) if standardize else unchanged
        self.mean, self.deviation = (
            torch.tensor(moment * self.scale, dtype=torch.float32, device=device)
            for moment in (mean, deviation)
        )
        self.x_test = self._standard(_tensor(dataset.x_test, device) * self.scale)
        self.y_test = torch.tensor(dataset.y_test, device=device)

    def batch(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Training rows (lanes, batch) as examples (lanes, batch, ...), given a key per lane."""
        if self.augment:
            draw = draws(keys, rows.shape[1])
            images = jitter(crop_and_flip(self.x_train, rows.flatten(), draw), draw, self.scale)
            # Within [0, 1], one pass standardises as precisely as two.
            examples = torch.addcmul(-self.mean / self.deviation, images, 1 / self.deviation)
        else:
            examples = self._standard(self.x_train.index_select(0, rows.flatten()) * self.scale)
        return examples.unflatten(0, rows.shape)

    def _standard(self, examples: Tensor) -> Tensor:
        return examples.sub_(self.mean).div_(self.deviation)


def _tensor(examples: np.ndarray, device: torch.device) -> Tensor:
    """A copy with plain strides: one channel can pass for channels-last, which breaks ``view``."""
    return torch.tensor(examples.reshape(-1), device=device).view(examples.shape)


def _moments(examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation along axis 1, in pieces, so that no float copy of the whole is made."""
    axes = (0, *range(2, examples.ndim))
    mean = examples.mean(axes, dtype=np.float64, keepdims=True)
    pieces = np.array_split(examples, examples.size // 2**20 + 1)
    squares = sum(np.square(piece - mean).sum(axes, keepdims=True) for piece in pieces)
    deviation = np.sqrt(squares * examples.shape[1] / examples.size)
    return mean[0], np.where(deviation > 0, deviation, 1)[0]
