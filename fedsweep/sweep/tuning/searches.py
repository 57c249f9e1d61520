"""Plans the searches that a config asks for, and writes the config that their winners make."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.federation.settings import ValuationSettings
from fedsweep.metrics import METRICS, score_text, title
from fedsweep.pages.tabular import DisplayTable
from fedsweep.results.axes import AXES, with_paid_metric
from fedsweep.results.outputs import write_outputs
from fedsweep.results.record import Record
from fedsweep.runner.study import Run
from fedsweep.sweep.config import StrategyConfig
from fedsweep.sweep.search_config import Domain, TuneConfig, default_domains
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.tuning.asha import Search, split_point
from fedsweep.sweep.tuning.exports import final_scores
from fedsweep.sweep.tuning.trials import CURVE
from fedsweep.yamlfile import validated

TUNED = "tuned.yaml"
_TUNABLE = ("lr", "momentum", "batch_size", "weight_decay")


def first_federations(study: HorizontalStudy) -> list[Run]:
    """Return the runs to tune on: each strategy and α, at every other axis's first value.

    α is the Dirichlet concentration by which the data is partitioned. An axis is a setting that the
    sweep can vary, such as the seed or the strategy.
    """
    runs = study.identified()
    fixed = [axis.name for axis in AXES if axis.key and axis.name not in ("alpha", "strategy")]
    return [run for run in runs if all(run.axes[axis] == runs[0].axes[axis] for axis in fixed)]


def plan_searches(study: HorizontalStudy, runs: list[Run]) -> list[Search]:
    """Return a hyperparameter search for each strategy of the sweep.

    Each trial of a search trains those of ``runs`` that use its strategy, without valuing the
    clients.
    """
    config = study.config.tune or TuneConfig()
    titles = [entry.title for entry in study.config.strategies]
    unknown_labels = [label for label in config.strategies if label not in titles]
    if unknown_labels:
        raise unknown_name_error("strategy in tune.strategies", unknown_labels[0], titles)
    unknown_keys = [key for key in config.training if key not in _TUNABLE]
    if unknown_keys:
        raise unknown_name_error("key in tune.training", unknown_keys[0], _TUNABLE)
    searches = []
    for entry in study.config.strategies:
        domains = _domains(config, entry, study.config.training_for(entry).optimizer)
        specs = [
            replace(run.spec, valuation=ValuationSettings("none"))
            for run in runs
            if run.axes["strategy"] == entry.title
        ]
        searches.append(Search(entry.title, specs, domains, config, study.config.paid_metric))
    return searches


def _domains(config: TuneConfig, entry: StrategyConfig, optimizer: str | None) -> dict[str, Domain]:
    """Return one strategy's hyperparameter search space, as a range or choices for each name.

    ``entry`` is the strategy's part of the config. Momentum is searched only if the clients'
    ``optimizer`` is "sgd". A range or choice that holds invalid values is refused.
    """
    domains = {f"training.{key}": domain for key, domain in config.training.items()}
    domains |= config.strategies.get(entry.title, default_domains(entry.strategy().name))
    if optimizer != "sgd":
        domains.pop("training.momentum", None)
    for name, domain in domains.items():
        if name == "training.batch_size" and not domain.choice:
            raise InputError("tune.training.batch_size must be a choice of whole numbers")
        for value in domain.extremes:
            content = _entry_with_settings(entry, {name: value})
            validated(StrategyConfig, content, f"tune, {entry.title}")
    return domains


def _entry_with_settings(entry: StrategyConfig, point: dict[str, Any]) -> dict[str, Any]:
    """Return a strategy's section of the config as a dict, with tuned hyperparameters put in.

    In ``point``, keys such as "training.lr" go into the nested "training" dict, and the other keys
    are the strategy's own arguments.
    """
    training, args = split_point(point)
    given = entry.model_dump(exclude_none=True) | args
    training = given.pop("training", {}) | training
    if training:
        given["training"] = training
    return given


def write_plan(study: HorizontalStudy, record: Record, searches: list[Search]) -> None:
    """Write the files that describe some hyperparameter searches to ``record``, their folder.

    These are the manifest, with the name and the tracking settings, and the plan, which is a table
    with a row for each trial.
    """
    rows = [
        (search.run_id(trial), search.key, search.title, trial)
        for search in searches
        for trial in range(search.trials)
    ]
    plan = pl.DataFrame(rows, ["run_id", "shard", "strategy", "trial"], orient="row")
    plan = with_paid_metric(plan, study.config.paid_metric)
    tracking = study.config.tracking.model_dump(exclude_none=True)
    manifest = {"kind": "tuning", "name": f"{study.config.name} search", "tracking": tracking}
    record.write_plan(manifest | {"config_folder": str(study.folder)}, plan)


def conclude(study: HorizontalStudy, record: Record) -> dict[str, Any]:
    """Pick each strategy's best trial, write the tuned config, and return a summary of the search.

    Only a trial that ran every round can win. Without one, a strategy keeps its settings.

    ``record`` is the folder of the hyperparameter search's results. The dict holds the ``winners``
    (settings by strategy), the tuned ``config``'s path, a ``summary`` to print, the ``folder``, and
    the number of trials that ``failed``.
    """
    scan = record.scan()
    metric = study.config.paid_metric
    sign = 1 if METRICS[metric].lower_is_better else -1
    trials = final_scores(record, scan).filter("completed")
    trials = trials.sort(sign * pl.col(CURVE + metric).alias("worst"), f"{CURVE}loss", "trial")
    winners = {}
    rows = []
    for entry in study.config.strategies:
        ranked = trials.filter(strategy=entry.title)
        winners[entry.title] = json.loads(ranked["settings"][0]) if len(ranked) else {}
        rows.append([entry.title, *_summary_cells(ranked, winners[entry.title], metric)])

    content = _tuned_config(study, winners)
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_outputs(record.folder, {TUNED: text.encode()})
    table = DisplayTable([["Strategy", "Best settings", "Untuned", "Tuned"]], rows, labels=2)
    failed = scan.count("failed")
    trouble = f"\n{failed} trials failed; `fedsweep status` shows why." if failed else ""
    return {
        "winners": winners,
        "config": str(record.folder / TUNED),
        "summary": f"Validation {title(metric)}\n{table.text()}{trouble}",
        "folder": str(record.folder),
        "failed": failed,
    }


def _summary_cells(ranked: pl.DataFrame, best: dict[str, Any], metric: str) -> list[str]:
    """Return three texts for a table: the best hyperparameters, and the scores before and after.

    ``ranked`` has one strategy's completed tuning trials, best first, and ``best`` has the winner's
    hyperparameters, shown like "eta 0.1, tau 0.001". The scores in ``metric`` are those of trial 0,
    which is untuned, and of the winner. A missing one is a dash.
    """
    settings = ", ".join(
        f"{key} {value:.3g}" if type(value) is float else f"{key} {value}"
        for key, value in best.items()
    )
    cells = [settings if len(ranked) else "no trial finished"]
    for trials in (ranked.filter(trial=0), ranked):
        cells.append(score_text(metric, trials[CURVE + metric][0]) if len(trials) else "–")
    return cells


def _tuned_config(study: HorizontalStudy, winners: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the study's config as plain data, with each strategy's winning settings put in."""
    config = study.config
    content = config.model_dump(mode="json", exclude_none=True, exclude={"tune", "modules"})
    content["name"] = f"{config.name[:114]}-tuned"
    content["strategies"] = [
        _entry_with_settings(entry, winners[entry.title]) for entry in config.strategies
    ]
    if study.code or any(dataset.loader for dataset in config.datasets.values()):
        content["modules"] = str(study.module_folder)
    # A setting that was searched is no axis any more.
    searched = set()
    for label, point in winners.items():
        for key in point:
            searched |= {key, f"strategies.{label}.{key}"}
    grid = {key: values for key, values in content.pop("grid", {}).items() if key not in searched}
    if grid:
        content["grid"] = grid
    _anchor_paths(content, study.folder)
    return content


def _anchor_paths(content: dict[str, Any], folder: Path) -> None:
    """Make a config's relative paths start at ``folder``, in place, so that it can be moved."""

    def anchored(path: str) -> str:
        return str(folder / Path(path).expanduser())

    for section in (content, *content["strategies"]):
        training = section.get("training", {})
        if training.get("files"):
            training["files"] = [anchored(file) for file in training["files"]]
    for dataset in content["datasets"].values():
        for key in ("path", "test"):
            if key in dataset:
                dataset[key] = anchored(dataset[key])
        has_one_source = "path" in dataset or "loader" in dataset
        if not has_one_source and isinstance(dataset["clients"], dict):
            dataset["clients"] = {name: anchored(path) for name, path in dataset["clients"].items()}
