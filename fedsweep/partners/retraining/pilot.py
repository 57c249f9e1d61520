"""Chooses how to train named clients' federations, from their data and a few trial runs."""

import math
import time
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.clients.sites import Sites
from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.federation.retraining import Retraining
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training, ValuationSettings
from fedsweep.sweep.datasets import default_model
from fedsweep.sweep.executor import build_engine
from fedsweep.training.builtin_models import MODELS
from fedsweep.training.hardware import Hardware

_MIN_STEPS = 200
"""The median client makes at least this many steps, so that it also learns well on its own."""
_MIN_ROUNDS = 5
_MAX_ROUNDS = 40
_PATIENCE = 5
"""Trial runs go on for this many rounds after their best one."""
_ENOUGH_IMPROVEMENT = 0.97
"""Rounds are enough once they give this fraction of the greatest fall in validation loss."""
_WEIGHT_DECAYS = (None, 0.01, 0.03, 0.1)
_VALIDATION_FRACTION = 0.2
_VALIDATION_ROWS = 2000
"""Trial runs are repeated with up to five seeds, until they validate on about this many rows."""


@dataclass(frozen=True)
class Recipe:
    """The settings with which to train a federation, and how many ``weights`` its model has."""

    training: Training
    local_epochs: int
    rounds: int
    weights: int


def choose_recipe(sites: Sites) -> Recipe:
    """Choose the model and its training settings, by trial federations of all the clients.

    ``sites`` holds the clients' examples. The result has the model, learning rate, batch size,
    weight decay, local epochs and rounds. The trials are scored on held-out training rows, so they
    use none of their test rows and none of the user's seeds.
    """
    first = sites.dataset(0)
    training, epochs, min_rounds = _settings_by_size(first)
    seeds = min(5, math.ceil(_VALIDATION_ROWS / _VALIDATION_FRACTION / len(first.y_train)))
    datasets = [sites.dataset(seed) for seed in range(seeds)]

    best = None
    best_improvement = 0.0
    # The steps that a small client needs would overtrain on a weak signal, unless weights decay.
    decays = _WEIGHT_DECAYS if MODELS[training.model].small else (None,)
    for decay in decays:
        candidate = replace(training, weight_decay=decay)
        trials = [
            _TrialRun(dataset, seed, candidate, epochs) for seed, dataset in enumerate(datasets)
        ]
        rounds, improvement = _choose_rounds(trials, min_rounds)
        if best is not None and improvement <= best_improvement:
            break
        best = Recipe(candidate, epochs, rounds, trials[0].engine.network.size)
        best_improvement = improvement
    return cast(Recipe, best)


def _settings_by_size(dataset: Dataset) -> tuple[Training, int, int]:
    """Return the training settings, local epochs and fewest rounds that suit the median client."""
    median_rows = np.median(np.bincount(cast(np.ndarray, dataset.owners)))
    if median_rows < 1000:
        batch_size, epochs = 32, 2
    elif median_rows < 20_000:
        batch_size, epochs = 64, 1
    else:
        batch_size, epochs = 256, 1
    model = default_model(dataset.shape)
    training = Training(model, lr=0.003 if MODELS[model].small else 0.001, batch_size=batch_size)
    rounds = math.ceil(_MIN_STEPS / epochs / math.ceil(median_rows / batch_size))
    return training, epochs, min(max(rounds, _MIN_ROUNDS), _MAX_ROUNDS)


def _choose_rounds(trials: list["_TrialRun"], min_rounds: int) -> tuple[int, float]:
    """Train trial federations until their mean validation loss stops falling, to choose a length.

    Return the number of rounds that achieves nearly all of the best improvement, but at least
    ``min_rounds``. Also return the improvement at that round: how far the loss lies below that of a
    model that ignores the features.
    """
    improvements = [0.0]  # The mean over the trial runs, after each number of rounds.
    for number in range(1, _MAX_ROUNDS + 1):
        if number > max(min_rounds, int(np.argmax(improvements)) + _PATIENCE):
            break
        improvements.append(float(np.mean([trial.train_round() for trial in trials])))
    is_enough = np.array(improvements) >= _ENOUGH_IMPROVEMENT * max(improvements)
    rounds = max(min_rounds, int(np.argmax(is_enough)))
    return rounds, improvements[rounds]


def time_replicate(sites: Sites, recipe: Recipe, coalitions: int) -> float:
    """Estimate the seconds that one core needs to train a federation for each coalition.

    At most ``coalitions`` are trained. The estimate comes from timing one round of the first few.

    ``sites`` holds the clients' data, and ``recipe`` the model and training settings.
    """
    engine, spec = _prepare_run(
        sites.dataset(0), 0, recipe.training, recipe.local_epochs, recipe.rounds
    )
    budget = None if 2**spec.clients <= coalitions else coalitions
    spec = replace(spec, valuation=ValuationSettings("regression", budget, "retrain"))
    states = engine.advance([engine.start(spec)])
    began = time.perf_counter()
    engine.advance(states)
    seconds = time.perf_counter() - began
    # Those coalitions include the grand one, and the average one has half the clients. So the time
    # is scaled by members, and not by coalitions.
    sizes = [len(members) for members, _ in cast(Retraining, states[0]).branches]
    timed_members = sum(sizes[: spec.side_by_side])
    return seconds * recipe.rounds * sum(sizes) / timed_members * torch.get_num_threads()


def _prepare_run(
    dataset: Dataset, seed: int, training: Training, epochs: int, rounds: int
) -> tuple[Engine, RunSpec]:
    """Return a training engine on this machine's CPU, and the settings of a FedAvg run for it.

    The run trains all of the dataset's clients for ``rounds`` rounds of ``epochs`` local epochs. It
    scores only the loss, and computes no client's value.
    """
    cpu = Hardware(torch.device("cpu"))
    spec = RunSpec(
        dataset="pilot",
        clients=len(dataset.clients),
        rounds=rounds,
        alpha=None,
        seed=seed,
        local_epochs=epochs,
        strategy=Strategy(NEUTRAL_STRATEGY),
        training=training,
        valuation=ValuationSettings("none"),
        scoring=Scoring(("loss",)),
    )
    return build_engine([spec], ResidentData(dataset, cpu.device), cpu), spec


class _TrialRun:
    """A federation of all the clients, which is scored on a held-out part of the training rows."""

    def __init__(self, whole: Dataset, seed: int, training: Training, epochs: int) -> None:
        """Set up a FedAvg federation for trying out training settings on the dataset ``whole``.

        A fifth of its training rows are held out for validation. ``epochs`` is the number of local
        epochs in each round. No round is trained yet.
        """
        dataset = whole.held_out(_VALIDATION_FRACTION)
        self.engine, spec = _prepare_run(dataset, seed, training, epochs, _MAX_ROUNDS)
        self.federation = self.engine.start(spec)
        self.base_rate_loss = float(dataset.scores(None, ("loss",), None)[0, 0])

    def train_round(self) -> float:
        """Train one more round, and return how far the validation loss lies below a baseline's.

        The baseline ignores the features, and predicts from the labels' base rate alone.
        """
        (self.federation,) = self.engine.advance([self.federation])
        return self.base_rate_loss - float(self.federation.scores[0])
