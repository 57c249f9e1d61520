import json
from decimal import Decimal

import numpy as np
import pytest

from fedsweep import InputError
from fedsweep.games import banzhaf, shapley
from fedsweep.games.money import apportion, as_budget
from fedsweep.games.semivalues import solve
from tests.support import shapley_by_orders


@pytest.mark.parametrize("players", range(1, 7))
def test_shapley_is_the_mean_over_orders(players):
    game = np.random.default_rng(players).normal(size=2**players)
    np.testing.assert_allclose(shapley(game), shapley_by_orders(game), atol=1e-12)


def test_banzhaf_and_leave_one_out_by_hand():
    game = np.array([0, 0, 0, 1, 0, 2, 1, 3.0])  # Gambarelli 2011, in the CoopGame manual.
    assert banzhaf(game).tolist() == [1.25, 0.75, 1.25]
    assert solve(game, "leave-one-out").tolist() == [2, 1, 2]


def test_published_games(shared):
    checked = 0
    for game in json.loads((shared / "reference" / "games.json").read_text()):
        for name, solver in (("shapley", shapley), ("banzhaf", banzhaf)):
            if "values" in game and name in game["expected"]:
                wanted = pytest.approx(game["expected"][name], abs=game["tolerance"])
                assert solver(game["values"]) == wanted, game["name"]
                checked += 1
    assert checked >= 8


@pytest.mark.parametrize("values", [[], [1], [0, 1, 2], [0, np.nan], [[0, 1], [1, 2]], ["a", "b"]])
def test_not_a_game(values):
    with pytest.raises(InputError):
        shapley(values)


def test_amounts_sum_to_the_cent_and_stay_within_one_of_their_quota():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shares, budget = rng.dirichlet([0.2] * 7), Decimal(int(rng.integers(1, 10**11))) / 100
        amounts = apportion(budget, shares)
        assert sum(amounts) == budget
        assert np.abs(np.array(amounts, float) - shares * float(budget)).max() < 0.0101
    assert apportion(Decimal(100), [1, 1, 1, 0]) == [
        Decimal(a) for a in ["33.34", "33.33", "33.33", "0"]
    ]


@pytest.mark.parametrize("budget", ["-5", "0", "nan", "inf", "1.005", "10,000", "1e20"])
def test_not_a_budget(budget):
    with pytest.raises(InputError, match="budget"):
        as_budget(budget)
