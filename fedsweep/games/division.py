"""This module solves one bankruptcy problem, from estate and claims to awards, shares and money."""

import pkgutil
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedsweep.errors import unknown_name_error
from fedsweep.games.bankruptcy import RULES, arrival_is_sampled, as_problem, sampled_arrival
from fedsweep.games.money import apportion, as_budget

_ALIASES = {
    "nucleolus": "talmud",
    "shapley": "random-arrival",
    "cea": "constrained-equal-awards",
    "cel": "constrained-equal-losses",
}


@dataclass(frozen=True)
class Division:
    """The result of dividing an estate among claims, and optionally a budget of money with it."""

    rule: str
    estate: float
    claims: np.ndarray
    """The claims as given, including negative ones."""
    awards: np.ndarray
    shares: np.ndarray
    """Award / estate. They sum to less than 1 where there is a surplus."""
    surplus: float
    """The part of the estate that nobody claims."""
    stderr: np.ndarray | None
    """Standard errors of the awards, where they were sampled."""
    budget: Decimal | None
    amounts: list[Decimal] | None
    retained: Decimal | None
    """The part of the budget that is not paid out. With the amounts it sums to the budget."""
    notes: list[str]

    def _repr_html_(self) -> str:
        """Return an HTML table of each claimant's claim, award and share, for a notebook."""
        return str(pkgutil.resolve_name("fedsweep.pages.notebook:division")(self.as_json()))

    def as_json(self) -> dict[str, Any]:
        """Return this division of a sum among claimants as a dict that JSON can hold.

        ``rule`` names the bankruptcy rule, ``estate`` is the sum, and ``surplus`` is its unclaimed
        part. ``claims``, ``awards``, ``shares`` (award / estate) and ``stderr`` (None unless the
        awards were sampled) have an item for each claimant. ``budget`` is the money to pay out,
        ``amounts`` has each claimant's part of it, and ``retained`` is the rest; all three are None
        without a budget. ``notes`` lists sentences for the user.
        """
        return {
            "rule": self.rule,
            "estate": self.estate,
            "claims": self.claims.tolist(),
            "awards": self.awards.tolist(),
            "shares": self.shares.tolist(),
            "surplus": self.surplus,
            "stderr": None if self.stderr is None else self.stderr.tolist(),
            "budget": None if self.budget is None else float(self.budget),
            "amounts": None if self.amounts is None else [float(a) for a in self.amounts],
            "retained": None if self.retained is None else float(self.retained),
            "notes": self.notes,
        }


def rule_name(given: str) -> str:
    """Return the standard name of a rule for dividing a sum among claims that exceed it.

    Case is ignored, and spaces and underscores count as hyphens. Aliases are accepted, so
    "nucleolus" gives "talmud", and "CEA" gives "constrained-equal-awards". Raises InputError for an
    unknown rule.
    """
    name = given.strip().lower().replace("_", "-").replace(" ", "-")
    name = _ALIASES.get(name, name)
    if name not in RULES:
        raise unknown_name_error("rule", given, [*RULES, *_ALIASES])
    return name


def divide(
    estate: float,
    claims: ArrayLike,
    rule: str = "talmud",
    budget: str | float | Decimal | None = None,
    seed: int = 0,
) -> Division:
    """Divide an estate among claims by a bankruptcy rule, and return the awards and shares.

    ``estate`` is the sum to divide. ``rule`` is "talmud", "proportional", "adjusted-proportional",
    "constrained-equal-awards", "constrained-equal-losses" or "random-arrival". If a ``budget`` of
    money is given, each claimant also gets their share, award / estate, of it, to the cent.
    ``seed`` matters only to random arrival with more than 20 positive claims.

    >>> divide(200, [100, 200, 300]).awards
    array([50., 75., 75.])
    """
    rule = rule_name(rule)
    money = None if budget is None else as_budget(budget)
    payable, _ = as_problem(estate, claims)
    estate = float(estate)
    claims = np.asarray(claims, dtype=float)

    notes = []
    stderr = None
    if rule == "random-arrival" and arrival_is_sampled(estate, claims):
        awards, stderr = sampled_arrival(estate, claims, seed=seed)
        notes.append("With more than 20 claims, random arrival is estimated from sampled queues.")
    else:
        awards = RULES[rule](estate, claims)
    # Claims of 0.1 and 0.7 use up an estate of 0.8, whatever their floating-point sum says.
    surplus = estate - payable if estate > payable * (1 + 1e-14) else 0.0
    notes += _notes_on_unusual_input(estate, claims, surplus)

    shares = awards / estate if estate > 0 else np.zeros(len(awards))
    amounts, retained = None, None
    if money is not None:
        # Without a positive estate all awards are zero, and the whole budget is retained.
        retained_weight = surplus if estate > 0 else 1
        *amounts, retained = apportion(money, np.append(awards, retained_weight))
    return Division(
        rule, estate, claims, awards, shares, surplus, stderr, money, amounts, retained, notes
    )


def _notes_on_unusual_input(estate: float, claims: np.ndarray, surplus: float) -> list[str]:
    """Return sentences that tell the user how unusual input to a bankruptcy rule was treated.

    They cover negative claims, an ``estate`` (the sum to divide) that is not positive, and a
    ``surplus``, which is what remains once every claim is paid in full. The list is empty if none
    applies.
    """
    notes = []
    if (claims < 0).any():
        notes.append("A negative claim counts as zero.")
    if estate <= 0:
        notes.append(
            "The estate is not positive, so there is nothing to divide and nobody is paid."
        )
    elif surplus:
        notes.append("The claims add up to less than the estate, so each is paid in full.")
    return notes
