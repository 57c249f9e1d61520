"""Tries a sweep's work before it runs, and estimates how long the sweep will take."""

import tempfile
import time
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.api.reporting import write_report
from fedsweep.api.types import Check, Config, NodeKind
from fedsweep.pages.result import with_notebook_display
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.capacity import memory_request, resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.configs import read_study
from fedsweep.runner.driver import write_plan
from fedsweep.runner.forecast import TimedNodes, shard_ends, slot_seconds, time_nodes
from fedsweep.runner.shards import Shard, plan_frame, shards
from fedsweep.runner.study import Run, Study
from fedsweep.tracking.entry import entries
from fedsweep.tracking.mirror import Mirror
from fedsweep.tracking.store import Store

if TYPE_CHECKING:
    from fedsweep.runner.timing import Cost

_RUNS_TO_TIME_REPORT = 2000
_RUNS_TO_TIME_LOGGING = 12


def check(
    config: Config, *, address: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Check:
    """Estimate how long a sweep will take, by timing short samples of its runs on Ray.

    ``config`` is a YAML file or a dict, and ``overrides`` replace its values by dotted key.
    ``address`` is the Ray cluster to join. Without it, Ray starts on this machine. The config's
    data is read, and its work is tried on each kind of node.

    Returns a dict with the ``seconds`` for the whole sweep on the nodes that are running, and their
    ``parts``: start, training, mlflow and report. It also has facts about the ``datasets``, the
    number and speed of each kind of node in ``nodes``, the ``memory_bytes`` that a worker is
    expected to take at most, and any ``cautions``. Nothing is kept but downloads and compiled
    kernels.
    """
    began = time.perf_counter()
    study = read_study(config, overrides)
    runs = study.identified()
    say_once = cache(Bars().say)
    study.check(runs)
    with connected(address, study.modules()) as own_cluster:
        start_seconds = time.perf_counter() - began
        request = resource_request(study.config.resources, study.uses_gpu, bool(address), say_once)
        request |= memory_request(request, study.worker_memory(runs))
        on_gpu = bool(request["num_gpus"])
        layout = shards(study, runs, on_gpu=on_gpu)
        node_kinds = time_nodes(study, layout, request, say_once)

    say_once("Timing MLflow and the report.")
    opening, logging, reporting = _time_outputs(study, runs, node_kinds[0].costs)
    ends = shard_ends(study, layout, node_kinds, new_workers=on_gpu)
    training = ends[-1]
    slots = node_kinds[0].slots
    if own_cluster and not on_gpu and len(layout) >= slots:
        # MLflow is written from the first result on, by the process that then writes the report. On
        # one machine that takes a core from training.
        training += (opening + min(logging, ends[-1] - ends[0])) / slots
    parts = {
        "start": start_seconds,
        "training": training,
        "mlflow": max(0, ends[0] + logging - training),
        "report": reporting,
    }
    estimate: Check = {
        "name": study.config.name,
        "runs": len(runs),
        "shards": len(layout),
        "seconds": round(sum(parts.values()), 1),
        "parts": {name: round(seconds, 1) for name, seconds in parts.items()},
        "memory_bytes": max(kind.memory or 0 for kind in node_kinds) or None,
        "datasets": study.datasets(),
        "cautions": study.cautions(runs),
        "nodes": [_describe_nodes(study, runs, kind) for kind in node_kinds],
    }
    return with_notebook_display(estimate)


def _describe_nodes(study: Study, runs: list[Run], kind: TimedNodes) -> NodeKind:
    """Return a dict that describes one kind of node in the cluster, from its timings in ``kind``.

    It has the node's resources in words (``kind``), the number of such nodes (``count``), the tasks
    that each runs at once (``slots``), and the seconds that one would need for all ``runs``
    (``node_seconds``). ``study`` is the runs' parsed config.
    """
    return {
        "kind": kind.name,
        "count": kind.count,
        "slots": kind.slots,
        "node_seconds": round(slot_seconds(study, runs, kind) / kind.slots, 1),
    }


def _time_outputs(
    study: Study, runs: list[Run], costs: dict[Hashable, "Cost"]
) -> tuple[float, float, float]:
    """Estimate the seconds to open MLflow, to log every run to it, and to write the report.

    They are timed in a temporary folder, on copies of the sample results that ``costs`` holds.

    ``study`` is the parsed config of the ``runs``. ``costs`` has the timing and result rows of a
    short sample for each group of similar runs.
    """
    first_seeds = list(dict.fromkeys(run.axes["seed"] for run in runs))[:3]
    sampled = [run for run in runs if run.axes["seed"] in first_seeds][:_RUNS_TO_TIME_REPORT]
    shortened = [study.shrunk(run, 1, 2)[0] for run in sampled]
    rows = []
    for number, run in enumerate(sampled):
        sample_rows = costs[study.cost_key(run)].rows
        row = sample_rows[number % len(sample_rows)]
        rows.append(row.with_columns(run_id=pl.lit(run.run_id), status=pl.lit("done")))

    with tempfile.TemporaryDirectory() as scratch:
        record = Record(scratch)
        plan = plan_frame(study, shortened, [Shard("sample", shortened)])
        write_plan(study, record, plan, without={"report", "tracking"})
        record.write_results("sample", pl.concat(rows, how="diagonal"))
        repeats = sum(run.steps for run in sampled) / sum(run.steps for run in shortened)
        opening, logging_per_run = _time_logging(record, round(repeats))
        began = time.perf_counter()
        write_report(record, record.scan(), {}, record.folder / "report")
        return opening, logging_per_run * len(runs), time.perf_counter() - began


def _time_logging(record: Record, repeats: int) -> tuple[float, float]:
    """Return the seconds to open a folder's MLflow store, and the seconds to log one run to it.

    ``record`` is a sweep folder of sample runs that were cut to two rounds. Their metrics by round
    are logged ``repeats`` times over, to imitate runs of full length.
    """
    began = time.perf_counter()
    mirror = Mirror(Store(record))
    (frame,) = record.read(record.scan().runs.head(_RUNS_TO_TIME_LOGGING))
    opened = time.perf_counter()
    lengthened = []
    for entry in entries(record, frame):
        metrics = [
            (name, value, step + 2 * repeat)
            for repeat in range(repeats)
            for name, value, step in entry.metrics
        ]
        lengthened.append(replace(entry, metrics=metrics))
    count = sum(mirror.log(lengthened, dict.fromkeys(frame["run_id"], "")))
    return opened - began, (time.perf_counter() - opened) / count
