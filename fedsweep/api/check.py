"""Trying a sweep before it runs, and saying how long it will take."""

import tempfile
import time
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.api.reporting import write_report
from fedsweep.api.types import Check, Config
from fedsweep.pages.result import shown
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.configs import read_study
from fedsweep.runner.driver import write_plan
from fedsweep.runner.forecast import shard_ends, slot_seconds, time_nodes
from fedsweep.runner.shards import Shard, plan_frame, shards
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.entry import entries
from fedsweep.tracking.mirror import Mirror
from fedsweep.tracking.store import Store

if TYPE_CHECKING:
    from fedsweep.runner.timing import Cost

_REPORTED, _LOGGED = 2000, 12
"""The runs with which a report and MLflow are timed."""


def check(
    config: Config, *, address: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Check:
    """Read a config's data, try its work on each kind of node, and estimate how long ``run`` takes.

    Returns ``seconds`` for the whole sweep on the nodes that are running, its ``parts``, and what
    was found of the ``datasets`` and ``nodes``. Nothing is kept but downloads and compiled kernels.
    """
    began = time.perf_counter()
    study = read_study(config, overrides)
    runs, say = study.identified(), cache(Bars().say)
    study.check(runs)
    with connected(address, study.modules()) as private:
        start = time.perf_counter() - began
        request = resource_request(study.config.resources, study.uses_gpu, bool(address), say)
        layout = shards(study, runs, on_gpu=bool(request["num_gpus"]))
        kinds = time_nodes(study, layout, request, say)
    say("Timing MLflow and the report.")
    opening, logging, report = _time_outputs(study, runs, kinds[0].costs)
    ends = shard_ends(study, layout, kinds, new_workers=bool(request["num_gpus"]))
    # MLflow is written from the first result on, by the process that then writes the report. On
    # one machine that takes a core from training.
    shared = (opening + min(logging, ends[-1] - ends[0])) / kinds[0].slots
    busy = private and not request["num_gpus"] and len(layout) >= kinds[0].slots
    training = ends[-1] + shared * busy
    parts = {"start": start, "training": training, "mlflow": max(0, ends[0] + logging - training)}
    parts["report"] = report
    found: Check = {
        "name": study.config.name,
        "runs": len(runs),
        "shards": len(layout),
        "seconds": round(sum(parts.values()), 1),
        "parts": {name: round(seconds, 1) for name, seconds in parts.items()},
        "datasets": study.datasets(),
        "cautions": study.cautions(runs),
        "nodes": [
            {
                "kind": kind.name,
                "count": kind.count,
                "slots": kind.slots,
                "node_seconds": round(slot_seconds(study, runs, kind) / kind.slots, 1),
            }
            for kind in kinds
        ],
    }
    return shown(found)


def _time_outputs(
    study: Study, runs: list[Run], costs: dict[Hashable, "Cost"]
) -> tuple[float, float, float]:
    """The seconds to open MLflow, to log every run and to report, from sampled results."""
    seeds = list(dict.fromkeys(run.axes["seed"] for run in runs))[:3]
    some = [run for run in runs if run.axes["seed"] in seeds][:_REPORTED]
    rows, short = [], [study.shrunk(run, 1, 2)[0] for run in some]
    for number, run in enumerate(some):
        sample = costs[study.cost_key(run)].rows
        row = sample[number % len(sample)]
        rows.append(row.with_columns(run_id=pl.lit(run.run_id), status=pl.lit("done")))
    with tempfile.TemporaryDirectory() as scratch:
        record = Record(scratch)
        plan = plan_frame(study, short, [Shard("sample", short)])
        write_plan(study, record, plan, without={"report", "tracking"})
        record.write_results("sample", pl.concat(rows, how="diagonal"))
        repeats = sum(run.steps for run in some) / sum(run.steps for run in short)
        opening, each = _time_logging(record, round(repeats))
        began = time.perf_counter()
        write_report(record, record.scan(), {}, record.folder / "report")
        return opening, each * len(runs), time.perf_counter() - began


def _time_logging(record: Record, repeats: int) -> tuple[float, float]:
    """The seconds to open a store, and for a run with curves ``repeats`` times those stored."""
    began = time.perf_counter()
    mirror, (frame,) = Mirror(Store(record)), record.read(record.scan().runs.head(_LOGGED))
    opened = time.perf_counter()
    longer = [
        replace(
            e, metrics=[(name, y, x + 2 * k) for k in range(repeats) for name, y, x in e.metrics]
        )
        for e in entries(record, frame)
    ]
    count = sum(mirror.log(longer, dict.fromkeys(frame["run_id"], "")))
    return opened - began, (time.perf_counter() - opened) / count
