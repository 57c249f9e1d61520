from itertools import combinations, permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsweep import InputError, games
from fedsweep.games.bankruptcy import RULES, sampled_arrival

every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def problems(count=60, most=7):
    """Small whole claims, which tie and hit zero, and real ones over many scales."""
    rng = np.random.default_rng(0)
    for case in range(count):
        size = rng.integers(1, most + 1)
        claims = rng.random(size) if case % 2 else rng.integers(0, 5, size).astype(float)
        claims *= 10.0 ** rng.integers(-12, 12)
        yield rng.random() * claims.sum(), claims


@pytest.mark.parametrize(
    ("estate", "claims", "expected"),
    [
        # Ketubot 93a, in Aumann and Maschler (1985).
        (100, [100, 200, 300], [100 / 3] * 3),
        (200, [100, 200, 300], [50, 75, 75]),
        (300, [100, 200, 300], [50, 100, 150]),
        # Malkevitch, "The Talmudic Algorithm", Example 1.
        (120, [70, 90], [50, 70]),
        # Claims above the estate count as the estate.
        (50, [100, 200], [25, 25]),
    ],
)
def test_talmud_gives_the_textbook_awards(estate, claims, expected):
    assert_allclose(games.talmud(estate, claims), expected)


@pytest.mark.parametrize(
    ("estate", "claims", "nucleolus", "shapley"),
    [
        (147, [106, 52, 99], [64, 26, 57], [59.17, 32.17, 55.67]),
        (144, [106, 52, 99, 0], [62.5, 26, 55.5, 0], [58.17, 31.17, 54.67, 0]),
        (147, [106, 52, 99, 99], [40.33, 26, 40.33, 40.33], [42.42, 24.42, 40.08, 40.08]),
    ],
)
def test_table_1_of_the_paper(estate, claims, nucleolus, shapley):
    """Using the Nucleolus for Incentive Allocation in Vertical Federated Learning."""
    game = games.bankruptcy_game(estate, claims)
    assert_allclose(games.talmud(estate, claims), nucleolus, atol=0.005)
    assert_allclose(games.nucleolus(game), nucleolus, atol=0.005)
    assert_allclose(games.random_arrival(estate, claims), shapley, atol=0.005)
    assert_allclose(games.shapley(game), shapley, atol=0.005)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (games.proportional, [400 / 6, 800 / 6, 200]),
        (games.constrained_equal_awards, [100, 150, 150]),
        (games.constrained_equal_losses, [100 / 3, 400 / 3, 700 / 3]),
        # Conceded (0, 0, 100); the other 300 in proportion to (100, 200, 200).
        (games.adjusted_proportional, [60, 120, 220]),
    ],
)
def test_the_other_rules_on_a_worked_example(rule, expected):
    assert_allclose(rule(400, [100, 200, 300]), expected)


@every_rule
def test_efficiency_symmetry_null_player_and_order(rule):
    for estate, claims in problems():
        slack = 1e-12 * claims.sum()
        awards = rule(estate, claims)
        assert awards.sum() == pytest.approx(estate, rel=1e-11, abs=0)
        assert (awards >= 0).all() and (awards <= claims + slack).all()
        order = np.argsort(claims)
        assert (np.diff(awards[order]) >= -slack).all()
        assert (np.diff((claims - awards)[order]) >= -slack).all()
        assert_allclose(rule(estate, claims[order]), awards[order], atol=slack)
        assert_allclose(rule(estate, [*claims, 0]), [*awards, 0], atol=slack)


@pytest.mark.parametrize(
    ("rule", "dual"),
    [
        (games.talmud, games.talmud),
        (games.proportional, games.proportional),
        (games.adjusted_proportional, games.adjusted_proportional),
        (games.random_arrival, games.random_arrival),
        (games.constrained_equal_awards, games.constrained_equal_losses),
    ],
)
def test_a_rule_divides_gains_as_its_dual_divides_losses(rule, dual):
    for estate, claims in problems():
        losses = dual(claims.sum() - estate, claims)
        assert_allclose(rule(estate, claims), claims - losses, atol=1e-12 * claims.sum())


def test_every_pair_splits_its_talmud_awards_like_the_contested_garment():
    for estate, claims in problems():
        awards = games.talmud(estate, claims)
        for i, j in combinations(range(len(claims)), 2):
            pot = awards[i] + awards[j]
            mine, yours = max(pot - claims[j], 0), max(pot - claims[i], 0)
            assert awards[i] == pytest.approx((pot + mine - yours) / 2, abs=1e-12 * claims.sum())


def test_talmud_is_the_nucleolus_that_the_linear_programs_find():
    for estate, claims in problems(40, most=12):
        found = games.nucleolus(games.bankruptcy_game(estate, claims))
        assert_allclose(found, games.talmud(estate, claims), atol=1e-10 * estate)


def test_random_arrival_is_the_mean_over_all_queues():
    for estate, claims in problems(20, most=5):
        queues = list(permutations(range(len(claims))))
        paid = np.zeros(len(claims))
        for queue in queues:
            left = estate
            for claimant in queue:
                paid[claimant] += min(left, claims[claimant])
                left -= min(left, claims[claimant])
        assert_allclose(games.random_arrival(estate, claims), paid / len(queues), rtol=1e-10)


def test_sampled_arrival_misses_the_exact_awards_by_about_its_standard_error():
    claims = np.random.default_rng(1).random(20)
    awards, stderr = sampled_arrival(3, claims)
    misses = (awards - games.random_arrival(3, claims)) / stderr
    assert 0.5 < misses.std() < 1.6


def test_random_arrival_beyond_20_claims_is_efficient_symmetric_and_seeded():
    claims = [*range(25), 7]
    awards = games.random_arrival(100, claims)
    assert awards.sum() == pytest.approx(100)
    assert awards[0] == 0 and awards[7] == awards[25]
    assert (awards == games.random_arrival(100, claims)).all()
    assert (awards != games.random_arrival(100, claims, seed=1)).any()


@every_rule
def test_problems_that_are_no_bankruptcy(rule):
    assert rule(10, [1, 2, 0.1]).tolist() == [1, 2, 0.1]
    assert rule(0, [1, 2]).tolist() == rule(-3, [1, 2]).tolist() == [0, 0]
    assert rule(5, [0, 0]).tolist() == [0, 0]
    assert rule(0, np.ones(30)).tolist() == [0] * 30
    assert_allclose(rule(4, [-3, 5, 5]), [0, 2, 2])


@every_rule
def test_an_estate_that_is_tiny_beside_the_claims_is_still_paid_out(rule):
    assert rule(1, [1e18, 1e18, 3]).sum() == pytest.approx(1)
    assert rule(5, [1e18, 1, 1]).sum() == pytest.approx(5)


def test_talmud_on_a_million_claims():
    claims = np.tile([100.0, 200, 300, 0], 250_000)
    assert_allclose(games.talmud(200 * 250_000, claims), np.tile([50, 75, 75, 0], 250_000))


@pytest.mark.parametrize(
    ("estate", "claims", "cause"),
    [
        (1, [], "at least one"),
        (1, [[1, 2]], "list"),
        (1, [1, np.nan], "claim 2"),
        (np.inf, [1], "estate"),
        (1, ["much"], "numbers"),
    ],
)
def test_bad_problems_are_refused(estate, claims, cause):
    with pytest.raises(InputError, match=cause):
        games.talmud(estate, claims)


def test_a_game_past_20_claims_is_refused():
    with pytest.raises(InputError, match="limit is 20"):
        games.bankruptcy_game(1, np.ones(21))
