"""A sweep of retrained games on the partners' files, which grows until the shares are steady."""

import contextlib
import math
import os
from functools import cache
from pathlib import Path
from typing import Any, cast

from fedsweep.clients.by_rows import with_random_labels
from fedsweep.clients.sites import Sites
from fedsweep.errors import counted, duration, printable
from fedsweep.metrics import labels_are_amounts, title
from fedsweep.partners.options import DATASET, MAX_REPLICATES, ValueOptions
from fedsweep.partners.retraining.pilot import Recipe, choose_recipe, seconds_a_replicate
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.cluster import connected
from fedsweep.runner.driver import Work
from fedsweep.statements.statement import Statement
from fedsweep.sweep.config import HorizontalConfig
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.datasets import DatasetSources
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.valuation.stored import gather
from fedsweep.tables.options import as_flag
from fedsweep.yamlfile import validated

_FIRST_REPLICATES, _MOST_BY_DEFAULT = 8, 500
_TO_FIND_A_GAIN = 32
"""More replicates than these hardly narrow the gain's interval."""
_TO_START = 5
"""Seconds, for Ray and its workers."""
_COALITIONS = 256
_DEFAULT_WORK = 5e12
"""The default limit on weights × examples trained, which takes a few minutes on two cores."""


def value_partners(
    options: ValueOptions, dataset: dict[str, Any], record: Record, address: str | None
) -> Statement:
    """Add replicates until luck is small enough. MLflow is left for ``fedsweep ui`` to fill."""
    dataset = dataset | {"within": not options.pooled}
    sources = DatasetSources(Path.cwd(), labels_are_amounts(options.metric), as_flag)
    source = sources.open(DATASET, validated(DatasetConfig, dataset | {"rounds": 1}, "value"))
    sites = cast(Sites, source.sites)
    options.left_to_divide(len(sites.clients))
    usual = "r2" if sites.regression else "auc" if len(sites.classes) == 2 else "balanced_accuracy"
    with record.lock(), Bars() as bars, contextlib.ExitStack() as stack:
        if not options.method:
            bars.say(f"Only retraining can pay on {title(options.metric or usual)}, so it is used.")
        recipe = choose_recipe(sites)
        content = _config(dataset, sites, recipe, options.metric or usual)
        bars.say(chosen := _describe(content, sites, recipe))
        connect = cache(lambda: stack.enter_context(connected(address)))
        most = options.max_replicates or _affordable(content, sites, recipe)
        count = min(_FIRST_REPLICATES, most)
        each = seconds_a_replicate(sites, recipe, content["valuation"]["budget"]) / (
            os.cpu_count() or 1
        )
        bars.say(
            f"On this machine, the first {count} replicates take about "
            f"{duration(_TO_START + count * each)}."
            + f" Up to {most:,} may be needed, which take {duration(_TO_START + most * each)}."
            * (most > count)
        )
        while True:
            seeds = [options.seed * MAX_REPLICATES + replicate for replicate in range(count)]
            config = validated(HorizontalConfig, content | {"seeds": seeds}, "value")
            study = HorizontalStudy(config, Path.cwd(), sources)
            work = Work(study, study.identified(), record)
            work.write_plan()
            if work.missing:
                doing = f"Training up to replicate {count:,}"
                list(work.computed(bool(address), connect(), bars, doing))
            for cause in record.scan().runs["error"].drop_nulls():
                raise OSError(f"a replicate failed: {cause.splitlines()[0]}")
            statement = Statement(gather(record, {}, {}), options)
            if not any(client["share"] for client in statement["clients"]):
                bars.say(f"After {count:,} replicates, the gain cannot be told from noise.")
                if count >= min(_TO_FIND_A_GAIN, most):
                    luck = 0.0
                    break
                count = min(_TO_FIND_A_GAIN, most)
                continue
            luck = max(1.0 if c["luck"] is None else c["luck"] for c in statement["clients"])
            bars.say(f"After {count:,} replicates, luck moves a share by up to ±{luck:.2%}.")
            if luck <= options.within or count == most:
                break
            needed = math.ceil(1.1 * count * (luck / options.within) ** 2)  # Luck goes as 1/√count.
            count = min(needed + needed % 2, 4 * count, most)
    statement["notes"].insert(0, chosen)
    _conclude(statement, count, luck, options.within)
    return statement


def _config(dataset: dict[str, Any], sites: Sites, recipe: Recipe, metric: str) -> dict[str, Any]:
    training = {
        key: getattr(recipe.training, key) for key in ("model", "lr", "batch_size", "weight_decay")
    }
    # A GPU's worker takes longer to start than a small model takes to train.
    device = {"gpus_per_task": 0} if recipe.training.model == "mlp" else {}
    found = {"rounds": recipe.rounds, "random_labels": with_random_labels(sites) or None}
    label = dataset.get("label")
    return {
        "name": f"predicting {printable(label):.100}" if label else DATASET,
        "datasets": {DATASET: dataset | found},
        "local_epochs": recipe.local_epochs,
        "strategies": "FedAvg",
        # Accuracy and loss alone would be tallied on the device, over all the test rows at once.
        "metrics": [
            metric,
            *["r2" if sites.regression else "balanced_accuracy"] * (metric in ("loss", "accuracy")),
        ],
        "training": training,
        "valuation": {"rule": "retrain", "budget": max(_COALITIONS, 16 * len(sites.clients))},
        "resources": {"checkpoint_s": 30, **device},
    }


def _describe(content: dict[str, Any], sites: Sites, recipe: Recipe) -> str:
    training, every = recipe.training, 2 ** len(sites.clients) - 1
    model = {"mlp": "a neural network with one hidden layer", "lenet": "LeNet"}[training.model]
    decay = f", weight decay {training.weight_decay}" * bool(training.weight_decay)
    sampled = (budget := content["valuation"]["budget"]) <= every
    groups = f"{budget - 1:,} groups drawn at random" if sampled else f"each of the {every} groups"
    return (
        f"Chose to score by {title(content['metrics'][0])}, and to train {model} by FedAvg for "
        f"{counted(recipe.rounds, 'round')} of {counted(recipe.local_epochs, 'epoch')} (Adam, rate "
        f"{training.lr}, batches of {training.batch_size}{decay}). A replicate does so for "
        f"{groups} of the {len(sites.clients)} partners, from an initial model of its own."
    )


def _affordable(content: dict[str, Any], sites: Sites, recipe: Recipe) -> int:
    """How many replicates the default limit on work allows."""
    coalitions = min(2 ** len(sites.clients), content["valuation"]["budget"])
    examples = coalitions / 2 * int(sites.rows.sum()) * recipe.rounds * recipe.local_epochs
    return int(
        min(_MOST_BY_DEFAULT, max(_FIRST_REPLICATES, _DEFAULT_WORK / examples / recipe.weights))
    )


def _conclude(statement: Statement, count: int, luck: float, within: float) -> None:
    """Say in the statement whether the aim for luck was met."""
    statement.update(replicates=len(statement["runs"]), settled=luck <= within)
    found = f"After {counted(count, 'replicate')}, luck moves no share by more than ±{luck:.2%}"
    if statement["settled"]:
        statement["notes"] += [f"{found}."] * bool(luck)
        return
    needed = math.ceil(1.2 * count * (luck / within) ** 2)
    advice = f"--max-replicates {needed} may reach it, and reuses these"
    if needed > MAX_REPLICATES:
        advice = "no number of replicates that is allowed would reach it"
    statement["warnings"].append(
        f"Could not bring every share's luck within ±{100 * within:.3g}%. {found}; {advice}."
    )
