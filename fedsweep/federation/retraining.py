"""Valuing a coalition by the final score of a federation of its members alone.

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
from fedsweep.federation.cohorts import Cohort, aggregate, cohort_of
from fedsweep.federation.scoring import score
from fedsweep.federation.settings import RunSpec, Scoring
from fedsweep.federation.strategies import Rule, Updates
from fedsweep.games.estimators import sample
from fedsweep.games.rounds import RoundGame
from fedsweep.training.backends.base import Backend

Branch = tuple[tuple[int, ...], bool]
"""A federation's members, and whether they bring only half their rows."""


@dataclass(frozen=True)
class Retraining:
    """A run between rounds. ``models`` and ``servers`` are the current group's.

    ``scores`` has a row for each of the ``branches`` that is finished, and ``resampled`` the same
    on a bootstrap sample of the test rows. ``curve`` is the grand coalition's, round by round.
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

    @classmethod
    def of(cls, spec: RunSpec, sizes: tuple[int, ...], initial: Tensor) -> Self:
        """The grand coalition is first, in step with any run that values it round by round."""
        method = "regression" if spec.valuation.budget is None else spec.valuation.method
        seed = spec.seed_for("coalitions", spec.batch_seed(0, -1))
        coalitions, _, method = sample(
            lambda drawn: np.zeros(len(drawn)), spec.clients, spec.coalitions, seed, method
        )
        everyone = tuple(range(spec.clients))
        whole = dict.fromkeys([everyone, *map(_members, coalitions)])
        halves = [((client,), True) for client in everyone if spec.named]
        branches = (*((members, False) for members in whole if members), *halves)
        return cls(spec, sizes, initial, coalitions, method, branches)

    @property
    def finished(self) -> bool:
        return self.diverged or len(self.scores) == len(self.branches)

    @property
    def round(self) -> int:
        """The number of the next round of the current group of coalitions."""
        return self.steps_done % self.spec.rounds + 1

    def cohorts(self, rule: Rule) -> list[Cohort]:
        group = self.branches[len(self.scores) :][: self.spec.side_by_side]
        models = self.models or [self.initial] * len(group)
        servers = self.servers or [None] * len(group)
        return [
            cohort_of(self.spec, self.round, model, server, rule, *branch)
            for branch, model, server in zip(group, models, servers, strict=True)
        ]

    def after(self, backend: Backend, rule: Rule, updates: list[Updates], training: float) -> Self:
        """Train every coalition for one more round. If any diverges, so does the whole run."""
        spec, began = self.spec, time.perf_counter()
        pairs = zip(self.servers or [None] * len(updates), updates, strict=True)
        models, servers = zip(*(aggregate(rule, *pair) for pair in pairs), strict=True)
        stacked = torch.stack(models)
        state = replace(self, steps_done=self.steps_done + 1, models=models, servers=servers)
        if not self.scores:
            state = replace(state, curve=(*self.curve, *_rows(score(backend, spec, stacked[:1]))))
        trained = time.perf_counter()
        if self.round == spec.rounds:
            scores, resampled = _rows(score(backend, spec, stacked)), self.resampled
            if spec.named:
                scoring, rows = spec.scoring or Scoring(), self._resample(backend.data.dataset)
                resampled += _rows(backend.named_scores(stacked, **vars(scoring), rows=rows))
            state = replace(
                state, models=(), servers=(), scores=self.scores + scores, resampled=resampled
            )
        fresh = state.scores[len(self.scores) :]
        if not np.isfinite(float(stacked.sum()) + np.sum(state.curve) + np.sum(fresh)):
            return replace(self, diverged=True, models=(), servers=())
        spent = training + trained - began, time.perf_counter() - trained
        return replace(state, seconds=tuple(np.add(self.seconds, spent).tolist()))

    def _resample(self, dataset: Dataset) -> np.ndarray:
        return dataset.resample(self.spec.seed_for("resample", self.spec.replicate))

    def game(self, dataset: Dataset) -> tuple[list[RoundGame], dict[str, np.ndarray]]:
        """The run's one game, unless it diverged; and further scores, a column for each metric.

        The empty coalition scores as a model that knows only the base rate.
        """
        if self.diverged:
            return [], {}
        spec, places = self.spec, {branch: place for place, branch in enumerate(self.branches)}
        base_rate = partial(dataset.scores, None, **vars(spec.scoring or Scoring()))
        rows = [places.get((_members(coalition), False), -1) for coalition in self.coalitions]
        utilities, more = (
            np.vstack([self.scores, base_rate()])[rows],
            {"curve": np.array(self.curve)},
        )
        if spec.named:
            resampled = np.vstack([self.resampled, base_rate(rows=self._resample(dataset))])
            more |= {"resampled": resampled[rows], "halves": np.array(self.scores[-spec.clients :])}
        everyone = tuple(range(spec.clients))
        game = RoundGame(
            everyone, self.coalitions, utilities, self.method, spec.strategy.name, self.scores[0]
        )
        return [game], more


def _members(coalition: np.ndarray) -> tuple[int, ...]:
    return tuple(compress(range(len(coalition)), coalition))


def _rows(scores: Tensor) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, scores.tolist()))
