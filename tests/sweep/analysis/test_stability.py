"""Planted data: a known effect is found, and noise is not called one."""

from itertools import product

import numpy as np
import pytest

import fedsweep
from fedsweep.sweep.analysis.effects import sign_flip_p
from fedsweep.sweep.analysis.measures import ORDER_CHANGE, STRATEGY_CHANGE, Measures
from tests.support import store


def one_round(shares, **axes):
    return {"values": [np.array(shares) / 2], **axes}


def noisy_sweep(rng, effect, batch_noise=0.0):
    """Strategy C shifts each seed's shares its own way; A and B differ by noise alone."""
    runs = []
    for seed in range(8):
        base, shift = rng.dirichlet([30] * 4), rng.normal(size=4) * effect
        for replicate in range(3):
            common = rng.normal(size=4) * batch_noise
            for strategy in "ABC":
                shares = base + common + rng.normal(size=4) * 0.002 + shift * (strategy == "C")
                runs.append(one_round(shares, seed=seed, replicate=replicate, strategy=strategy))
    return runs


def test_an_effect_below_the_noise_floor_is_found(tmp_path):
    measures = Measures.of(store(tmp_path, noisy_sweep(np.random.default_rng(0), 0.006, 0.03)))
    verdicts = {
        a + b: v for a, b, v in measures.effects["strategy", "strategy_b", "verdict"].rows()
    }
    assert verdicts == {"AB": "not shown", "AC": "differ", "BC": "differ"}
    moved = dict(measures.moves_overall["change", "budget_moved"].rows())
    assert moved[STRATEGY_CHANGE] < moved[ORDER_CHANGE] / 3


def test_pure_noise_is_rarely_called_an_effect():
    rng = np.random.default_rng(1)
    # Heavy tails, and trials of very different scale.
    noise = rng.standard_t(2, (400, 6, 3, 4)) * rng.lognormal(0, 2, (400, 6, 1, 1))
    p = np.array([sign_flip_p(differences, 399) for differences in noise])
    assert 0.02 < (p <= 0.05).mean() < 0.08


@pytest.mark.parametrize("shape", [(3, 3), (1, 6), (4, 2), (2, 1)])
def test_a_small_sweep_gets_the_exact_p_value(shape):
    differences = np.random.default_rng(0).normal(0.4, 1, size=(*shape, 4))
    unit = differences / np.linalg.norm(differences, axis=(1, 2), keepdims=True)
    agreements = np.array(
        [
            np.square((unit * np.reshape(signs, (*shape, 1))).sum(axis=1)).sum()
            for signs in product([1, -1], repeat=shape[0] * shape[1])
        ]
    )
    assert sign_flip_p(differences) == np.mean(agreements >= agreements[0] - 1e-9)


def test_three_seeds_of_three_replicates_can_show_that_three_strategies_differ():
    assert 3 * sign_flip_p(np.ones((3, 3, 4))) == 3 / 64 < 0.05


def test_trials_that_share_their_batches_do_not_count_twice(tmp_path):
    runs = noisy_sweep(np.random.default_rng(2), 0)
    copies = [run | {"local_epochs": epochs} for run in runs for epochs in range(1, 21)]
    once = Measures.of(store(tmp_path / "once", runs)).effects
    often = Measures.of(store(tmp_path / "often", copies)).effects
    assert often["p"].to_list() == pytest.approx(once["p"].to_list(), abs=0.01)
    assert "differ" not in often["verdict"]


def test_verdicts_where_there_is_nothing_to_test(tmp_path):
    shares = {"A": [0.5, 0.5], "B": [0.5, 0.5], "C": [0.9, 0.1]}
    for replicates, verdict in ((1, "not tested"), (2, "too few runs")):
        runs = [
            one_round(shares[s], strategy=s, replicate=r) for s in "ABC" for r in range(replicates)
        ]
        effects = Measures.of(store(tmp_path / verdict, runs)).effects
        assert effects["verdict"].to_list() == ["identical", verdict, verdict]


def test_noise_floor_and_rank_flips_by_hand(tmp_path):
    replicates = [[0.5, 0.3, 0.2], [0.5, 0.2, 0.3], [0.3, 0.5, 0.2]]
    store(tmp_path, [one_round(shares, replicate=r) for r, shares in enumerate(replicates)])
    assert fedsweep.export(tmp_path, "noise")["budget_moved"].to_list() == pytest.approx([0.2])
    row = Measures.of(tmp_path).moves_overall.row(0, named=True)
    assert (row["ranking_changed"], row["top_changed"]) == (1, pytest.approx(2 / 3))
    assert row["pairs_swapped"] == pytest.approx((1 + 1 + 2) / 9)


def test_discrepancies_compare_only_the_same_clients(tmp_path):
    runs = [
        one_round([0.6, 0.4], strategy="A"),
        one_round([0.5, 0.5], strategy="B"),
        one_round([0.1, 0.9], strategy="B", seed=1),
    ]
    assert Measures.of(store(tmp_path, runs)).discrepancies[
        "discrepancy"
    ].to_list() == pytest.approx([0.1, -0.1])


def test_remedies_by_hand(tmp_path):
    first = {"A": (0.5, 0.6), "B": (0.8, 0.7)}
    runs = []
    for strategy, replicate in product("AB", (0, 1)):
        share, axes = first[strategy][replicate], {"strategy": strategy, "replicate": replicate}
        runs += [
            one_round([share, 1 - share], **axes),
            one_round([0.5, 0.5], valuation="neutral", **axes),
        ]
    runs += [
        one_round([s, 1 - s], strategy="FedRandom", replicate=r) for r, s in enumerate((0.4, 0.6))
    ]
    rows = {row["remedy"]: row for row in Measures.of(store(tmp_path, runs)).remedies.to_dicts()}
    columns = ("between_replicates", "between_strategies", "federations")
    assert [rows["plain"][c] for c in columns] == pytest.approx([0.1, 0.2, 1])
    assert [rows["consensus"][c] for c in columns] == pytest.approx([0, 0.2, 4])
    assert rows["consensus"]["distance"] == pytest.approx(2 * 0.15**2)
    assert [rows["neutral valuation"][c] for c in columns] == pytest.approx([0, 0, 1])
    assert [rows["FedRandom"][c] for c in columns] == [pytest.approx(0.2), None, 2]
