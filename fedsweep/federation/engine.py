"""Advancing many federations by one round: train the clients, aggregate, value the coalitions."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.partition import Client, deal
from fedsweep.data.resident import ResidentData
from fedsweep.federation.backends import Backend, choose_backend
from fedsweep.federation.cohorts import Cohort, cohort_of
from fedsweep.federation.hardware import Hardware, arithmetic
from fedsweep.federation.losses import Loss
from fedsweep.federation.measures import measure
from fedsweep.federation.network import Network
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.schedule import Job
from fedsweep.federation.scoring import named_scores, outputs, score
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training
from fedsweep.federation.single import train_singly
from fedsweep.federation.stacked import train_stacked
from fedsweep.federation.strategies import Rule, Updates, fed_avg, rule_for, rule_name
from fedsweep.federation.worth import Worth
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame, play

if TYPE_CHECKING:
    from fedsweep.federation.kernels.model import FusedModel


@dataclass(frozen=True)
class Federation:
    """One run between rounds. ``scores`` are the global model's, in the spec's metrics.

    ``measured`` has each round's (measures × clients). ``seconds`` went into training, into the
    games, and into each measure.
    """

    spec: RunSpec
    sizes: tuple[int, ...]
    model: Tensor
    scores: tuple[float, ...]
    server: Any = None
    games: tuple[RoundGame, ...] = ()
    diverged: bool = False
    measured: tuple[np.ndarray, ...] = ()
    seconds: tuple[float, ...] = ()

    @property
    def steps_done(self) -> int:
        return len(self.games)

    @property
    def finished(self) -> bool:
        return self.diverged or len(self.games) == self.spec.rounds

    @property
    def round(self) -> int:
        """The number of the next round."""
        return len(self.games) + 1


State = Federation | Retraining
S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class _Step:
    """A round's aggregation, with everything still on the device."""

    cohort: Cohort
    updates: Updates
    model: Tensor
    server: Any
    scores: Tensor


class Engine:
    """Runs federations that share a dataset, a network and a precision.

    ``advance`` changes nothing that it is given, so a round that raises can be tried again on
    fewer federations. Work that several runs have in common is done once. ``backend`` is ``auto``
    or ``plain``.
    """

    def __init__(
        self,
        data: ResidentData,
        network: Network,
        hardware: Hardware,
        rules: Callable[[Strategy], Rule] = rule_for,
        backend: str = "auto",
    ) -> None:
        self.data, self.network, self.hardware, self.rules = data, network, hardware, rules
        self._wanted, self._fused = backend, dict[torch.dtype, "FusedModel | None"]()
        self._clients: dict[str, list[Client]] = {}
        self._initial: dict[str, tuple[Tensor, tuple[float, ...]]] = {}

    def run(self, specs: list[RunSpec]) -> list[Any]:
        """Run federations from start to finish."""
        states = [self.start(spec) for spec in specs]
        while going := [i for i, state in enumerate(states) if not state.finished]:
            for i, after in zip(going, self.advance([states[i] for i in going]), strict=True):
                states[i] = after
        return states

    def start(self, spec: RunSpec) -> Any:
        """A ``Federation``, or a ``Retraining`` if that is how the run is valued."""
        if spec.origin not in self._initial:
            model = self.network.initial(spec.model_seed).to(self.hardware.device)
            with arithmetic(spec.training.precision) as dtype:
                scores = self.score(model[None], dtype, spec.scoring)[0].tolist()
            self._initial[spec.origin] = model, tuple(scores)
        sizes = tuple(len(client.rows) for client in self.clients(spec))
        if spec.retrains:
            return Retraining.of(spec, sizes, self._initial[spec.origin][0])
        return Federation(spec, sizes, *self._initial[spec.origin])

    def clients(self, spec: RunSpec) -> list[Client]:
        if spec.origin not in self._clients:
            rng = np.random.default_rng(spec.seed_for("split"))
            self._clients[spec.origin] = deal(
                self.data.dataset, spec.clients, spec.alpha, spec.split, spec.scenario, rng
            )
        return self._clients[spec.origin]

    def advance(self, states: list[S]) -> list[S]:
        """Train and value one more round of each run."""
        with arithmetic(states[0].spec.training.precision) as dtype:
            began, cohorts = time.perf_counter(), [self._cohorts(state) for state in states]
            trained = iter(self._train([cohort for own in cohorts for cohort in own], dtype))
            # Runs are charged by their examples, so all gain alike from the work that they share.
            work = [
                state.spec.local_epochs * sum(state.sizes[k] for c in own for k in c.members)
                for state, own in zip(states, cohorts, strict=True)
            ]
            rate = (time.perf_counter() - began) / max(1, sum(work))
            shared: dict[Any, Any] = {}
            endings: list[Callable[[], State]] = []
            for state, own, examples in zip(states, cohorts, work, strict=True):
                updates = [c.updates(next(trained), state.sizes, self.network) for c in own]
                if isinstance(state, Retraining):
                    endings.append(partial(state.after, self, updates, dtype, rate * examples))
                elif isinstance(state, Federation):
                    endings.append(
                        self._play(state, own[0], updates[0], dtype, rate * examples, shared)
                    )
            # Only now does the host wait for the device.
            return [cast(S, ending()) for ending in endings]

    def train(self, jobs: list[Job], training: Training, mu: float, dtype: torch.dtype) -> Tensor:
        """Each job's trained model. ``mu`` is FedProx's."""
        loss = Loss.of(self.data.dataset, training, self.data.device)
        if fused := self._kernels(dtype):
            return fused.train(jobs, training, mu, loss)
        if not self.network.stackable:
            return train_singly(self.network, self.data, jobs, training, mu, dtype, loss)
        lanes = self.hardware.lanes(self.network, training.batch_size)
        return train_stacked(self.network, self.data, jobs, training, mu, dtype, lanes, loss)

    def score(self, models: Tensor, dtype: torch.dtype, scoring: Scoring | None = None) -> Tensor:
        """Test scores (models × metrics). Accuracy and loss alone need no outputs kept."""
        if scoring is not None:
            return named_scores(partial(self.outputs, dtype=dtype), models, self.data, scoring)
        if fused := self._kernels(dtype):
            return fused.score(models)
        return score(self.network, self.data, models, dtype, self.hardware)

    def outputs(self, models: Tensor, dtype: torch.dtype) -> Tensor:
        """The outputs that are scored, (models × test examples × classes)."""
        if fused := self._kernels(dtype):
            return fused.outputs(models)
        return torch.cat(list(outputs(self.network, self.data, models, dtype, self.hardware)), 1)

    def backend(self, dtype: torch.dtype) -> Backend:
        return choose_backend(self._wanted, self.network, self.hardware.device, dtype)

    def _kernels(self, dtype: torch.dtype) -> "FusedModel | None":
        if dtype not in self._fused:
            fused = None
            if layers := self.backend(dtype).layers:
                from fedsweep.federation.kernels.model import FusedModel

                fused = FusedModel(self.network, layers, self.data)
            self._fused[dtype] = fused
        return self._fused[dtype]

    def _cohorts(self, state: State) -> list[Cohort]:
        rule = self.rules(state.spec.strategy)
        if isinstance(state, Retraining):
            return state.cohorts(rule)
        return [cohort_of(state.spec, state.round, state.model, state.server, rule)]

    def _train(self, cohorts: Sequence[Cohort], dtype: torch.dtype) -> list[list[Tensor]]:
        """Every cohort's client models. All that start alike share them, as in round 1."""
        jobs: dict[tuple[Training, float], dict[Any, Job]] = defaultdict(dict)
        seeds: dict[tuple[int, int, int], int] = {}
        wanted = []
        for cohort in cohorts:
            spec, keys = cohort.spec, []
            mu, clients = float(spec.strategy.args.get("proximal_mu", 0.0)), self.clients(spec)
            for number in cohort.members:
                if (at := (id(spec), cohort.round, number)) not in seeds:
                    seeds[at] = spec.batch_seed(cohort.round, number)
                keys.append((cohort.lineage, mu, seeds[at]))
                if clients[number].trains:
                    job = Job(
                        cohort.model, cohort.part(clients[number]), spec.local_epochs, seeds[at]
                    )
                    jobs[spec.training, mu][keys[-1]] = job
            wanted.append(keys)
        trained: dict[Any, Tensor] = {}
        for (training, mu), group in jobs.items():
            models = self.train(list(group.values()), training, mu, dtype)
            trained.update(zip(group, models, strict=True))
        return [
            [trained.get(key, cohort.model) for key in keys]
            for cohort, keys in zip(cohorts, wanted, strict=True)
        ]

    def aggregate(self, spec: RunSpec, server: Any, updates: Updates) -> tuple[Tensor, Any]:
        """The next model and server state. A round without clients changes neither."""
        if not (count := len(updates.sizes)):
            return updates.model, server
        result = self.rules(spec.strategy)(server, updates, np.ones((1, count), dtype=bool))
        return result.each()[0], result.state

    def _play(
        self,
        federation: Federation,
        cohort: Cohort,
        updates: Updates,
        dtype: torch.dtype,
        training: float,
        shared: dict[Any, Any],
    ) -> Callable[[], Federation]:
        """Aggregate and value a round. ``shared`` keeps what other runs can use, with its cost."""
        spec = federation.spec

        def once(key: Any, work: Callable[[], Any]) -> tuple[Any, float]:
            if key not in shared:
                began = time.perf_counter()
                shared[key] = work(), time.perf_counter() - began
            return shared[key]

        def aggregated() -> _Step:
            model, server = self.aggregate(spec, federation.server, updates)
            return _Step(
                cohort, updates, model, server, self.score(model[None], dtype, spec.scoring)
            )

        key = (spec.trajectory, federation.round)
        step, aggregation = once(key, aggregated)
        own = spec.valuation.rule == "own" or spec.strategy.simplest().name == "FedAvg"
        (coalitions, scores, method), valuation = once(
            (key, own, replace(spec.valuation, rule="own")),
            partial(self._value, federation, step, own, dtype),
        )
        scorer = partial(self.score, dtype=dtype, scoring=spec.scoring)
        measured = [
            once((key, name), partial(measure, name, updates, scorer, spec.metrics))
            for name, _ in spec.valuation.measures
        ]
        seconds = [training + aggregation, valuation, *(cost for _, cost in measured)]
        found = [numbers for numbers, _ in measured]
        return partial(_after, federation, step, coalitions, scores, method, found, seconds)

    def _value(
        self, federation: Federation, step: _Step, own: bool, dtype: torch.dtype
    ) -> tuple[np.ndarray, Tensor, str]:
        """The round's coalitions, their utilities, and how they were chosen."""
        spec, players = federation.spec, len(step.cohort.members)
        rule = self.rules(spec.strategy) if own else fed_avg
        worth = Worth(
            partial(rule, federation.server, step.updates),
            partial(self.score, dtype=dtype, scoring=spec.scoring),
            step.updates.send(np.array([federation.scores])),
            step.scores if own else None,
        )
        if spec.valuation.method == "none":
            return np.empty((0, players), dtype=bool), step.scores[:0], "none"
        if spec.valuation.budget is None:
            return all_coalitions(players), worth(all_coalitions(players)), "exact"
        coalitions, utilities, method = play(
            lambda members: worth(members).cpu().numpy(),
            players,
            spec.valuation.method,
            spec.valuation.budget,
            spec.seed_for("coalitions", spec.batch_seed(federation.round, -1)),
            spec.metrics.index(spec.valuation.guide or spec.metrics[0]),
        )
        return coalitions, torch.from_numpy(utilities), method


def _after(
    federation: Federation,
    step: _Step,
    coalitions: np.ndarray,
    scores: Tensor,
    method: str,
    measures: list[np.ndarray],
    seconds: list[float],
) -> Federation:
    """The federation after its round. A round with any NaN or infinity is not kept."""
    spec, utilities, members = federation.spec, scores.cpu().numpy(), step.cohort.members
    outcome = tuple(step.scores[0].tolist())
    # A sum is finite only if every term is.
    weights = float(step.updates.clients.sum()) + float(step.model.sum())
    if not np.isfinite(weights + sum(outcome) + utilities.sum()):
        return replace(federation, diverged=True)
    rule = rule_name(spec.strategy, step.updates) if spec.valuation.rule == "own" else "FedAvg"
    game = RoundGame(members, coalitions, utilities, method, rule, outcome)
    measured = np.zeros((len(measures), spec.clients))
    for row, found in zip(measured, measures, strict=True):
        row[list(members)] = found
    return replace(
        federation,
        model=step.model,
        scores=outcome,
        server=step.server,
        games=(*federation.games, game),
        measured=(*federation.measured, measured) if measures else (),
        seconds=tuple(np.add(seconds, federation.seconds or 0).tolist()),
    )
