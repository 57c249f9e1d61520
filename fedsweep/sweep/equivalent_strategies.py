"""Strategies that are one rule under two names, as FedAvgM with its defaults is FedAvg."""

from collections.abc import Mapping
from typing import Any

_PLAIN_AVERAGES: tuple[tuple[str, dict[str, float]], ...] = (
    ("FedAvgM", {"server_learning_rate": 1, "server_momentum": 0}),
    ("FedProx", {"proximal_mu": 0}),
    ("flwr.serverapp.strategy:FedAvg", {}),
    ("flwr.server.strategy:FedAvg", {}),
)


def twins(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Each strategy that repeats an earlier one, with that one's label.

    ``settings`` has the stored settings of one run for each label, all on the same clients.
    """
    first: dict[str, str] = {}
    found = {}
    for label, own in settings.items():
        if {"strategy", "training", "clients"} <= own.keys():  # A recording's do not tell.
            strategy, training = own["strategy"], own["training"]
            players = own.get("participation") or own["clients"]
            rule = _rule(strategy["name"], strategy["args"], players, "local_steps" in training)
            if first.setdefault(key := repr((rule, sorted(training.items()))), label) != label:
                found[label] = first[key]
    return found


def _rule(name: str, args: Mapping[str, Any], players: int, equal_steps: bool) -> tuple[Any, ...]:
    """Equal for strategies that make the same model of every coalition of so many players."""
    sizes = range(1, players + 1)
    if name == "FedRandom":
        pool = (dict(entry) for entry in args["pool"])
        rules = [_rule(entry.pop("name"), entry, players, equal_steps) for entry in pool]
        return rules[0] if len(rules) == 1 else (name, *rules)
    if name == "FedMedian":
        return "trimmed", *((size - 1) // 2 for size in sizes)
    if name == "FedTrimmedAvg":
        return "trimmed", *(int(args["beta"] * size) for size in sizes)
    if name in ("Krum", "MultiKrum"):
        kept = args.get("num_nodes_to_select", 1)
        neighbours = max(1, players - args["num_malicious_nodes"] - 2)
        return ("Krum", kept, neighbours) if kept < players else ("FedAvg",)
    if (name, args) in _PLAIN_AVERAGES or (name == "FedNova" and equal_steps):
        return ("FedAvg",)
    return name, *sorted(args.items())
