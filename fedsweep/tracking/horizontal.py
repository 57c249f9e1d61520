"""What MLflow shows of a horizontal run."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.values import round_values, to_shares, totals
from fedsweep.results.horizontal import PLAN_SCHEMA, StoredRun, stored_runs
from fedsweep.tracking.entry import Entry, as_params

_AXES = [name for name in PLAN_SCHEMA if name not in ("planted", "copy_of")]


def entries(frame: pl.DataFrame) -> Iterator[Entry]:
    rows = frame.select(*_AXES, "status", "settings", "provenance").iter_rows(named=True)
    for row, run in zip(rows, stored_runs(frame), strict=True):
        settings, axes = json.loads(row["settings"]), as_params({a: row[a] for a in _AXES})
        settings["strategy"] = settings.get("strategy", {}).get("args")
        params = as_params(settings) | axes | {"run_id": run.run_id}
        tags = {
            "status": row["status"],
            "dataset": row["dataset"],
            "strategy": row["strategy"],
            "clients": json.dumps(run.names, ensure_ascii=False)[:4000],
            "provenance": row["provenance"],
        }
        shown = {"α": "alpha", "e": "local_epochs", "seed": "seed", "rep": "replicate"}
        name = [row["strategy"], row["dataset"]]
        name += [f"{short}={axes[axis]}" for short, axis in shown.items() if row["alpha"]]
        name += [row[axis] for axis in ("split", "scenario", "valuation")]
        title = " ".join(part for part in name if part not in ("size", "clean", "own", None))
        yield Entry(run.run_id, title, params, tags, _metrics(run, row["status"] == "done"))


def _metrics(run: StoredRun, finished: bool) -> list[tuple[str, float, int]]:
    """Curves by round, and shares over all rounds: those depend on no other run."""
    values = round_values(run, Conventions()).values
    curves = {"accuracy": run.round_accuracy, "loss": run.round_loss}
    curves |= {f"shapley/client_{client}": curve for client, curve in enumerate(values.T)}
    metrics = [
        (name, value, step)
        for name, curve in curves.items()
        for step, value in enumerate(curve.tolist(), start=1)
    ]
    if finished and run.rounds:
        shares = to_shares(totals(run, Conventions(), 1, run.rounds), "clip")
        metrics += [(f"share/client_{i}", s, run.rounds) for i, s in enumerate(shares.tolist())]
    return metrics
