"""95% intervals cover 90 to 99% of the time from three seeds on, for each kind of value."""

import numpy as np
import polars as pl
import pytest

from fedsweep.games.money import budget_moved
from fedsweep.results.federations import read_runs
from fedsweep.results.record import Record
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.retraining import Retrained
from fedsweep.sweep.valuation.stored import evidence_of
from tests.support import store

SWEEPS = 1500


def gaps(rng, shape, alpha, clients=4):
    """Of an equal payout from Dirichlet sizes, which a seed's runs have in common."""
    return np.broadcast_to(
        rng.dirichlet([alpha] * clients, (*shape[:-1], 1)) - 1 / clients, (*shape, clients)
    )


def moved(rng, shape):
    scale = rng.lognormal(-3.5, 0.4, (*shape[:-1], 1, 1))
    return budget_moved(*rng.normal(size=(2, *shape, 4)) * scale)


def answers(a, b):
    return lambda rng, shape: rng.random(shape) < rng.beta(a, b, (*shape[:-1], 1))


KINDS = {
    "squared distance, α = 1": (
        "squared_euclidean",
        1,
        lambda r, s: np.square(gaps(r, s, 1)).sum(-1),
    ),
    "squared distance, α = 100": (
        "squared_euclidean",
        2,
        lambda r, s: np.square(gaps(r, s, 100, 3)).sum(-1),
    ),
    "chebyshev": ("chebyshev", 2, lambda r, s: np.abs(gaps(r, s, 10)).max(-1)),
    "budget moved": ("budget_moved", 6, moved),
    "share": ("share", 2, lambda r, s: r.beta(1, 3, (*s[:-1], 1)) + np.zeros(s)),
    "accuracy": ("score", 2, lambda r, s: r.beta(60, 4, s)),
    "optimal round": ("optimal_fraction", 3, lambda r, s: r.integers(1, 9, s) / 8),
    "rank correlation": ("rank_correlation", 6, lambda r, s: 2 * r.beta(4, 2, s) - 1),
    "ranking flips": ("ranking_changed", 12, answers(2, 2)),
    "best-paid changes": ("top_changed", 6, answers(1, 3)),
    "singled out": ("singled_out", 2, answers(3, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("kind", KINDS)
def test_coverage_over_seeds(kind, seeds):
    (name, rows, draw), rng = KINDS[kind], np.random.default_rng(0)
    values = draw(rng, (SWEEPS, seeds, rows))
    sweep, seed, _ = np.indices(values.shape).reshape(3, -1)
    table = means(
        pl.DataFrame({"sweep": sweep, "seed": seed, name: values.ravel()}), ["sweep"], name
    )
    truth = float(draw(rng, (50_000, 1, rows)).mean())
    assert (
        0.9 <= ((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"])).mean() <= 0.99
    )


@pytest.mark.slow
@pytest.mark.parametrize("replicates", [3, 8])
def test_coverage_of_luck(replicates, tmp_path):
    rng, worth, sweeps = np.random.default_rng(0), np.array([0.15, 0.1, 0.05]), 400
    runs = [
        {"values": [worth + rng.normal(0, 0.015, 3)], "replicate": n, "valuation": "retrain"}
        for n in range(sweeps * replicates)
    ]
    record = Record.open(store(tmp_path, runs))
    stored = list(read_runs(record, record.scan().runs))
    pooled = [Retrained(evidence_of(stored[n::sweeps], Conventions())) for n in range(sweeps)]
    covered = np.mean([np.abs(p.shares - worth / worth.sum()) <= p.luck for p in pooled], axis=0)
    assert ((covered >= 0.9) & (covered <= 0.99)).all()
