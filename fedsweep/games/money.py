"""This module turns shares into amounts of money that sum to a budget to the cent."""

import re
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

import numpy as np

from fedsweep.errors import InputError

MAX_BUDGET = 10**13
"""Below this, an amount with its cents survives being read as a JSON number."""


def as_budget(budget: str | float | Decimal, what: str = "budget") -> Decimal:
    """Validate an amount of money, and return it as a Decimal with two decimals.

    Raises InputError unless it is positive, at most ``MAX_BUDGET`` and a whole number of cents.
    Text such as 10.000, which could mean ten thousand, is refused too. ``what`` names the amount in
    the message.
    """
    if not isinstance(budget, Decimal) and re.fullmatch(r"[1-9]\d?\d?\.\d\d0", str(budget).strip()):
        raise InputError(
            f"the {what} {budget} could have thousands or decimals; write "
            f"{str(budget).replace('.', '')} or {str(budget).strip()[:-1]}"
        )
    try:
        amount = Decimal(str(budget))
    except InvalidOperation:
        raise InputError(
            f"the {what} {budget!r} is not a number; write it like 10000 or 2500.50"
        ) from None
    if not amount.is_finite() or not 0 < amount <= MAX_BUDGET:
        raise InputError(f"the {what} must be above 0 and at most {MAX_BUDGET:,}, not {budget}")
    cents = amount.quantize(Decimal("0.01"))
    if cents != amount:
        raise InputError(f"the {what} {budget} has a fraction of a cent; use at most two decimals")
    return cents


def budget_moved(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the fraction of a budget that changes hands if shares ``a`` are replaced by ``b``.

    This is half the L1 distance along the last axis: shares (..., players) give a result (...).
    """
    return np.abs(a - b).sum(axis=-1) / 2


def budget_moved_or_retained(a: np.ndarray, b: np.ndarray) -> float:
    """Return the fraction of a budget that changes hands, where shares may sum to less than 1.

    What nobody is paid counts as the share of one more player, who holds the budget.
    """
    return float(budget_moved(np.r_[a, 1 - a.sum()], np.r_[b, 1 - b.sum()]))


def apportion(budget: Decimal, weights: Iterable[float]) -> list[Decimal]:
    """Split a budget in proportion to the weights, and return amounts that sum to it exactly.

    The weights must be non-negative, and not all zero. Everyone gets their quota rounded down to a
    cent. The cents that are left go to the largest remainders, and on a tie to the earliest.
    """
    whole_weights = _as_exact_integers(weights)
    total = whole_weights.sum()
    cents = int(budget * 100)
    scaled = whole_weights * cents
    paid = scaled // total
    remainders = (scaled - paid * total).tolist()

    # Rounding to floats keeps their order, so only those that tie at the cut are compared in full.
    rough = np.array([remainder / total for remainder in remainders])
    cents_left = cents - paid.sum()
    if cents_left:
        cut = np.partition(rough, -cents_left)[-cents_left]
        tied = sorted(np.flatnonzero(rough == cut).tolist(), key=lambda i: -remainders[i])
        paid[rough > cut] += 1
        paid[tied[: cents_left - np.count_nonzero(rough > cut)]] += 1
    amounts = {amount: Decimal(amount).scaleb(-2) for amount in set(paid)}
    return [amounts[amount] for amount in paid]


def _as_exact_integers(weights: Iterable[float]) -> np.ndarray:
    """Return an array of Python integers that are exactly proportional to the weights."""
    # A float is a whole number times a power of two, so nothing is rounded.
    fractions, exponents = np.frexp(np.fromiter(weights, float))
    shifts = np.maximum(exponents - exponents[fractions > 0].min(), 0).astype(object)
    return np.ldexp(fractions, 53).astype(np.int64).astype(object) << shifts
