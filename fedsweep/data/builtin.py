"""The datasets that need no path: four through torchvision, and scikit-learn's digits."""

import contextlib
import os
import sys
from dataclasses import dataclass
from importlib.metadata import distribution

import numpy as np

from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.errors import InputError
from fedsweep.folders import cache_folder


@dataclass(frozen=True)
class Builtin:
    """What planning needs to know of a dataset without loading it."""

    torchvision_class: str | None
    shape: tuple[int, int, int]
    train_size: int
    test_size: int


BUILTINS = {
    "digits": Builtin(None, (1, 8, 8), 1_437, 360),
    "mnist": Builtin("MNIST", (1, 28, 28), 60_000, 10_000),
    "fashion-mnist": Builtin("FashionMNIST", (1, 28, 28), 60_000, 10_000),
    "cifar10": Builtin("CIFAR10", (3, 32, 32), 50_000, 10_000),
    "cifar100": Builtin("CIFAR100", (3, 32, 32), 50_000, 10_000),
}


def load_builtin(name: str) -> Dataset:
    """Load a built-in dataset. Of the processes that start together, only one downloads it."""
    class_name = BUILTINS[name].torchvision_class
    if class_name is None:
        return _digits()

    import torchvision
    from filelock import FileLock

    source, root = getattr(torchvision.datasets, class_name), cache_folder()
    with contextlib.suppress(OSError):  # Downloading will say so.
        root.mkdir(parents=True, exist_ok=True)
    writable = os.access(root, os.W_OK)
    lock = FileLock(root / f"{name}.lock") if writable else contextlib.nullcontext()
    try:
        with lock, contextlib.redirect_stdout(sys.stderr):
            parts = [source(root, train=train, download=True) for train in (True, False)]
            dataset = from_arrays(*(np.asarray(a) for p in parts for a in (p.data, p.targets)))
            # torchvision checks what it downloads, but not what it has unpacked.
            first, fingerprint = root / f"{name}.sha256", dataset.fingerprint().encode()
            if first.exists() and first.read_bytes() != fingerprint:
                raise RuntimeError(f"its files no longer match {first.name}; delete them and it")
            if writable and not first.exists():
                first.write_bytes(fingerprint)
    except (OSError, RuntimeError) as error:
        if hasattr(source, "resources"):
            files, folder = ", ".join(f for f, _ in source.resources), root / class_name / "raw"
        else:
            files, folder = source.filename, root
        raise InputError(
            f"cannot download or read {name} ({' '.join(str(error).split())[:200]}). "
            f"Put {files} in {folder}, or give the dataset a `path:` in the config."
        ) from error
    return dataset


def _digits() -> Dataset:
    """Every fifth image is a test image. Importing scikit-learn would take longer than a run."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 8, 8) / 16, table[:, -1].astype(int)
    test = np.arange(len(labels)) % 5 == 0
    return from_arrays(images[~test], labels[~test], images[test], labels[test])
