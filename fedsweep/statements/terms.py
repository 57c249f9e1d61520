"""Every payout method takes the same terms: a budget, a base fee, a currency and a period."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator

from fedsweep.errors import InputError, checked_name
from fedsweep.games.money import as_budget
from fedsweep.yamlfile import Section, option, validated


def _parse_fee(given: Any) -> Decimal | None:
    """Return a base fee as an exact sum of money, or None if it is absent or zero."""
    return None if given in (None, 0, "0") else as_budget(given, "base fee")


def _parse_currency(given: str) -> str:
    """Return a currency code in capitals, and refuse anything but three letters."""
    if not re.fullmatch("[A-Za-z]{3}", given):
        raise InputError(f"must be a code of three letters, such as EUR, not {given!r:.40}")
    return given.upper()


class Terms(Section):
    """The budget, base fee, currency and period of a payout, each of which is optional."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    budget: Annotated[Decimal, BeforeValidator(as_budget)] | None = option(
        None, "X", "Money to divide, to the cent."
    )
    base_fee: Annotated[Decimal | None, BeforeValidator(_parse_fee)] = option(
        None, "X", "What each party gets for taking part, out of the budget."
    )
    currency: Annotated[str, AfterValidator(_parse_currency)] | None = option(
        None, "CODE", "Such as EUR, for the statement."
    )
    period: Annotated[str, AfterValidator(checked_name)] | None = option(
        None, "TEXT", "What the payment is for, such as 2026 Q4."
    )

    @model_validator(mode="after")
    def _check_budget_is_given(self) -> Self:
        """Refuse a base fee or a currency that comes without a budget."""
        if self.budget is None and (self.base_fee or self.currency):
            raise InputError("a base fee or a currency needs a budget")
        return self

    @classmethod
    def stated(cls, statement: Mapping[str, Any]) -> "Terms":
        """Read and validate the budget, base fee, currency and period of a saved payout.

        ``statement`` is the content of its statement.json.
        """
        terms = {}
        for key in Terms.model_fields:
            value = statement.get(key)
            terms[key] = f"{value:.2f}" if isinstance(value, int | float) else value
        return validated(Terms, terms, "its terms")

    def left_to_divide(self, parties: int) -> Decimal | None:
        """Return the budget less a base fee for each party, or None if there is no budget.

        Fees that come to more than the budget are refused.
        """
        fees = parties * (self.base_fee or 0)
        if self.budget is not None and fees > self.budget:
            raise InputError(
                f"{parties} base fees of {self.base_fee:,} come to {fees:,}, which is more than "
                f"the budget of {self.budget:,}"
            )
        if not self.budget:
            return self.budget
        return self.budget - fees
