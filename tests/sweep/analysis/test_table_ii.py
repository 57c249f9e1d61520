"""The stored games of full Fashion-MNIST give the figures in docs/explanation/papers.md."""

import math

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep.runner.configs import read_study
from fedsweep.sweep.analysis.distances import beside_published, typical_miss
from fedsweep.sweep.analysis.measures import Measures
from tests.support import ROOT

GAMES = ROOT / "analysis" / "paper-fashion"
MANUAL = (ROOT / "docs" / "explanation" / "papers.md").read_text()
READINGS = {
    "Defaults": ("previous", "none"),
    "`omit`": ("omit", "none"),
    "`omit` and `unit`": ("omit", "unit"),
}


def beside(reading, valuation):
    empty, round_scale = READINGS[reading]
    table = Measures.of(GAMES, empty=empty, round_scale=round_scale).distances
    return beside_published(table).filter(valuation=valuation).sort("alpha")


def shares_by_halting_round(games):
    """Rounds × 32 coalitions to shares, with `omit` and `unit`, straight from their definitions."""
    values = np.zeros((len(games), 5))
    for client in range(5):
        for others in (mask for mask in range(1, 32) if not mask >> client & 1):
            weight = 1 / (5 * math.comb(4, others.bit_count()))
            values[:, client] += weight * (games[:, others | 1 << client] - games[:, others])
    values -= values.min(axis=1, keepdims=True).clip(max=0)
    values[values.sum(axis=1) < 1e-12] = 1
    values /= values.sum(axis=1, keepdims=True)
    totals = np.array([np.arange(r, 0, -1) @ values[:r] for r in range(1, len(games) + 1)])
    return totals / totals.sum(axis=1, keepdims=True)


def test_they_are_all_the_runs_of_their_config():
    planned = read_study(ROOT / "configs" / "paper-fashion.yaml").identified()
    done = fedsweep.export(GAMES, "runs").filter(status="done")
    assert sorted(done["run_id"]) == sorted(run.run_id for run in planned) and len(done) == 72
    assert sum(path.stat().st_size for path in GAMES.glob("shards/*")) < 1_000_000


@pytest.mark.parametrize("strategy", ["FedAdam", "FedTrimmedAvg"])
def test_the_unseen_rows_follow_from_the_games(strategy):
    runs = fedsweep.export(GAMES, "runs").filter(strategy=strategy, valuation="own")
    utilities = fedsweep.export(GAMES, "utilities").sort("round", "coalition")
    clients, distances = fedsweep.export(GAMES, "clients"), []
    for run in runs.sort("alpha")["run_id"]:
        games = utilities.filter(run_id=run)["accuracy"].to_numpy().reshape(16, 32)
        sizes = clients.filter(run_id=run)["size"].to_numpy()
        distances.append(np.square(shares_by_halting_round(games) - sizes / sizes.sum()).sum(1))
    halting = int(np.mean(np.argmin(distances, axis=1) + 1) + 0.5)
    expected = np.array(distances)[:, halting - 1].reshape(3, 3).mean(axis=1)
    found = beside("`omit` and `unit`", "own").filter(strategy=strategy)
    assert found["squared_euclidean"].to_list() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("valuation", ["own", "neutral"])
@pytest.mark.parametrize("reading", READINGS)
def test_the_manual_gives_these_figures(reading, valuation):
    table = beside(reading, valuation)
    for _, rows in table.group_by("strategy"):
        assert ", ".join(f"{100 * each:.2f}" for each in rows["squared_euclidean"]) in MANUAL
    unseen = pl.col("strategy").is_in(["FedAdam", "FedTrimmedAvg"])
    misses = (f"{typical_miss(table.filter(rows)):.1f}×" for rows in (unseen, ~unseen))
    assert f"| {reading} | `{valuation}` | {' | '.join(misses)} |" in MANUAL
