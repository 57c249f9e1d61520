"""The terms of a payout, which every method shares."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator

from fedsweep.errors import InputError, as_name
from fedsweep.games.money import as_budget
from fedsweep.yamlfile import Section, option, validated


def _fee(given: Any) -> Decimal | None:
    return None if given in (None, 0, "0") else as_budget(given, "base fee")


def _currency(given: str) -> str:
    if not re.fullmatch("[A-Za-z]{3}", given):
        raise InputError(f"must be a code of three letters, such as EUR, not {given!r:.40}")
    return given.upper()


class Terms(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    budget: Annotated[Decimal, BeforeValidator(as_budget)] | None = option(
        None, "X", "Money to divide, to the cent."
    )
    base_fee: Annotated[Decimal | None, BeforeValidator(_fee)] = option(
        None, "X", "What each party gets for taking part, out of the budget."
    )
    currency: Annotated[str, AfterValidator(_currency)] | None = option(
        None, "CODE", "Such as EUR, for the statement."
    )
    period: Annotated[str, AfterValidator(as_name)] | None = option(
        None, "TEXT", "What the payment is for, such as 2026 Q4."
    )

    @model_validator(mode="after")
    def _with_budget(self) -> Self:
        if self.budget is None and (self.base_fee or self.currency):
            raise InputError("a base fee or a currency needs a budget")
        return self

    @classmethod
    def stated(cls, statement: Mapping[str, Any]) -> "Terms":
        given = {key: statement.get(key) for key in Terms.model_fields}
        return validated(
            Terms,
            {k: f"{v:.2f}" if isinstance(v, int | float) else v for k, v in given.items()},
            "its terms",
        )

    def left_to_divide(self, parties: int) -> Decimal | None:
        """The budget less the parties' base fees."""
        fees = parties * (self.base_fee or 0)
        if self.budget is not None and fees > self.budget:
            raise InputError(
                f"{parties} base fees of {self.base_fee:,} come to {fees:,}, which is more than "
                f"the budget of {self.budget:,}"
            )
        return self.budget and self.budget - fees
