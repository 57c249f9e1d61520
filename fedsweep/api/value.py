"""Valuing real partners from their files: a sweep of retrained games, grown until it is steady."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, Unpack, cast

import polars as pl
from pydantic import Field

from fedsweep.analysis.payout import compute_payout
from fedsweep.api.notebook import shown
from fedsweep.api.types import PartnerValue, TableKeys, Value
from fedsweep.errors import InputError, counted
from fedsweep.games.money import as_budget
from fedsweep.metrics import metric_name, score_amounts, title
from fedsweep.progress import Bars
from fedsweep.reports.form import save
from fedsweep.reports.statement import form
from fedsweep.reports.tabular import printable
from fedsweep.results.files import writable
from fedsweep.results.record import Record
from fedsweep.runner.cluster import connected
from fedsweep.runner.driver import computed, write_plan
from fedsweep.runner.shards import asks_for_gpus, plan_frame, shards
from fedsweep.studies.horizontal.client_config import DatasetConfig, by_stem
from fedsweep.studies.horizontal.config import HorizontalConfig
from fedsweep.studies.horizontal.datasets import Sources
from fedsweep.studies.horizontal.pilot import Recipe, choose_recipe
from fedsweep.studies.horizontal.random_labels import like_noise
from fedsweep.studies.horizontal.sites import Sites
from fedsweep.studies.horizontal.study import HorizontalStudy
from fedsweep.tables.spelling import in_natural_order
from fedsweep.yamlfile import Section, listed, validated

_NAME, _DATASET = "value", "partners"
_FIRST, _USUAL_MOST, _MOST = 8, 500, 10_000
"""Replicates: before luck is first judged, at most by default, and at most."""
_COALITIONS = 256
_USUAL_WORK = 5e12
"""Weights × examples trained: a few minutes on two cores."""


class _Aim(Section):
    within: float = Field(gt=0, le=0.5)
    seed: int = Field(ge=0, lt=2**63 // _MOST)
    max_replicates: int | None = Field(ge=2, le=_MOST)


def value(
    files: str | Path | Sequence[str | Path] | Mapping[str, str | Path],
    label: str | None = None,
    *,
    by: str | None = None,
    test: str | Path | None = None,
    positive: str | int | Sequence[str | int] | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | None = None,
    budget: str | float | Decimal | None = None,
    within: float = 0.01,
    seed: int = 0,
    max_replicates: int | None = None,
    image_size: int | None = None,
    out: str | Path | None = None,
    address: str | None = None,
    **table: Unpack[TableKeys],
) -> Value:
    """What each partner's data is worth, by training a federation for each group of them.

    ``files`` has one for each partner, named by its stem or its key; or one whose column ``by``
    names them. Replicates are added until no share's luck exceeds ``within``. They are kept in
    ``out``, by default ``sweeps/value``, so calling again resumes. Further keywords say how tables
    are read. Returns the ``parties``, ``notes``, ``warnings`` and the ``statement``'s folder.
    """
    money, metric = None if budget is None else as_budget(budget), metric and metric_name(metric)
    aim = validated(_Aim, {"within": within, "seed": seed, "max_replicates": max_replicates}, _NAME)
    if positive is not None and metric and score_amounts([metric]):
        raise InputError(f"{metric} scores amounts, which have no positive class")
    record = _record(out)
    keys: dict[str, Any] = {"test": test and os.fspath(test), "label": label, "positive": positive}
    keys |= {"ignore": ignore, "image_size": image_size}
    keys |= {"table": {key: given for key, given in table.items() if given is not None} or None}
    keys = {key: given for key, given in keys.items() if given is not None} | _clients(files, by)
    if label is None and keys.keys() & {"table", "ignore"}:
        raise InputError("name the column to predict with --label COL")
    amounts = None if metric in (None, "loss") else score_amounts([str(metric)])
    sources = Sources(Path.cwd(), amounts, wording=str)
    source = sources.open(_DATASET, validated(DatasetConfig, keys | {"rounds": 1}, _NAME))
    sites = cast(Sites, source.sites)
    metric = metric or {0: "r2", 2: "auc"}.get(len(sites.classes), "balanced_accuracy")
    with contextlib.ExitStack() as stack:
        stack.enter_context(record.lock())
        bars = stack.enter_context(Bars())
        recipe = choose_recipe(sites)
        content, random = _config(keys, sites, recipe, metric), like_noise(sites, recipe)
        bars.say(chosen := _chosen(content, sites, recipe))
        connect = cache(lambda: stack.enter_context(connected(address)))
        most, count = aim.max_replicates or _affordable(content, sites, recipe), 0
        for count in _stages(most, aim.within, luck := list[float]()):
            seeds = [aim.seed * _MOST + replicate for replicate in range(count)]
            config = validated(HorizontalConfig, content | {"seeds": seeds}, _NAME)
            _run(HorizontalStudy(config, Path.cwd(), sources), record, connect, bool(address), bars)
            statement, paid, conventions = compute_payout(record, money, {}, {}, like_noise=random)
            luck.append(max(1.0 if c["luck"] is None else c["luck"] for c in statement["clients"]))
            bars.say(f"After {count:,} replicates, luck moves a share by up to ±{luck[-1]:.2%}.")
        found = (
            f"After {counted(count, 'replicate')}, luck moves no share by more than ±{luck[-1]:.2%}"
        )
        statement["notes"] = [chosen, *statement["notes"]]
        if luck[-1] <= aim.within:
            statement["notes"].append(f"{found}.")
        else:
            statement["warnings"].append(_unsettled(found, count, luck[-1], aim.within))
        folder = save(record.folder / "payouts", statement, form(statement, paid, conventions))
    result: Value = {
        "metric": metric,
        "scores": statement["scores"],
        "budget": statement["budget"],
        "parties": {
            client["name"]: cast(
                PartnerValue, {key: client[key] for key in PartnerValue.__annotations__}
            )
            for client in statement["clients"]
        },
        "replicates": len(paid),
        "settled": luck[-1] <= aim.within,
        "notes": statement["notes"],
        "warnings": statement["warnings"],
        "folder": str(record.folder),
        "statement": str(folder),
    }
    return shown(result, "value")


def _record(out: str | Path | None) -> Record:
    record = Record(Path("sweeps", _NAME) if out is None else out)
    if record.exists() and _DATASET not in record.manifest.get("config", {}).get("datasets", ()):
        raise InputError(f"{record.folder} holds other results; choose another --out")
    writable(record.folder)
    if record.exists():
        record.destination("payouts", None)
    return record


def _clients(files: Any, by: str | None) -> dict[str, Any]:
    """In the order of their names, so that the order of the files decides nothing."""
    paths = list(files.values() if isinstance(files, Mapping) else listed(files))
    if by is not None:
        if len(paths) != 1:
            raise InputError(f"--by takes one file that holds every partner, not {len(paths)}")
        return {"path": os.fspath(paths[0]), "clients": {"by": by}}
    if len(paths) < 2:
        raise InputError(
            "give two or more files, one for each partner; or one file, and with --by COL the "
            "column that names the partners"
        )
    named = {str(k): v for k, v in files.items()} if isinstance(files, Mapping) else by_stem(paths)
    return {
        "clients": {name: os.fspath(named[name]) for name in sorted(named, key=in_natural_order)}
    }


def _config(keys: dict[str, Any], sites: Sites, recipe: Recipe, metric: str) -> dict[str, Any]:
    training = {key: getattr(recipe.training, key) for key in ("model", "lr", "batch_size")}
    # A GPU's worker takes longer to start than a small model takes to train.
    device = {"gpus_per_task": 0} if recipe.training.model == "mlp" else {}
    return {
        "name": f"predicting {printable(label):.100}" if (label := keys.get("label")) else _DATASET,
        "datasets": {_DATASET: keys | {"rounds": recipe.rounds}},
        "local_epochs": recipe.local_epochs,
        "strategies": "FedAvg",
        "metrics": [metric] + ["r2"] * (not sites.classes and metric == "loss"),
        "training": training,
        "valuation": {"rule": "retrain", "budget": max(_COALITIONS, 16 * len(sites.clients))},
        "resources": {"checkpoint_s": 30, **device},
    }


def _chosen(content: Mapping[str, Any], sites: Sites, recipe: Recipe) -> str:
    training, every = recipe.training, 2 ** len(sites.clients) - 1
    model = {"mlp": "a neural network with one hidden layer", "lenet": "LeNet"}[training.model]
    sampled = (budget := content["valuation"]["budget"]) <= every
    groups = f"{budget - 1:,} groups drawn at random" if sampled else f"each of the {every} groups"
    return (
        f"Chose to score by {title(content['metrics'][0])}, and to train {model} by FedAvg for "
        f"{counted(recipe.rounds, 'round')} of {counted(recipe.local_epochs, 'epoch')} (Adam, rate "
        f"{training.lr}, batches of {training.batch_size}). A replicate does so for {groups} of "
        f"the {len(sites.clients)} partners, from an initial model of its own."
    )


def _affordable(content: Mapping[str, Any], sites: Sites, recipe: Recipe) -> int:
    coalitions = min(2 ** len(sites.clients), content["valuation"]["budget"])
    examples = coalitions / 2 * int(sites.rows.sum()) * recipe.rounds * recipe.local_epochs
    return int(min(_USUAL_MOST, max(_FIRST, _USUAL_WORK / examples / recipe.weights)))


def _stages(most: int, within: float, luck: Sequence[float]) -> Iterator[int]:
    """Counts of replicates, each from the ``luck`` that the last left. Luck goes as 1/√count."""
    count = min(_FIRST, most)
    yield count
    while luck[-1] > within and count < most:
        needed = math.ceil(1.1 * count * (luck[-1] / within) ** 2)
        yield (count := min(needed + needed % 2, 4 * count, most))


def _unsettled(found: str, count: int, luck: float, within: float) -> str:
    needed = math.ceil(1.2 * count * (luck / within) ** 2)
    more = f"--max-replicates {needed} may reach it, and reuses these"
    return (
        f"Could not bring every share's luck within ±{100 * within:.3g}%. {found}; "
        f"{more if needed <= _MOST else 'no number of replicates that is allowed would reach it'}."
    )


def _run(study: HorizontalStudy, record: Record, connect: Any, joined: bool, bars: Bars) -> None:
    """MLflow is left for ``fedsweep ui`` to fill, since it would take longer than the training."""
    runs = study.identified()
    layout = shards(study, runs, asks_for_gpus(study))
    scan = record.scan(plan := plan_frame(study, runs, layout))
    record.tidy(scan.damaged)
    write_plan(study, record, plan)
    if missing := set(scan.runs.filter(pl.col("file").is_null())["run_id"]):
        stage = f"Training up to replicate {len(runs):,}"
        for _ in computed(study, runs, layout, missing, record, joined, connect(), bars, stage):
            pass
    for cause in record.scan().runs["error"].drop_nulls():
        raise OSError(f"a replicate failed: {cause.splitlines()[0]}")
