import doctest
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import fedsweep
from fedsweep.games.money import apportion


def test_the_papers_budget_to_the_cent():
    division = fedsweep.divide(147, [106, 52, 99], budget=10_000)
    assert [str(amount) for amount in division.amounts] == ["4353.74", "1768.71", "3877.55"]
    assert division.retained == 0 and division.surplus == 0 and not division.notes


def test_the_surplus_keeps_its_part_of_the_budget():
    division = fedsweep.divide(30, [10, 10, -4], budget="100")
    assert division.awards.tolist() == [10, 10, 0] and division.surplus == 10
    assert division.retained == Decimal("33.33") and sum(division.amounts) == Decimal("66.67")
    assert len(division.notes) == 2


def test_rounding_is_no_surplus():
    assert fedsweep.divide(0.8, [0.1, 0.7]).surplus == 0


@pytest.mark.parametrize("estate", [0, -2])
def test_without_an_estate_nobody_is_paid_and_it_says_why(estate):
    division = fedsweep.divide(estate, [1, 2], budget=50)
    assert division.amounts == [0, 0] and division.retained == 50 and division.surplus == 0
    assert "not positive" in division.notes[0]


def test_only_sampled_awards_have_standard_errors():
    assert fedsweep.divide(9, [1] * 20 + [0] * 5, "shapley").stderr is None
    assert (fedsweep.divide(9, range(1, 22), "shapley").stderr > 0).all()


def test_an_unknown_rule_suggests_the_nearest():
    with pytest.raises(fedsweep.InputError, match="did you mean 'talmud'"):
        fedsweep.divide(1, [1], "talmut")


def test_the_examples_in_the_manual():
    page = Path(__file__).parents[2] / "docs" / "reference" / "vertical.md"
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed


def test_cents_go_to_the_largest_exact_remainders():
    rng = np.random.default_rng(0)
    for case in range(200):
        weights = [
            rng.integers(0, 4, 9),
            10 ** rng.uniform(-300, 90, 9),
            1 + rng.integers(0, 3, 9) * 2.0**-52,
        ]
        weights, cents = np.append(weights[case % 3], 1), int(10 ** rng.uniform(0, 15))
        quotas = [
            Fraction(w) * cents / sum(map(Fraction, weights.tolist())) for w in weights.tolist()
        ]
        ranked = sorted(range(10), key=lambda i: -(quotas[i] % 1))
        lucky = ranked[: cents - sum(map(int, quotas))]
        paid = apportion(Decimal(cents) / 100, weights)
        assert [amount * 100 for amount in paid] == [
            int(q) + (i in lucky) for i, q in enumerate(quotas)
        ]
