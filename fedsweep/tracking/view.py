"""The saved view that a sweep's MLflow link opens: its columns, its order and its charts."""

import json
from collections.abc import Sequence
from typing import Any

from fedsweep.results.axes import Axes
from fedsweep.results.record import Record
from fedsweep.tracking.entry import MlflowRun, mlflow_key
from fedsweep.tracking.experiment import Experiment

KEY = "fedsweep"
TAG = f"mlflow.sharedViewState.{KEY}"
_MOST_CLIENTS = 6
"""And so the view fits the 5,000 characters of a tag."""
_FACTS = ("run_id", "algorithm", "clients", "rounds")


def save_view(experiment: Experiment, record: Record, entry: MlflowRun) -> None:
    """For runs like ``entry``. The parameters that are shown are those that tell them apart.

    Shares can be compared only on the same clients, so it is filtered to that entry's federation.
    """
    plan = record.plan().drop(_FACTS, strict=False)
    varied = [axis.name for axis in plan if axis.name in entry.params and axis.n_unique() > 1]
    content = _view(entry, varied[:8])
    if record.kind == "horizontal" and {"strategy", "replicate"} & set(varied):
        same = [name for name in varied if name in Axes(plan).trial and name != "valuation"]
        content["searchFilter"] = " and ".join(filter(None, (_equals(entry, n) for n in same)))
        content["orderByKey"] = "tags.`mlflow.runName`"
    view = json.dumps(content, separators=(",", ":"), ensure_ascii=False)
    if len(view) <= 5000:
        experiment.set_tag(TAG, view)


def _equals(entry: MlflowRun, name: str) -> str | None:
    """A condition in MLflow's syntax, which has two kinds of quote and no escape."""
    value = entry.params[name]
    quote = next((quote for quote in "'\"" if quote not in value), None)
    return quote and f"params.`{mlflow_key(name)}` = {quote}{value}{quote}"


def _view(entry: MlflowRun, varied: Sequence[str]) -> dict[str, Any]:
    metrics = list(dict.fromkeys(mlflow_key(name) for name, _, _ in entry.metrics))
    curves = {mlflow_key(name) for name, _, step in entry.metrics if step == 1}
    scores = [name for name in metrics if "/" not in name and name != "seconds"][:3]
    scores = scores or metrics[:3]
    shares, values = (
        [name for name in metrics if name.startswith(prefix)][:_MOST_CLIENTS]
        for prefix in ("share/", "shapley/")
    )
    columns = [f"params.`{mlflow_key(name)}`" for name in varied]
    cost = ["seconds"] * (entry.seconds is not None)
    distance = [name for name in metrics if name.startswith("size_distance/")][:1]
    shown = (*scores[: 1 if shares else 3], *distance, *shares, *cost)
    columns += [f"metrics.`{name}`" for name in shown]
    sections = {
        "Scores": [("LINE" if name in curves else "BAR", name) for name in scores],
        "Shares": [("BAR", name) for name in (*distance, *shares)],
        "Values by round": [("LINE", name) for name in values],
        "Cost": [("BAR", name) for name in cost],
    }
    return {
        "orderByKey": "params.`seed`" if "seed" in varied else "tags.`mlflow.runName`",
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": {column: 95 for column in columns if column.startswith("params")},
        "compareRunSections": [
            {"uuid": name, "name": name, "display": True, "isReordered": True}
            for name, charts in sections.items()
            if charts
        ],
        "compareRunCharts": [
            {"uuid": name, "type": kind, "metricKey": name, "metricSectionId": section}
            | (
                {"xAxisKey": "step", "lineSmoothness": 0, "scaleType": "linear"}
                if kind == "LINE"
                else {}
            )
            for section, charts in sections.items()
            for kind, name in charts
        ],
        "isAccordionReordered": True,
    }
