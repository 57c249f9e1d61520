"""Finds strategies that are one rule under two names, as FedAvgM with its defaults is FedAvg."""

from collections.abc import Mapping
from typing import Any

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY, RuleKey, rule_key

_FLOWER_FED_AVG = ("flwr.serverapp.strategy:FedAvg", "flwr.server.strategy:FedAvg")


def find_equivalent_strategies(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Map the label of each strategy that is equivalent to an earlier one to that one's label.

    ``settings`` has the stored settings of one run for each label, all on the same clients. Two
    strategies are equivalent if clients train alike and every coalition gets the same model.
    """
    first_labels: dict[str, str] = {}
    equivalents = {}
    for label, run in settings.items():
        if not {"strategy", "training", "clients"} <= run.keys():
            continue  # The settings of a recorded Flower app do not say enough.
        key = repr((_rule_key_of_run(run), sorted(run["training"].items())))
        first_label = first_labels.setdefault(key, label)
        if first_label != label:
            equivalents[label] = first_label
    return equivalents


def _rule_key_of_run(run: Mapping[str, Any]) -> RuleKey:
    """Return a key that is equal for runs' settings whose strategies aggregate alike."""
    name, args = run["strategy"]["name"], run["strategy"]["args"]
    if name in _FLOWER_FED_AVG and not args:
        name = NEUTRAL_STRATEGY
    players = run.get("participation") or run["clients"]
    return rule_key(name, args, players, equal_steps="local_steps" in run["training"])
