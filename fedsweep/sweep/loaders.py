"""Gets a dataset from a user's loader function, which runs on the driver alone."""

import contextlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedsweep.clients.sites import Sites, numbered
from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.errors import InputError, errors_about, unknown_name_error
from fedsweep.guest_code import guest_code
from fedsweep.seeds import seeded
from fedsweep.sweep.usercode import UserFunction, locate
from fedsweep.tables.stacking import TEST

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
CLIENT = "client"
"""The optional key under which a loader names the client of each training example."""


def load(loader: UserFunction, folder: Path, regression: bool) -> Dataset | Sites:
    """Call a user's loader in ``folder``. Return a dataset, or ``Sites`` if it names clients.

    A loader is a function that returns a dict of training and test arrays. ``Sites`` holds examples
    together with the named client that owns each. ``regression`` says that the labels are numbers
    to predict, and not classes.
    """
    code = locate(loader.name, folder)
    subject = f"cannot use the loader {loader.name}"
    # The data is hashed into the runs' ids, so a loader that draws numbers must draw the same ones.
    with guest_code(subject), code.fresh(), contextlib.chdir(folder):
        with seeded(0):
            function = pkgutil.resolve_name(loader.name)
        with seeded(0):  # Only now is PyTorch among the libraries to seed, if the module needs it.
            given = function(**loader.args)
    with errors_about(subject):
        arrays = _checked_arrays(given)
        dataset = from_arrays(*(arrays[key] for key in _ARRAYS), regression=regression)
        return _group_by_client(dataset, arrays[CLIENT]) if CLIENT in arrays else dataset


def _checked_arrays(given: Any) -> dict[str, np.ndarray]:
    """Return a loader's dict with NumPy arrays as values, or refuse one of the wrong form."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"it returned {type(given).__name__}, and must return a dict of {', '.join(_ARRAYS)}"
        )
    allowed = (*_ARRAYS, CLIENT)
    unexpected = [key for key in given if key not in allowed]
    if unexpected:
        raise unknown_name_error("key", str(unexpected[0]), allowed)
    missing = [key for key in _ARRAYS if key not in given]
    if missing:
        raise InputError(f"its dict lacks {', '.join(missing)}")
    arrays = {}
    for key, values in given.items():
        try:
            array = np.asarray(values)
            # pandas holds text as objects.
            arrays[key] = np.array(array.tolist()) if array.dtype == object else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{key} is no array of examples of one shape: {error}") from error
        if arrays[key].dtype == object or _has_missing_text(values, arrays[key]):
            raise InputError(f"{key} must hold numbers or text, and none may be missing")
    return arrays


def _has_missing_text(given: Any, array: np.ndarray) -> bool:
    """Return whether NaN stood among texts, which NumPy has turned into the text "nan"."""
    if array.dtype.kind != "U":
        return False
    suspects = np.asarray(given, dtype=object)[array == "nan"]
    return not all(isinstance(value, str) for value in suspects)


def _group_by_client(dataset: Dataset, clients: np.ndarray) -> Sites:
    """Group a dataset's training examples by ``clients``, which names the owner of each."""
    if clients.shape != dataset.y_train.shape:
        raise InputError(
            f"{CLIENT} has shape {clients.shape}, but must hold one name for each of the "
            f"{len(dataset.y_train):,} training examples"
        )
    names, owners = numbered(clients)
    order = owners.argsort(kind="stable")
    return Sites(
        clients=tuple(names),
        owners=np.concatenate([owners[order], np.full(len(dataset.y_test), TEST)]),
        examples=np.concatenate([dataset.x_train[order], dataset.x_test]),
        labels=np.concatenate([dataset.y_train[order], dataset.y_test]),
        classes=dataset.names,
        test_share=1.0,
        regression=dataset.regression,
        integers=dataset.integers,
    )
