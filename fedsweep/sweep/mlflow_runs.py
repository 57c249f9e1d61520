"""What MLflow shows of a horizontal run."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.games.shares import to_shares
from fedsweep.results.axes import AXES, grid_columns, paid_metric, run_title
from fedsweep.results.federations import StoredRun, stored_runs
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, totals
from fedsweep.tracking.entry import MlflowRun, as_params, mlflow_key

_UNSHOWN = ("planted", "copy_of", "origin")


def entries(frame: pl.DataFrame) -> Iterator[MlflowRun]:
    grid, conventions = grid_columns(frame), Conventions(paid_metric(frame))
    shown = [*(axis.name for axis in AXES if axis.name not in _UNSHOWN), *grid]
    rows = frame.select(*shown, "origin", "status", "settings", "provenance", "^ended$")
    for row, run in zip(rows.iter_rows(named=True), stored_runs(frame), strict=True):
        settings, axes = json.loads(row["settings"]), as_params({a: row[a] for a in shown})
        settings["strategy"] = settings.get("strategy", {}).get("args")
        settings.pop("local_epochs", None)  # An axis, which has no value beside local steps.
        params = as_params(settings) | axes | {"run_id": run.run_id}
        tags = {
            "status": row["status"],
            "dataset": row["dataset"],
            "strategy": row["strategy"],
            "clients": json.dumps(run.names, ensure_ascii=False)[:4000],
            "provenance": row["provenance"],
        }
        tags |= {} if row.get("ended") is None else {"ended": str(row["ended"]).lower()}
        numbered = dict(enumerate(f"client_{client}" for client in range(run.clients)))
        keys = [*_named(run.names).items()] * (row["origin"] in ("named", "recorded"))
        keys += [*numbered.items()] * (row["origin"] != "named")
        metrics = _metrics(run, conventions, row["status"] == "done", keys)
        seconds = None if run.seconds is None else float(run.seconds.sum())
        metrics += [] if seconds is None else [("seconds", seconds, 0)]
        yield MlflowRun(run.run_id, run_title(row), params, tags, metrics, seconds=seconds)


def _named(names: list[str]) -> dict[int, str]:
    """As parts of MLflow's keys, with their numbers if some would otherwise be alike."""
    keys = [mlflow_key(name.replace("/", "_")) for name in names]
    clash = len({key.lower() for key in keys}) < len(keys) or any(
        k.startswith("client_") for k in keys
    )
    return {client: f"{client} {key}" if clash else key for client, key in enumerate(keys)}


def _metrics(
    run: StoredRun, conventions: Conventions, finished: bool, keys: list[tuple[int, str]]
) -> list[tuple[str, float, int]]:
    """Curves by round, and shares over all rounds: those depend on no other run."""
    curves = {conventions.utility: run.curves[conventions.utility]} | run.curves
    for method, values in {
        "shapley": round_values(run.games, conventions).values,
        **run.measures,
    }.items():
        curves |= {f"{method}/{key}": values[:, client] for client, key in keys}
    metrics = [
        (name, value, step)
        for name, curve in curves.items()
        for step, value in enumerate(curve.tolist(), start=1)
    ]
    final = {f"size/{key}": float(run.sizes[client]) for client, key in keys}
    if finished and run.rounds:
        shares = to_shares(totals(run.games, conventions), "clip", run.took_part)
        gaps = shares - run.sizes / max(1, run.sizes.sum())
        final |= {f"share/{key}": float(shares[client]) for client, key in keys}
        final["size_distance/squared_euclidean"] = float(gaps @ gaps)
        final["size_distance/chebyshev"] = float(abs(gaps).max())
    return metrics + [(name, value, run.rounds) for name, value in final.items()]
