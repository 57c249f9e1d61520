"""Tunes each strategy's hyperparameters before a sweep compares the strategies."""

import secrets
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import polars as pl

from fedsweep.api.mirroring import sync_if_behind
from fedsweep.api.run import default_folder
from fedsweep.api.types import Config, TuneResult
from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError
from fedsweep.pages.result import with_notebook_display
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs
from fedsweep.results.record import Record
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.configs import read_study
from fedsweep.runner.study import Run
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.tuning.asha import Search, run_search
from fedsweep.sweep.tuning.searches import (
    TUNED,
    conclude,
    first_federations,
    plan_searches,
    write_plan,
)
from fedsweep.sweep.tuning.trials import schema
from fedsweep.tracking.address import trust_address
from fedsweep.tracking.store import Store
from fedsweep.trust import trust, trusted


def tune(
    config: Config,
    out: str | Path | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> TuneResult:
    """Tune the hyperparameters of each aggregation strategy in a sweep, with Ray Tune and ASHA.

    Both the clients' and the strategy's settings are searched. Trials are scored on a part of the
    training set; the test set never leaves this process.

    ``config`` is a YAML file or a dict, and ``overrides`` replace its values by dotted key.
    ``address`` is the Ray cluster to join, if any. The folder ``out`` defaults to
    ``sweeps/<config's file name>-search``, and calling again resumes.

    Returns a dict with the best settings by strategy as ``winners``, the path of a sweep ``config``
    that holds them, a ``summary`` to print, the ``folder``, and how many trials ``failed``.
    """
    sweep = read_study(config, overrides)
    if not isinstance(sweep, HorizontalStudy):
        raise InputError("only a horizontal study has settings to tune")
    record = Record(default_folder(config, sweep, "-search") if out is None else out)
    record.check_usable("tuning")
    # Only the first point of the sweep's grid is tuned on.
    study = HorizontalStudy(sweep.points[0].config, sweep.folder)
    runs = first_federations(study)
    searches = plan_searches(study, runs)
    study.check(runs)
    first = runs[0].spec
    dataset = _validation_dataset(study, runs[0], searches[0].config.validation)

    with record.lock(), Bars() as bars:
        write_plan(study, record, searches)
        unfinished = set(record.scan().runs.filter(pl.col("file").is_null())["shard"])
        todo = [search for search in searches if search.key in unfinished]
        bars.say(
            f"Tuning on {first.dataset} with seed {first.seed} and local_epochs "
            f"{first.local_epochs}: {len(todo)} of {len(searches)} strategies to do."
        )
        check_outputs(record.folder, [TUNED] if todo else [])
        trust_address(record)
        store = Store(record)
        if todo:
            _set_aside_untrusted_state(record, bars)
            trust(record.folder)
            _run_searches(todo, study, runs[0], dataset, record, address, bars)
        with store.lock(wait=True):
            sync_if_behind(store, bars)
        return with_notebook_display(cast(TuneResult, conclude(sweep, record)))


def _validation_dataset(study: HorizontalStudy, run: Run, fraction: float) -> Dataset:
    """Return a run's dataset with a ``fraction`` of its training rows in place of its test set."""
    spec = run.spec
    dataset = study.dataset(run).subset(spec.train_size, None).held_out(fraction)
    if spec.scoring:
        dataset.check_test_set(spec.dataset)
    if spec.clients > len(dataset.y_train):
        raise InputError(f"{spec.clients} clients cannot share {len(dataset.y_train)} rows")
    return dataset


def _set_aside_untrusted_state(record: Record, bars: Bars) -> None:
    """Rename the tune/ subfolder of the results folder ``record``, unless the user trusts it.

    That subfolder holds Ray Tune's saved state, and loading someone else's could run their code.
    Unfinished searches then start afresh, and a message on ``bars``, the progress display, says so.
    """
    state = record.folder / "tune"
    if state.exists() and not trusted(record.folder):
        aside = state.rename(state.with_name(f"tune-{secrets.token_hex(4)}"))
        bars.say(
            "Unfinished searches start afresh: Ray Tune's state can hold code, and this folder "
            f"is not known to be yours. That state is now in {aside}."
        )


def _run_searches(
    searches: list[Search],
    study: HorizontalStudy,
    first_run: Run,
    dataset: Dataset,
    record: Record,
    address: str | None,
    bars: Bars,
) -> None:
    """Run each strategy's hyperparameter search on Ray, and store its trials' results and failures.

    They go into the folder ``record``. ``study`` is the parsed config, ``first_run`` says which
    metrics are stored, and ``dataset`` has validation rows in place of its test set. ``address`` is
    the Ray cluster to join, or None to start Ray here. ``bars`` shows the progress.
    """
    bar = bars.add("Trials", sum(search.trials for search in searches))
    with connected(address, study.modules()):
        request = resource_request(study.config.resources, True, bool(address), bars.say)
        options = study.executor_options()
        say_once = cache(bars.say)
        for search in searches:
            rows, errors = run_search(search, dataset, request, options, record, say_once)
            if rows:
                record.write_results(search.key, pl.DataFrame(rows, schema(first_run.spec.metrics)))
            record.write_failures(search.key, errors)
            bars.update(bar, search.trials)
