"""Says why a partner's rows earn nothing or little, and no more than the evidence supports."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedsweep.clients.ridge import Z
from fedsweep.games.shares import ROUNDING
from fedsweep.tables.notices import quoted

_LOW_WORTH = 0.5
"""Rows that earn less than this part of what the average row earns need an explanation."""


def reasons_for_low_shares(facts: Mapping[str, Any]) -> Iterator[str]:
    """Yield an explanation for each partner whose rows earn less than half the average.

    ``facts`` is the dict of measured results, with each partner's figures under "parties".
    """
    parties = facts["parties"]
    paid = sum(max(party["value"], 0) for party in parties.values())
    rows = sum(party["rows"] for party in parties.values())
    for name, party in parties.items():
        worth = max(party["value"], 0) / paid / (max(party["rows"], 1) / rows)
        unpaid = party["value"] <= ROUNDING
        if facts.get("privacy"):
            if unpaid:
                yield (
                    f"The summary of {name!r} does not add to the gain, so it earns no share. Its "
                    "outcomes may follow the common pattern only weakly, or the privacy noise may "
                    "hide what it adds; its interval shows how much that could be."
                )
        elif unpaid and (party["cases"] in (0, party["rows"]) or party.get("one_class")):
            yield f"All rows of {name!r} have one outcome, so they earn no share."
        elif worth < _LOW_WORTH:
            cause = _cause(party)
            if unpaid:
                verdict = f"The rows of {name!r} do not add to the gain, so they earn no share."
                yield f"{verdict} {cause}".strip()
            elif _is_explained(party):
                yield f"A row of {name!r} earns {worth:.0%} of what the average row does. {cause}"


def _follows_weakly(party: Mapping[str, Any]) -> bool:
    """Return whether a partner's outcomes follow the model less than the average, beyond chance."""
    return bool(party["slope"] + Z * party["slope_stderr"] < 1)


def _is_explained(party: Mapping[str, Any]) -> bool:
    """Return whether anything but chance is known to lower the worth of a partner's rows."""
    return "slope" in party and (_follows_weakly(party) or _holds_little_information(party))


def _holds_little_information(party: Mapping[str, Any]) -> bool:
    """Return whether a partner's rows hold far less information than the average, beyond chance."""
    chance = 1 - Z * math.sqrt(2 / party["rows"])  # This is how low a variance of so few may fall.
    return bool(party["information"] < min(_LOW_WORTH, chance))


def _cause(party: Mapping[str, Any]) -> str:
    """Return what the evidence says about why a partner's rows earn little, if it was stored."""
    if "slope" not in party:
        return ""
    if not _is_explained(party):
        return (
            "That is within chance for so few rows, and says nothing against the quality of its "
            "data."
        )
    if _holds_little_information(party):
        cause = (
            "Its rows are much alike in the outcome or in what predicts it, so each holds "
            f"{party['information']:.0%} of the average row's information."
        )
    else:
        low, high = (party["slope"] + side * Z * party["slope_stderr"] for side in (-1, 1))
        cause = (
            f"Its outcomes follow the common pattern {party['slope']:.2f} times as strongly as the "
            f"average row's (95% interval {low:.2f} to {high:.2f})."
        )
    if party["unusual_columns"]:
        return (
            f"Its population differs from the others' in {quoted(party['unusual_columns'], 3)}, "
            f"and the shares reward what holds for all partners. {cause} That need not be a fault "
            "in its data."
        )
    if _holds_little_information(party):
        return cause
    return f"{cause} Noisy labels can cause that, and so can a different population."
