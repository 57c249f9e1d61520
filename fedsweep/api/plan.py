"""Counting a config's work."""

from collections.abc import Mapping
from typing import Any, cast

from fedsweep.api.types import Config, Plan
from fedsweep.pages.result import shown
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import asks_for_gpus, shards


def plan(config: Config, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Count a config's ``runs``, ``shards`` and work, and give ``cautions`` on what it cannot show.

    It reads data only where that names the clients. Shards are counted for GPUs only if the config
    asks for them.
    """
    study = read_study(config, overrides)
    runs = study.grid()
    count = len(shards(study, runs, asks_for_gpus(study)))
    counts = {"name": study.config.name, "runs": len(runs), "shards": count}
    return shown(cast(Plan, counts | study.work(runs) | {"cautions": study.cautions(runs)}))
