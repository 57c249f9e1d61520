"""A horizontal payout as a partner reads it, with everything needed to compute it again."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.exports import shapley_table
from fedsweep.errors import counted
from fedsweep.metrics import explained, score_text, title
from fedsweep.reports.form import CENTS, VERIFY, Form, Party, span
from fedsweep.reports.tabular import Table, printable
from fedsweep.results import axes
from fedsweep.results.horizontal import StoredRun

Statement = Mapping[str, Any]

_MASKS = "A coalition is a bit mask: the first client in the table is bit 0, the next bit 1."
_STEPS = (
    f"tables/utilities.csv holds each coalition's scores in each round. {_MASKS} Coalition 0 is "
    "the model before the round.",
    "tables/values.csv holds each round's solution of that game. (A prenucleolus has none: it "
    "solves the weighted sum of the rounds' games.)",
    "A client's total in a run is the sum of its values times the round weights, which "
    "statement.json lists. Totals and shares for each run are in tables/runs.csv.",
    "Its share of a run is its total, or zero if that is negative, over the sum of those. Its "
    "share of the budget is the mean over the runs.",
)
_RETRAINED_STEPS = (
    f"tables/utilities.csv holds the final score of each coalition's own federation in each run. "
    f"{_MASKS} Coalition 0 knows only the base rate.",
    "tables/values.csv holds each run's solution of that game.",
    "A client's total is the solution of the runs' mean game, which for Shapley values is the mean "
    "of its values. Its share is that total, or zero if it is negative, over the sum of those.",
)
_NOISE = (
    "A client that statement.json marks like_noise has a total of zero, unless its score alone "
    "gains two thirds of what the best one's does. That mark comes from the data, not the games."
)
_MEANINGS = {
    "Score alone": "that of a model trained on this client's rows only",
    "Score without": "that of a model trained by all the others",
    "Luck": "how far chance in training and in drawing the test rows may have moved the share, "
    "with 95% confidence. More replicates shrink it",
    "Data's range": "where the share would lie, with 95% confidence, on other test rows like "
    "these. Only more data narrows it",
    "Over replicates": "the least and most that one replicate of the chosen strategies would pay",
    "Over strategies": "the least and most that one strategy would pay, on the chosen replicates",
    "Sampling error": "the amount's standard error, since only some coalitions were tried",
}


def _retrained(statement: Statement) -> bool:
    return "scores" in statement


def _table(statement: Statement) -> Table:
    return amounts_table(
        statement["clients"], statement["conventions"]["utility"], statement["budget"]
    )


def amounts_table(clients: list[dict[str, Any]], metric: str, budget: float | None) -> Table:
    counted_as = ("rows", "Rows") if "rows" in clients[0] else ("size", "Examples")
    columns: dict[tuple[str, str], Callable[[Any], str]] = {
        counted_as: "{:,}".format,
        ("alone", "Score alone"): lambda score: score_text(metric, score),
        ("without", "Score without"): lambda score: score_text(metric, score),
        ("share", "Share"): "{:.2%}".format,
        ("amount", "Amount"): "{:,.2f}".format,
        ("luck", "Luck"): "±{:.2%}".format,
        ("share_interval", "Data's range"): lambda ends: span(ends, ".1%"),
        ("replicate_range", "Over replicates"): lambda ends: span(ends, ",.2f"),
        ("strategy_range", "Over strategies"): lambda ends: span(ends, ",.2f"),
        ("sampling_error", "Sampling error"): "±{:,.2f}".format,
    }
    if clients[0].get("luck") is not None:
        del columns["replicate_range", "Over replicates"]
    columns = {k: v for k, v in columns.items() if any(c.get(k[0]) is not None for c in clients)}
    total = {"name": "Total", "share": 1.0, "amount": budget}
    rows = [
        [
            c["name"],
            *("" if c.get(key) is None else show(c[key]) for (key, _), show in columns.items()),
        ]
        for c in (*clients, total)
    ]
    return Table([["Client", *(heading for _, heading in columns)]], rows, breaks=[len(clients)])


def _basis(statement: Statement) -> str:
    runs, (first, last) = statement["runs"], statement["rounds"]
    values = ", ".join(
        f"{axis} {axes.as_text(value)}"
        for axis, value in statement["federation"].items()
        if value not in (None, axes.USUAL.get(axis), "retrain")
    )
    strategies = ", ".join(sorted({run["strategy"] for run in runs}))
    pooled = f"the mean {'game' if _retrained(statement) else 'shares'} of {len(runs)} runs"
    by = f"run {runs[0]['run_id']}" if len(runs) == 1 else pooled
    what = "Retraining" if _retrained(statement) else f"Rounds {first} to {last}"
    return f"{what} of {values}, by {by} ({strategies})."


def _why(statement: Statement) -> list[str]:
    metric, runs = statement["conventions"]["utility"], statement["runs"]
    concept, name = statement["conventions"]["concept"], title(metric)
    rule = (
        "what it adds, on average, to the others" if concept == "shapley" else f"the rule {concept}"
    )
    repeats = f" The figures are the mean of {counted(len(runs), 'run')}." * (len(runs) > 1)
    repeats += explained(metric)
    if not _retrained(statement):
        return [
            f"In each round of training we scored, by {name} on test data, the model that each "
            f"group of clients would have made. A client is paid by {rule} in that score, over "
            f"rounds {statement['rounds'][0]} to {statement['rounds'][1]}.{repeats}"
        ]
    base, everyone = (score_text(metric, statement["scores"][k]) for k in ("base_rate", "everyone"))
    return [
        f"Together they train a model whose {name} on test data is {everyone}; a guess from how "
        f"common each label is gives {base}. The shares divide that gain. We trained a model for "
        f"each group of clients, and a client is paid by {rule}.{repeats}",
        "So a client is paid for how useful its rows are, and not for how many it has. Where any "
        "one client alone would do nearly as well as all, the shares are nearly equal.",
    ]


def _whiskers(statement: Statement) -> tuple[list[Any], str]:
    clients = statement["clients"]
    if clients[0].get("share_interval"):
        text = "A line shows where the share would lie on other test rows (95%)."
        return [client["share_interval"] for client in clients], text
    if any(client.get("low") != client.get("high") for client in clients):
        ends = np.array([[client["low"], client["high"]] for client in clients])
        text = "A line runs from the least to the most that any one run on these clients would pay."
        return (ends / statement["budget"]).tolist(), text
    return [None] * len(clients), ""


def _tables(
    statement: Statement, runs: list[StoredRun], conventions: Conventions
) -> dict[str, pl.DataFrame]:
    clients, resampled = statement["clients"], f"resampled_{conventions.utility}"
    names = pl.Series([client["name"] for client in clients], dtype=pl.String)
    money = [None if c["amount"] is None else f"{c['amount']:.2f}" for c in clients]
    amounts = pl.DataFrame(
        {key: [c[key] for c in clients] for key in ("client", "name", "size", "share")}
    )
    per_run = pl.DataFrame(statement["runs"]).drop("halves", "took_part", strict=False)
    per_run = per_run.with_columns(client=pl.int_ranges(len(clients)))
    per_run = per_run.explode("client", "totals", "shares").rename(
        {"totals": "total", "shares": "share"}
    )
    numbered = pl.col("round") + statement["rounds"][0] - 1
    games = [
        run.utilities(distinct=False).with_columns(
            numbered, *(pl.Series(key, run.extras[key]) for key in run.extras.keys() & {resampled})
        )
        for run in runs
    ]
    tables = {
        "amounts": amounts.with_columns(amount=pl.Series(money, dtype=pl.String)),
        "runs": per_run.with_columns(name=names.gather(per_run["client"])),
        "utilities": pl.concat(games, how="diagonal"),
    }
    if conventions.solver.by_round:
        tables["values"] = pl.concat(shapley_table(r, conventions) for r in runs).with_columns(
            numbered
        )
    return tables


def form(statement: Statement, runs: list[StoredRun], conventions: Conventions) -> Form:
    """``runs`` hold the period's games."""
    table, (intervals, whiskers) = _table(statement), _whiskers(statement)
    lower = runs[0].metric(conventions.utility).lower_is_better
    meanings = conventions.meanings(lower, _retrained(statement))
    marked = any(client.get("like_noise") for client in statement["clients"])
    return Form(
        title=f"Payout statement: {statement['sweep']}",
        budget=statement["budget"],
        parties=[
            Party(client["name"], client["share"], client["amount"], interval)
            for client, interval in zip(statement["clients"], intervals, strict=True)
        ],
        why=_why(statement),
        whiskers=whiskers,
        table=table,
        columns=[f"{key}: {text}." for key, text in _MEANINGS.items() if key in table.header[0]],
        warnings=statement.get("warnings", ()),
        notes=[_basis(statement), *statement["notes"]],
        conventions=[f"{key}: {meaning}" for key, meaning in meanings.items()],
        steps=[
            *(_RETRAINED_STEPS if _retrained(statement) else _STEPS),
            *[_NOISE] * marked,
            CENTS,
            VERIFY,
        ],
        tables=_tables(statement, runs, conventions),
    )


def as_text(statement: Statement) -> str:
    conventions = ", ".join(f"{key} {value}" for key, value in statement["conventions"].items())
    return "\n".join(
        [
            *(_basis(statement), "", _table(statement).text(), ""),
            f"Conventions: {conventions}.",
            *map(printable, statement["notes"]),
            *(f"Warning: {printable(warning)}" for warning in statement["warnings"]),
            f"Statement:  {Path(statement['statement']).as_uri()}",
        ]
    )
