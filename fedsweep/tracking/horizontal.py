"""What MLflow shows of a horizontal run."""

import json
from collections.abc import Iterator

import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.values import round_values, to_shares, totals
from fedsweep.results.axes import AXES, USUAL, grid_columns, paid_metric
from fedsweep.results.horizontal import StoredRun, stored_runs
from fedsweep.tracking.entry import Entry, as_params

_UNSHOWN = ("planted", "copy_of")


def entries(frame: pl.DataFrame) -> Iterator[Entry]:
    grid, conventions = grid_columns(frame), Conventions(paid_metric(frame))
    shown = [*(axis.name for axis in AXES if axis.name not in _UNSHOWN), *grid]
    rows = frame.select(*shown, "status", "settings", "provenance").iter_rows(named=True)
    for row, run in zip(rows, stored_runs(frame), strict=True):
        settings, axes = json.loads(row["settings"]), as_params({a: row[a] for a in shown})
        settings["strategy"] = settings.get("strategy", {}).get("args")
        params = as_params(settings) | axes | {"run_id": run.run_id}
        tags = {
            "status": row["status"],
            "dataset": row["dataset"],
            "strategy": row["strategy"],
            "clients": json.dumps(run.names, ensure_ascii=False)[:4000],
            "provenance": row["provenance"],
        }
        name = [row["strategy"], row["dataset"]]
        name += [f"{a.short}={axes[a.name]}" for a in AXES if a.short and row["alpha"]]
        name += [row[axis] for axis, usual in USUAL.items() if row[axis] != usual]
        name += [f"{a}={axes[a]}" for a in grid if a in axes and not a.startswith("strategies.")]
        metrics = _metrics(run, conventions, row["status"] == "done")
        yield Entry(run.run_id, " ".join(name), params, tags, metrics)


def _metrics(
    run: StoredRun, conventions: Conventions, finished: bool
) -> list[tuple[str, float, int]]:
    """Curves by round, and shares over all rounds: those depend on no other run."""
    values, curves = round_values(run, conventions).values, dict(run.outcomes)
    curves |= {f"shapley/client_{client}": curve for client, curve in enumerate(values.T)}
    metrics = [
        (name, value, step)
        for name, curve in curves.items()
        for step, value in enumerate(curve.tolist(), start=1)
    ]
    if finished and run.rounds:
        shares = to_shares(totals(run, conventions, 1, run.rounds), "clip")
        metrics += [(f"share/client_{i}", s, run.rounds) for i, s in enumerate(shares.tolist())]
    return metrics
