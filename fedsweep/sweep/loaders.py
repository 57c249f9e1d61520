"""A dataset from a function of the user's, which runs on the driver alone."""

import contextlib
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedsweep.clients.sites import Sites, numbered
from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.errors import InputError, about, explain, unknown
from fedsweep.sweep.usercode import UserFunction, locate
from fedsweep.tables.stacking import TEST

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
CLIENT = "client"


def load(loader: UserFunction, folder: Path, regression: bool) -> Dataset | Sites:
    """What the function returns when it is called in ``folder``; ``Sites`` if it names clients."""
    code = locate(loader.name, folder)
    with about(f"cannot use the loader {loader.name}"):
        try:
            with code.fresh(), contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
                given = pkgutil.resolve_name(loader.name)(**loader.args)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(explain(error)) from error
        arrays = _arrays(given)
        dataset = from_arrays(*(arrays[key] for key in _ARRAYS), regression=regression)
        return _by_client(dataset, arrays[CLIENT]) if CLIENT in arrays else dataset


def _arrays(given: Any) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping):
        raise InputError(
            f"it returned {type(given).__name__}, and must return a dict of {', '.join(_ARRAYS)}"
        )
    for key in given.keys() - {*_ARRAYS, CLIENT}:
        raise unknown("key", str(key), (*_ARRAYS, CLIENT))
    if missing := [key for key in _ARRAYS if key not in given]:
        raise InputError(f"its dict lacks {', '.join(missing)}")
    arrays = {}
    for key, values in given.items():
        try:
            array = np.asarray(values)
            # pandas holds text as objects.
            arrays[key] = np.array(array.tolist()) if array.dtype == object else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{key} is no array of examples of one shape: {error}") from error
        if arrays[key].dtype == object:
            raise InputError(f"{key} must hold numbers or text, and none may be missing")
    return arrays


def _by_client(dataset: Dataset, clients: np.ndarray) -> Sites:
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
