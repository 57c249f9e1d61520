"""Counts the work that a config asks for, without running any of it."""

from collections.abc import Mapping
from typing import Any, cast

from fedsweep.api.types import Config, Plan
from fedsweep.pages.result import with_notebook_display
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import asks_for_gpus, shards


def plan(config: Config, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Count a sweep's runs and work without running it, and warn of what its results cannot show.

    ``config`` is a YAML file or a dict, and ``overrides`` replace its values by dotted key, as in
    ``{"training.lr": 0.01}``.

    Returns a dict with the numbers of ``runs`` and of ``shards`` (groups of runs that are scheduled
    together), counts of work such as training ``rounds``, and the warnings as ``cautions``. Data is
    read only if it is needed to learn who the clients are. Shards are counted for GPUs only if the
    config asks for them.
    """
    study = read_study(config, overrides)
    runs = study.grid()
    counts = {
        "name": study.config.name,
        "runs": len(runs),
        "shards": len(shards(study, runs, asks_for_gpus(study))),
        **study.work(runs),
        "cautions": study.cautions(runs),
    }
    return with_notebook_display(cast(Plan, counts))
