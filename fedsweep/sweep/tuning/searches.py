"""Which searches a config asks for, and the config that their winners make."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from fedsweep.errors import InputError, unknown
from fedsweep.federation.settings import ValuationSettings
from fedsweep.metrics import METRICS, score_text, title
from fedsweep.pages.tabular import DisplayTable
from fedsweep.results.axes import AXES, paying_on
from fedsweep.results.outputs import write_outputs
from fedsweep.results.record import Record
from fedsweep.runner.study import Run
from fedsweep.sweep.config import StrategyConfig
from fedsweep.sweep.search_config import Domain, TuneConfig, default_domains
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.tuning.asha import Search, divide
from fedsweep.sweep.tuning.exports import final_scores
from fedsweep.sweep.tuning.trials import CURVE
from fedsweep.yamlfile import validated

TUNED = "tuned.yaml"
_TUNABLE = ("lr", "momentum", "batch_size", "weight_decay")


def first_federations(study: HorizontalStudy) -> list[Run]:
    """Every strategy and α, at the first value of each other axis."""
    runs = study.identified()
    fixed = [axis.name for axis in AXES if axis.key and axis.name not in ("alpha", "strategy")]
    return [run for run in runs if all(run.axes[axis] == runs[0].axes[axis] for axis in fixed)]


def plan_searches(study: HorizontalStudy, runs: list[Run]) -> list[Search]:
    config = study.config.tune or TuneConfig()
    titles = [entry.title for entry in study.config.strategies]
    for label in config.strategies.keys() - titles:
        raise unknown("strategy in tune.strategies", label, titles)
    for key in config.training.keys() - _TUNABLE:
        raise unknown("key in tune.training", key, _TUNABLE)
    searches = []
    for entry in study.config.strategies:
        domains: dict[str, Domain] = {f"training.{k}": v for k, v in config.training.items()}
        domains |= config.strategies.get(entry.title, default_domains(entry.strategy().name))
        if study.config.training_for(entry).optimizer != "sgd":
            domains.pop("training.momentum", None)
        for name, domain in domains.items():
            if name == "training.batch_size" and not domain.choice:
                raise InputError("tune.training.batch_size must be a choice of whole numbers")
            for value in domain.extremes:
                validated(StrategyConfig, _entry(entry, {name: value}), f"tune, {entry.title}")
        own = [run.spec for run in runs if run.axes["strategy"] == entry.title]
        specs = [replace(spec, valuation=ValuationSettings("none")) for spec in own]
        searches.append(Search(entry.title, specs, domains, config, study.config.paid_metric))
    return searches


def _entry(entry: StrategyConfig, point: dict[str, Any]) -> dict[str, Any]:
    """A strategy's config entry with a point's settings."""
    training, args = divide(point)
    given = entry.model_dump(exclude_none=True) | args
    training = given.pop("training", {}) | training
    return given | ({"training": training} if training else {})


def write_plan(study: HorizontalStudy, record: Record, searches: list[Search]) -> None:
    rows = [(s.run_id(n), s.key, s.title, n) for s in searches for n in range(s.trials)]
    plan = pl.DataFrame(rows, ["run_id", "shard", "strategy", "trial"], orient="row")
    plan = paying_on(plan, study.config.paid_metric)
    tracking = study.config.tracking.model_dump(exclude_none=True)
    manifest = {"kind": "tuning", "name": f"{study.config.name} search", "tracking": tracking}
    record.write_plan(manifest | {"config_folder": str(study.folder)}, plan)


def conclude(study: HorizontalStudy, record: Record) -> dict[str, Any]:
    """Only a trial that ran every round can win. Without one, a strategy stays as it was."""
    scan = record.scan()
    trials = final_scores(record, scan).filter("completed")
    metric = study.config.paid_metric
    sign = 1 if METRICS[metric].lower_is_better else -1
    trials = trials.sort(sign * pl.col(CURVE + metric).alias("worst"), f"{CURVE}loss", "trial")
    winners, entries, rows = {}, [], []
    for entry in study.config.strategies:
        own = trials.filter(strategy=entry.title)
        winners[entry.title] = point = json.loads(own["settings"][0]) if len(own) else {}
        entries.append(_entry(entry, point))
        chosen = ", ".join(
            f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in point.items()
        )
        scores = [t[CURVE + metric] for t in (own.filter(trial=0), own)]
        shown = [score_text(metric, score[0]) if len(score) else "–" for score in scores]
        rows.append([entry.title, chosen if len(own) else "no trial finished", *shown])

    content = study.config.model_dump(mode="json", exclude_none=True, exclude={"tune", "modules"})
    content |= {"name": f"{study.config.name[:114]}-tuned", "strategies": entries}
    loads = any(dataset.loader for dataset in study.config.datasets.values())
    content |= {"modules": str(study.module_folder)} if study.code or loads else {}
    for training in (content["training"], *(entry.get("training", {}) for entry in entries)):
        if files := training.get("files"):
            training["files"] = [str(study.folder / Path(file).expanduser()) for file in files]
    # A setting that was searched is no axis any more.
    settled = {key for point in winners.values() for key in point}
    settled |= {f"strategies.{label}.{key}" for label, point in winners.items() for key in point}
    grid = {key: values for key, values in content.pop("grid", {}).items() if key not in settled}
    content |= {"grid": grid} if grid else {}
    for dataset in content["datasets"].values():
        paths = [(dataset, key) for key in ("path", "test") if key in dataset]
        if not {"path", "loader"} & dataset.keys() and isinstance(dataset["clients"], dict):
            paths += [(dataset["clients"], name) for name in dataset["clients"]]
        for holder, key in paths:
            holder[key] = str(study.folder / Path(holder[key]).expanduser())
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
