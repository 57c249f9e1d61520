"""Writes a run's final model to a file, and reads it back without running any code from that.

The file is a NumPy ``.npz`` archive. It has an array for each of the module's parameters and
buffers, under PyTorch's name for it, and a description in JSON under ``DESCRIPTION``.
"""

import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from fedsweep.data.dataset import as_examples
from fedsweep.data.resident import ResidentData
from fedsweep.errors import InputError, unknown_name_error
from fedsweep.federation.settings import RunSpec
from fedsweep.seeds import seeded
from fedsweep.tables.encoding import Feature
from fedsweep.tables.new_rows import encode_new_rows
from fedsweep.training.builtin_models import MODELS
from fedsweep.training.custom import CustomNetwork
from fedsweep.training.models import build_network
from fedsweep.training.network import Network

DESCRIPTION = ".fedsweep"
"""No tensor of a module can have this name."""


@dataclass(frozen=True)
class Preparation:
    """Converts between a dataset's own examples and labels, and what its model takes and gives."""

    mean: list[float]
    """What is subtracted from each channel or feature, after bytes are scaled to [0, 1]."""
    deviation: list[float]
    """What each channel or feature is then divided by."""
    scale: float
    classes: list[str]
    """The name of the class behind each output. It is empty for a regression."""
    label_moments: list[float] | None
    """For a regression, the mean and the standard deviation by which labels were standardised."""
    features: list[dict[str, Any]]
    """For a table, the fields of each ``Feature`` that is made from its columns."""

    def inputs(self, examples: Any) -> Tensor:
        """Return examples in the dataset's own form, such as images of bytes, as model inputs.

        A table's rows are a polars or pandas frame, or a dict of columns.
        """
        if self.features:
            features = [Feature(**fields) for fields in self.features]
            examples = encode_new_rows(features, pl.DataFrame(examples))
        laid_out = torch.tensor(as_examples(np.asarray(examples), "examples")) * self.scale
        by_channel = (-1,) + (1,) * (laid_out.ndim - 2)
        mean, deviation = (torch.tensor(x).view(by_channel) for x in (self.mean, self.deviation))
        return (laid_out - mean) / deviation

    def labels(self, outputs: Tensor) -> np.ndarray:
        """Return the predicted classes' names, or for a regression the predicted numbers."""
        values = outputs.detach().cpu().numpy()
        if self.label_moments is None:
            return np.array(self.classes)[values.argmax(axis=1)]
        mean, deviation = self.label_moments
        return mean + deviation * values[:, 0]


def model_file(spec: RunSpec, network: Network, data: ResidentData, model: Tensor) -> bytes:
    """Return the content of the file for a run's flat ``model``, which was trained on ``data``."""
    with seeded(0):
        module = network.module()
    network.load(module, model.cpu())
    dataset = data.dataset
    preparation = Preparation(
        mean=data.mean.flatten().tolist(),
        deviation=data.deviation.flatten().tolist(),
        scale=data.scale,
        classes=list(dataset.names or map(str, range(dataset.classes))),
        label_moments=list(dataset.label_moments) if dataset.regression else None,
        # A number's first divisor is its column's largest cell. So that the file does not reveal
        # that cell, only the product of the divisors is saved.
        features=[
            vars(each) | {"divisors": [math.prod(each.divisors)]} for each in dataset.features
        ],
    )
    description = {
        "model": spec.training.model,
        "args": spec.training.model_args,
        "shape": dataset.shape,
        "classes": dataset.classes,
        "integers": dataset.integers and spec.standardize is False,
        "preparation": vars(preparation),
    }
    arrays: dict[str, Any] = {DESCRIPTION: np.array(json.dumps(description))}
    for name, tensor in network.tensors(module).items():
        arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
    # numpy.savez would take a tensor that is named "file" for its own argument.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    return buffer.getvalue()


def read_model(path: Path, factory: Callable[..., nn.Module] | str | None) -> nn.Module:
    """Return the model in a file, in evaluation mode. ``factory`` builds a user's own module."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        description = json.loads(str(arrays.pop(DESCRIPTION)))
        preparation = Preparation(**description["preparation"])
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged; delete it, and `fedsweep rerun` the sweep") from error
    network = _network(description, factory)
    with seeded(0):
        module = network.module()
    tensors = network.tensors(module)
    differing = [
        name
        for name in sorted(tensors.keys() | arrays.keys())
        if name not in tensors or name not in arrays or tensors[name].shape != arrays[name].shape
    ]
    if differing:
        raise InputError(f"the factory's model is not the saved one: they differ in {differing[0]}")
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(arrays[name]))
    vars(module)["preparation"] = preparation
    return module.eval()


def _network(
    description: dict[str, Any], factory: Callable[..., nn.Module] | str | None
) -> Network:
    """Build the network that a file describes. The file itself can name only a built-in one."""
    name = description["model"]
    sizing = tuple(description["shape"]), description["classes"]
    if factory is not None:
        return CustomNetwork(factory, *sizing, description["args"], description["integers"])
    if ":" in name:
        raise InputError(
            f"this run trained {name!r}, which is code of somebody's own. If you trust it, import "
            "it and pass it as factory"
        )
    if name not in MODELS:
        raise unknown_name_error("model", name, MODELS)
    return build_network(name, *sizing, description["args"])
