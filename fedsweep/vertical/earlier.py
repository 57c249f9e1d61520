"""Reading the evidence in vertical statements of formats 1 and 2."""

from collections.abc import Callable
from typing import Any

import polars as pl

from fedsweep.games.concepts import Rule
from fedsweep.metrics import METRICS
from fedsweep.statements.evidence import Evidence


def earlier_evidence(
    stated: dict[str, Any], read: Callable[[str], pl.DataFrame], rule: Rule | None, notes: list[str]
) -> Evidence:
    """Return an earlier statement's evidence. ``read`` gives one of its tables by name."""
    parties = stated["parties"].values()
    facts = stated | {
        "method": "vertical",
        "lower_is_better": METRICS[stated["metric"]].lower_is_better,
        "retrain": any(party["retrained_shapley"] is not None for party in parties),
    }
    return Evidence.read(facts, read("utilities").with_columns(method=pl.lit("claims")), None)
