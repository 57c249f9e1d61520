"""Choosing how to train named clients' federations, from their data and a few trial runs."""

import math
import time
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training, ValuationSettings
from fedsweep.sweep.datasets import default_model
from fedsweep.sweep.executor import build_engine
from fedsweep.training.hardware import Hardware

_LEAST_STEPS = 200
"""The median client makes at least this many steps, so that it also learns well on its own."""
_LEAST_ROUNDS, _MOST_ROUNDS, _PATIENCE = 5, 40, 5
_ENOUGH = 0.97
"""Rounds are enough once they give this fraction of the greatest fall in validation loss."""
_DECAYS = None, 0.01, 0.03, 0.1
_VALIDATION, _VALIDATED_ROWS = 0.2, 2000


@dataclass(frozen=True)
class Recipe:
    """How to train, and how many ``weights`` the model has."""

    training: Training
    local_epochs: int
    rounds: int
    weights: int


def choose_recipe(sites: Sites) -> Recipe:
    """Choose by trial runs, which use none of their test rows and none of the user's seeds."""
    first = sites.dataset(0)
    median = np.median(np.bincount(cast(np.ndarray, first.owners)))
    model = default_model(first.shape)
    batch, epochs = (32, 2) if median < 1000 else (64 if median < 20_000 else 256, 1)
    training = Training(model, lr=0.003 if model == "mlp" else 0.001, batch_size=batch)
    least = math.ceil(_LEAST_STEPS / epochs / math.ceil(median / batch))
    least = min(max(least, _LEAST_ROUNDS), _MOST_ROUNDS)
    count = min(5, math.ceil(_VALIDATED_ROWS / _VALIDATION / len(first.y_train)))
    datasets, best = [sites.dataset(seed) for seed in range(count)], None
    # The steps that a small client needs would overtrain on a weak signal, unless weights decay.
    for decay in _DECAYS if model == "mlp" else _DECAYS[:1]:
        decayed = replace(training, weight_decay=decay)
        trials = [_Trial(dataset, seed, decayed, epochs) for seed, dataset in enumerate(datasets)]
        falls = [0.0]
        while len(falls) <= min(_MOST_ROUNDS, max(least, int(np.argmax(falls)) + _PATIENCE)):
            falls.append(float(np.mean([each.fall() for each in trials])))
        rounds = max(least, int(np.argmax(np.array(falls) >= _ENOUGH * max(falls))))
        if best and falls[rounds] <= best[0]:
            break
        best = falls[rounds], Recipe(decayed, epochs, rounds, trials[0].engine.network.size)
    return cast(tuple[float, Recipe], best)[1]


def seconds_a_replicate(sites: Sites, recipe: Recipe, coalitions: int) -> float:
    """On one core, from timing a round of the first few coalitions."""
    engine, spec = trial(sites.dataset(0), 0, recipe.training, recipe.local_epochs, recipe.rounds)
    budget = None if 2**spec.clients <= coalitions else coalitions
    spec = replace(spec, valuation=ValuationSettings("regression", budget, "retrain"))
    states, began = engine.advance([engine.start(spec)]), time.perf_counter()
    engine.advance(states)
    # Those coalitions include the grand one, and the average one has half the clients.
    timed = sum(
        len(members) for members, _ in cast(Retraining, states[0]).branches[: spec.side_by_side]
    )
    whole = sum(len(members) for members, _ in cast(Retraining, states[0]).branches)
    return (time.perf_counter() - began) * recipe.rounds * whole / timed * torch.get_num_threads()


def trial(
    dataset: Dataset, seed: int, training: Training, epochs: int, rounds: int
) -> tuple[Engine, RunSpec]:
    """A federation of all the clients that is not valued, and an engine on this machine's CPU."""
    cpu = Hardware(torch.device("cpu"))
    spec = RunSpec(
        *("pilot", len(dataset.clients), rounds, None, seed, epochs, Strategy("FedAvg")),
        training=training,
        valuation=ValuationSettings("none"),
        scoring=Scoring(("loss",)),
    )
    return build_engine([spec], ResidentData(dataset, cpu.device), cpu), spec


class _Trial:
    """Everyone's federation, scored on a part of the training rows."""

    def __init__(self, whole: Dataset, seed: int, training: Training, epochs: int) -> None:
        dataset = whole.held_out(_VALIDATION)
        self.engine, spec = trial(dataset, seed, training, epochs, _MOST_ROUNDS)
        self.federation = self.engine.start(spec)
        self.base_rate = float(dataset.scores(None, ("loss",), None)[0, 0])

    def fall(self) -> float:
        """How far the loss lies below the base rate's, one round on."""
        (self.federation,) = self.engine.advance([self.federation])
        return self.base_rate - float(self.federation.scores[0])
