"""Advances many federations by a round: trains clients, aggregates, and scores coalitions."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.data.partition import Client, build_clients
from fedsweep.federation.cohorts import Cohort, aggregate, cohort_of
from fedsweep.federation.measures import measure_clients
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.scoring import CoalitionScorer, score_models
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Rule, Updates, fed_avg, rule_for, rule_name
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

    def __init__(self, backend: Backend, rules: Callable[[RunSpec], Rule] | None = None) -> None:
        """Set up a simulator of federated runs, whose models ``backend`` trains and scores.

        ``rules`` maps a run's settings to the function that aggregates its clients' models. By
        default it looks up the built-in strategy that the settings name.
        """
        self.backend = backend
        self.rules = rules or (lambda spec: rule_for(spec.strategy))
        self.data = backend.data
        self.network = backend.network
        # Both caches are keyed by ``RunSpec.origin``.
        self._clients: dict[str, list[Client]] = {}
        self._initial: dict[str, tuple[Tensor, tuple[float, ...]]] = {}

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
        if spec.origin not in self._clients:
            rng = np.random.default_rng(spec.seed_for("split"))
            self._clients[spec.origin] = build_clients(
                self.data.dataset, spec.clients, spec.alpha, spec.split, spec.scenario, rng
            )
        return self._clients[spec.origin]

    def advance(self, states: list[S]) -> list[S]:
        """Play one more round of several federated runs, and return their new states in order.

        Each of ``states`` is one run between two rounds, from ``start`` or an earlier call, and is
        not changed. A round trains the clients, aggregates their models, and scores coalitions of
        clients on the test set. A run that retrains its coalitions scores them only after their
        last round.
        """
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
            # Only now does the host wait for the device.
            return [cast(S, finish()) for finish in finishers]

    def _cohorts(self, state: State) -> list[Cohort]:
        """Return the groups of clients that train in a run's next round, one per federation.

        An ordinary run has one federation. A run that values coalitions by retraining has one for
        each coalition that it is now training.
        """
        rule = self.rules(state.spec)
        if isinstance(state, Retraining):
            return state.cohorts(rule)
        return [cohort_of(state.spec, state.round, state.model, state.server, rule)]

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

        updates = []
        for cohort, jobs in zip(cohorts, jobs_by_cohort, strict=True):
            done = {
                client: (job, trained[cohort.work[client]][cohort.lineage, job.seed])
                for client, job in jobs.items()
            }
            updates.append(cohort.updates(done, self.clients(cohort.spec), self.backend))
        return updates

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

        def score_coalitions() -> tuple[np.ndarray, Tensor, str]:
            """Return the round's coalitions, their scores, and the method that chose them."""
            scorer = CoalitionScorer(
                aggregate=partial(rule if own_rule else fed_avg, federation.server, step.updates),
                score=score,
                empty=step.updates.send(np.array([federation.scores])),
                grand=step.scores if own_rule else None,
            )
            return scorer.game(spec, federation.round, len(step.cohort.members))

        round_key = (spec.trajectory, federation.round)
        step, aggregation_seconds = shared.once(round_key, aggregate_round)
        game_key = (round_key, own_rule, replace(spec.valuation, rule="own"))
        (coalitions, scores, method), valuation_seconds = shared.once(game_key, score_coalitions)
        seconds = [training_seconds + aggregation_seconds, valuation_seconds]
        measures = []
        for name, _ in spec.valuation.measures:
            compute = partial(measure_clients, name, updates, score, spec.metrics)
            values, measure_seconds = shared.once((round_key, name), compute)
            measures.append(values)
            seconds.append(measure_seconds)
        return partial(
            _finish_round, federation, step, coalitions, scores, method, measures, seconds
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
    coalitions: np.ndarray,
    scores: Tensor,
    method: str,
    measures: list[np.ndarray],
    seconds: list[float],
) -> Federation:
    """Copy a round's results from the device, and return the federation after that round.

    If any weight or score is NaN or infinite, the round is dropped and the run is marked diverged.

    ``step`` holds the new global model, server state and test scores. ``coalitions`` is a boolean
    matrix (coalitions, clients) that the sampling ``method`` chose, and ``scores`` has their test
    scores. ``measures`` has an array of per-client numbers for each direct measure of the updates,
    such as cosine similarity. ``seconds`` is the time spent on training, on scoring coalitions and
    on each measure.
    """
    spec = federation.spec
    members = step.cohort.members
    utilities = scores.cpu().numpy()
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
    for row, values in zip(measured, measures, strict=True):
        row[list(members)] = values
    return replace(
        federation,
        model=step.model,
        scores=outcome,
        server=step.server,
        games=(*federation.games, game),
        measured=(*federation.measured, measured) if measures else (),
        seconds=tuple(np.add(seconds, federation.seconds or 0).tolist()),
    )
