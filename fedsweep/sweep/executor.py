"""Runs a shard of federations inside a Ray worker, and writes and reads its checkpoints."""

import io
import math
import pickle
import re
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import polars as pl
import torch

from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine, State
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, rule_for
from fedsweep.metrics import METRICS
from fedsweep.results.federations import DEFAULT_METRICS, StoredMetric, to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.runner.study import Executor
from fedsweep.sweep.devices import claim_hardware, fallback_note
from fedsweep.sweep.model_files import ModelFiles, network_of
from fedsweep.training.backends.base import Backend
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.backends.cuda.trial import Workload
from fedsweep.training.hardware import Hardware
from fedsweep.training.network import Network

_resident: dict[tuple[Any, ...], ResidentData] = {}
"""The dataset that this worker used last. Workers are reused, and shards come by dataset."""

_CARD_ERROR = re.compile(r"\b(CUDA|HIP|cuDNN)( driver)? error|\b(CU|HIP)(BLAS|DNN)_STATUS_")

# The only classes and functions, by module, that a checkpoint may name.
_STATE_PARTS = {
    "collections": {"OrderedDict"},
    "fedsweep.data.partition": {"Scenario", "Split"},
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
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "torch._utils": {"_rebuild_tensor_v2"},
}
_RENAMED = {("fedsweep.federation.settings", "Valuation"): "ValuationSettings"}
"""The classes that earlier releases' checkpoints know by another name."""


class _StateReader(pickle.Unpickler):
    """An unpickler that builds only the classes of a federation's state, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        """Return an allowed class or function, or refuse the checkpoint."""
        name = _RENAMED.get((module, name), name)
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
    dataset = data.dataset
    files = files or ModelFiles(Path())
    files.install(spec.training.model)
    network = network_of(spec.training, dataset, spec.standardize is None)
    files.check(spec.training, network)
    jobs = sum(run.clients * min(run.federations, run.side_by_side) for run in specs)
    examples = spec.local_training(1).examples(math.ceil(len(dataset.y_train) / spec.clients))
    workload = Workload(jobs, examples, spec.training.batch_size)
    backend = choose_backend(network, data, hardware, wanted, spec.training.precision, workload)
    return Engine(backend, partial(_aggregation_rule, network))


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
        hardware = claim_hardware(gpu_fraction)
        self.sites = data.of_seed(spec.seed) if isinstance(data, Sites) else None
        resident = self._put_on_device(data, hardware.device)
        self.engine = build_engine(specs, resident, hardware, backend, files)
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
            dataset = self.sites.dataset(spec.seed) if self.sites else cast(Dataset, data)
            dataset = dataset.subset(spec.train_size, spec.test_size)
            _resident[key] = ResidentData(dataset, device, spec.augment, standardize)
        return _resident[key]

    def start(self, spec: RunSpec) -> State:
        """Return a run's state before its first round."""
        return self.engine.start(spec)

    def advance(self, states: list[State]) -> list[State]:
        """Return the runs' states after one more round."""
        return self.engine.advance(states)

    def remaining(self, state: State) -> int:
        """Return the most calls of ``advance`` that a run still needs, or 0 if it has finished.

        ``state`` is the run's progress so far. Each call trains one round.
        """
        return 0 if state.finished else state.spec.steps - state.steps_done

    def stacks_trials(self) -> bool:
        """Return whether the device trains enough models at once to advance all runs together."""
        return self.backend.hardware.lanes(self.engine.network, 1) >= 8

    def recover(self, error: Exception) -> bool:
        """Halve a GPU's memory budget if it ran out, and return whether to try the step again."""
        if not isinstance(error, torch.OutOfMemoryError):
            return False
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

    def _row(self, state: State, metrics: dict[str, StoredMetric]) -> dict[str, Any]:
        """Return one finished run's results as a dict, to be a row of the stored table.

        It holds the run's id and settings, its clients' names and sizes, the scores of its
        coalitions, whether it diverged, and the time that it took. ``metrics`` gives, for each
        metric's name, whether lower is better and the score of guessing.
        """
        spec = state.spec
        dataset = self.engine.data.dataset
        extras: dict[str, Any] = {"seconds": state.seconds}
        if isinstance(state, Retraining):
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
        """Return a checkpoint of the runs' states, which are keyed by run id."""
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
        return {spec.run_id: replace(states[spec.run_id], spec=spec) for spec in saved}
