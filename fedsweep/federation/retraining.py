"""Values a coalition by the final score of a federation that has only its members.

Coalitions are trained in groups, each group from the first round to the last. All have the run's
initial model and batch orders, so they differ only in who trains.
"""

import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.dataset import Dataset
from fedsweep.federation.cohorts import Cohort, aggregate, cohort_of, global_update
from fedsweep.federation.scoring import score_models
from fedsweep.federation.settings import RunSpec, Scoring
from fedsweep.federation.strategies import Rule, Updates
from fedsweep.games.estimators import sample
from fedsweep.games.rounds import RoundGame
from fedsweep.training.backends.base import Backend

Branch = tuple[tuple[int, ...], bool]
"""A federation's members, and whether they bring only half their rows."""


@dataclass(frozen=True)
class Retraining:
    """The state, between two rounds, of a run that trains a federation for each coalition.

    ``coalitions`` is the boolean matrix (coalitions, clients) of the run's game, which ``method``
    chose. ``branches`` lists the federations to train. ``models`` and ``servers`` hold the global
    models and strategy states of the group of branches that is being trained, and
    ``last_updates`` how the last round changed each model, if the run keeps that.

    ``scores`` has a row of test scores for each finished branch, and ``resampled`` has its scores
    on a bootstrap sample of the test rows. ``curve`` has the grand coalition's scores after each
    round, and ``model`` is its latest model. ``seconds`` holds the time spent on training and on
    scoring.
    """

    spec: RunSpec
    sizes: tuple[int, ...]
    initial: Tensor
    coalitions: np.ndarray
    method: str
    branches: tuple[Branch, ...]
    steps_done: int = 0
    models: tuple[Tensor, ...] = ()
    servers: tuple[Any, ...] = ()
    scores: tuple[tuple[float, ...], ...] = ()
    resampled: tuple[tuple[float, ...], ...] = ()
    curve: tuple[tuple[float, ...], ...] = ()
    diverged: bool = False
    seconds: tuple[float, ...] = (0.0, 0.0)
    last_updates: tuple[Tensor | None, ...] = ()
    model: Tensor | None = None

    @classmethod
    def of(cls, spec: RunSpec, sizes: tuple[int, ...], initial: Tensor) -> Self:
        """Return the starting state of a run that trains each coalition of clients from scratch.

        This chooses the coalitions, within any budget in the run's settings ``spec``. ``sizes`` are
        the clients' numbers of examples, and ``initial`` is the flat model from which every
        coalition starts.
        """
        method = "regression" if spec.valuation.budget is None else spec.valuation.method
        seed = spec.seed_for("coalitions", spec.batch_seed(0, -1))
        coalitions, _, method = sample(
            lambda drawn: np.zeros(len(drawn)), spec.clients, spec.coalitions, seed, method
        )
        everyone = tuple(range(spec.clients))
        # The grand coalition is first, so it is in step with any run that values it round by round.
        distinct = dict.fromkeys([everyone, *map(_members, coalitions)])
        branches: list[Branch] = [(members, False) for members in distinct if members]
        if spec.named:
            branches += [((client,), True) for client in everyone]
        return cls(spec, sizes, initial, coalitions, method, tuple(branches))

    @property
    def finished(self) -> bool:
        """Whether every chosen coalition has been trained and scored, or training has diverged."""
        return self.diverged or len(self.scores) == len(self.branches)

    @property
    def round(self) -> int:
        """The number of the next round, from 1, of the coalitions that are now being trained.

        Coalitions are trained in groups, and the count starts again for each group.
        """
        return self.steps_done % self.spec.rounds + 1

    def cohorts(self, rule: Rule) -> list[Cohort]:
        """Return the clients that train next round, for each coalition now being trained.

        Each coalition is a federation of its own, and a group of them trains at a time. ``rule`` is
        the aggregation rule, which may also sample the clients.
        """
        group = self.branches[len(self.scores) :][: self.spec.side_by_side]
        models = self.models or [self.initial] * len(group)
        servers = self.servers or [None] * len(group)
        last_updates = self.last_updates or [None] * len(group)
        states = zip(group, models, servers, last_updates, strict=True)
        return [
            cohort_of(self.spec, self.round, model, server, rule, last_update, members, halved)
            for (members, halved), model, server, last_update in states
        ]

    def finish_round(
        self, backend: Backend, rule: Rule, updates: list[Updates], training_seconds: float
    ) -> Self:
        """Aggregate each federation's updates with ``rule``, and return the state after the round.

        Each coalition is a federation of its own, and ``updates`` has an entry for each in the
        group that is now being trained. After a group's last round, ``backend`` scores its models.
        ``training_seconds`` is added to the run's timings. If any federation diverges, so does the
        whole run.
        """
        began = time.perf_counter()
        servers_before = self.servers or [None] * len(updates)
        aggregated = [
            aggregate(rule, server, sent)
            for server, sent in zip(servers_before, updates, strict=True)
        ]
        models, servers = zip(*aggregated, strict=True)
        stacked = torch.stack(models)
        last_updates = tuple(map(partial(global_update, self.spec), updates, models))
        state = replace(self, models=models, servers=servers, last_updates=last_updates)
        state = replace(state, steps_done=self.steps_done + 1)
        if not self.scores:  # This is the first group, which starts with the grand coalition.
            grand_scores = _as_tuples(score_models(backend, self.spec, stacked[:1]))
            state = replace(state, curve=self.curve + grand_scores, model=models[0])
        trained = time.perf_counter()
        if self.round == self.spec.rounds:
            state = state._finish_group(backend, stacked)
        new_scores = state.scores[len(self.scores) :]
        if not np.isfinite(float(stacked.sum()) + np.sum(state.curve) + np.sum(new_scores)):
            return replace(self, diverged=True, models=(), servers=(), last_updates=())
        spent = training_seconds + trained - began, time.perf_counter() - trained
        return replace(state, seconds=tuple(np.add(self.seconds, spent).tolist()))

    def _finish_group(self, backend: Backend, models: Tensor) -> Self:
        """Score the final ``models`` of the coalitions just trained, and return the new state.

        That state has their test scores appended, and is ready to train the next group of
        coalitions.
        """
        scores = self.scores + _as_tuples(score_models(backend, self.spec, models))
        resampled = self.resampled
        if self.spec.named:
            scoring = self.spec.scoring or Scoring()
            rows = self._resample(backend.data.dataset)
            resampled += _as_tuples(backend.named_scores(models, **vars(scoring), rows=rows))
        return replace(
            self, models=(), servers=(), last_updates=(), scores=scores, resampled=resampled
        )

    def _resample(self, dataset: Dataset) -> np.ndarray:
        """Return the row numbers of this run's bootstrap sample of the test set."""
        return dataset.resample(self.spec.seed_for("resample", self.spec.replicate))

    def game(self, dataset: Dataset) -> tuple[list[RoundGame], dict[str, np.ndarray]]:
        """Return (games, extra scores) for a finished run that retrained each client coalition.

        ``games`` is a list of one ``RoundGame``, which holds the boolean matrix of coalitions and
        each one's final test scores. The empty coalition scores as a model that knows only the base
        rate of ``dataset``.

        The extra scores are a dict of arrays, each with a column for each metric. ``curve`` has the
        scores of all clients' federation after each round. If the dataset names its clients,
        ``resampled`` has the coalitions' scores on a bootstrap sample of the test set, and
        ``halves`` those of each client trained alone on half its rows. For a diverged run, both
        results are empty.
        """
        if self.diverged:
            return [], {}
        spec = self.spec
        positions = {branch: position for position, branch in enumerate(self.branches)}
        base_rate = partial(dataset.scores, None, **vars(spec.scoring or Scoring()))
        # The empty coalition is no branch. It takes the last row, which is the base rate's.
        rows = [positions.get((_members(coalition), False), -1) for coalition in self.coalitions]
        utilities = np.vstack([self.scores, base_rate()])[rows]
        further = {"curve": np.array(self.curve)}
        if spec.named:
            resampled = np.vstack([self.resampled, base_rate(rows=self._resample(dataset))])
            further["resampled"] = resampled[rows]
            further["halves"] = np.array(self.scores[-spec.clients :])
        everyone = tuple(range(spec.clients))
        game = RoundGame(
            everyone, self.coalitions, utilities, self.method, spec.strategy.name, self.scores[0]
        )
        return [game], further


def _members(coalition: np.ndarray) -> tuple[int, ...]:
    """Return the numbers of the clients that a boolean mask marks."""
    return tuple(compress(range(len(coalition)), coalition))


def _as_tuples(scores: Tensor) -> tuple[tuple[float, ...], ...]:
    """Return a matrix of scores as a tuple of its rows."""
    return tuple(map(tuple, scores.tolist()))
