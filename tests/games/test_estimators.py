import re

import numpy as np
import pytest

from fedsweep import InputError
from fedsweep.data.builtin import load_builtin
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training, ValuationSettings
from fedsweep.federation.strategies import fed_avg
from fedsweep.games import estimate_shapley, shapley
from fedsweep.games.estimators import check_budget, from_sample
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network

METHODS = ["regression", "permutation", "gtg"]


def table(values):
    return lambda members: values[members @ (1 << np.arange(members.shape[1]))]


def airport(players, seed=0):
    """The dearest member's cost, and its closed-form values (Littlechild and Owen, 1973)."""
    costs = np.sort(np.random.default_rng(seed).random(players))
    values = np.cumsum(np.diff(costs, prepend=0) / np.arange(players, 0, -1))
    return (lambda members: (members * costs).max(1)), values


def least(method, players):
    with pytest.raises(InputError, match="too small") as refusal:
        check_budget(method, players, 1)
    return int(re.search(r"works is (\d+)", str(refusal.value))[1])


def coverage(estimates, truth):
    return np.mean([np.abs(e.values - truth) <= 1.96 * e.stderr + 1e-12 for e in estimates])


def engine(**options):
    data, hardware = load_builtin("digits").subset(600, 200), Hardware.claim(0)
    network = build_network("mlp", data.shape, data.classes)
    return Engine(choose_backend(network, ResidentData(data, hardware.device), hardware), **options)


def spec(strategy="FedAvg", **options):
    training = Training("mlp", lr=0.01, batch_size=32)
    return RunSpec("digits", 9, 2, 1.0, 0, 2, builtin(strategy), training=training, **options)


@pytest.fixture(scope="module")
def round_games():
    runs = engine().run([spec(name) for name in ("FedAvg", "FedYogi", "Krum")])
    return [game.utilities[:, 0] for run in runs for game in run.games]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("players", [1, 2, 3, 4, 5, 6, 7, 8])
def test_every_budget_works_or_names_the_least_that_does(method, players):
    game = np.random.default_rng(players).random(2**players)
    smallest = least(method, players)
    for budget in range(1, 2**players + 2):
        if budget < smallest:
            with pytest.raises(InputError, match=f"works is {smallest}$"):
                estimate_shapley(table(game), players, budget, 0, method)
            continue
        estimate = estimate_shapley(table(game), players, budget, budget, method)
        assert estimate.values.sum() == pytest.approx(game[-1] - game[0], abs=1e-12)
        assert estimate.evaluations <= len(estimate.coalitions) <= budget
        assert np.isfinite(estimate.stderr).all()
        assert estimate.method == ("exact" if budget >= 2**players else method)
    assert estimate.values == pytest.approx(shapley(game))
    assert not estimate.stderr.any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("players", [12, 65, 200])
def test_no_coalition_is_evaluated_twice_and_the_rows_alone_give_the_estimate(method, players):
    worth, asked = airport(players)[0], []

    def counted(members):
        asked.extend(row.tobytes() for row in members)
        return worth(members)

    estimate = estimate_shapley(counted, players, 1024, 3, method)
    assert len(asked) == len(set(asked)) == estimate.evaluations <= 1024
    assert {0, players} <= set(estimate.coalitions.sum(1))
    stored = np.asfortranarray(estimate.coalitions)
    again = from_sample(method, stored, worth(stored))
    assert again.values == pytest.approx(estimate.values, abs=1e-12)
    assert again.stderr == pytest.approx(estimate.stderr, abs=1e-12)
    assert (estimate_shapley(worth, players, 1024, 3, method).values == estimate.values).all()
    assert (estimate_shapley(worth, players, 1024, 4, method).values != estimate.values).any()


@pytest.mark.parametrize("method", ["regression", "permutation"])
@pytest.mark.parametrize("players", [9, 12, 70])
def test_pairing_solves_games_of_second_order_exactly(method, players):
    rng = np.random.default_rng(0)
    alone, together = rng.normal(size=players), np.triu(rng.normal(size=(players, players)), 1)

    def worth(members):
        return 5 + members @ alone + (members @ together * members).sum(1)

    estimate = estimate_shapley(worth, players, least(method, players), 0, method)
    assert estimate.values == pytest.approx(alone + (together + together.T).sum(1) / 2, abs=1e-7)
    assert estimate.stderr.max() < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("budget", [None, 100, 256, 480])
def test_intervals_cover_in_real_round_games(round_games, method, budget):
    budget = budget or least(method, 9)
    covered = [
        coverage(
            [estimate_shapley(table(game), 9, budget, seed, method) for seed in range(15)],
            shapley(game),
        )
        for game in round_games
    ]
    assert np.mean(covered) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("players", "budget"), [(7, None), (7, 100), (20, None), (20, 512), (50, 1024), (200, 1024)]
)
def test_intervals_cover_the_airport_game(method, players, budget):
    worth, truth = airport(players)
    budget = budget or least(method, players)
    seeds = range(800 // players)
    estimates = [estimate_shapley(worth, players, budget, seed, method) for seed in seeds]
    assert coverage(estimates, truth) >= 0.9


@pytest.mark.parametrize("method", METHODS)
def test_standard_errors_are_near_the_real_error(method):
    worth, truth = airport(15)
    estimates = [estimate_shapley(worth, 15, 1024, seed, method) for seed in range(20)]
    real = np.mean([(estimate.values - truth) ** 2 for estimate in estimates])
    assert 0.7 < np.mean([estimate.stderr**2 for estimate in estimates]) / real < 2.5


def test_regression_has_under_a_third_of_plain_permutation_samplings_error(round_games):
    rng, ours, plain = np.random.default_rng(0), 0.0, 0.0
    for game in round_games:
        for seed in range(10):
            values = np.zeros(9)
            for _ in range(16):
                order = rng.permutation(9)
                values[order] += np.diff(game[np.cumsum(1 << order)], prepend=game[0]) / 16
            plain += np.square(values - shapley(game)).sum()
            estimate = estimate_shapley(table(game), 9, 2 + 16 * 8, seed)
            ours += np.square(estimate.values - shapley(game)).sum()
    assert ours < plain / 3


def test_gtg_truncates_yet_still_charges_a_harmful_client():
    effects = np.array([0.1, -0.1, *[0.0] * 10])
    estimates = [estimate_shapley(lambda c: c @ effects, 12, 600, s, "gtg") for s in range(30)]
    walks = np.count_nonzero(estimates[0].coalitions.sum(1) == 1)
    assert walks > 600 / 11
    assert np.mean([e.values for e in estimates], axis=0) == pytest.approx(effects, abs=0.004)
    assert coverage(estimates, effects) >= 0.9


@pytest.mark.parametrize("method", METHODS)
def test_a_sample_drawn_for_accuracy_also_estimates_another_measure(method):
    other, truth = airport(12)
    samples = [
        estimate_shapley(lambda c: np.minimum(c.sum(1), 3), 12, 600, seed, method).coalitions
        for seed in range(40)
    ]
    estimates = [from_sample(method, rows, other(rows)) for rows in samples]
    assert coverage(estimates, truth) >= 0.9
    errors = np.array([estimate.values - truth for estimate in estimates])
    assert (np.abs(errors.mean(0)) <= 4 * errors.std(0) / np.sqrt(len(errors)) + 1e-3).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_game_without_gain_or_variation_pays_nothing(method):
    estimate = estimate_shapley(lambda c: np.full(len(c), 0.5), 12, 100, 0, method)
    assert not estimate.values.any()
    assert not estimate.stderr.any()


@pytest.mark.parametrize("method", METHODS)
def test_coalitions_that_are_not_finite_end_the_run_as_diverged(method):
    def unstable(state, updates, members):
        result = fed_avg(state, updates, members)
        result.models[members.sum(1) == 1] = float("nan")
        return result

    (run,) = engine(rules=lambda _: unstable).run([spec(valuation=ValuationSettings(method, 64))])
    assert run.diverged
    assert not run.games


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "regresion"}, "did you mean 'regression'"),
        ({"players": 201}, "from 1 to 200"),
        ({"players": 0}, "from 1 to 200"),
        ({"budget": 100.5}, "whole number"),
        ({"budget": 2**17}, "65,536"),
        ({"seed": -1}, "seed"),
        ({"worth": lambda c: np.zeros((len(c), 2))}, "a number for each"),
        ({"worth": lambda c: np.full(len(c), np.nan)}, "finite"),
    ],
)
def test_bad_input_is_refused(change, message):
    good = {"worth": lambda c: c.sum(1), "players": 12, "budget": 100, "seed": 0}
    with pytest.raises(InputError, match=message):
        estimate_shapley(**good | change)
