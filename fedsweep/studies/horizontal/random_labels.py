"""Finding a client whose labels have nothing to do with its rows.

Such labels agree with the truth a little by chance, and a model trained on them then ranks test
rows better than guessing does. With few columns, that can earn a tenth of the budget.
"""

import math

import numpy as np
import polars as pl
import torch

from fedsweep.federation.schedule import Job
from fedsweep.metrics import Predictions, evaluate
from fedsweep.studies.horizontal.pilot import Recipe, trial
from fedsweep.studies.horizontal.sites import Sites

_SIGNIFICANT = 2.5
"""Standard errors above chance, at which a client's labels do show something."""
_ODDS = 100
"""By which chance must explain its score better than the other clients' level does."""


def like_noise(sites: Sites, recipe: Recipe) -> list[str]:
    """Those whose labels neither everyone's model nor their own predicts, where others' are.

    Each half of a client's rows is scored by models that were trained on the other halves.
    """
    first, second = sites.halves()
    if min(len(set(sites.owners[half])) for half in (first, second)) < len(sites.clients):
        return []
    folds = [_skills(sites, recipe, *pair) for pair in ((first, second), (second, first))]
    joint, own = np.mean(folds, axis=0).T
    found = []
    for client, name in enumerate(sites.clients):
        others, skill = np.delete(joint, client), max(joint[client], own[client])
        if np.isnan(skill) or np.isnan(others).all():
            continue
        level, variance = np.nanmedian(others), _variance(sites, client)
        evidence = level * (level - 2 * max(skill, 0)) / (2 * variance)
        if level > 0 and skill < _SIGNIFICANT * math.sqrt(variance) and evidence > math.log(_ODDS):
            found.append(name)
    return found


def _skills(sites: Sites, recipe: Recipe, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """By client, the skill on its rows of everyone's model and of its own."""
    dataset, found = sites.divided(train, test), []
    engine, spec = trial(dataset, 0, recipe.training, recipe.local_epochs, recipe.rounds)
    start, (federation,) = engine.start(spec).model, engine.run([spec])
    joint = engine.outputs(federation.model[None], torch.float32).numpy()
    for number, client in enumerate(engine.clients(spec)):
        job, rows = (
            Job(start, client, recipe.rounds * recipe.local_epochs, 0),
            sites.owners[test] == number,
        )
        own = engine.outputs(engine.train([job], recipe.training, 0, torch.float32), torch.float32)
        found.append(_skill(np.concatenate([joint, own.numpy()])[:, rows], dataset.y_test[rows]))
    return np.array(found)


def _skill(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """AUC less a half, or for amounts half the rank correlation. NaN where labels are all equal."""
    if outputs.shape[2] > 1:
        return evaluate(["auc"], Predictions(outputs, labels))[:, 0] - 0.5
    pairs = (pl.corr(pl.Series(own[:, 0]), pl.Series(labels), method="spearman") for own in outputs)
    return np.array([pl.select(pair).item() for pair in pairs], dtype=float) / 2


def _variance(sites: Sites, client: int) -> float:
    """Of the skill, were the client's labels shuffled."""
    labels = sites.labels[sites.owners == client]
    if not sites.classes:
        return 0.25 / len(labels)
    counts = np.unique_counts(labels).counts
    return float(np.mean((len(labels) + 1) / (12 * counts * (len(labels) - counts)))) / (
        len(counts) - 1
    )
