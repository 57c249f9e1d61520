"""Retrains every coalition of the partners, and repeats that until their shares are steady.

Each repetition, or replicate, is one seed of a sweep on the partners' files.
"""

import contextlib
import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.clients.by_rows import row_findings
from fedsweep.clients.sites import Sites
from fedsweep.errors import counted, duration, printable
from fedsweep.metrics import implies_regression, title
from fedsweep.partners.options import DATASET, MAX_REPLICATES, ValueOptions
from fedsweep.partners.retraining.pilot import Recipe, choose_recipe, time_replicate
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.runner.cluster import connected
from fedsweep.runner.driver import Work
from fedsweep.statements.statement import Statement
from fedsweep.sweep.config import HorizontalConfig
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.datasets import DatasetSources
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.valuation.stored import gather_evidence
from fedsweep.tables.options import as_flag
from fedsweep.training.builtin_models import MODELS
from fedsweep.yamlfile import validated

_FIRST_REPLICATES = 8
_DEFAULT_MAX_REPLICATES = 500
_REPLICATES_TO_FIND_A_GAIN = 32
"""More replicates than these hardly narrow the gain's interval."""
_STARTUP_SECONDS = 5
"""The time that Ray and its workers take to start."""
_MIN_COALITION_BUDGET = 256
_DEFAULT_WORK = 5e12
"""The default limit on weights × examples trained, which takes a few minutes on two cores."""


def value_partners(
    options: ValueOptions, dataset: dict[str, Any], record: Record, address: str | None
) -> Statement:
    """Train a federation for each coalition of partners, and return who is paid what.

    All the training is repeated with more seeds, until run-to-run variation moves no partner's
    share by more than ``options.within``, or the limit on repeats is reached. ``dataset`` is the
    config entry that names the partners' files, and ``record`` is the folder that stores the runs.
    ``address`` is a Ray cluster to join, or None. Nothing is logged to MLflow, which ``fedsweep
    ui`` does later.
    """
    dataset = dataset | {"within": not options.pooled}
    sources = DatasetSources(Path.cwd(), implies_regression(options.metric), as_flag)
    source = sources.open(DATASET, validated(DatasetConfig, dataset | {"rounds": 1}, "value"))
    sites = cast(Sites, source.sites)
    options.left_to_divide(len(sites.clients))  # This refuses base fees that exceed the budget.
    metric = options.metric or _default_metric(sites)

    with record.lock(), Bars() as bars, contextlib.ExitStack() as stack:
        recipe = choose_recipe(sites)
        config = _sweep_config(dataset, sites, recipe, metric)
        description = _describe_training(config, sites, recipe)
        bars.say(description)
        limit = options.max_replicates or _affordable_replicates(config, sites, recipe)
        bars.say(_describe_duration(config, sites, recipe, limit))
        # Ray starts only if a replicate is missing, and then stays up for any later ones.
        connect = cache(lambda: stack.enter_context(connected(address)))

        def run_replicates(count: int) -> Statement:
            """Train any of the first ``count`` replicates that are missing, and value them all."""
            seeds = [options.seed * MAX_REPLICATES + replicate for replicate in range(count)]
            seeded = validated(HorizontalConfig, config | {"seeds": seeds}, "value")
            study = HorizontalStudy(seeded, Path.cwd(), sources)
            work = Work(study, study.identified(), record)
            work.write_plan()
            if work.missing:
                caption = f"Training up to replicate {count:,}"
                list(work.computed(bool(address), connect(), bars, caption))
            _check_for_failures(record)
            return Statement(gather_evidence(record, {}, {}), options)

        statement, count, noise = _replicate_until_steady(
            run_replicates, limit, options.within, bars
        )
    statement["notes"].insert(0, description)
    _note_steadiness(statement, count, noise, options.within)
    return statement


def _replicate_until_steady(
    run_replicates: Callable[[int], Statement], limit: int, within: float, bars: Bars
) -> tuple[Statement, int, float]:
    """Repeat a valuation with more and more seeds, until the partners' shares are steady.

    ``run_replicates(n)`` returns the payout report from n seeds. A share's noise is the half-width
    of its 95% confidence interval over seeds. Seeds are added until no share's noise exceeds
    ``within``, or there are ``limit`` of them. ``bars`` shows the progress.

    Return the last report, its number of seeds, and the largest noise in any share, which is 0 if
    nobody is paid.
    """
    count = min(_FIRST_REPLICATES, limit)
    enough_to_find_a_gain = min(_REPLICATES_TO_FIND_A_GAIN, limit)
    while True:
        statement = run_replicates(count)
        clients = statement["clients"]
        if not any(client["share"] for client in clients):
            bars.say(f"After {count:,} replicates, the gain cannot be told from noise.")
            if count >= enough_to_find_a_gain:
                return statement, count, 0.0
            count = enough_to_find_a_gain
            continue

        noise = max(1.0 if client["luck"] is None else client["luck"] for client in clients)
        bars.say(
            f"After {count:,} replicates, run-to-run variation moves a share by up to ±{noise:.2%}."
        )
        if noise <= within or count == limit:
            return statement, count, noise
        needed = math.ceil(1.1 * count * (noise / within) ** 2)  # The noise falls as 1/√count.
        count = min(needed + needed % 2, 4 * count, limit)


def _check_for_failures(record: Record) -> None:
    """Raise an ``OSError`` with the cause of the first failed run in a sweep's folder, if any."""
    errors = record.scan().runs["error"].drop_nulls()
    if len(errors):
        raise OSError(f"a replicate failed: {errors[0].splitlines()[0]}")


def _default_metric(sites: Sites) -> str:
    """Return the metric to pay on if the user names none, given the clients' data in ``sites``.

    It is "r2" for regression, and "auc" for classes. Within one partner's rows, a model's likeliest
    class mostly follows base rates, whereas its ranking does not. Many classes on pooled rows, as
    with images, are scored by "balanced_accuracy".
    """
    if sites.regression:
        return "r2"
    return "auc" if len(sites.classes) == 2 or sites.within else "balanced_accuracy"


def _sweep_config(
    dataset: dict[str, Any], sites: Sites, recipe: Recipe, metric: str
) -> dict[str, Any]:
    """Return the config of a sweep that retrains the partners' coalitions, without its seeds.

    ``dataset`` is the config's entry that names the partners' files, and ``sites`` holds their
    data. ``recipe`` has the model and training settings, and ``metric`` is the one to pay on.
    """
    training = {
        key: getattr(recipe.training, key) for key in ("model", "lr", "batch_size", "weight_decay")
    }
    resources = {"checkpoint_s": 30}
    if MODELS[recipe.training.model].small:
        # A GPU's worker takes longer to start than a small model takes to train.
        resources["gpus_per_task"] = 0
    metrics = [metric]
    if metric == "loss" and sites.regression:  # The loss alone would mean classification.
        metrics.append("r2")
    random_labels = row_findings(sites).random_labels or None
    coalitions = max(_MIN_COALITION_BUDGET, 16 * len(sites.clients))
    label = dataset.get("label")
    return {
        "name": f"predicting {printable(label):.100}" if label else DATASET,
        "datasets": {DATASET: dataset | {"rounds": recipe.rounds, "random_labels": random_labels}},
        "local_epochs": recipe.local_epochs,
        "strategies": NEUTRAL_STRATEGY,
        "metrics": metrics,
        "training": training,
        "valuation": {"rule": "retrain", "budget": coalitions},
        "resources": resources,
    }


def _describe_training(config: dict[str, Any], sites: Sites, recipe: Recipe) -> str:
    """Return sentences that tell the user how each coalition's federation will be trained.

    They name the metric and number of coalitions in the sweep's ``config``, the number of partners
    in ``sites``, and the model, rounds, epochs and optimiser settings in ``recipe``.
    """
    training = recipe.training
    model = MODELS[training.model].description
    decay = f", weight decay {training.weight_decay}" if training.weight_decay else ""
    budget = config["valuation"]["budget"]
    all_coalitions = 2 ** len(sites.clients) - 1
    if budget <= all_coalitions:
        groups = f"{budget - 1:,} groups drawn at random"
    else:
        groups = f"each of the {all_coalitions} groups"
    return (
        f"Chose to score by {title(config['metrics'][0])}, and to train {model} by FedAvg for "
        f"{counted(recipe.rounds, 'round')} of {counted(recipe.local_epochs, 'epoch')} (Adam, rate "
        f"{training.lr}, batches of {training.batch_size}{decay}). A replicate does so for "
        f"{groups} of the {len(sites.clients)} partners, from an initial model of its own."
    )


def _describe_duration(config: dict[str, Any], sites: Sites, recipe: Recipe, limit: int) -> str:
    """Time some training, and return a note on how long up to ``limit`` replicates will take.

    A replicate trains the partners' coalitions with one seed. ``config`` is the sweep's config,
    ``sites`` holds the partners' data, and ``recipe`` has the training settings.
    """
    cores = os.cpu_count() or 1
    seconds = time_replicate(sites, recipe, config["valuation"]["budget"]) / cores
    first = min(_FIRST_REPLICATES, limit)
    note = (
        f"On this machine, the first {first} replicates take about "
        f"{duration(_STARTUP_SECONDS + first * seconds)}."
    )
    if limit > first:
        longest = duration(_STARTUP_SECONDS + limit * seconds)
        note += f" Up to {limit:,} may be needed, which take {longest}."
    return note


def _affordable_replicates(config: dict[str, Any], sites: Sites, recipe: Recipe) -> int:
    """Return with how many seeds the coalitions can be retrained, within the default work limit.

    Work is the number of examples trained on, times the model's number of weights. It follows from
    the number of coalitions in ``config``, the partners' rows in ``sites``, and the training
    settings in ``recipe``. The result is kept between a fixed minimum and maximum.
    """
    coalitions = min(2 ** len(sites.clients), config["valuation"]["budget"])
    examples = coalitions / 2 * int(sites.rows.sum()) * recipe.rounds * recipe.local_epochs
    affordable = _DEFAULT_WORK / examples / recipe.weights
    return int(min(_DEFAULT_MAX_REPLICATES, max(_FIRST_REPLICATES, affordable)))


def _note_steadiness(statement: Statement, count: int, noise: float, within: float) -> None:
    """Record in a payout report whether run-to-run variation came down to the target ``within``.

    ``noise`` is the largest 95% half-width of any partner's share after ``count`` seeds. The
    ``statement`` is changed in place. If the target was missed, it gets a warning that says how
    many seeds may reach it.
    """
    statement.update(replicates=len(statement["runs"]), settled=noise <= within)
    outcome = f"After {counted(count, 'replicate')}, noise moves no share by more than ±{noise:.2%}"
    if statement["settled"]:
        if noise:
            statement["notes"].append(f"{outcome}.")
        return
    needed = math.ceil(1.2 * count * (noise / within) ** 2)
    if needed > MAX_REPLICATES:
        advice = "no number of replicates that is allowed would reach it"
    else:
        advice = f"--max-replicates {needed} may reach it, and reuses these"
    statement["warnings"].append(
        f"Could not bring every share's run-to-run variation within ±{100 * within:.3g}%. "
        f"{outcome}; {advice}."
    )
