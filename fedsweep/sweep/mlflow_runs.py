"""Turns a horizontal sweep's stored runs into the parameters, tags and metrics of MLflow runs."""

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from fedsweep.games.direction import DIRECTION, is_direction, solve_direction
from fedsweep.games.shares import to_shares
from fedsweep.results.axes import AXES, grid_columns, paid_metric, run_title
from fedsweep.results.federations import StoredRun, stored_runs
from fedsweep.results.recordings import under_rule
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, totals
from fedsweep.tracking.entry import MlflowRun, as_params, mlflow_key

_HIDDEN_AXES = ("planted", "copy_of", "origin")


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    """Yield what to log to MLflow for each federated training run in ``frame``.

    ``frame`` has a row of stored results for each run. The run's settings become parameters, and
    its scores by round, its clients' final shares and its seconds become metrics.
    """
    frame = under_rule(frame, DIRECTION)  # A recording's shares are those that it would pay.
    conventions = Conventions(paid_metric(frame))
    shown = [axis.name for axis in AXES if axis.name not in _HIDDEN_AXES]
    shown += grid_columns(frame)
    rows = frame.select(*shown, "origin", "status", "settings", "provenance", "^ended$")
    for row, run in zip(rows.iter_rows(named=True), stored_runs(frame), strict=True):
        params = _params(row, shown) | {"run_id": run.run_id}
        tags = _tags(row, run)
        keys = _client_keys(run, row["origin"])
        metrics = _metrics(run, conventions, row["status"] == "done", keys)
        seconds = None
        if run.seconds is not None:
            seconds = float(run.seconds.sum())
            metrics.append(("seconds", seconds, 0))
        yield MlflowRun(run.run_id, run_title(row), params, tags, metrics, seconds=seconds)


def _params(row: dict[str, Any], axes: list[str]) -> dict[str, str]:
    """Return a stored run's settings, and its values on these axes, as MLflow parameters.

    ``row`` is the run's stored row, and ``axes`` names its columns for the settings that a sweep
    can vary.
    """
    settings = json.loads(row["settings"])
    settings["strategy"] = settings.get("strategy", {}).get("args")
    settings.pop("local_epochs", None)  # An axis, which has no value beside local steps.
    return as_params(settings) | as_params({axis: row[axis] for axis in axes})


def _tags(row: dict[str, Any], run: StoredRun) -> dict[str, str]:
    """Return the MLflow tags of a run, from its ``row`` in the table of results.

    They are "status", "dataset", "strategy", "clients" (the names in ``run``, as JSON) and
    "provenance" (what computed it). A run recorded from a real federation also has "ended".
    """
    tags = {
        "status": row["status"],
        "dataset": row["dataset"],
        "strategy": row["strategy"],
        "clients": json.dumps(run.names, ensure_ascii=False)[:4000],
        "provenance": row["provenance"],
    }
    if row.get("ended") is not None:
        tags["ended"] = str(row["ended"]).lower()
    return tags


def _client_keys(run: StoredRun, origin: str) -> list[tuple[int, str]]:
    """Return pairs of a client's number and the text that stands for it in the metrics' keys.

    Named clients go by name and other simulated clients by number. Recorded clients go by both.

    The keys are MLflow's. ``origin`` is "named" if the dataset names the clients, and "recorded" if
    they come from a real Flower federation.
    """
    keys: list[tuple[int, str]] = []
    if origin in ("named", "recorded"):
        keys += enumerate(_names_as_keys(run.names))
    if origin != "named":
        keys += [(client, f"client_{client}") for client in range(run.clients)]
    return keys


def _names_as_keys(names: list[str]) -> list[str]:
    """Return clients' names in a form that MLflow's keys allow, numbered if any clash."""
    keys = [mlflow_key(name.replace("/", "_")) for name in names]
    alike = len({key.lower() for key in keys}) < len(keys)
    if alike or any(key.startswith("client_") for key in keys):
        return [f"{client} {key}" for client, key in enumerate(keys)]
    return keys


def _metrics(
    run: StoredRun, conventions: Conventions, finished: bool, keys: list[tuple[int, str]]
) -> list[tuple[str, float, int]]:
    """Return a run's MLflow metrics as (key, value, step): curves by round, and final shares.

    Shares are taken over all rounds, so that they depend on no other run.

    ``conventions`` says how scores become shares, which are given only if the run has ``finished``.
    ``keys`` pairs each client's number with the text that stands for it in a metric's key.
    """
    curves = {conventions.utility: run.curves[conventions.utility]} | run.curves
    values_by_method = {
        DIRECTION if is_direction(games) else "shapley": round_values(games, conventions).values
        for games in (run.games, run.other_games)
        if games and run.valued
    }
    values_by_method |= run.measures
    for method, values in values_by_method.items():
        curves |= {f"{method}/{key}": values[:, client] for client, key in keys}
    metrics = [
        (name, value, step)
        for name, curve in curves.items()
        for step, value in enumerate(curve.tolist(), start=1)
    ]
    final = {f"size/{key}": float(run.sizes[client]) for client, key in keys}
    if finished and run.rounds and run.valued:
        shares = to_shares(totals(run.games, conventions), "clip", run.took_part)
        gaps = shares - run.sizes / max(1, run.sizes.sum())
        final |= {f"share/{key}": float(shares[client]) for client, key in keys}
        final["size_distance/squared_euclidean"] = float(gaps @ gaps)
        final["size_distance/chebyshev"] = float(abs(gaps).max())
        if is_direction(run.games):
            # MLflow's stores differ in what they make of infinity.
            final["overlap"] = min(solve_direction(run.games).overlap, 1e6)
    return metrics + [(name, value, run.rounds) for name, value in final.items()]
