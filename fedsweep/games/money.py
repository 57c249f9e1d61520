"""Turning shares into amounts that sum to a budget to the cent."""

from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from fractions import Fraction

from fedsweep.errors import InputError

MAX_BUDGET = 10**13
"""Below this, an amount with its cents survives being read as a JSON number."""


def as_budget(budget: str | float | Decimal) -> Decimal:
    """Check a budget: a positive amount with at most two decimals."""
    try:
        amount = Decimal(str(budget))
    except InvalidOperation:
        raise InputError(
            f"the budget {budget!r} is not a number; write it like 10000 or 2500.50"
        ) from None
    if not amount.is_finite() or not 0 < amount <= MAX_BUDGET:
        raise InputError(f"the budget must be above 0 and at most {MAX_BUDGET:,}, not {budget}")
    cents = amount.quantize(Decimal("0.01"))
    if cents != amount:
        raise InputError(f"the budget {budget} has a fraction of a cent; use at most two decimals")
    return cents


def apportion(budget: Decimal, weights: Iterable[float]) -> list[Decimal]:
    """Split a budget in proportion to non-negative weights, not all zero.

    Everyone gets their quota rounded down; the cents left go to the largest remainders, and on a
    tie to the earliest.
    """
    exact = [Fraction(float(weight)) for weight in weights]
    total, cents = sum(exact), int(budget * 100)
    quotas = [weight * cents / total for weight in exact]
    paid = [int(quota) for quota in quotas]
    by_remainder = sorted(range(len(paid)), key=lambda i: paid[i] - quotas[i])
    for i in by_remainder[: cents - sum(paid)]:
        paid[i] += 1
    return [Decimal(amount).scaleb(-2) for amount in paid]
