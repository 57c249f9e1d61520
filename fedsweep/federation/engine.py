"""Advancing many federations by one round: train the clients, aggregate, value the coalitions."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.data.partition import Client, deal
from fedsweep.federation.cohorts import Cohort, aggregate, cohort_of
from fedsweep.federation.measures import measure
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.scoring import CoalitionScorer, score
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, Updates, fed_avg, rule_for, rule_name
from fedsweep.games.rounds import RoundGame
from fedsweep.training.algorithm import LocalTraining
from fedsweep.training.backends.base import Backend
from fedsweep.training.hardware import arithmetic
from fedsweep.training.jobs import Job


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
    """Runs federations that share a back end, and so a dataset, a network and a precision.

    ``advance`` changes nothing that it is given, so a round that raises can be tried again on
    fewer federations. Work that several runs have in common is done once.
    """

    def __init__(self, backend: Backend, rules: Callable[[RunSpec], Rule] | None = None) -> None:
        self.backend, self.rules = backend, rules or (lambda spec: rule_for(spec.strategy))
        self.data, self.network = backend.data, backend.network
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
            model = self.network.initial(spec.model_seed).to(self.data.device)
            with arithmetic(spec.training.precision):
                scores = score(self.backend, spec, model[None])[0].tolist()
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
        with arithmetic(states[0].spec.training.precision):
            began, cohorts = time.perf_counter(), [self._cohorts(state) for state in states]
            trained = iter(self._train([cohort for own in cohorts for cohort in own]))
            # Runs are charged by their examples, so all gain alike from the work that they share.
            work = [
                sum(each.examples(state.sizes[k]) for c in own for k, each in c.work.items())
                for state, own in zip(states, cohorts, strict=True)
            ]
            rate = (time.perf_counter() - began) / max(1, sum(work))
            shared: dict[Any, Any] = {}
            endings: list[Callable[[], State]] = []
            for state, own, examples in zip(states, cohorts, work, strict=True):
                updates = [next(trained) for _ in own]
                if isinstance(state, Retraining):
                    rule = self.rules(state.spec)
                    ending = partial(state.after, self.backend, rule, updates, rate * examples)
                    endings.append(ending)
                elif isinstance(state, Federation):
                    endings.append(self._play(state, own[0], updates[0], rate * examples, shared))
            # Only now does the host wait for the device.
            return [cast(S, ending()) for ending in endings]

    def _cohorts(self, state: State) -> list[Cohort]:
        rule = self.rules(state.spec)
        if isinstance(state, Retraining):
            return state.cohorts(rule)
        return [cohort_of(state.spec, state.round, state.model, state.server, rule)]

    def _train(self, cohorts: Sequence[Cohort]) -> list[Updates]:
        """Every cohort's updates. Clients that start and work alike train once, as in round 1."""
        distinct: dict[LocalTraining, dict[Any, Job]] = defaultdict(dict)
        seeds: dict[tuple[int, int], Callable[[int], int]] = {}
        planned = []
        for cohort in cohorts:
            spec = cohort.spec
            if (at := (id(spec), cohort.round)) not in seeds:
                seeds[at] = cache(partial(spec.batch_seed, cohort.round))
            planned.append(cohort.jobs(self.clients(spec), seeds[at]))
            for client, job in planned[-1].items():
                distinct[cohort.work[client]][cohort.lineage, job.seed] = job
        trained: dict[LocalTraining, dict[Any, Tensor]] = {}
        for work, jobs in distinct.items():
            models = self.backend.train(list(jobs.values()), work.algorithm)
            trained[work] = dict(zip(jobs, models, strict=True))
        return [
            cohort.updates(
                {k: (j, trained[cohort.work[k]][cohort.lineage, j.seed]) for k, j in jobs.items()},
                self.clients(cohort.spec),
                self.backend,
            )
            for cohort, jobs in zip(cohorts, planned, strict=True)
        ]

    def _play(
        self,
        federation: Federation,
        cohort: Cohort,
        updates: Updates,
        training: float,
        shared: dict[Any, Any],
    ) -> Callable[[], Federation]:
        """Aggregate and value a round. ``shared`` keeps what other runs can use, with its cost."""
        spec, rule = federation.spec, self.rules(federation.spec)
        scorer = partial(score, self.backend, spec)
        own = spec.valuation.rule == "own" or spec.strategy.simplest().name == NEUTRAL_STRATEGY

        def once(key: Any, work: Callable[[], Any]) -> tuple[Any, float]:
            if key not in shared:
                began = time.perf_counter()
                shared[key] = work(), time.perf_counter() - began
            return shared[key]

        def aggregated() -> _Step:
            model, server = aggregate(rule, federation.server, updates)
            return _Step(cohort, updates, model, server, scorer(model[None]))

        def valued() -> tuple[np.ndarray, Tensor, str]:
            models = partial(rule if own else fed_avg, federation.server, step.updates)
            empty = step.updates.send(np.array([federation.scores]))
            worth = CoalitionScorer(models, scorer, empty, step.scores if own else None)
            return worth.game(spec, federation.round, len(step.cohort.members))

        key = (spec.trajectory, federation.round)
        step, aggregation = once(key, aggregated)
        (coalitions, scores, method), valuation = once(
            (key, own, replace(spec.valuation, rule="own")), valued
        )
        measured = [
            once((key, name), partial(measure, name, updates, scorer, spec.metrics))
            for name, _ in spec.valuation.measures
        ]
        seconds = [training + aggregation, valuation, *(cost for _, cost in measured)]
        found = [numbers for numbers, _ in measured]
        return partial(_after, federation, step, coalitions, scores, method, found, seconds)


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
    rule = (
        rule_name(spec.strategy, step.updates) if spec.valuation.rule == "own" else NEUTRAL_STRATEGY
    )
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
