"""Advances many federations by a round: trains clients, aggregates, and scores coalitions."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.data.partition import Client
from fedsweep.federation.clients import clients_of
from fedsweep.federation.cohorts import Cohort, aggregate, cohort_of, global_update
from fedsweep.federation.direction import DirectionScorer
from fedsweep.federation.measures import Measurement, measure_clients, measure_function
from fedsweep.federation.memory import MOST_MODELS_AT_ONCE
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.scoring import CoalitionScorer, score_models
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, Updates, fed_avg, rule_for, rule_name
from fedsweep.games.direction import DIRECTION, scored_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.training.algorithm import LocalTraining
from fedsweep.training.backends.base import Backend
from fedsweep.training.hardware import arithmetic
from fedsweep.training.jobs import Job


@dataclass(frozen=True)
class Federation:
    """The state of one run between two rounds.

    ``sizes`` are the clients' numbers of examples. ``scores`` are the global model's test scores,
    one for each of the run's metrics. ``server`` is the strategy's state. ``games`` and
    ``measured`` have an entry for each finished round, the latter of shape (measures, clients).
    ``seconds`` holds the time spent on training, on scoring coalitions, and on each measure.

    ``last_update`` is how the last round changed the global parameters, if the run keeps that. For
    the direction rule, ``angles`` has the angle between it and each client's update, by number.
    ``measure_states`` has the dict that each measure keeps between rounds.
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
    last_update: Tensor | None = None
    angles: dict[int, float] | None = None
    measure_states: tuple[dict[Any, Any], ...] = ()

    @property
    def steps_done(self) -> int:
        """The number of finished rounds."""
        return len(self.games)

    @property
    def finished(self) -> bool:
        """Whether the run has diverged or has played all of its rounds."""
        return self.diverged or len(self.games) == self.spec.rounds

    @property
    def round(self) -> int:
        """The number of the next round, counted from 1."""
        return len(self.games) + 1


State = Federation | Retraining
S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class _Aggregation:
    """A round's new global model, server state and test scores, all still on the device."""

    cohort: Cohort
    updates: Updates
    model: Tensor
    server: Any
    scores: Tensor


class _ScoredModels(NamedTuple):
    """The models that a round scored to value its clients."""

    coalitions: np.ndarray
    """Whose updates are in each model, as a boolean matrix (models, clients)."""
    scores: Tensor
    method: str
    """What chose the coalitions: ``exact``, an estimator, ``direction`` or ``none``."""
    angles: dict[int, float] | None = None
    """For the direction rule, each client's angle to the round's global update."""


class _SharedWork:
    """Computes once what several runs need in the same round, and remembers how long it took."""

    def __init__(self) -> None:
        """Start an empty cache of the results that several runs share within one round."""
        self._results: dict[Hashable, tuple[Any, float]] = {}

    def once(self, key: Hashable, compute: Callable[[], Any]) -> tuple[Any, float]:
        """Return (the result of ``compute()``, the seconds that it took), cached under ``key``.

        ``compute`` is called only if ``key`` is new. Later calls return the same pair.
        """
        if key not in self._results:
            began = time.perf_counter()
            result = compute()
            self._results[key] = result, time.perf_counter() - began
        return self._results[key]


class Engine:
    """Runs federations that share a back end, and so a dataset, a network and a precision.

    ``advance`` changes nothing that it is given, so a round that raises can be tried again on
    fewer federations. Work that several runs have in common is done once.
    """

    def __init__(
        self,
        backend: Backend,
        rules: Callable[[RunSpec], Rule] | None = None,
        clients: dict[str, list[Client]] | None = None,
    ) -> None:
        """Set up a simulator of federated runs, whose models ``backend`` trains and scores.

        ``rules`` maps a run's settings to the function that aggregates its clients' models. By
        default it looks up the built-in strategy that the settings name. Runs whose scenario
        changes examples need their ``clients`` given, as ``with_changed_examples`` returns them.
        """
        self.backend = backend
        self.rules = rules or (lambda spec: rule_for(spec.strategy))
        self.models_at_once = MOST_MODELS_AT_ONCE
        """How many coalitions' models are built before they are scored."""
        self.data = backend.data
        self.network = backend.network
        self._clients = dict(clients or {})
        self._initial: dict[str, tuple[Tensor, tuple[float, ...]]] = {}
        """The initial model and its scores, by ``RunSpec.origin``."""
        self._warm: set[Hashable] = set()

    def run(self, specs: list[RunSpec]) -> list[Any]:
        """Simulate a federated run for each of the settings in ``specs``, from start to finish.

        Return the final states in the same order. Each is a ``Federation``, with the final model
        and every round's coalition scores, or a ``Retraining`` if the run trains each coalition
        from scratch.
        """
        states = [self.start(spec) for spec in specs]
        while unfinished := [i for i, state in enumerate(states) if not state.finished]:
            advanced = self.advance([states[i] for i in unfinished])
            for i, state in zip(unfinished, advanced, strict=True):
                states[i] = state
        return states

    def start(self, spec: RunSpec) -> Any:
        """Return the state, before its first round, of the run with the settings ``spec``.

        The state holds the initial model and the clients' sizes, and is what ``advance`` takes. It
        is a ``Retraining`` if the run trains each coalition of clients from scratch, and otherwise
        a ``Federation``.
        """
        if spec.origin not in self._initial:
            model = self.network.initial(spec.model_seed).to(self.data.device)
            with arithmetic(spec.training.precision):
                scores = score_models(self.backend, spec, model[None])[0].tolist()
            self._initial[spec.origin] = model, tuple(scores)
        sizes = tuple(len(client.rows) for client in self.clients(spec))
        initial_model, initial_scores = self._initial[spec.origin]
        if spec.retrains:
            return Retraining.of(spec, sizes, initial_model)
        return Federation(spec, sizes, initial_model, initial_scores)

    def clients(self, spec: RunSpec) -> list[Client]:
        """Return a run's clients, partitioning the training set on first use."""
        if spec.clients_key not in self._clients:
            if spec.scenario.table_entry.changes_examples:
                raise ValueError("the engine was not given this scenario's changed examples")
            self._clients[spec.clients_key] = clients_of(spec, self.data.dataset)
        return self._clients[spec.clients_key]

    def advance(self, states: list[S]) -> list[S]:
        """Play one more round of several federated runs, and return their new states in order.

        Each of ``states`` is one run between two rounds, from ``start`` or an earlier call, and is
        not changed. A round trains the clients, aggregates their models, and scores coalitions of
        clients on the test set. A run that retrains its coalitions scores them only after their
        last round.
        """
        return list(self.advance_each(states))

    def advance_each(self, states: list[S]) -> Iterator[S]:
        """Yield what ``advance`` returns. On a CPU, each state comes as soon as it is valued."""
        with arithmetic(states[0].spec.training.precision):
            began = time.perf_counter()
            cohorts = [self._cohorts(state) for state in states]
            trained = iter(self._train(list(chain.from_iterable(cohorts))))
            # Runs are charged by their examples, so all gain alike from the work that they share.
            examples = list(map(_examples_trained, states, cohorts))
            seconds_per_example = (time.perf_counter() - began) / max(1, sum(examples))
            shared = _SharedWork()
            finishers: list[Callable[[], State]] = []
            for state, run_cohorts, run_examples in zip(states, cohorts, examples, strict=True):
                updates = [next(trained) for _ in run_cohorts]
                seconds = seconds_per_example * run_examples
                if isinstance(state, Retraining):
                    rule = self.rules(state.spec)
                    finishers.append(
                        partial(state.finish_round, self.backend, rule, updates, seconds)
                    )
                elif isinstance(state, Federation):
                    finishers.append(
                        self._aggregate_and_value(
                            state, run_cohorts[0], updates[0], seconds, shared
                        )
                    )
                if self.data.device.type == "cpu":
                    yield cast(S, finishers.pop()())
            # Only now does the host wait for a GPU.
            yield from (cast(S, finish()) for finish in finishers)

    def warm_up(self, state: State) -> None:
        """Do the start-up work that a run's next round needs, so that it is not charged the time.

        That imports its strategy and measures, and trains one client for one step, which compiles
        or loads the kernels and runs any frozen backbone. It is done once for each kind of round.
        """
        spec = state.spec
        # SCAFFOLD's clients correct their gradients from the second round on, in other kernels.
        kind = spec.strategy.name, spec.training.optimizer, spec.valuation, state.round > 1
        if kind in self._warm:
            return
        self._warm.add(kind)
        for name, _ in spec.valuation.measures:
            measure_function(name)
        cohort = self._cohorts(state)[0]
        jobs = cohort.jobs(self.clients(spec), seed=lambda client: 0)
        if not jobs:
            return
        client, job = jobs.popitem()
        algorithm = cohort.work[client].algorithm
        kernels = replace(algorithm, lr=0), job.correction is None
        if kernels not in self._warm:
            self._warm.add(kernels)
            with arithmetic(spec.training.precision):
                self.backend.train([replace(job, epochs=1, most_steps=1)], algorithm)

    def _cohorts(self, state: State) -> list[Cohort]:
        """Return the groups of clients that train in a run's next round, one per federation.

        An ordinary run has one federation. A run that values coalitions by retraining has one for
        each coalition that it is now training.
        """
        rule = self.rules(state.spec)
        if isinstance(state, Retraining):
            return state.cohorts(rule)
        return [
            cohort_of(state.spec, state.round, state.model, state.server, rule, state.last_update)
        ]

    def _train(self, cohorts: Sequence[Cohort]) -> list[Updates]:
        """Train each cohort's clients, and return the updates that each cohort's server gets.

        A cohort is the clients of one federation in one round. Jobs with the same first model,
        batches and settings are trained once, as happens across strategies in round 1.
        """
        jobs_by_cohort = self._plan_jobs(cohorts)
        distinct: dict[LocalTraining, dict[Hashable, Job]] = defaultdict(dict)
        for cohort, jobs in zip(cohorts, jobs_by_cohort, strict=True):
            for client, job in jobs.items():
                distinct[cohort.work[client]][cohort.lineage, job.seed] = job

        trained: dict[LocalTraining, dict[Hashable, Tensor]] = {}
        for work, keyed_jobs in distinct.items():
            models = self.backend.train(list(keyed_jobs.values()), work.algorithm)
            trained[work] = dict(zip(keyed_jobs, models, strict=True))

        # Runs that differ only in how they are valued get the same updates, and not a copy each.
        keys = [
            (cohort.spec.trajectory, cohort.round, cohort.coalition, cohort.halved)
            for cohort in cohorts
        ]
        updates: dict[Hashable, Updates] = {}
        for key, cohort, jobs in zip(keys, cohorts, jobs_by_cohort, strict=True):
            if key in updates:
                continue
            done = {
                client: (job, trained[cohort.work[client]][cohort.lineage, job.seed])
                for client, job in jobs.items()
            }
            updates[key] = cohort.updates(done, self.clients(cohort.spec), self.backend)
        return [updates[key] for key in keys]

    def _plan_jobs(self, cohorts: Sequence[Cohort]) -> list[dict[int, Job]]:
        """Return, for each cohort, a dict from client number to that client's local training.

        A cohort is the clients of one federation who train in one round. Nothing is trained yet.
        """
        # The cohorts of one retrained run share their clients' seeds, so each is derived once.
        seeds: dict[tuple[int, int], Callable[[int], int]] = {}
        jobs = []
        for cohort in cohorts:
            key = id(cohort.spec), cohort.round
            if key not in seeds:
                seeds[key] = cache(partial(cohort.spec.batch_seed, cohort.round))
            jobs.append(cohort.jobs(self.clients(cohort.spec), seeds[key]))
        return jobs

    def _aggregate_and_value(
        self,
        federation: Federation,
        cohort: Cohort,
        updates: Updates,
        training_seconds: float,
        shared: _SharedWork,
    ) -> Callable[[], Federation]:
        """Start aggregating a round and scoring its coalitions on the device.

        Return a function that waits for the results and gives the federation after the round.

        ``federation`` is the state before the round, ``cohort`` the clients that trained, and
        ``updates`` their models. ``training_seconds`` is added to the run's timings. ``shared``
        caches results that other runs need in the same round.
        """
        spec = federation.spec
        rule = self.rules(spec)
        score = partial(score_models, self.backend, spec)
        own_rule = spec.valuation.rule == "own" or spec.strategy.simplest().name == NEUTRAL_STRATEGY

        def aggregate_round() -> _Aggregation:
            """Aggregate all clients' updates, and score the new global model."""
            model, server = aggregate(rule, federation.server, updates)
            return _Aggregation(cohort, updates, model, server, score(model[None]))

        def score_coalitions() -> _ScoredModels:
            """Return the round's coalitions, their scores, and the method that chose them."""
            if spec.valuation.rule == DIRECTION:
                return _score_direction(federation, step, score, self.models_at_once)
            scorer = CoalitionScorer(
                aggregate=partial(rule if own_rule else fed_avg, federation.server, step.updates),
                score=score,
                empty=step.updates.send(np.array([federation.scores])),
                grand=step.scores if own_rule else None,
                models_at_once=self.models_at_once,
            )
            return _ScoredModels(*scorer.game(spec, federation.round, len(step.cohort.members)))

        round_key = (spec.trajectory, federation.round)
        step, aggregation_seconds = shared.once(round_key, aggregate_round)
        # Under FedAvg the rules own and neutral are the same game, which is scored once.
        same_as_own = own_rule and spec.valuation.rule != DIRECTION
        valuation = replace(spec.valuation, rule="own") if same_as_own else spec.valuation
        game_key = (round_key, valuation)
        scored, valuation_seconds = shared.once(game_key, score_coalitions)
        seconds = [training_seconds + aggregation_seconds, valuation_seconds]
        measures = []
        for place, (name, _) in enumerate(spec.valuation.measures):
            compute = partial(
                measure_clients,
                name,
                updates,
                clients=cohort.members,
                network=self.network,
                score=score,
                metrics=spec.metrics,
                state=federation.measure_states[place] if federation.measure_states else {},
                seed=spec.seed_for("measure", spec.replicate, federation.round),
            )
            measurement, measure_seconds = shared.once((round_key, name), compute)
            measures.append(measurement)
            seconds.append(measure_seconds)
        return partial(_finish_round, federation, step, scored, measures, seconds)


def _score_direction(
    federation: Federation,
    step: _Aggregation,
    score: Callable[[Tensor], Tensor],
    models_at_once: int,
) -> _ScoredModels:
    """Score the models that the direction rule compares in the round that ``step`` aggregated.

    ``federation`` is the state before the round, and ``score`` maps flat models to test scores,
    ``models_at_once`` at a time.
    """
    members = step.cohort.members
    scorer = DirectionScorer(step.updates, members, federation.last_update, federation.angles or {})
    before = step.updates.send(np.array([federation.scores]))
    steps = scorer.scores(score, models_at_once)
    update = cast(Tensor, global_update(federation.spec, step.updates, step.model))
    return _ScoredModels(
        coalitions=scored_coalitions(len(members)),
        scores=torch.cat([before, step.scores, steps]),
        method=DIRECTION,
        angles=scorer.angles_to_remember(update),
    )


def _examples_trained(state: State, cohorts: list[Cohort]) -> int:
    """Return about how many examples, with repeats, a run's clients train on this round.

    ``state`` gives the clients' sizes. ``cohorts`` has the training clients of each of the run's
    federations.
    """
    return sum(
        work.examples(state.sizes[client])
        for cohort in cohorts
        for client, work in cohort.work.items()
    )


def _finish_round(
    federation: Federation,
    step: _Aggregation,
    scored: _ScoredModels,
    measures: list[Measurement],
    seconds: list[float],
) -> Federation:
    """Copy a round's results from the device, and return the federation after that round.

    If any weight or score is NaN or infinite, the round is dropped and the run is marked diverged.

    ``step`` holds the new global model, server state and test scores. ``scored`` has the round's
    coalitions with their test scores. ``measures`` has the result of each direct measure of the
    updates, such as cosine similarity. ``seconds`` is the time spent on training, on scoring
    coalitions and on each measure.
    """
    spec = federation.spec
    members = step.cohort.members
    utilities = scored.scores.cpu().numpy()
    outcome = tuple(step.scores[0].tolist())
    # A sum is finite only if every term is.
    weights = float(step.updates.clients.sum()) + float(step.model.sum())
    if not np.isfinite(weights + sum(outcome) + utilities.sum()):
        return replace(federation, diverged=True)
    rule = (
        rule_name(spec.strategy, step.updates) if spec.valuation.rule == "own" else NEUTRAL_STRATEGY
    )
    game = RoundGame(members, scored.coalitions, utilities, scored.method, rule, outcome)
    measured = np.zeros((len(measures), spec.clients))
    for row, measurement in zip(measured, measures, strict=True):
        row[list(members)] = measurement.values
    return replace(
        federation,
        model=step.model,
        scores=outcome,
        server=step.server,
        games=(*federation.games, game),
        measured=(*federation.measured, measured) if measures else (),
        seconds=tuple(np.add(seconds, federation.seconds or 0).tolist()),
        last_update=global_update(spec, step.updates, step.model),
        angles=scored.angles,
        measure_states=tuple(measurement.state for measurement in measures),
    )
