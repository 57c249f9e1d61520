"""Money per client, from one federation's stored games and from nothing else."""

import shlex
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from fedsweep import __version__
from fedsweep.analysis.conventions import OPTIONS, Conventions, configured
from fedsweep.analysis.values import (
    ROUNDING,
    round_values,
    round_weights,
    to_shares,
    totals,
    unsupported,
)
from fedsweep.errors import InputError, unknown
from fedsweep.games.money import apportion
from fedsweep.results.axes import Axes, as_text, paid_metric
from fedsweep.results.horizontal import StoredRun, read_runs
from fedsweep.results.record import Record


def compute_payout(
    record: Record,
    amount: Decimal,
    chosen: dict[str, Any],
    options: dict[str, Any],
    rounds: tuple[int, int] | None,
    halting_round: int | None,
) -> tuple[dict[str, Any], list[StoredRun]]:
    """A statement's content, and the runs that decide it. Those are ``chosen`` by their axes."""
    scanned = record.scan().runs
    axes, conventions = Axes(scanned), Conventions.parse(options, paid_metric(scanned))
    if conventions.negatives != "clip":
        raise InputError("an amount is never negative, so a payout always clips negative totals")
    notes = [
        f"The sweep's report uses {key} = {value}. A payout does so only when it is asked to."
        for key, value in configured(record).items()
        if key in OPTIONS
        and key not in (*options, "negatives")
        and value != getattr(conventions, key)
    ]
    trial, paying = _choose(scanned, axes, chosen, notes)
    stored = {found.run_id: found for found in read_runs(record, trial)}
    runs = [stored[run_id] for run_id in trial["run_id"]]
    for found in runs:
        if reason := unsupported(found, conventions):
            raise InputError(f"run {found.run_id}: {reason}")
    first, last = _period(rounds, halting_round, runs[0].rounds)

    raw = np.array([totals(found, conventions, first, last) for found in runs])
    shares, pays = to_shares(raw, "clip"), trial["run_id"].is_in(paying).to_numpy()
    each = np.array([apportion(amount, row) for row in shares], dtype=float)
    mean = shares[pays].mean(axis=0)
    alike = trial["strategy"].is_in(trial.filter(pays)["strategy"].to_list()).to_numpy()
    ranges = {
        "replicate": _range(trial.filter(alike), "replicate", shares[alike], amount),
        "strategy": _range(trial, "strategy", shares, amount),
    }
    _note_fallbacks(raw[pays], notes)
    if ranges["replicate"] is None:
        notes.append("There are no replicates, so how far chance moves these amounts is unknown.")
    paid = [found for found, counts in zip(runs, pays, strict=True) if counts]
    error = _sampling_error(paid, conventions, first, last, raw[pays], amount)
    statement = {
        "fedsweep": __version__,
        "sweep": record.manifest["name"],
        "federation": trial.select(axes.trial).row(0, named=True),
        "budget": float(amount),
        "rounds": [first, last],
        "round_weights": round_weights(last - first + 1, conventions.weights).tolist(),
        "conventions": {key: getattr(conventions, key) for key in OPTIONS},
        "clients": [
            {
                "client": client,
                "name": runs[0].names[client],
                "size": int(runs[0].sizes[client]),
                "share": float(mean[client]),
                "amount": float(money),
                "low": float(min(each[:, client].min(), money)),
                "high": float(max(each[:, client].max(), money)),
                **{f"{axis}_range": r and r[client] for axis, r in ranges.items()},
                "sampling_error": None if error is None else float(error[client]),
            }
            for client, money in enumerate(apportion(amount, mean))
        ],
        "runs": [
            {**row, "totals": raw[i].tolist(), "shares": shares[i].tolist()}
            for i, row in enumerate(
                trial.select("run_id", "strategy", "replicate", "file").to_dicts()
            )
            if pays[i]
        ],
        "notes": notes,
    }
    return statement, paid


def _choose(
    runs: pl.DataFrame, axes: Axes, chosen: dict[str, Any], notes: list[str]
) -> tuple[pl.DataFrame, list[str]]:
    """The finished runs of one trial, and the ids of those among them that decide the amounts."""
    matching = runs
    for axis, value in chosen.items():
        if axis not in (*axes.selectors, "run_id"):
            raise unknown("axis", axis, axes.selectors)
        known = matching[axis].unique(maintain_order=True).to_list()
        found = [k for k in known if k == value] or [
            k for k in known if as_text(k).lower() == as_text(value).lower()
        ]
        if not found:
            listed = ", ".join(as_text(k) for k in known[:12]) + ", …" * (len(known) > 12)
            raise InputError(f"no run has {axis} {as_text(value)}; there is {listed}")
        matching = matching.filter(pl.col(axis).eq_missing(found[0]))
    same = [pl.col(axis).eq_missing(matching[axis][0]) for axis in axes.trial]
    if open_axes := [axis for axis in axes.trial if matching[axis].n_unique() > 1]:
        flags = " ".join(_option(a, matching[a][0], axes) for a in open_axes)
        notes.append(
            f"The sweep holds {matching.n_unique(axes.trial):,} such federations, each with its "
            f"own clients. This is the first ({flags}); those options choose another."
        )
    matching = matching.filter(same)
    paying = matching.filter(status="done")["run_id"].to_list()
    unfinished = matching.filter(pl.col("status") != "done")["status"].value_counts().sort("status")
    missing = ", ".join(f"{count} {status}" for status, count in unfinished.iter_rows())
    if not paying:
        raise InputError(f"none of the chosen runs has finished: {missing}")
    if missing:
        notes.append(f"Chosen runs that are left out: {missing}.")
    return runs.filter(*same, status="done").sort("run_id"), paying


def _option(axis: str, value: object, axes: Axes) -> str:
    if axis in axes.grid:
        return f"--where {shlex.quote(f'{axis}={as_text(value)}')}"
    return f"--{axis.replace('_', '-')} {as_text(value)}"


def _period(rounds: tuple[int, int] | None, halting: int | None, count: int) -> tuple[int, int]:
    first, last = rounds or (1, count)
    if not 1 <= first <= last <= count:
        raise InputError(f"rounds {first}:{last} are not a period within the run's 1:{count}")
    if halting is not None and not first <= halting <= last:
        raise InputError(f"the halting round {halting} is not within rounds {first}:{last}")
    return first, halting or last


def _range(
    runs: pl.DataFrame, axis: str, shares: np.ndarray, budget: Decimal
) -> list[list[float]] | None:
    """Each client's least and greatest amount, had one value of ``axis`` alone decided it."""
    groups = [(runs[axis] == value).to_numpy() for value in runs[axis].unique()]
    if len(groups) < 2:
        return None
    amounts = np.array([apportion(budget, shares[group].mean(axis=0)) for group in groups], float)
    return list(np.stack([amounts.min(axis=0), amounts.max(axis=0)], axis=1).tolist())


def _note_fallbacks(raw: np.ndarray, notes: list[str]) -> None:
    if clipped := int((raw < -ROUNDING).any(axis=1).sum()):
        notes.append(f"In {clipped} of {len(raw)} runs a negative total counted as zero.")
    if equal := int((raw <= ROUNDING).all(axis=1).sum()):
        notes.append(f"In {equal} of {len(raw)} runs no total was positive, so shares are equal.")


def _sampling_error(
    runs: list[StoredRun],
    conventions: Conventions,
    first: int,
    last: int,
    raw: np.ndarray,
    budget: Decimal,
) -> np.ndarray | None:
    """Each amount's standard error from sampling coalitions, to first order; None if exact."""
    if all(run.sparse is None for run in runs):
        return None
    weights = round_weights(last - first + 1, conventions.weights) ** 2
    spread = [
        weights @ round_values(run, conventions).stderr[first - 1 : last] ** 2 for run in runs
    ]
    scale = np.maximum(raw.clip(min=0).sum(axis=1, keepdims=True), ROUNDING)
    error = np.minimum(1, np.sqrt((spread / scale**2).sum(axis=0)) / len(runs))
    return (error * float(budget)).round(2) if error.any() else None
