"""A horizontal statement's figures, from its games. Paying and verifying both come through here."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.retrained import Retrained
from fedsweep.analysis.values import ROUNDING, round_values, round_weights, to_shares, totals
from fedsweep.games.money import apportion, as_budget
from fedsweep.results.horizontal import StoredRun


def settle(
    statement: Mapping[str, Any], paid: list[StoredRun], conventions: Conventions
) -> dict[str, Any]:
    """The statement with every figure that follows from the ``paid`` runs' games.

    Its ``other_runs`` bring their totals, which only the ranges use.
    """
    raw = np.array([totals(run, conventions, 1, run.rounds) for run in paid])
    retrained = retrained_of(statement, paid, conventions)
    runs = [
        {**entry, "totals": own.tolist()} for entry, own in zip(statement["runs"], raw, strict=True)
    ]
    runs = [entry | {"shares": _shares(entry).tolist()} for entry in runs]
    shares = retrained.shares if retrained else np.mean([entry["shares"] for entry in runs], axis=0)
    columns: dict[str, Any] = {"share": shares.tolist(), "amount": [None] * len(shares)}
    if statement["budget"] is not None:
        columns |= _money(statement, runs, shares, retrained)
        error = None if retrained else _sampling_error(paid, conventions, raw)
        columns["sampling_error"] = (
            error and np.round(np.multiply(error, statement["budget"]), 2).tolist()
        )
    columns |= retrained.by_client() if retrained else {}
    longest = max(run.rounds for run in paid)
    return {
        **statement,
        **({"scores": retrained.scores()} if retrained else {}),
        "round_weights": round_weights(longest, conventions.weights).tolist(),
        "clients": [
            {**client, **{key: column and column[number] for key, column in columns.items()}}
            for number, client in enumerate(statement["clients"])
        ],
        "runs": runs,
    }


def _shares(run: Mapping[str, Any]) -> np.ndarray:
    return to_shares(np.array(run["totals"]), "clip", np.array(run.get("took_part", True)))


def retrained_of(
    statement: Mapping[str, Any], paid: list[StoredRun], conventions: Conventions
) -> Retrained | None:
    like_noise = [client.get("like_noise", False) for client in statement["clients"]]
    return Retrained(paid, conventions, like_noise) if paid[0].retrained else None


def amounts(budget: float, shares: Any) -> list[float]:
    return list(map(float, apportion(as_budget(f"{budget:.2f}"), shares)))


def _money(
    statement: Mapping[str, Any],
    runs: list[dict[str, Any]],
    shares: np.ndarray,
    retrained: Retrained | None,
) -> dict[str, Any]:
    """The amounts, and ranges that each vary one axis and hold the other at what was chosen."""
    budget, every = statement["budget"], [*runs, *statement.get("other_runs", ())]

    def paid_by(group: list[dict[str, Any]]) -> list[float]:
        if not retrained:
            return amounts(budget, np.mean([_shares(entry) for entry in group], axis=0))
        mean = np.mean([entry["totals"] for entry in group], axis=0)
        return amounts(budget, to_shares(mean * ~retrained.unpaid, "clip"))

    def over(varied: Callable[[Any], Any], held: Callable[[Any], Any]) -> Any:
        groups: dict[Any, list[dict[str, Any]]] = {}
        chosen = set(map(held, runs))
        for entry in (entry for entry in every if held(entry) in chosen):
            groups.setdefault(varied(entry), []).append(entry)
        each = np.array([paid_by(group) for group in groups.values()])
        return np.stack([each.min(0), each.max(0)], axis=1).tolist() if len(each) > 1 else None

    def replicate(entry: Any) -> Any:
        return entry.get("seed"), entry["replicate"]

    def strategy(entry: Any) -> Any:
        return entry["strategy"]

    singly = np.array([amounts(budget, shares), *(paid_by([entry]) for entry in every)])
    return {
        "amount": singly[0].tolist(),
        "low": singly.min(axis=0).tolist(),
        "high": singly.max(axis=0).tolist(),
        "replicate_range": over(replicate, strategy),
        "strategy_range": over(strategy, replicate),
    }


def _sampling_error(runs: list[StoredRun], conventions: Conventions, raw: np.ndarray) -> Any:
    """Each share's standard error from sampling coalitions, to first order; None if exact."""
    if all(run.sparse is None for run in runs):
        return None
    spread = [
        round_weights(run.rounds, conventions.weights) ** 2
        @ round_values(run, conventions).stderr ** 2
        for run in runs
    ]
    scale = np.maximum(raw.clip(min=0).sum(axis=1, keepdims=True), ROUNDING)
    error = np.minimum(1, np.sqrt((spread / scale**2).sum(axis=0)) / len(runs))
    return error.tolist() if error.any() else None
