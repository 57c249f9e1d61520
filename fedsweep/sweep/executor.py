"""Runs a shard of federations inside a Ray worker, and writes and reads its checkpoints."""

import io
import math
import pickle
import re
import socket
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import polars as pl
import torch

from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.errors import InputError, byte_size
from fedsweep.federation.clients import with_changed_examples
from fedsweep.federation.engine import Engine, Federation, State
from fedsweep.federation.memory import CPU_WORKER_BYTES, PROCESS_BYTES, MemoryPlan, least_bytes
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, rule_for
from fedsweep.games.rounds import RoundGame
from fedsweep.metrics import METRICS
from fedsweep.results.federations import DEFAULT_METRICS, StoredMetric, to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.runner.capacity import memory_here
from fedsweep.runner.study import Executor, Run
from fedsweep.sweep.devices import claim_hardware, fallback_note
from fedsweep.sweep.model_files import ModelFiles, network_of
from fedsweep.sweep.saved_models import model_file
from fedsweep.training.backends.base import Backend
from fedsweep.training.backends.choice import choose_backend, try_card_first
from fedsweep.training.backends.cuda.trial import Workload
from fedsweep.training.hardware import Hardware
from fedsweep.training.network import Network

_resident: dict[tuple[Any, ...], ResidentData] = {}
"""The dataset that this worker used last. Workers are reused, and shards come by dataset."""

_CARD_ERROR = re.compile(r"\b(CUDA|HIP|cuDNN)( driver)? error|\b(CU|HIP)(BLAS|DNN)_STATUS_")

# The only classes and functions, by module, that a checkpoint may name.
_STATE_PARTS = {
    "collections": {"OrderedDict"},
    "fedsweep.data.partition": {"Split"},
    "fedsweep.data.scenarios": {"Scenario"},
    "fedsweep.federation.engine": {"Federation"},
    "fedsweep.federation.retraining": {"Retraining"},
    "fedsweep.federation.settings": {
        "RunSpec",
        "Scoring",
        "Strategy",
        "Training",
        "ValuationSettings",
    },
    "fedsweep.games.rounds": {"RoundGame"},
    "fedsweep.training.builtin_models": {"ModelSize"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "torch._utils": {"_rebuild_tensor_v2"},
}
_MOVED = {
    "fedsweep.federation.settings:Valuation": ("fedsweep.federation.settings", "ValuationSettings"),
    "fedsweep.data.partition:Scenario": ("fedsweep.data.scenarios", "Scenario"),
}
"""The present module and name of each class that earlier releases' checkpoints know by others."""


class _StateReader(pickle.Unpickler):
    """An unpickler that builds only the classes of a federation's state, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        """Return an allowed class or function, or refuse the checkpoint."""
        module, name = _MOVED.get(f"{module}:{name}", (module, name))
        if name not in _STATE_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a federation")
        return super().find_class(module, name)


def build_engine(
    specs: list[RunSpec],
    data: ResidentData,
    hardware: Hardware,
    wanted: str = "auto",
    files: ModelFiles | None = None,
) -> Engine:
    """Build the network, choose a back end, and return an engine for these runs.

    The runs must share a model, a precision and a number of local epochs. ``wanted`` is the
    config's choice of back end, and ``files`` are those that a user's model reads.
    """
    spec = specs[0]
    network = _network_of(spec, data.dataset, files)
    workload = _workload_of(specs, data.dataset)
    data, clients = with_changed_examples(specs, data)
    backend = choose_backend(network, data, hardware, wanted, spec.training.precision, workload)
    return Engine(backend, partial(_aggregation_rule, network), clients)


def _network_of(spec: RunSpec, dataset: Dataset, files: ModelFiles | None) -> Network:
    """Build a run's network, with any ``files`` that a user's model reads in place."""
    files = files or ModelFiles(Path())
    files.install(spec.training.model)
    network = network_of(spec.training, dataset, spec.standardize is None)
    files.check(spec.training, network)
    return network


def _workload_of(specs: list[RunSpec], dataset: Dataset) -> Workload:
    """Return the size of one round of training for these runs together."""
    spec = specs[0]
    jobs = sum(run.clients * min(run.federations, run.side_by_side) for run in specs)
    examples = spec.local_training(1).examples(math.ceil(len(dataset.y_train) / spec.clients))
    return Workload(jobs, examples, spec.training.batch_size)


def backend_note(spec: RunSpec, backend: Backend) -> str:
    """Return a sentence that tells the user which back end runs the model.

    The back end is the implementation that trains and scores the models. ``spec`` holds the run's
    settings, which name the model.
    """
    return f"The model {spec.training.model} runs on {backend}."


def made_by(backend: Backend) -> str:
    """Return JSON text on the hardware and software that computed a run, to store with it.

    ``backend`` is the implementation that trained and scored the models. The text names it, its
    device, the machine's architecture and the software's versions.
    """
    return provenance(backend.hardware.name, backend.name, backend.verdict)


def _aggregation_rule(network: Network, spec: RunSpec) -> Rule:
    """Return a run's aggregation rule, importing Flower only if the strategy needs it."""
    if not spec.strategy.imported:
        return rule_for(spec.strategy)
    from fedsweep.flower.rule import FlowerRule

    return FlowerRule(spec.strategy, network, spec.training.lr)


def _plan_memory(
    specs: list[RunSpec], dataset: Dataset, hardware: Hardware
) -> tuple[MemoryPlan, int]:
    """Return how to divide this worker's memory, and the bytes that its process and data take.

    A run that cannot fit, even with the whole node or the worker's part of a GPU, is refused.
    """
    data_bytes = dataset.x_train.nbytes + 4 * dataset.x_test.size
    changed = {
        spec.clients_key: len(spec.scenario.clients) / spec.clients
        for spec in specs
        if spec.scenario.table_entry.changes_examples
    }
    if changed:  # The changed examples are appended to a copy of the training set.
        data_bytes += round(dataset.x_train.nbytes * (1 + sum(changed.values())))
    if hardware.memory is not None:
        fixed, most = data_bytes, hardware.memory
        budget = most // 2  # Training takes the other half.
        place = "a worker's part of the GPU has"
        remedy = "raise resources.gpus_per_task"
    else:
        fixed = PROCESS_BYTES + 2 * data_bytes  # Ray holds the data too.
        share, most = memory_here()
        budget = min(share, CPU_WORKER_BYTES + 2 * data_bytes)
        place = f"{socket.gethostname()} has"
        remedy = "use a node with more memory"
    least = fixed + least_bytes(specs)
    if least > most:
        spec = specs[0]
        raise InputError(
            f"one run of {spec.training.model} with {spec.participation or spec.clients} clients a "
            f"round needs about {byte_size(least)} of memory, and {place} {byte_size(most)}. Lower "
            f"participation, the number of clients or training.batch_size, or {remedy}"
        )
    return MemoryPlan.within(budget - fixed, specs), fixed


class FederationExecutor(Executor):
    """Trains and values the federations of one shard, a round at a time.

    A shard is the batch of runs that one Ray task executes.
    """

    def __init__(
        self,
        specs: list[RunSpec],
        data: Dataset | Sites,
        gpu_fraction: float,
        backend: str = "auto",
        files: ModelFiles | None = None,
    ) -> None:
        """Claim a device, put the dataset on it, and build the engine that trains a batch of runs.

        ``specs`` has each run's settings, and ``gpu_fraction`` is the part of a GPU to use, or 0
        for the CPU. ``backend`` chooses the implementation that trains the models, and ``files``
        are those that a user's model reads.
        """
        self.specs = specs
        spec = specs[0]
        self.sites = data.of_seed(spec.seed) if isinstance(data, Sites) else None
        if gpu_fraction:
            dataset = self._dataset_from(data)
            try_card_first(
                _network_of(spec, dataset, files),
                dataset,
                spec.augment,
                Hardware.find(gpu_fraction),
                backend,
                spec.training.precision,
                _workload_of(specs, dataset),
            )
        hardware = claim_hardware(gpu_fraction)
        resident = self._put_on_device(data, hardware.device)
        self.memory_plan, self._fixed_bytes = _plan_memory(specs, resident.dataset, hardware)
        self.engine = build_engine(specs, resident, hardware, backend, files)
        self.engine.models_at_once = self.memory_plan.models_at_once
        self.backend = self.engine.backend
        self.notes = fallback_note(gpu_fraction, hardware), backend_note(spec, self.backend)

    def _put_on_device(self, data: Dataset | Sites, device: torch.device) -> ResidentData:
        """Return the shard's dataset on the device, reusing the last shard's if it is the same.

        A shard is the batch of runs that one Ray task executes. ``Sites`` holds examples together
        with the named client that owns each.
        """
        spec = self.specs[0]
        # The seed matters only where it draws the test set or the clients.
        seed = spec.seed if isinstance(data, Sites) and (data.drawn or data.draw) else None
        standardize = spec.standardize is None
        content = (spec.data, spec.clients, seed, spec.train_size, spec.test_size)
        key = (content, device, spec.augment, standardize)
        if key not in _resident:
            _resident.clear()
            dataset = self._dataset_from(data)
            _resident[key] = ResidentData(dataset, device, spec.augment, standardize)
        return _resident[key]

    def _dataset_from(self, data: Dataset | Sites) -> Dataset:
        """Return the training and test examples that the shard's runs use."""
        spec = self.specs[0]
        dataset = self.sites.dataset(spec.seed) if self.sites else cast(Dataset, data)
        return dataset.subset(spec.train_size, spec.test_size)

    def start(self, spec: RunSpec) -> State:
        """Return a run's state before its first round."""
        return self.engine.start(spec)

    def advance(self, states: list[State]) -> Iterator[State]:
        """Yield the runs' states after one more round."""
        for state in states:
            self.engine.warm_up(state)
        return map(_without_server, self.engine.advance_each(states))

    def remaining(self, state: State) -> int:
        """Return the most calls of ``advance`` that a run still needs, or 0 if it has finished.

        ``state`` is the run's progress so far. Each call trains one round.
        """
        return 0 if state.finished else state.spec.steps - state.steps_done

    def stacks_trials(self) -> bool:
        """Return whether the device trains enough models at once to advance all runs together."""
        return self.backend.stacked and self.backend.hardware.lanes(self.engine.network, 1) >= 8

    def divide(self, runs: list[Run]) -> list[list[Run]]:
        """Divide runs that could advance together into groups that fit in memory."""
        groups = self.memory_plan.groups([run.spec for run in runs])
        return [[runs[position] for position in group] for group in groups]

    def expected_memory(self, runs: list[Run]) -> int:
        """Return the most bytes that this worker should take to advance these runs."""
        return self._fixed_bytes + self.memory_plan.expected_bytes([run.spec for run in runs])

    def recover(self, error: Exception) -> bool:
        """Halve a GPU's memory budget if it ran out, and return whether to try the step again."""
        if not isinstance(error, torch.OutOfMemoryError):
            return False
        self.engine.models_at_once = max(1, self.engine.models_at_once // 2)
        before = self.backend.hardware
        self.backend.hardware = before.halved()
        return before != self.backend.hardware

    def needs_new_process(self, error: Exception) -> bool:
        """Return whether an error came from the GPU's libraries and left the process unusable."""
        return bool(_CARD_ERROR.search(str(error)))

    def results(self, states: list[State]) -> pl.DataFrame:
        """Return a table to store, with a row for each of the finished runs in ``states``.

        A row holds the run's id and settings, its clients' names and sizes, the scores of its
        coalitions, whether it diverged, and the time that it took.
        """
        metrics = DEFAULT_METRICS
        scoring = self.specs[0].scoring
        if scoring:
            (base_rates,) = self.engine.data.dataset.scores(None, **vars(scoring)).tolist()
            metrics = {
                name: StoredMetric(METRICS[name].lower_is_better, rate)
                for name, rate in zip(scoring.metrics, base_rates, strict=True)
            }
        return to_frame([self._row(state, metrics) for state in states])

    def results_so_far(self, states: list[State]) -> pl.DataFrame:
        """Return the table of ``results`` for runs that need not have finished."""
        return self.results(states)

    def final_model(self, state: State) -> bytes | None:
        """Return the file of a finished run's final model, or None if the run diverged."""
        if state.diverged or state.model is None:
            return None
        return model_file(state.spec, self.engine.network, self.engine.data, state.model)

    def _row(self, state: State, metrics: dict[str, StoredMetric]) -> dict[str, Any]:
        """Return one run's results as a dict, to be a row of the stored table.

        It holds the run's id and settings, its clients' names and sizes, the scores of its
        coalitions, whether it diverged, and the time that it took. ``metrics`` gives, for each
        metric's name, whether lower is better and the score of guessing.
        """
        spec = state.spec
        dataset = self.engine.data.dataset
        extras: dict[str, Any] = {"seconds": state.seconds}
        if isinstance(state, Retraining):
            games: list[RoundGame] = []
            further_scores = {"curve": np.reshape(state.curve, (-1, len(metrics)))}
            if state.finished:
                games, further_scores = state.game(dataset)
            for part, table in further_scores.items():
                for metric, column in zip(metrics, table.T, strict=True):
                    extras[f"{part}_{metric}"] = column
        else:
            games = list(state.games)
            for i, (name, _) in enumerate(spec.valuation.measures):
                extras[f"measure_{name}"] = [x for round_ in state.measured for x in round_[i]]
        if self.sites:
            extras["rows"] = self.sites.rows
            extras["labels"] = self.sites.different_labels
            if self.sites.within:
                extras["within"] = self.sites.within
            extras["test_share"] = [self.sites.test_share if self.sites.drawn else 1]
        names = dataset.clients or [str(client) for client in range(spec.clients)]
        return to_row(
            spec.run_id,
            spec.settings,
            made_by(self.backend),
            names,
            state.sizes,
            dataset.classes,
            games,
            state.diverged,
            metrics,
            extras,
        )

    def dump(self, states: dict[str, Any]) -> bytes:
        """Return a checkpoint of the runs' states, which are keyed by run id.

        A run that could not be read back is left out, and would start afresh.
        """
        states = {run_id: state for run_id, state in states.items() if _can_be_saved(state)}
        buffer = io.BytesIO()
        torch.save(states, buffer, pickle_protocol=5)
        return buffer.getvalue()

    def load(self, checkpoint: bytes) -> dict[str, Any]:
        """Return the states in a checkpoint by run id, without running any code that it holds."""
        # Anything but a zip file, or one of TorchScript, would take PyTorch past the reader.
        names = zipfile.ZipFile(io.BytesIO(checkpoint)).namelist()
        if not checkpoint.startswith(b"PK\3\4") or any("constants.pkl" in n.lower() for n in names):
            raise pickle.UnpicklingError("not a checkpoint")
        reader = SimpleNamespace(__name__="reader", Unpickler=_StateReader)
        device = self.backend.hardware.device
        states = torch.load(io.BytesIO(checkpoint), device, reader, weights_only=False)
        # The settings, which name code to import, are the plan's and never the checkpoint's.
        saved = (spec for spec in self.specs if spec.run_id in states)
        resumed = (replace(states[spec.run_id], spec=spec) for spec in saved)
        return {state.spec.run_id: state for state in resumed if self._can_resume(state)}

    def _can_resume(self, state: State) -> bool:
        """Return whether a checkpoint's state is laid out as this release would lay it out.

        Earlier ones kept frozen weights in every model, and retrained more large models at once.
        """
        if isinstance(state, Federation):
            return len(state.model) == self.engine.network.size
        group = state.branches[len(state.scores) :][: state.spec.side_by_side]
        same_group = len(state.models) in (0, len(group))
        has_model = state.model is not None or not state.scores
        return len(state.initial) == self.engine.network.size and same_group and has_model


def _can_be_saved(state: State) -> bool:
    """Return whether what a run's measures have kept is made only of what a checkpoint may hold."""
    if not isinstance(state, Federation) or not any(state.measure_states):
        return True
    try:
        _StateReader(io.BytesIO(pickle.dumps(state.measure_states, protocol=5))).load()
    except Exception:  # A user's objects can fail to be pickled in any way.
        return False
    return True


def _without_server(state: State) -> State:
    """Return a finished run's state without the server's, which can be several models large."""
    if isinstance(state, Federation) and state.finished:
        return replace(state, server=None, last_update=None, measure_states=())
    return state
