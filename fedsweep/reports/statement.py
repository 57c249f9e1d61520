"""A payout as a partner reads it, with everything needed to compute it again."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.exports import shapley_table
from fedsweep.reports.page import Page
from fedsweep.reports.tabular import Table
from fedsweep.results import axes
from fedsweep.results.files import write_atomically
from fedsweep.results.horizontal import StoredRun
from fedsweep.seeds import digest

_STEPS = (
    "tables/utilities.csv holds each coalition's scores in each round. A coalition is a "
    "bit mask: client i is bit i, and 0 is the model before the round.",
    "tables/values.csv holds each round's solution of that game. (A prenucleolus has none: it "
    "solves the weighted sum of the rounds' games.)",
    "A client's total in a run is the sum of its values times the round weights, which "
    "statement.json lists. Totals and shares for each run are in tables/runs.csv.",
    "Its share of a run is its total, or zero if that is negative, over the sum of those. Its "
    "share of the budget is the mean over the runs.",
    "Its amount is that share of the budget, rounded down to the cent. The cents left over go to "
    "the largest remainders, and on a tie to the lower client number.",
)


def _amounts(statement: Mapping[str, Any]) -> Table:
    clients = statement["clients"]
    extras = {
        "replicate_range": "Over replicates",
        "strategy_range": "Over strategies",
        "sampling_error": "Sampling error",
    }
    extras = {key: title for key, title in extras.items() if clients[0][key] is not None}

    def extra(value: Any) -> str:
        return (
            f"{value[0]:,.2f} to {value[1]:,.2f}" if isinstance(value, list) else f"±{value:,.2f}"
        )

    rows = [
        [c["name"], f"{c['size']:,}", f"{c['share']:.2%}", f"{c['amount']:,.2f}"]
        + [extra(c[key]) for key in extras]
        for c in clients
    ]
    rows.append(["Total", "", "100.00%", f"{statement['budget']:,.2f}", *[""] * len(extras)])
    header = ["Client", "Examples", "Share", "Amount", *extras.values()]
    return Table([header], rows, breaks=[len(clients)])


def _basis(statement: Mapping[str, Any]) -> str:
    runs, (first, last) = statement["runs"], statement["rounds"]
    values = [
        f"{axis} {axes.as_text(value)}"
        for axis, value in statement["federation"].items()
        if value not in (None, axes.USUAL.get(axis))
    ]
    strategies = ", ".join(sorted({run["strategy"] for run in runs}))
    by = f"run {runs[0]['run_id']}" if len(runs) == 1 else f"the mean shares of {len(runs)} runs"
    return f"Rounds {first} to {last} of {', '.join(values)}, by {by} ({strategies})."


def as_text(statement: Mapping[str, Any]) -> str:
    conventions = ", ".join(f"{key} {value}" for key, value in statement["conventions"].items())
    return "\n".join(
        [
            *(_basis(statement), "", _amounts(statement).text(), ""),
            f"Conventions: {conventions}.",
            *statement["notes"],
            f"Statement:  {Path(statement['statement']).as_uri()}",
        ]
    )


def save_statement(payouts: Path, statement: dict[str, Any], runs: list[StoredRun]) -> Path:
    """Save it in a folder named by its content, so that no payout overwrites another."""
    folder = payouts / digest(statement)[:12]
    conventions = Conventions(**statement["conventions"])
    period = pl.col("round").is_between(*statement["rounds"])
    page = Page(f"Payout statement: {statement['sweep']}")
    page.paragraph(_basis(statement))
    amounts = pl.DataFrame(statement["clients"]).select(
        "client",
        "name",
        "size",
        "share",
        amount=pl.Series([f"{c['amount']:.2f}" for c in statement["clients"]]),
    )
    caption = "A range runs from the least to the most that one replicate or strategy would pay."
    page.table(_amounts(statement), caption, "amounts", amounts)
    for note in statement["notes"]:
        page.warning(note)
    page.heading("Conventions")
    meanings = conventions.meanings(runs[0].metric(conventions.utility).lower_is_better)
    page.bullets([f"{key}: {meaning}" for key, meaning in meanings.items()])
    page.heading("How to check it")
    page.bullets(_STEPS)
    per_run = pl.DataFrame(statement["runs"]).with_columns(
        client=pl.int_ranges(pl.col("totals").list.len())
    )
    per_run = per_run.explode("client", "totals", "shares")
    page.data("runs", per_run.rename({"totals": "total", "shares": "share"}))
    page.data("utilities", pl.concat(run.utilities().filter(period) for run in runs))
    if conventions.solver.linear:
        page.data("values", pl.concat(shapley_table(r, conventions).filter(period) for r in runs))
    write_atomically(folder / "statement.json", json.dumps(statement, indent=2).encode())
    return page.save(folder / "statement.html")
