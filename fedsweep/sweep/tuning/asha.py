"""Runs one strategy's search with Ray Tune, which stops poor trials early by ASHA."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedsweep.data.dataset import Dataset
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import RunSpec
from fedsweep.metrics import METRICS
from fedsweep.overrides import environment
from fedsweep.results.record import Record
from fedsweep.runner.attempts import add_memory_advice
from fedsweep.runner.capacity import required_resources
from fedsweep.seeds import digest
from fedsweep.sweep.model_files import ModelFiles
from fedsweep.sweep.search_config import Domain, TuneConfig
from fedsweep.sweep.tuning.trials import CURVE

_TRAINING = "training."
_DIVERGED = -1e30
"""The score of a diverged trial: below any other, yet a number that ASHA can take quantiles of."""


@dataclass(frozen=True)
class Search:
    """The search for one strategy's best settings.

    Each trial trains the federations in ``specs``, and trials are ranked by ``metric``. In
    ``domains``, the clients' settings are named ``training.KEY``, and the other keys are the
    strategy's arguments.
    """

    title: str
    specs: list[RunSpec]
    domains: dict[str, Domain]
    config: TuneConfig
    metric: str = "accuracy"

    @property
    def key(self) -> str:
        """A hash of everything that decides this hyperparameter search's results.

        It is the name under which the search's trials are stored.
        """
        domains = {name: domain.model_dump() for name, domain in self.domains.items()}
        options = self.config.model_dump(exclude={"training", "strategies"})
        if self.metric != "accuracy":
            options["metric"] = self.metric
        return digest([spec.run_id for spec in self.specs], domains, options)[:8]

    @property
    def trials(self) -> int:
        """The number of hyperparameter settings to try, which is 1 if there is nothing to vary."""
        return self.config.samples if self.domains else 1

    def run_id(self, trial: int) -> str:
        """Return the 16-character id under which a hyperparameter trial's results are stored.

        It is a hash of the search's settings and of ``trial``, the trial's number.
        """
        return digest(self.key, trial)[:16]

    def untuned(self) -> dict[str, Any]:
        """Return the values that the user's config gives the hyperparameters to be searched.

        An example is ``{"training.lr": 0.1, "eta": 0.01}``. Those without a value are left out. The
        search's first trial uses these values, as a baseline.
        """
        spec = self.specs[0]
        known = {_TRAINING + key: value for key, value in vars(spec.training).items()}
        known |= spec.strategy.args
        return {name: known[name] for name in self.domains if known.get(name) is not None}


def split_point(point: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split hyperparameters into the clients' training settings and the strategy's arguments.

    The former are the keys that start with "training.", and lose that prefix. So ``{"training.lr":
    0.1, "eta": 1}`` gives ``({"lr": 0.1}, {"eta": 1})``.
    """
    training = {k.removeprefix(_TRAINING): v for k, v in point.items() if k.startswith(_TRAINING)}
    return training, {key: value for key, value in point.items() if not key.startswith(_TRAINING)}


def _spec_at_point(spec: RunSpec, point: dict[str, Any]) -> RunSpec:
    """Return a copy of a run's settings with the hyperparameter values in ``point`` put in.

    Keys such as "training.lr" set how clients train, and the other keys are arguments of the
    aggregation strategy.
    """
    training, args = split_point(point)
    strategy = replace(spec.strategy, args=spec.strategy.args | args)
    if not strategy.imported:
        strategy = builtin(strategy.name, **strategy.args)
    return replace(spec, strategy=strategy, training=replace(spec.training, **training))


class _TrialError(Exception):
    """Carries a failed trial's cause, and what it printed, to the driver."""


def _run_trial(point: dict[str, Any], **work: Any) -> None:
    """Run one trial in a Ray worker, and report each round's score and printed text to Tune.

    ``point`` holds the trial's settings, and ``work`` the other arguments of ``_train_and_report``.
    """
    from ray import tune

    from fedsweep.runner.task import (
        MOST_PRINTED,
        hide_unassigned_gpus,
        printing_to_file,
        take_printed,
    )
    from fedsweep.runner.worker import full_cause

    hide_unassigned_gpus()
    with printing_to_file() as log:
        printed = ""
        try:
            for report in _train_and_report(point, **work):
                printed = (printed + take_printed(log).decode(errors="replace"))[-MOST_PRINTED:]
                tune.report(report | {"printed": printed})
        except Exception as error:  # A user's model or strategy can raise anything.
            printed += take_printed(log).decode(errors="replace")
            raise _TrialError(full_cause(error), printed) from None


def _train_and_report(
    point: dict[str, Any],
    specs: list[RunSpec],
    dataset: Dataset,
    gpus: float,
    backend: str,
    files: ModelFiles,
    metric: str,
) -> Iterator[dict[str, Any]]:
    """Train federations with one set of hyperparameters, and yield a dict after each round.

    ``specs`` has each federation's settings, which the values in ``point`` override. ``gpus`` is
    the fraction of a GPU to use, ``backend`` chooses the implementation that trains, and ``files``
    are those that a user's model reads.

    The dict has the "round", the mean validation "score" in ``metric`` (signed so that higher is
    better), the "history" of all scores as JSON, and a "note" for the user. The rounds end early if
    a federation diverges.
    """
    from fedsweep.data.resident import ResidentData
    from fedsweep.sweep.devices import claim_hardware, fallback_note
    from fedsweep.sweep.executor import backend_note, build_engine, made_by

    hardware = claim_hardware(gpus)
    data = ResidentData(dataset, hardware.device, specs[0].augment, specs[0].standardize is None)
    engine = build_engine(specs, data, hardware, backend, files)
    note = fallback_note(gpus, hardware)
    if engine.backend.verdict:
        note = backend_note(specs[0], engine.backend)
    sign = -1 if METRICS[metric].lower_is_better else 1
    federations = [engine.start(_spec_at_point(spec, point)) for spec in specs]
    curves = []
    for number in range(1, specs[0].rounds + 1):
        federations = engine.advance(federations)
        diverged = any(federation.diverged for federation in federations)
        if not diverged:
            scores = zip(*(federation.scores for federation in federations), strict=True)
            curves.append([sum(score) / len(federations) for score in scores])
        history = {"curves": curves, "diverged": diverged, "provenance": made_by(engine.backend)}
        score = _DIVERGED if diverged else sign * curves[-1][specs[0].metrics.index(metric)]
        yield {"round": number, "score": score, "history": json.dumps(history), "note": note}
        if diverged:
            return


def run_search(
    search: Search,
    dataset: Dataset,
    request: dict[str, Any],
    options: dict[str, Any],
    record: Record,
    say: Callable[[str], None],
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Run or resume a search. Return the trials' rows to store, and failures' causes by run id.

    ``request`` has the resources that one trial needs, ``options`` has the back end and the models'
    files, and ``say`` shows the user a line.

    The search tunes one strategy's hyperparameters on ``dataset`` with Ray Tune. ``record`` is the
    folder of results, which keeps its progress and logs.
    """
    from ray import tune

    resources = required_resources(request)
    bound = tune.with_parameters(
        _run_trial,
        specs=search.specs,
        dataset=dataset,
        gpus=resources["GPU"],
        **options,
        metric=search.metric,
    )
    trainable = tune.with_resources(bound, tune.PlacementGroupFactory([resources]))
    quiet = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_GLOBAL_CHECKPOINT_S": "5"}
    # Tune would otherwise answer Ctrl-C by returning as if it had finished.
    with environment(quiet | {"TUNE_DISABLE_SIGINT_HANDLER": "1", "RAY_AIR_NEW_OUTPUT": "0"}):
        results = _tuner(search, trainable, record.folder / "tune").fit()
    return _collect_results(search, results, record, say)


def _collect_results(
    search: Search, results: Any, record: Record, say: Callable[[str], None]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Return a row for each trial in Ray Tune's ``results``, and the failures' causes by run id.

    A failed trial has no row. What trials printed is appended to a log in ``record``, the folder of
    results, and ``say`` shows the user a line.
    """
    rows = []
    errors = {}
    for result in results:
        number = int(Path(result.path).name.rpartition("_")[2])
        last = result.metrics or {}
        error = getattr(result.error, "cause", result.error)
        printed = last.get("printed")
        if isinstance(error, _TrialError):
            cause, printed = error.args
        else:
            cause = f"{type(error).__name__}: {error}"
        say(last.get("note", ""))
        if printed:
            log = record.append_log(search.key, f"Trial {number}:\n{printed}\n".encode())
            say(f"What trials print is kept in {log.parent}, a file for each strategy.")
        if error is not None:
            errors[search.run_id(number)] = add_memory_advice(cause)
        else:
            rows.append(_trial_row(search, number, result.config, json.loads(last["history"])))
    return rows, errors


def _trial_row(
    search: Search, number: int, point: dict[str, Any], history: dict[str, Any]
) -> dict[str, Any]:
    """Return the dict under which one trial of a hyperparameter search is stored.

    ``number`` is the trial's position in ``search``, and ``point`` has its hyperparameters.
    ``history`` has its validation "curves" (rounds × metrics), whether it "diverged", and its
    "provenance", a text on what computed it.

    The keys are "run_id", "status" ("done" or "diverged"), "settings" (as JSON), "provenance",
    "completed" (whether it ran every round), and one for each metric's scores by round.
    """
    row = {
        "run_id": search.run_id(number),
        "status": "diverged" if history["diverged"] else "done",
        "settings": json.dumps(point),
        "provenance": history["provenance"],
        "completed": len(history["curves"]) == search.specs[0].rounds,
    }
    for column, name in enumerate(search.specs[0].metrics):
        row[CURVE + name] = [scores[column] for scores in history["curves"]]
    return row


def _tuner(search: Search, trainable: Any, storage: Path) -> Any:
    """Return a Ray ``Tuner`` for the search, restored from ``storage`` if it was begun before."""
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search import BasicVariantGenerator

    space = {}
    for name, domain in search.domains.items():
        ((kind, values),) = domain.model_dump(exclude_none=True).items()
        space[name] = tune.choice(values) if kind == "choice" else getattr(tune, kind)(*values)
    saved = storage / search.key
    if tune.Tuner.can_restore(str(saved)) and any(saved.glob("experiment_state*.json")):
        return tune.Tuner.restore(str(saved), trainable, restart_errored=True, param_space=space)
    config = search.config
    rounds = search.specs[0].rounds
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            num_samples=search.trials,
            search_alg=BasicVariantGenerator([search.untuned()], random_state=config.seed),
            scheduler=ASHAScheduler(
                time_attr="round",
                max_t=rounds,
                grace_period=min(rounds, config.grace_rounds or math.ceil(rounds / 4)),
                reduction_factor=config.reduction_factor,
            ),
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=search.key,
            storage_path=str(storage),
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=1),
        ),
    )
