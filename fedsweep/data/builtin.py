"""Load the datasets that a config can name without giving a path.

MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100 are downloaded through torchvision. The digits come
with scikit-learn.
"""

import contextlib
import os
import sys
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.errors import InputError
from fedsweep.folders import cache_folder


@dataclass(frozen=True)
class Builtin:
    """The facts about a built-in dataset that are needed to plan a sweep without loading it.

    Attributes:
        torchvision_class: The name of its class in ``torchvision.datasets``, if it has one.
        shape: One image's channels, height and width.
        train_size: The number of training images.
        test_size: The number of test images.
        classes: The number of classes.
    """

    torchvision_class: str | None
    shape: tuple[int, int, int]
    train_size: int
    test_size: int
    classes: int = 10


BUILTINS = {
    "digits": Builtin(None, (1, 8, 8), 1_437, 360),
    "mnist": Builtin("MNIST", (1, 28, 28), 60_000, 10_000),
    "fashion-mnist": Builtin("FashionMNIST", (1, 28, 28), 60_000, 10_000),
    "cifar10": Builtin("CIFAR10", (3, 32, 32), 50_000, 10_000),
    "cifar100": Builtin("CIFAR100", (3, 32, 32), 50_000, 10_000, classes=100),
}


def load_builtin(name: str) -> Dataset:
    """Return the built-in dataset of this name, and download it first if it is not in the cache.

    ``name`` is "digits", "mnist", "fashion-mnist", "cifar10" or "cifar100". Of several processes
    that start together, only one downloads it.
    """
    class_name = BUILTINS[name].torchvision_class
    if class_name is None:
        return _load_digits()

    import torchvision
    from filelock import FileLock

    dataset_class = getattr(torchvision.datasets, class_name)
    root = cache_folder()
    with contextlib.suppress(OSError):  # If the folder cannot be made, the download reports that.
        root.mkdir(parents=True, exist_ok=True)
    writable = os.access(root, os.W_OK)
    lock = FileLock(root / f"{name}.lock") if writable else contextlib.nullcontext()
    try:
        with lock, contextlib.redirect_stdout(sys.stderr):
            train = dataset_class(root, train=True, download=True)
            test = dataset_class(root, train=False, download=True)
            dataset = from_arrays(
                np.asarray(train.data),
                np.asarray(train.targets),
                np.asarray(test.data),
                np.asarray(test.targets),
            )
            # torchvision checks what it downloads, but not what it has unpacked.
            _check_unchanged(dataset, root / f"{name}.sha256", writable)
    except (OSError, RuntimeError) as error:
        files, folder = _expected_files(dataset_class, root, class_name)
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"cannot download or read {name} ({cause}). "
            f"Put {files} in {folder}, or give the dataset a `path:` in the config."
        ) from error
    return dataset


def _check_unchanged(dataset: Dataset, hash_file: Path, writable: bool) -> None:
    """Raise RuntimeError if the dataset's hash is not the one in the file.

    If there is no such file yet and its folder is ``writable``, the hash is saved for next time.
    """
    fingerprint = dataset.fingerprint().encode()
    if hash_file.exists() and hash_file.read_bytes() != fingerprint:
        raise RuntimeError(f"its files no longer match {hash_file.name}; delete them and it")
    if writable and not hash_file.exists():
        hash_file.write_bytes(fingerprint)


def _expected_files(dataset_class: Any, root: Path, class_name: str) -> tuple[str, Path]:
    """Return the names of the files that a torchvision dataset downloads, and their folder."""
    if hasattr(dataset_class, "resources"):  # MNIST and the datasets like it have several files.
        names = [file_name for file_name, _ in dataset_class.resources]
        return ", ".join(names), root / class_name / "raw"
    return dataset_class.filename, root


def _load_digits() -> Dataset:
    """Return scikit-learn's 8×8 digits, with every fifth image in the test set."""
    # The file is read directly, because importing scikit-learn would take longer than a run.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    images = table[:, :-1].reshape(-1, 8, 8) / 16
    labels = table[:, -1].astype(int)
    is_test = np.arange(len(labels)) % 5 == 0
    return from_arrays(images[~is_test], labels[~is_test], images[is_test], labels[is_test])
