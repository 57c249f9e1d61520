"""The saved view that a sweep's MLflow link opens, with its columns, its order and its charts."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedsweep.kinds import KINDS
from fedsweep.results.axes import Axes
from fedsweep.results.record import Record
from fedsweep.tracking.entry import MlflowRun, mlflow_key
from fedsweep.tracking.experiment import Experiment

VIEW_KEY = "fedsweep"
"""The name by which a link selects the view."""
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
"""The experiment's tag that holds the view."""
BROWSER_VIEW_VARIABLE = "FEDSWEEP_BROWSER_VIEW"
"""The environment variable by which ``fedsweep ui`` hands the view to its server."""
_LONGEST_TAG = 5000
_MOST_CLIENTS = 10
_MOST_CHARTED_CLIENTS = 6
_MOST_PARAMS = 8
_MOST_SCORES = 3
"""The view shows only so many clients, parameters and scores, so that it fits in a tag."""
_HIDDEN_COLUMNS = ("run_id", "algorithm", "clients", "rounds")
"""The plan's columns that are not shown, since they follow from the others."""
_BY_RUN_NAME = "tags.`mlflow.runName`"


def save_view(experiment: Experiment, record: Record, entry: MlflowRun) -> None:
    """Save a layout for the table and charts of MLflow's web interface, as an experiment's tag.

    ``entry`` is one example run, from whose metrics the columns and charts are picked. The table
    also shows the parameters that differ between the runs planned in ``record``, the sweep's
    folder. If the layout is too long for an MLflow tag, the charts are left out.
    """
    plan = record.plan().drop(_HIDDEN_COLUMNS, strict=False)
    varied = [
        column.name for column in plan if column.name in entry.params and column.n_unique() > 1
    ]
    view = _layout(entry, varied[:_MOST_PARAMS])
    if any(axis in varied for axis in KINDS[record.kind].compared_axes):
        # Shares can be compared only on the same clients, so only the runs that have the same
        # clients as this entry are shown.
        trial_axes = Axes(plan).trial
        held_equal = [name for name in varied if name in trial_axes and name != "valuation"]
        conditions = [_equality_condition(name, entry.params[name]) for name in held_equal]
        view["searchFilter"] = " and ".join(condition for condition in conditions if condition)
        view["orderByKey"] = _BY_RUN_NAME
    text = json.dumps(view, separators=(",", ":"), ensure_ascii=False)
    if len(text) > _LONGEST_TAG:  # Without these, MLflow makes a chart of every metric.
        view = {key: value for key, value in view.items() if not key.startswith("compareRun")}
        text = json.dumps(view, separators=(",", ":"), ensure_ascii=False)
    if len(text) <= _LONGEST_TAG:
        experiment.set_tag(VIEW_TAG, text)


def _equality_condition(param: str, value: str) -> str | None:
    """Return the MLflow search condition that a parameter has a value, or None if there is none.

    MLflow's syntax has two kinds of quote and no escape, so it cannot express a value with both.
    """
    for quote in ("'", '"'):
        if quote not in value:
            return f"params.`{mlflow_key(param)}` = {quote}{value}{quote}"
    return None


class _ShownMetrics(NamedTuple):
    """The MLflow keys of the metrics that a view shows, by their purpose."""

    scores: list[str]
    size_distance: list[str]
    shares: list[str]
    values_by_round: list[str]
    cost: list[str]


def _choose_metrics(entry: MlflowRun) -> _ShownMetrics:
    """Pick the few of a run's metrics to show in MLflow's table and charts, grouped by purpose.

    The result lists the keys of up to three model scores, some clients' shares and values by
    round, a distance between the shares and the clients' sizes, and the running time.
    """
    keys = list(dict.fromkeys(mlflow_key(name) for name, _, _ in entry.metrics))
    scores = [key for key in keys if "/" not in key and key not in ("seconds", "overlap")]
    values = [key for key in keys if key.startswith(("shapley/", "direction/"))]
    return _ShownMetrics(
        scores=(scores or keys)[:_MOST_SCORES],
        size_distance=[key for key in keys if key.startswith("size_distance/")][:1],
        shares=[key for key in keys if key.startswith("share/")][:_MOST_CLIENTS],
        values_by_round=values[:_MOST_CHARTED_CLIENTS],
        cost=[] if entry.seconds is None else ["seconds"],
    )


def _layout(entry: MlflowRun, params: Sequence[str]) -> dict[str, Any]:
    """Return the dict that MLflow's web interface saves as a view: its columns, order and charts.

    The metrics to show are picked from the example run ``entry``. ``params`` names the parameters
    that get a column.
    """
    shown = _choose_metrics(entry)
    param_columns = [f"params.`{mlflow_key(name)}`" for name in params]
    table_scores = shown.scores[:1] if shown.shares else shown.scores
    # The shares come first, since a screen has room for only a few columns. The rule stays before
    # them, as it is the part of a run's name that is cut off.
    rule_column = [column for column in param_columns if column == "params.`valuation`"]
    share_columns = [f"metrics.`{key}`" for key in shown.shares]
    other_metrics = [*table_scores, *shown.size_distance, *shown.cost]
    other_columns = [f"metrics.`{key}`" for key in other_metrics]
    columns = list(dict.fromkeys(rule_column + share_columns + param_columns + other_columns))
    charted_shares = shown.shares[:_MOST_CHARTED_CLIENTS]

    curves = {mlflow_key(name) for name, _, step in entry.metrics if step == 1}
    charts_by_section = {
        "Scores": [("LINE" if key in curves else "BAR", key) for key in shown.scores],
        "Shares": [("BAR", key) for key in charted_shares + shown.size_distance],
        "Values by round": [("LINE", key) for key in shown.values_by_round],
        "Cost": [("BAR", key) for key in shown.cost],
    }
    return {
        "orderByKey": "params.`seed`" if "seed" in params else _BY_RUN_NAME,
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": dict.fromkeys(param_columns, 95) | dict.fromkeys(share_columns, 120),
        "compareRunSections": [
            {"uuid": section, "name": section, "display": True, "isReordered": True}
            for section, charts in charts_by_section.items()
            if charts
        ],
        "compareRunCharts": [
            _chart(chart_type, key, section)
            for section, charts in charts_by_section.items()
            for chart_type, key in charts
        ],
        "isAccordionReordered": True,
    }


def _chart(chart_type: str, metric: str, section: str) -> dict[str, Any]:
    """Return the dict that configures one chart of a metric in MLflow's web interface.

    ``chart_type`` is "LINE" or "BAR", and ``section`` is the heading under which the chart appears.
    """
    chart: dict[str, Any] = {
        "uuid": metric,
        "type": chart_type,
        "metricKey": metric,
        "metricSectionId": section,
    }
    if chart_type == "LINE":
        chart |= {"xAxisKey": "step", "lineSmoothness": 0, "scaleType": "linear"}
    return chart
