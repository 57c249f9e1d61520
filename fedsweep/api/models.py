"""Loads the final model that a sweep saved for one of its runs."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsweep.errors import InputError
from fedsweep.results.record import Record

if TYPE_CHECKING:
    from torch import nn


def load_model(
    folder: str | Path, run_id: str, factory: Callable[..., Any] | str | None = None
) -> "nn.Module":
    """Return a run's final model as a PyTorch module on the CPU, in evaluation mode.

    The sweep in ``folder`` must have ``save_models: true``. ``run_id`` is from the table that
    ``export(folder, "runs")`` returns. Reading a folder runs none of its code, so a model of your
    own needs ``factory``: the function or class that built it, or its ``module:name``.

    The module takes standardised inputs, as it did in training. ``model.preparation.inputs(x)``
    makes those from examples in the dataset's own form, and ``model.preparation.labels(outputs)``
    turns its outputs into class names or predicted numbers.
    """
    from fedsweep.sweep.saved_models import read_model

    record = Record.open(folder)
    if run_id in record.saved_models():
        return read_model(record.model_path(run_id), factory)
    statuses = dict(record.scan().runs["run_id", "status"].rows())
    if run_id not in statuses:
        raise InputError(f"{folder} has no run {run_id!r}; `fedsweep export DIR runs` lists them")
    if statuses[run_id] != "done":
        raise InputError(f"run {run_id} has no final model, since its status is {statuses[run_id]}")
    raise InputError(
        f"the model of run {run_id} was not saved. `fedsweep rerun DIR --set save_models=true` "
        "trains a sweep's runs again and saves their models"
    )
