"""Tuning each strategy before a sweep compares them."""

import secrets
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import polars as pl

from fedsweep.api.mirroring import sync_if_behind
from fedsweep.api.run import default_folder
from fedsweep.api.types import Config, TuneResult
from fedsweep.errors import InputError
from fedsweep.pages.result import shown
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs
from fedsweep.results.record import Record
from fedsweep.runner.capacity import resource_request
from fedsweep.runner.cluster import connected
from fedsweep.runner.configs import read_study
from fedsweep.sweep.study import HorizontalStudy
from fedsweep.sweep.tuning.asha import run_search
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
    """Search client and strategy settings for each of a sweep's strategies, with Ray Tune and ASHA.

    Trials are scored on a part of the training set; the test set never leaves this process. ``out``
    defaults to ``sweeps/<config's file name>-search``, and calling again resumes. Returns the
    ``winners`` by strategy, the sweep ``config`` that holds them, a ``summary``, the ``folder``,
    and how many trials ``failed``.
    """
    study = read_study(config, overrides)
    if not isinstance(study, HorizontalStudy):
        raise InputError("only a horizontal study has settings to tune")
    record = Record(default_folder(config, study, "-search") if out is None else out)
    record.check_usable("tuning")
    whole, study = study, HorizontalStudy(study.points[0].config, study.folder)
    runs = first_federations(study)
    searches = plan_searches(study, runs)
    study.check(runs)
    first = runs[0].spec
    dataset = study.dataset(runs[0]).subset(first.train_size, None)
    dataset = dataset.held_out(searches[0].config.validation)
    if first.scoring:
        dataset.check_test_set(first.dataset)
    if first.clients > len(dataset.y_train):
        raise InputError(f"{first.clients} clients cannot share {len(dataset.y_train)} rows")

    with record.lock(), Bars() as bars:
        write_plan(study, record, searches)
        unfinished = set(record.scan().runs.filter(pl.col("file").is_null())["shard"])
        todo = [search for search in searches if search.key in unfinished]
        bars.say(
            f"Tuning on {first.dataset} with seed {first.seed} and local_epochs "
            f"{first.local_epochs}: {len(todo)} of {len(searches)} strategies to do."
        )
        check_outputs(record.folder, [TUNED] * bool(todo))
        trust_address(record)
        store, saved = Store(record), record.folder / "tune"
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
                options, say = study.executor_options(), cache(bars.say)
                for search in todo:
                    rows, errors = run_search(search, dataset, request, options, record, say)
                    if rows:
                        record.write_results(search.key, pl.DataFrame(rows, schema(first.metrics)))
                    record.write_failures(search.key, errors)
                    bars.update(bar, search.trials)
        with store.lock(wait=True):
            sync_if_behind(store, bars)
        return shown(cast(TuneResult, conclude(whole, record)))
