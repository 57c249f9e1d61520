"""Who trains in a round, and from which model."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.partition import Client
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, Updates
from fedsweep.seeds import derive, generator
from fedsweep.training.algorithm import LocalTraining
from fedsweep.training.backends.base import Backend
from fedsweep.training.jobs import Job


@dataclass(frozen=True)
class Cohort:
    """The members of a ``coalition`` who train in a round, each with its ``work``.

    Cohorts of one ``lineage`` and round have one model. ``halved`` ones use half the rows.
    """

    spec: RunSpec
    round: int
    model: Tensor
    server: Any
    lineage: Hashable
    coalition: tuple[int, ...]
    work: dict[int, LocalTraining]
    halved: bool = False

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(self.work)

    @property
    def _control_module(self) -> Any:
        """The module that computes the clients' control variates, or None if there are none."""
        entry = self.spec.strategy.table_entry
        if entry and entry.client_controls:
            return importlib.import_module(entry.client_controls)
        return None

    def jobs(self, clients: Sequence[Client], seed: Callable[[int], int]) -> dict[int, Job]:
        """The members' jobs. A free rider has none."""
        corrections = {}
        if self._control_module and self.server is not None:
            sizes = np.array([len(clients[k].rows) for k in self.coalition])
            rows = self._control_module.corrections(self.server, sizes, self.spec.strategy.args)
            corrections = dict(zip(self.coalition, rows, strict=True))
        return {
            k: Job.of(self.model, self._part(clients[k]), work, seed(k), corrections.get(k))
            for k, work in self.work.items()
            if clients[k].trains
        }

    def _part(self, client: Client) -> Client:
        if not self.halved:
            return client
        order = np.random.default_rng(self.spec.seed_for("half")).permutation(len(client.rows))
        kept = order[: -(-len(order) // 2)]
        return replace(client, rows=client.rows[kept], labels=client.labels[kept])

    def updates(
        self, done: dict[int, tuple[Job, Tensor]], clients: Sequence[Client], backend: Backend
    ) -> Updates:
        """What the members send, given their jobs and the models that those made."""
        ranks, draw, _ = _chances(self.spec, self.round)
        members, present = list(self.work), np.zeros(self.spec.clients, dtype=bool)
        present[members] = True
        models = [done[k][1] if k in done else self.model for k in members]
        return Updates(
            self.model,
            torch.stack(models) if models else self.model[None][:0],
            np.array([len(clients[k].rows) for k in members], int),
            self.round,
            ranks[members].argsort(),
            backend.network.trainable,
            draw,
            present,
            [work.effective_steps(len(clients[k].rows)) for k, work in self.work.items()],
            self._controls(done, backend) if self._control_module else None,
        )

    def _controls(self, done: dict[int, tuple[Job, Tensor]], backend: Backend) -> Tensor:
        shape = len(self.coalition), len(self.model)
        controls = self.model.new_zeros(shape) if self.server is None else self.server.clone()
        for k, (job, model) in done.items():
            control = self._control_module.new_control(backend, job, self.work[k].algorithm, model)
            controls[self.coalition.index(k)] = control
        return controls


def cohort_of(
    spec: RunSpec,
    number: int,
    model: Tensor,
    server: Any,
    rule: Rule,
    coalition: tuple[int, ...] | None = None,
    halved: bool = False,
) -> Cohort:
    """The clients who train in this round, out of everyone or out of a retrained ``coalition``."""
    _, draw, taking_part = _chances(spec, number)
    work = dict.fromkeys(taking_part, spec.local_training(number))
    if hasattr(rule, "asks"):
        asked = rule.asks(server, model, number, draw, spec.clients)
        work = {k: spec.local_training(number, asked[k]) for k in taking_part if k in asked}
    coalition = coalition or tuple(range(spec.clients))
    lineage: Hashable = spec.trajectory, coalition
    if number == 1:
        lineage = spec.origin
    elif len(coalition) == 1 and _keeps_lone_model(spec):
        lineage = spec.origin, coalition
    work = {client: work[client] for client in coalition if client in work}
    return Cohort(spec, number, model, server, (lineage, halved), coalition, work, halved)


def _keeps_lone_model(spec: RunSpec) -> bool:
    """Return whether a run's strategy is known to return a lone client's model unchanged."""
    entry = spec.strategy.simplest().table_entry
    return entry is not None and entry.keeps_lone_model


def aggregate(rule: Rule, server: Any, updates: Updates) -> tuple[Tensor, Any]:
    """The next model and server state. A round without clients changes neither."""
    if not (count := len(updates.sizes)):
        return updates.model, server
    result = rule(server, updates, np.ones((1, count), dtype=bool))
    return result.each()[0], result.state


def _chances(spec: RunSpec, number: int) -> tuple[np.ndarray, int, frozenset[int]]:
    """A round's draws: each client's place in a tie, the rule's number, and who takes part."""
    return _drawn(spec.draws, spec.replicate, spec.clients, spec.participation, number)


@lru_cache(maxsize=1024)
def _drawn(
    draws: tuple[Any, ...], replicate: int, clients: int, participation: int | None, number: int
) -> tuple[np.ndarray, int, frozenset[int]]:
    order = generator("ties", *draws, number).permutation(clients)
    taking_part = generator("participants", *draws, replicate, number).permutation(clients)
    draw = derive("rule", *draws, replicate, number)
    return order.argsort(), draw, frozenset(taking_part[:participation].tolist())
