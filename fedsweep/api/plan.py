"""Counts the work that a config asks for, without running any of it."""

from collections.abc import Mapping
from typing import Any, cast

from fedsweep.api.types import Config, Plan
from fedsweep.pages.result import with_notebook_display
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import asks_for_gpus, shards


def plan(config: Config, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Count a sweep's runs and work without running it, and warn of what its results cannot show.

    Returns the numbers of ``runs`` and of ``shards`` (groups of runs that are scheduled together),
    counts of work, and the ``cautions``. Data is read only where it names the clients. Shards are
    counted for GPUs only if the config asks for them.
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
