"""A shard of federations inside a Ray worker."""

import io
from functools import partial
from typing import Any

import cloudpickle
import polars as pl
import torch

from fedsweep.data.builtin import load_builtin
from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.errors import InputError
from fedsweep.federation.engine import Engine, Federation
from fedsweep.federation.hardware import Hardware, activations, driver_problem
from fedsweep.federation.models import build_network
from fedsweep.federation.network import Network
from fedsweep.federation.settings import RunSpec, Strategy
from fedsweep.federation.strategies import Rule, rule_for
from fedsweep.results.horizontal import to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.sweep.study import Executor

_resident: dict[tuple[Any, ...], ResidentData] = {}
"""The dataset that this worker used last. Workers are reused, and shards come by dataset."""


def claim_hardware(gpu_fraction: float) -> Hardware:
    """The task's device. A GPU that Ray was merely told of is no card, and means the CPU."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    problem = None
    if gpu_fraction and torch.cuda.is_available():
        problem = driver_problem(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())
    elif gpu_fraction and NvidiaGPUAcceleratorManager.get_current_node_num_accelerators():
        problem = (
            f"a node has a GPU that torch {torch.__version__} (CUDA {torch.version.cuda}) cannot "
            "use; install a torch build that suits its driver"
        )
    if problem:
        raise InputError(f"{problem}; or set resources.gpus_per_task to 0")
    return Hardware.claim(gpu_fraction)


def build_engine(
    data: ResidentData, model: str, hardware: Hardware, backend: str = "auto"
) -> Engine:
    network = build_network(model, data.dataset.shape, data.dataset.classes)
    return Engine(data, network, hardware, partial(_rule, network), backend)


def _rule(network: Network, strategy: Strategy) -> Rule:
    if not strategy.imported:
        return rule_for(strategy)
    from fedsweep.flower.rule import FlowerRule

    return FlowerRule(strategy, network)


class FederationExecutor(Executor):
    def __init__(
        self,
        specs: list[RunSpec],
        cargo: Dataset | None,
        gpu_fraction: float,
        backend: str = "auto",
    ) -> None:
        spec, hardware = specs[0], claim_hardware(gpu_fraction)
        key = (spec.data, spec.train_size, spec.test_size, spec.augment, hardware.device)
        if key not in _resident:
            _resident.clear()
            dataset = (cargo or load_builtin(spec.dataset)).subset(spec.train_size, spec.test_size)
            _resident[key] = ResidentData(dataset, hardware.device, spec.augment)
        self.engine = build_engine(_resident[key], spec.training.model, hardware, backend)
        self.backend = self.engine.backend(activations(spec.training.precision))
        self.note = f"The model {spec.training.model} runs on {self.backend}."

    def start(self, spec: RunSpec) -> Federation:
        return self.engine.start(spec)

    def advance(self, states: list[Federation]) -> list[Federation]:
        return self.engine.advance(states)

    def remaining(self, state: Federation) -> int:
        return 0 if state.finished else state.spec.rounds - len(state.games)

    def stacks_trials(self) -> bool:
        return self.engine.hardware.lanes(self.engine.network, 1) >= 8

    def recover(self, error: Exception) -> bool:
        if not isinstance(error, torch.OutOfMemoryError):
            return False
        before, self.engine.hardware = self.engine.hardware, self.engine.hardware.halved()
        return before != self.engine.hardware

    def results(self, states: list[Federation]) -> pl.DataFrame:
        rows = [
            to_row(
                state.spec.run_id,
                state.spec.settings,
                provenance(self.engine.hardware.name, self.backend.name),
                [str(client) for client in range(state.spec.clients)],
                state.sizes,
                self.engine.data.dataset.classes,
                state.games,
                state.diverged,
            )
            for state in states
        ]
        return to_frame(rows)

    def dump(self, states: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        torch.save(states, buffer, pickle_module=cloudpickle, pickle_protocol=5)
        return buffer.getvalue()

    def load(self, checkpoint: bytes) -> dict[str, Any]:
        device = self.engine.hardware.device
        return dict(torch.load(io.BytesIO(checkpoint), device, weights_only=False))
