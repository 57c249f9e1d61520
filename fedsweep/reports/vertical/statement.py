"""A vertical payout as a party reads it, with everything needed to compute it again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.metrics import METRICS, explained, score_text, title
from fedsweep.reports.form import CENTS, VERIFY, Form, Party, span
from fedsweep.reports.tabular import Table
from fedsweep.vertical.settlement import Games

_RULES = {
    "talmud": "Small gains are shared equally, up to half of each claim. Beyond that, what cannot "
    "be paid is shared equally. This is the nucleolus of the claims.",
    "proportional": "Each party gets the same part of its claim.",
    "constrained-equal-awards": "Each party gets the same, but no more than its claim.",
    "constrained-equal-losses": "Each party forgoes the same, but no more than its claim.",
    "adjusted-proportional": "Each party first gets what the others leave, and the rest is "
    "divided in proportion.",
    "random-arrival": "The parties queue and are paid in full while the gain lasts, averaged over "
    "every order. This is the Shapley value of the claims.",
}
_STEPS = (
    "tables/utilities.csv holds each model's score on each split. A coalition is a bit mask of "
    "parties, the first in the table being bit 0. The label's holder is in each, and alone in 0.",
    "The estate is the mean score of all parties less that of coalition 0. A party's claim is the "
    "mean score of its own coalition less that of coalition 0, or zero if that is negative.",
    "The rule turns estate and claims into awards. A party's share is its award over the estate.",
    CENTS,
    VERIFY,
)


def amounts_table(statement: Mapping[str, Any]) -> Table:
    parties = statement["parties"]
    columns: dict[tuple[str, str], Callable[[Any], str]] = {
        ("columns", "Columns"): lambda names: f"{len(names):,}",
        ("raw_claim", "Claim"): "{:.4f}".format,
        ("award", "Award"): "{:.4f}".format,
        ("share", "Share"): "{:.2%}".format,
        ("amount", "Amount"): "{:,.2f}".format,
        ("share_interval", "Data's range"): lambda ends: span(ends, ".1%"),
        ("retrained_shapley", "Retrained Shapley"): "{:.4f}".format,
    }
    columns = {
        k: v for k, v in columns.items() if any(p[k[0]] is not None for p in parties.values())
    }
    lines = list(parties.items())
    if (kept := 1 - sum(party["share"] for party in parties.values())) > 1e-9:
        lines.append(
            ("Kept by the label's holder", {"share": kept, "amount": statement["retained"]})
        )
    lines.append(("Total", {"share": 1.0, "amount": statement["budget"]}))
    rows = [
        [
            name,
            *("" if own.get(key) is None else show(own[key]) for (key, _), show in columns.items()),
        ]
        for name, own in lines
    ]
    return Table([["Party", *(heading for _, heading in columns)]], rows, breaks=[len(parties)])


def games_of(statement: Mapping[str, Any], utilities: pl.DataFrame) -> Games:
    """Those that ``form`` wrote, from a table of text."""
    splits = utilities.partition_by("split")
    scores = np.array([split[statement["metric"]].cast(pl.Float64) for split in splits])
    coalitions = list(map(int, splits[0]["coalition"]))
    return Games(coalitions, scores, statement["metric"], statement["test_ratio"])


def form(statement: Mapping[str, Any], games: Games) -> Form:
    parties, metric, splits = statement["parties"], statement["metric"], len(games.scores)
    alone, everyone = (score_text(metric, statement[f"{k}_score"]) for k in ("active", "federated"))
    money = [None if p["amount"] is None else f"{p['amount']:.2f}" for p in parties.values()]
    figures = {key: [p[key] for p in parties.values()] for key in ("claim", "award", "share")}
    utilities = {
        "split": np.repeat(np.arange(splits), len(games.coalitions)),
        "coalition": list(map(str, games.coalitions)) * splits,
        metric: games.scores.ravel(),
    }
    kept = "The label's holder keeps the rest, since the parties' claims do not cover the gain."
    worth = f"{'minus ' * METRICS[metric].lower_is_better}its model's test {title(metric)}"
    return Form(
        title=f"Payout statement: {statement['label']}",
        budget=statement["budget"],
        parties=[
            Party(n, p["share"], p["amount"], p["share_interval"]) for n, p in parties.items()
        ],
        why=[
            f"With its own columns, the holder of {statement['label']!r} predicts it with a test "
            f"{title(metric)} of {alone}. With every party's columns that becomes {everyone}. The "
            "shares divide this gain. Each party claims what its columns add by themselves, and "
            f"the {statement['rule']} rule settles the claims.{explained(metric)}",
            *[kept] * (sum(party["share"] for party in parties.values()) < 1 - 1e-9),
        ],
        whiskers="A line shows where the share would lie on other rows (95%)." * (splits > 1),
        table=amounts_table(statement),
        columns=[
            f"Claim: what the party's columns add to the holder's {title(metric)}.",
            "Award: the part of the gain that the rule gives it.",
            *[
                "Data's range: where the share would lie, with 95% confidence, on other rows like "
                "these."
            ]
            * (splits > 1),
        ],
        warnings=statement["warnings"],
        notes=[
            f"{counted(statement['rows'], 'row')} were used.",
            *(f"{name} holds {', '.join(party['columns'])}." for name, party in parties.items()),
            *statement["notes"],
        ],
        conventions=[
            f"metric = {metric}: a coalition is worth {worth}",
            f"rule = {statement['rule']}: {_RULES[statement['rule']]}",
            f"Scores are the mean of {counted(splits, 'split')}, each testing on "
            f"{statement['test_size']:.0%} of the rows (seed {statement['seed']}).",
            f"The model is linear, with an L2 penalty of inverse strength {statement['c']:g}.",
        ],
        steps=_STEPS,
        tables={
            "amounts": pl.DataFrame(
                {"name": list(parties), **figures, "amount": pl.Series(money, dtype=pl.String)}
            ),
            "utilities": pl.DataFrame(utilities),
        },
    )
