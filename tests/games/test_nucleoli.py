import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from fedsweep import InputError, games
from fedsweep.games.coalitions import all_coalitions

REFERENCE = Path(__file__).parents[3] / "shared" / "reference" / "games.json"
INSURANCE = [0, 46125, 17437.5, 69187.5, 5812.5, 53812.5, 30750, 90000]


def random_games(count):
    """Few distinct values make the degenerate programs that naive solvers get wrong."""
    rng = np.random.default_rng(0)
    for case in range(count):
        size = 2 ** rng.integers(2, 6)
        game = rng.integers(0, 4, size).astype(float) if case % 2 else rng.normal(size=size)
        game[0] = 0
        yield game


def meets_kohlberg(game, payoffs, held=()):
    """Kohlberg (1971): at each level, the coalitions with at least that excess are balanced.

    The players ``held`` at their own value may join with a weight of zero or more.
    """
    members = all_coalitions(len(payoffs))[1:-1].astype(float)
    excess = game[1:-1] - members @ payoffs
    for level in np.unique(excess.round(8)):
        top = members[excess > level - 1e-7]
        columns = np.vstack([top, np.eye(len(payoffs))[list(held)], -np.ones(len(payoffs))]).T
        bounds = [(1, None)] * len(top) + [(0, None)] * (len(held) + 1)
        zeros = np.zeros(len(payoffs))
        if not linprog(np.zeros(len(bounds)), A_eq=columns, b_eq=zeros, bounds=bounds).success:
            return False
    return True


@pytest.mark.parametrize(
    ("solver", "values", "expected"),
    [
        # Guajardo and Jörnsten (2015), "Common mistakes in computing the nucleolus".
        (games.nucleolus, INSURANCE, [52687.5, 24468.75, 12843.75]),
        (
            games.nucleolus,
            [0, -375144, -245280, -568232, -211239, -551055, -452411, -772500],
            [-331695.25, -233051.25, -207753.5],
        ),
        # Peleg and Sudhölter (2007), Example 5.5.12.
        (games.prenucleolus, [0, 0, 0, 10, 0, 0, 0, 2], [3, 3, -4]),
        # The R package CoopGame 0.2.2, test 67.1.
        (games.nucleolus, [0, 2, 6, 15, 5, 1, 18, 14], [2, 7, 5]),
    ],
)
def test_textbook_games(solver, values, expected):
    assert_allclose(solver(values), expected)


@pytest.mark.skipif(not REFERENCE.exists(), reason="the reference games are not beside the project")
def test_every_reference_game():
    solvers = {
        "nucleolus": games.nucleolus,
        "prenucleolus": games.prenucleolus,
        "least_core": lambda game: games.least_core(game).payoffs,
        "least_core_epsilon": lambda game: [games.least_core(game).epsilon],
    }
    checked = 0
    for case in json.loads(REFERENCE.read_text()):
        found = {}
        if case["kind"] == "bankruptcy":
            problem = case["estate"], case["claims"]
            game = games.bankruptcy_game(*problem)
            found = {"talmud": games.talmud(*problem), "shapley": games.random_arrival(*problem)}
        else:
            game = case["values"]
        found |= {name: solvers[name](game) for name in solvers.keys() & case["expected"]}
        for name in found.keys() & case["expected"]:
            assert_allclose(
                found[name], case["expected"][name], atol=case["tolerance"], err_msg=case["name"]
            )
            checked += 1
        if case.get("no_imputation"):
            with pytest.raises(InputError, match="no nucleolus"):
                games.nucleolus(game)
    assert checked >= 30


def test_the_prenucleolus_meets_kohlbergs_criterion():
    for game in random_games(30):
        payoffs = games.prenucleolus(game)
        assert payoffs.sum() == pytest.approx(game[-1])
        assert meets_kohlberg(game, payoffs)
    assert not meets_kohlberg(np.array(INSURANCE), games.shapley(INSURANCE))


def test_the_nucleolus_meets_kohlbergs_criterion():
    differs = 0
    for case, game in enumerate(random_games(30)):
        alone = game[1 << np.arange(len(game).bit_length() - 1)]
        game[-1] = alone.sum() + case % 3
        payoffs = games.nucleolus(game)
        assert payoffs.sum() == pytest.approx(game[-1]) and (payoffs >= alone - 1e-12).all()
        assert meets_kohlberg(game, payoffs, np.flatnonzero(payoffs < alone + 1e-9))
        differs += not np.allclose(payoffs, games.prenucleolus(game))
    assert differs >= 5


def test_the_least_core_agrees_with_one_program_over_all_coalitions():
    game = np.append(0, np.random.default_rng(1).random(2**9 - 1))
    members = all_coalitions(9)[1:-1]
    whole = linprog(
        [0] * 9 + [1],
        A_ub=-np.column_stack([members, np.ones(len(members))]),
        b_ub=-game[1:-1],
        A_eq=[[1] * 9 + [0]],
        b_eq=[game[-1]],
        bounds=(None, None),
    )
    assert games.least_core(game).epsilon == pytest.approx(whole.fun)
    assert games.least_core(INSURANCE).epsilon == pytest.approx(-6562.5)


@pytest.mark.parametrize("scale", [1e-300, 1e-12, 1, 1e15, 1e300])
def test_scale_and_baseline_do_not_matter(scale):
    game = (np.array(INSURANCE) + 1e7) * scale
    for solver in games.nucleolus, games.prenucleolus:
        assert_allclose(solver(game) / scale, [52687.5, 24468.75, 12843.75])
    assert games.least_core(game).epsilon / scale == pytest.approx(-6562.5)


def test_a_null_player_gets_nothing_and_the_input_is_untouched():
    game = np.tile(INSURANCE, 2)
    assert_allclose(games.prenucleolus(game), [52687.5, 24468.75, 12843.75, 0], atol=1e-8)
    assert game.tolist() == INSURANCE * 2


def test_games_with_nothing_to_gain():
    worth = [0.1, 0.2, 0.3, 0.7]
    assert_allclose(games.nucleolus(0.5 + all_coalitions(4) @ worth), worth)
    assert games.nucleolus(np.zeros(8)).tolist() == [0, 0, 0]
    assert games.prenucleolus([1, 3]).tolist() == [2]


def test_clear_errors():
    with pytest.raises(InputError, match="make 4 alone but only 3 together"):
        games.nucleolus([0, 2, 2, 3])
    with pytest.raises(InputError, match="limit is 20"):
        games.prenucleolus(np.zeros(2**21))
    with pytest.raises(InputError, match="at least 2 players"):
        games.least_core([0, 1])
