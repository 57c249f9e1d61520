"""Turns the values of partners' rows into shares, and writes the words that explain them.

The evidence holds each partner's value, and none of the sums from which it was computed.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from fedsweep.clients.signal import LEAST_P_VALUE, LEVEL, has_signal
from fedsweep.errors import counted
from fedsweep.games.shares import ROUNDING, positive_shares
from fedsweep.partners.reasons import reasons_for_low_shares
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import (
    AMOUNT,
    CONFIDENCE_INTERVAL,
    SHARE,
    Explanation,
    StatementColumn,
    Valuation,
)

_COLUMNS = [
    StatementColumn("rows", "Rows", "{:,}"),
    StatementColumn("cases", "Cases", "{:,}"),
    StatementColumn(
        "missing", "Missing", "{:.0%}", "the part of the partner's cells that have no value"
    ),
    StatementColumn(
        "worth_per_row",
        "Row's worth",
        "{:.2f}×",
        "what one of its rows earns, against the average row",
    ),
    SHARE,
    AMOUNT,
    CONFIDENCE_INTERVAL,
    StatementColumn(
        "share_by_rows", "By count", "{:.1%}", "its share if every row earned the same"
    ),
    StatementColumn(
        "share_by_shapley",
        "By Shapley",
        "{:.1%}",
        "its share by the Shapley value of partners, which pays for being a partner, and so for "
        "splitting into two",
    ),
]
_PRIVATE_COLUMNS = {
    "rows": StatementColumn(
        "rows", "People", "{:,}", "the partner's number of people, with privacy noise"
    ),
    "cases": StatementColumn(
        "cases", "Cases", "{:,}", "how many of them are cases, with privacy noise"
    ),
    "worth_per_row": StatementColumn(
        "worth_per_row",
        "Person's worth",
        "{:.2f}×",
        "what one of its people earns, against the average person",
    ),
    "share_interval": CONFIDENCE_INTERVAL._replace(
        meaning="where the share would lie, with 95% confidence, on other rows like these and with "
        "other privacy noise. More people narrow it",
    ),
    "share_by_rows": StatementColumn(
        "share_by_rows", "By count", "{:.1%}", "its share if every person earned the same"
    ),
}
"""The columns that mean something else in a statement from private summaries, by key."""
_MODELS = {
    "two classes": "the first Newton step of a logistic regression, from each partner's base rate",
    "classes": "the first Newton step of a multinomial regression, from each partner's base rates",
    "amounts": "a ridge regression",
    "time": "the first Newton step of a Cox model with each partner as a stratum",
}
_ASSUMPTION = (
    "The rule assumes that every row is real, and was not picked by its outcome. A partner that "
    "invents rows can raise its share. So can one that holds back the rows that fit badly, or "
    "enters them as another partner, since a negative value counts as zero. No sums can show that."
)
_STEPS = (
    "tables/values.csv holds each partner's value: its rows' part of the gain. A share is that "
    "value, or zero if it is negative, over the sum of those.",
    "The values follow from the partners' sums, which this statement does not hold. Whoever has "
    "the summaries checks them with “fedsweep verify FOLDER SUMMARY…”, and whoever has the files "
    "by valuing them again.",
)


def solve(evidence: Evidence) -> Valuation:
    """Return the partners' shares, which are in proportion to the positive values of their rows.

    ``evidence`` holds the values that were measured. Nobody is paid unless the rows show a pattern
    beyond chance, and a model of them is expected to gain on new rows.
    """
    facts = evidence.facts
    values = _party_figures(facts, "value")
    rows = _party_figures(facts, "rows")
    withheld_because = _why_nobody_is_paid(facts)
    pays = not withheld_because
    shares = positive_shares(values)
    shares_by_count = rows / rows.sum()
    shares_by_shapley = positive_shares(_party_figures(facts, "shapley"))
    valuation = Valuation(
        values=shares,
        explanation=_explain(facts),
        intervals=_party_figures(facts, "share_interval", [np.nan, np.nan]),
        figures=_empty_retraining_figures(),
        party_figures={
            "worth_per_row": shares / shares_by_count if pays else None,
            "share_by_rows": shares_by_count,
            "share_by_shapley": shares_by_shapley if pays else None,
            "luck": np.zeros(len(values)),
            "share_as_two": shares if pays else np.zeros(len(values)),
        },
        warnings=list(reasons_for_low_shares(facts)) if pays else [],
        tables={"values": _values_table(facts)},
    )
    return valuation.withheld(withheld_because) if withheld_because else valuation


def _why_nobody_is_paid(facts: Mapping[str, Any]) -> str | None:
    """Return the reason for retaining the budget, or None if the gain is worth paying for."""
    gain = facts["scores"]["everyone"]
    low, high = facts["gain_interval"]
    reason = (
        "what the partners' rows explain cannot be told from noise. "
        f"It is {gain:.1%} of the variation"
    )
    if "p_value" not in facts:  # Values that were stored under the second rules have none.
        pays = min(low, _party_figures(facts, "value").max()) > ROUNDING
        return None if pays else f"{reason}, with a 95% interval of {low:.1%} to {high:.1%}"
    if has_signal(facts["p_value"], gain):
        return None
    return (
        f"{reason}, with p = {facts['p_value']:.2g} against no signal. Payment needs a gain above "
        f"zero, and p ≤ {LEVEL}"
    )


def _party_figures(facts: Mapping[str, Any], key: str, default: Any = np.nan) -> np.ndarray:
    """Return the entry ``key`` of every partner in ``facts["parties"]``, as an array of floats.

    ``default`` takes the place of an entry that is None.
    """
    figures = [party[key] for party in facts["parties"].values()]
    return np.array([default if figure is None else figure for figure in figures], float)


def _values_table(facts: Mapping[str, Any]) -> pl.DataFrame:
    """Return a table with a row for each partner, which is saved as tables/values.csv.

    Its columns are "name", "value" (the partner's part of the model's R²), "alone" (the R² with
    only its rows), "without" (the R² with only the others') and "shapley" (its Shapley value).
    ``facts["parties"]`` has these figures by partner. One that was not computed is null.
    """
    columns = {key: _party_figures(facts, key) for key in ("value", "alone", "without", "shapley")}
    return pl.DataFrame({"name": list(facts["parties"]), **columns}).fill_nan(None)


def _empty_retraining_figures() -> dict[str, Any]:
    """Return placeholders for the keys of a payout's JSON that only retraining fills in.

    These are keys such as ``replicates`` and ``runs``. A valuation by a ridge model trains no
    federation, so it leaves them empty.
    """
    return {
        "replicates": 0,
        "settled": True,
        "chance": 0.0,
        "test_share": None,
        "runs": [],
        "other_runs": [],
        "rounds": [],
        "round_weights": [],
        "federation": {},
        "conventions": {},
    }


def _describe_source(facts: Mapping[str, Any]) -> Iterator[str]:
    """Yield sentences on whether the values came from partners' rows, or from sums that they sent.

    For sums, the sentences also give any period and privacy guarantee. ``facts`` is the dict of
    measured results and settings.
    """
    if not facts["summaries"]:
        yield "It was computed from the partners' files."
        return
    period = f" for {facts['summaries_period']}" if facts.get("summaries_period") else ""
    yield (
        f"It was computed from the partners' summaries{period}, in which copies of another "
        "partner's rows cannot be seen."
    )
    if privacy := facts.get("privacy"):
        yield (
            f"Each summary is differentially private for one person, with ε = "
            f"{privacy['epsilon']:g} and δ = {privacy['delta']:g}. The values are corrected for "
            "that noise, and the intervals include it. A person counts once, however many rows "
            "they have."
        )
    elif "privacy" in facts:
        yield "The summaries hold exact sums, with no privacy guarantee."


def _explain(facts: Mapping[str, Any]) -> Explanation:
    """Return the text and table columns with which a payout report explains the partners' shares.

    ``facts`` is the dict of measured results and settings.

    The text gives the R² of a model of all partners' rows, why that is divided as it is, what the
    method assumes, and how to check the result.
    """
    gain = facts["scores"]["everyone"]
    low, high = facts["gain_interval"]
    if facts["test_rows"]:
        where = f"in a test set of {counted(facts['test_rows'], 'row')}"
        within = ""
    else:
        where = "in new rows like theirs"
        within = "" if facts["pooled"] else ", within each partner"

    columns = _COLUMNS
    if facts.get("privacy"):
        columns = [_PRIVATE_COLUMNS.get(column.key, column) for column in _COLUMNS]
    steps = list(_STEPS)
    if "privacy" in facts:
        steps.append(
            "A partner checks that its own summary was the one used with “fedsweep verify FOLDER "
            "SUMMARY”, and needs nobody else's for that."
        )
    return Explanation(
        subject=facts["sweep"],
        summary=[
            f"Together the partners' rows explain {gain:.1%} of the variation {where} (95% "
            f"interval {low:.1%} to {high:.1%}). Each is paid for what its rows add."
        ],
        why=[
            f"A model learnt from all the partners' rows explains {gain:.1%} of how the outcome "
            f"varies {where}{within}. The shares divide that gain by what each row adds to it. So "
            "more rows, and more telling rows, earn more. A partner that splits its rows at random "
            "between two names earns about the same in all.",
            _ASSUMPTION,
        ],
        columns=columns,
        conventions=[*_describe_method(facts), *_describe_source(facts)],
        steps=steps,
        csv_keys=("name", "rows", "cases", "share"),
        party="Partner",
    )


def _describe_method(facts: Mapping[str, Any]) -> Iterator[str]:
    """Yield sentences for a payout report on how the partners' values were computed.

    They cover the Aumann–Shapley rule, the regression model, how rows were centred and how the
    model was scored. ``facts`` is the dict of measured results and settings.
    """
    rule = (
        "A value is the Aumann–Shapley value: what a little more of the partner's rows adds to "
        "the gain, summed as everyone's rows grow from none to all."
    )
    yield rule if facts.get("privacy") else f"{rule} Nothing is left to chance."

    # Classes are weighted as in a logistic regression only when each partner is centred alone.
    model = _MODELS["amounts" if facts["pooled"] else facts["outcome"]]
    features = counted(facts["features"], "feature")
    if facts["nonlinear"]:
        features += ", non-linear ones among them"
    yield f"The model is {model}. It has {features}, and a penalty of {facts['penalty']:.3g}."

    if facts["pooled"]:
        yield "Rows are centred on everyone's means, so differences between partners count."
    else:
        yield (
            "Each partner's rows are centred on its own means, so having more cases earns nothing."
        )

    if facts["test_rows"]:
        yield "The gain is R² on the test set."
    else:
        yield "The gain is R² less Mallows' correction for overfitting."
    if "p_value" in facts:
        relation = "≤" if facts["p_value"] <= LEAST_P_VALUE else "="
        yield (
            f"A score test against no signal gives p {relation} {facts['p_value']:.2g}. The "
            f"budget is paid out if p ≤ {LEVEL}."
        )
