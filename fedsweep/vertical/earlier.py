"""Reads the evidence in vertical statements of the earlier formats 1 and 2."""

from collections.abc import Callable
from typing import Any

import polars as pl

from fedsweep.games.concepts import Rule
from fedsweep.metrics import METRICS
from fedsweep.statements.evidence import Evidence


def earlier_evidence(
    stated: dict[str, Any], read: Callable[[str], pl.DataFrame], rule: Rule | None, notes: list[str]
) -> Evidence:
    """Return the evidence of a vertical statement that was saved in format 1 or 2.

    ``stated`` is the content of its statement.json, and ``read`` gives one of its tables by name.
    ``rule`` and ``notes`` are used only by the readers of other kinds of statement.

    A statement is the saved report of who is paid what, and its evidence is the scores and other
    facts from which the payments are computed.
    """
    parties = stated["parties"].values()
    facts = stated | {
        "method": "vertical",
        "lower_is_better": METRICS[stated["metric"]].lower_is_better,
        "retrain": any(party["retrained_shapley"] is not None for party in parties),
    }
    return Evidence.read(facts, read("utilities").with_columns(method=pl.lit("claims")), None)
