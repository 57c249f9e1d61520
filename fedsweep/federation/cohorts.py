"""Works out which clients train in a round and from which model, and collects what they send."""

import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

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
    """The clients of one federation who train in one round, all from the same global model."""

    spec: RunSpec
    round: int
    model: Tensor
    server: Any
    """The strategy's state before the round."""
    lineage: Hashable
    """Cohorts with the same lineage in the same round start from the same model."""
    coalition: tuple[int, ...]
    """All clients of the federation: everyone, unless a coalition is being retrained."""
    work: dict[int, LocalTraining]
    """How each client that takes part in this round trains, by the client's number."""
    halved: bool = False
    """Whether the clients use only half of their rows."""
    last_update: Tensor | None = None
    """How the previous round changed the global model's parameters, if the run keeps that."""

    @property
    def members(self) -> tuple[int, ...]:
        """The numbers of the clients that take part in this round."""
        return tuple(self.work)

    @property
    def _control_module(self) -> Any:
        """The module that computes the clients' control variates, or None if there are none."""
        entry = self.spec.strategy.table_entry
        if entry and entry.client_controls:
            return importlib.import_module(entry.client_controls)
        return None

    def jobs(self, clients: Sequence[Client], seed: Callable[[int], int]) -> dict[int, Job]:
        """Describe the local training of each client in this round, in a dict by client number.

        Each ``Job`` holds the starting model, the client's data, the epochs and a seed. A free
        rider does not train, and has none. ``clients`` are all of the run's clients, and ``seed``
        maps a client's number to the seed of its batches.
        """
        corrections = self._gradient_corrections(clients)
        return {
            k: Job.of(self.model, self._data_used(clients[k]), work, seed(k), corrections.get(k))
            for k, work in self.work.items()
            if clients[k].trains
        }

    def _gradient_corrections(self, clients: Sequence[Client]) -> dict[int, Tensor]:
        """Return the vector that each client adds to its gradients in SCAFFOLD, by client number.

        ``clients`` are all of the run's clients, whose sizes may weight the server's control
        variate. The dict is empty in the first round, and if the strategy has no control variates.
        """
        if self._control_module is None or self.server is None:
            return {}
        sizes = np.array([len(clients[k].rows) for k in self.coalition])
        rows = self._control_module.corrections(self.server, sizes, self.spec.strategy.args)
        return dict(zip(self.coalition, rows, strict=True))

    def _data_used(self, client: Client) -> Client:
        """Return the client with the training rows that it uses in this round.

        That is all of them, unless ``halved`` is set. The result is then a copy of the client with
        a random half of its rows.
        """
        if not self.halved:
            return client
        order = np.random.default_rng(self.spec.seed_for("half")).permutation(len(client.rows))
        kept = order[: math.ceil(len(order) / 2)]
        return replace(client, rows=client.rows[kept], labels=client.labels[kept])

    def updates(
        self, done: dict[int, tuple[Job, Tensor]], clients: Sequence[Client], backend: Backend
    ) -> Updates:
        """Collect this round's trained client models into the server's input for aggregation.

        The result also holds the global model, and the clients' sizes, step counts and any control
        variates. ``done`` maps a client's number to its training job and its trained flat model. A
        client that takes part but is missing from it is a free rider. ``clients`` are all of the
        run's clients, and ``backend`` computes any gradients that control variates need.
        """
        draws = _round_draws(self.spec, self.round)
        members = list(self.work)
        present = np.zeros(self.spec.clients, dtype=bool)
        present[members] = True
        models = [done[k][1] if k in done else self._untrained_reply(clients[k]) for k in members]
        return Updates(
            model=self.model,
            clients=torch.stack(models) if models else self.model[None][:0],
            sizes=np.array([len(clients[k].rows) for k in members], int),
            round=self.round,
            order=draws.tie_ranks[members].argsort(),
            trainable=backend.network.trainable,
            draw=draws.for_rule,
            present=present,
            steps=[work.effective_steps(len(clients[k].rows)) for k, work in self.work.items()],
            controls=self._new_controls(done, backend) if self._control_module else None,
        )

    def _untrained_reply(self, client: Client) -> Tensor:
        """Return a free rider's model: the global one, plus the last update if it replays that."""
        if not client.replays or self.last_update is None:
            return self.model
        model = self.model.clone()
        model[: len(self.last_update)] += self.last_update
        return model

    def _new_controls(self, done: dict[int, tuple[Job, Tensor]], backend: Backend) -> Tensor:
        """Return SCAFFOLD's control variates (clients, weights) after this round's training.

        ``done`` maps the number of each client that trained to its job and its trained model. Those
        clients get a new row, and the others keep theirs.
        """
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
    last_update: Tensor | None,
    coalition: tuple[int, ...] | None = None,
    halved: bool = False,
) -> Cohort:
    """Return the clients who train in round ``number``, and how each of them trains.

    ``spec`` holds the run's settings. ``model`` is the global model and ``server`` the strategy's
    state before the round. ``rule`` is the aggregation rule, which also samples the clients if it
    is a Flower strategy. ``last_update`` is how the previous round changed the parameters, or None.

    Clients are drawn from all of the run's, or from ``coalition`` if that subset is being trained
    as a federation of its own. With ``halved``, each uses only half of its rows.
    """
    draws = _round_draws(spec, number)
    work = dict.fromkeys(draws.participants, spec.local_training(number))
    if hasattr(rule, "asks"):  # A Flower strategy samples clients, and may send them settings.
        asked = rule.asks(server, model, number, draws.for_rule, spec.clients)
        work = {k: spec.local_training(number, asked[k]) for k in draws.participants if k in asked}
    coalition = coalition or tuple(range(spec.clients))
    lineage: Hashable = spec.trajectory, coalition
    # The strategy has had no effect in the first round, and some have none on a lone client.
    if number == 1:
        lineage = spec.origin
    elif len(coalition) == 1 and _keeps_lone_model(spec):
        lineage = spec.origin, coalition
    work = {client: work[client] for client in coalition if client in work}
    lineage = lineage, halved
    return Cohort(spec, number, model, server, lineage, coalition, work, halved, last_update)


def _keeps_lone_model(spec: RunSpec) -> bool:
    """Return whether aggregating a single client's model is known to leave it unchanged.

    This is true of FedAvg, for example. The strategy is the one in the run's settings ``spec``.
    """
    entry = spec.strategy.simplest().table_entry
    return entry is not None and entry.keeps_lone_model


def aggregate(rule: Rule, server: Any, updates: Updates) -> tuple[Tensor, Any]:
    """Aggregate all of a round's updates, and return the next global model and server state.

    A round without clients changes neither.
    """
    count = len(updates.sizes)
    if not count:
        return updates.model, server
    result = rule(server, updates, np.ones((1, count), dtype=bool))
    return result.each()[0], result.state


def global_update(spec: RunSpec, updates: Updates, new_model: Tensor) -> Tensor | None:
    """Return how a round changed the global parameters, or None if the run has no use for that.

    ``updates`` holds the global model before the round, and ``spec`` the run's settings.
    """
    if not spec.keeps_last_update:
        return None
    return new_model[: updates.trainable] - updates.model[: updates.trainable]


class _RoundDraws(NamedTuple):
    """The random choices of one round, which are the same under every strategy."""

    tie_ranks: np.ndarray
    """Each client's rank when a tie is settled."""
    for_rule: int
    """A random integer for the aggregation rule."""
    participants: frozenset[int]
    """The clients that take part."""


def _round_draws(spec: RunSpec, number: int) -> _RoundDraws:
    """Return who takes part in round ``number``, how ties break, and a seed for aggregation.

    These random choices are derived from the run's settings ``spec``.
    """
    return _cached_round_draws(spec.draws, spec.replicate, spec.clients, spec.participation, number)


@lru_cache(maxsize=1024)
def _cached_round_draws(
    draws: tuple[Any, ...], replicate: int, clients: int, participation: int | None, number: int
) -> _RoundDraws:
    """Draw who takes part in round ``number``, how ties break, and a seed for aggregation.

    ``draws`` (the dataset's name, the Dirichlet α and the seed) and ``replicate`` (which repetition
    of the run this is) seed the choices. ``participation`` of the ``clients`` take part, or all if
    it is None.
    """
    tie_order = generator("ties", *draws, number).permutation(clients)
    shuffled = generator("participants", *draws, replicate, number).permutation(clients)
    return _RoundDraws(
        tie_ranks=tie_order.argsort(),
        for_rule=derive("rule", *draws, replicate, number),
        participants=frozenset(shuffled[:participation].tolist()),
    )
