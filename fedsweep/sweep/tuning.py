"""Searching each strategy's settings, so that defaults do not confound the comparison."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from fedsweep.analysis.tabular import Table
from fedsweep.errors import InputError, unknown
from fedsweep.federation.settings import Valuation
from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record
from fedsweep.sweep.asha import Search, divide, run_search
from fedsweep.sweep.capacity import resource_request
from fedsweep.sweep.cluster import connected
from fedsweep.sweep.config import StrategyConfig
from fedsweep.sweep.horizontal import HorizontalStudy
from fedsweep.sweep.kinds import read_study
from fedsweep.sweep.outputs import sync_if_behind
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.search import DEFAULT_DOMAINS, Domain, TuneConfig
from fedsweep.sweep.study import Run
from fedsweep.sweep.trials import SCHEMA, final_scores
from fedsweep.tracking.address import trust_address
from fedsweep.tracking.store import Store
from fedsweep.trust import trust, trusted
from fedsweep.yamlfile import validated

_TUNABLE = ("lr", "momentum", "batch_size")


def tune(
    config: str | Path,
    out: str | Path | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Search client and strategy settings for each of a sweep's strategies, with Ray Tune and ASHA.

    Trials are scored on a part of the training set; the test set never leaves this process. ``out``
    defaults to ``sweeps/<config's file name>-search``, and calling again resumes. Returns the
    ``winners`` by strategy, the sweep ``config`` that holds them, a ``summary``, the ``folder``,
    and how many trials ``failed``.
    """
    study = read_study(config, overrides)
    if not isinstance(study, HorizontalStudy):
        raise InputError("only a horizontal study has settings to tune")
    record = Record(Path("sweeps") / f"{Path(config).stem}-search" if out is None else out)
    if record.exists() and record.manifest["kind"] != "tuning":
        raise InputError(f"{record.folder} holds a sweep; choose another --out")
    runs = _first_federations(study)
    searches = _searches(study, runs)
    study.check(runs)
    first = runs[0].spec
    dataset = study.dataset(first.dataset).subset(first.train_size, None)
    dataset = dataset.held_out(searches[0].config.validation)
    if first.clients > len(dataset.y_train):
        raise InputError(f"{first.clients} clients cannot share {len(dataset.y_train)} rows")

    with record.lock(), Bars() as bars:
        _write_plan(study, record, searches)
        unfinished = set(record.survey().runs.filter(pl.col("file").is_null())["shard"])
        todo = [search for search in searches if search.key in unfinished]
        bars.say(
            f"Tuning on {first.dataset} with seed {first.seed} and local_epochs "
            f"{first.local_epochs}: {len(todo)} of {len(searches)} strategies to do."
        )
        saved = record.folder / "tune"
        if todo and saved.exists() and not trusted(record.folder):
            aside = saved.rename(saved.with_name(f"tune-{secrets.token_hex(4)}"))
            bars.say(
                "Unfinished searches start afresh: Ray Tune's state can hold code, and this folder "
                f"is not known to be yours. That state is now in {aside}."
            )
        if todo:
            trust(record.folder)
            bar = bars.add("Trials", sum(search.trials for search in todo))
            with connected(address, study.modules()):
                request = resource_request(study.config.resources, True, bool(address), bars.say)
                backend, say = study.config.resources.backend, cache(bars.say)
                for search in todo:
                    rows, errors = run_search(search, dataset, request, backend, record, say)
                    if rows:
                        record.write_results(search.key, pl.DataFrame(rows, SCHEMA))
                    record.write_failures(search.key, errors)
                    bars.update(bar, search.trials)
        trust_address(record)
        store = Store(record)
        with store.lock(wait=True):
            sync_if_behind(store, bars)
        return _conclude(study, record)


def _first_federations(study: HorizontalStudy) -> list[Run]:
    """Every strategy and α, at the first value of each other axis."""
    runs = study.identified()
    fixed = ("dataset", "seed", "local_epochs", "replicate", "split", "scenario", "valuation")
    return [run for run in runs if all(run.axes[axis] == runs[0].axes[axis] for axis in fixed)]


def _searches(study: HorizontalStudy, runs: list[Run]) -> list[Search]:
    config = study.config.tune or TuneConfig()
    titles = [entry.title for entry in study.config.strategies]
    for title in config.strategies.keys() - titles:
        raise unknown("strategy in tune.strategies", title, titles)
    for key in config.training.keys() - _TUNABLE:
        raise unknown("key in tune.training", key, _TUNABLE)
    searches = []
    for entry in study.config.strategies:
        domains: dict[str, Domain] = {f"training.{k}": v for k, v in config.training.items()}
        domains |= config.strategies.get(
            entry.title, DEFAULT_DOMAINS.get(entry.strategy().name, {})
        )
        if study.config.training_for(entry).optimizer != "sgd":
            domains.pop("training.momentum", None)
        for name, domain in domains.items():
            if name == "training.batch_size" and not domain.choice:
                raise InputError("tune.training.batch_size must be a choice of whole numbers")
            for value in domain.extremes:
                validated(StrategyConfig, _entry(entry, {name: value}), f"tune, {entry.title}")
        own = [run.spec for run in runs if run.axes["strategy"] == entry.title]
        specs = [replace(spec, valuation=Valuation("none")) for spec in own]
        searches.append(Search(entry.title, specs, domains, config))
    return searches


def _entry(entry: StrategyConfig, point: dict[str, Any]) -> dict[str, Any]:
    """A strategy's config entry with a point's settings."""
    training, args = divide(point)
    given = entry.model_dump(exclude_none=True) | args
    training = given.pop("training", {}) | training
    return given | ({"training": training} if training else {})


def _write_plan(study: HorizontalStudy, record: Record, searches: list[Search]) -> None:
    rows = [(s.run_id(n), s.key, s.title, n) for s in searches for n in range(s.trials)]
    plan = pl.DataFrame(rows, ["run_id", "shard", "strategy", "trial"], orient="row")
    tracking = study.config.tracking.model_dump(exclude_none=True)
    manifest = {"kind": "tuning", "name": f"{study.config.name} search", "tracking": tracking}
    record.write_plan(manifest | {"config_folder": str(study.folder)}, plan)


def _conclude(study: HorizontalStudy, record: Record) -> dict[str, Any]:
    """Only a trial that ran every round can win. Without one, a strategy stays as it was."""
    survey = record.survey()
    trials = final_scores(record, survey).filter("completed")
    trials = trials.sort(-pl.col("validation_accuracy"), "validation_loss", "trial")
    winners, entries, rows = {}, [], []
    for entry in study.config.strategies:
        own = trials.filter(strategy=entry.title)
        winners[entry.title] = point = json.loads(own["settings"][0]) if len(own) else {}
        entries.append(_entry(entry, point))
        chosen = ", ".join(
            f"{k} {v:.3g}" if type(v) is float else f"{k} {v}" for k, v in point.items()
        )
        scores = [t["validation_accuracy"] for t in (own.filter(trial=0), own)]
        shown = [f"{score[0]:.1%}" if len(score) else "–" for score in scores]
        rows.append([entry.title, chosen if len(own) else "no trial finished", *shown])

    content = study.config.model_dump(mode="json", exclude_none=True, exclude={"tune", "modules"})
    content |= {"name": f"{study.config.name[:114]}-tuned", "strategies": entries}
    content |= {"modules": str(study.module_folder)} if study.code else {}
    for dataset in content["datasets"].values():
        if "path" in dataset:
            dataset["path"] = str(study.folder / Path(dataset["path"]).expanduser())
    path = record.folder / "tuned.yaml"
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_atomically(path, text.encode())
    table = Table([["Strategy", "Best settings", "Untuned", "Tuned"]], rows, labels=2)
    failed = survey.count("failed")
    trouble = f"\n{failed} trials failed; `fedsweep status` shows why." if failed else ""
    return {
        "winners": winners,
        "config": str(path),
        "summary": f"Validation accuracy\n{table.text()}{trouble}",
        "folder": str(record.folder),
        "failed": failed,
    }
