"""This module composes a statement's HTML page, and saves the statement in a folder."""

import hashlib
import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.pages.page import Page
from fedsweep.results.outputs import own_files, write_outputs
from fedsweep.seeds import digest
from fedsweep.statements.evidence import KEY_COLUMNS
from fedsweep.statements.statement import Statement

_MOST_NAMED = 6
"""The opening sentence names this many parties, and sums up the others."""
_NOBODY_IS_PAID = "Nobody is paid, since no party has a claim."
_LAST_STEPS = (
    "An amount is any base fee, and that share of the rest of the budget, rounded down to the "
    "cent. The cents left over go to the largest remainders, and on a tie to the earlier in the "
    "table.",
    "“fedsweep verify” on this folder does all this, and names any figure that differs. That "
    "proves that the amounts follow from the evidence in the folder, and that the id is the hash "
    "of statement.json.",
    "It does not prove that the evidence was measured honestly, that the data are real, or who "
    "issued the statement and when. Changed evidence gives a statement that also holds, but has "
    "another id. So compare your id with the other parties'.",
)
_UNHASHED_KEYS = ("checksums", "id", "issued")
_HASHED_DECIMALS = 8
ID_LENGTH = 12


def compose(statement: Statement) -> Page:
    """Return a payout's web page: who is paid what and why, the figures, and how to check them."""
    explanation = statement.valuation.explanation
    title = f"Payout statement: {explanation.subject}"
    if statement["period"]:
        title += f", {statement['period']}"
    page = Page(title)
    _add_outcome(page, statement)
    if "id" in statement:
        page.paragraph(identity_text(statement))

    page.heading("The figures")
    page.table(statement.table(), name="amounts")
    explained_columns = [column for column in statement.shown_columns if column.meaning]
    page.bullets([f"{column.heading}: {column.meaning}." for column in explained_columns])

    page.heading("Notes")
    page.bullets([*explanation.summary, *statement["notes"]])
    page.heading("Conventions")
    page.bullets(explanation.conventions)
    page.heading("How to check it")
    page.bullets([*explanation.steps, *_LAST_STEPS])
    return page


def identity_text(statement: Mapping[str, Any]) -> str:
    """Return the sentence that gives a saved statement's id and its date of issue."""
    return f"This is statement {statement['id']}, issued on {statement['issued']}."


def _add_outcome(page: Page, statement: Statement) -> None:
    """Add the top of a payout report to an HTML ``page``.

    It has a sentence on who gets what, the reasons, a bar chart of the shares, and any warnings.
    ``statement`` is the computed payout.
    """
    anyone_is_paid = any(party["share"] for party in statement["parties"].values())
    warnings = statement.headline
    if anyone_is_paid:
        page.lead(_opening_sentence(statement))
    elif warnings:
        page.lead(warnings[0])
        warnings = warnings[1:]
    else:
        page.lead(_NOBODY_IS_PAID)
    for warning in warnings:
        page.warning(warning)
    for paragraph in [" ".join(statement.terms_text), *statement.valuation.explanation.why]:
        if paragraph:
            page.paragraph(paragraph)
    if anyone_is_paid:
        _draw_shares(page, statement)
    for warning in statement.further_warnings:
        page.warning(warning)


def _opening_sentence(statement: Statement) -> str:
    """Return the first sentence of a payout report, which lists the parties from the best paid.

    An example is "Of EUR 1,000.00, Oslo gets 600.00 (60.0%) and Bern gets 400.00 (40.0%)." With
    more than seven parties, six are named and the others are summed up.
    """
    ranked = sorted(statement["parties"].values(), key=lambda party: -party["share"])
    # A single party beyond the limit is named too, which is as short as summing it up.
    named = _MOST_NAMED if len(ranked) > _MOST_NAMED + 1 else len(ranked)
    clauses = [
        f"{_display_name(statement, party)} gets {_pay_text(statement, [party])}"
        for party in ranked[:named]
    ]
    others = ranked[named:]
    if others:
        clauses.append(f"the other {len(others)} get {_pay_text(statement, others)}")
    listed = clauses[-1]
    if len(clauses) > 1:
        listed = f"{', '.join(clauses[:-1])} and {listed}"
    whole = statement.sum_text(statement.budget) if statement.budget else "the whole"
    return f"Of {whole}, {listed}."


def _pay_text(statement: Statement, parties: list[Any]) -> str:
    """Return what some parties get together, as "250.00 (25.0%)", or without a budget "25.0%".

    The percentage is of the whole budget, and includes any base fee.
    """
    if not statement.budget:
        return f"{sum(party.share for party in parties):.1%}"
    amount = sum(party.amount for party in parties)
    return f"{amount:,} ({amount / statement.budget:.1%})"


def _display_name(statement: Statement, party: Mapping[str, Any]) -> str:
    """Return a party's name for a sentence or a chart, such as "Oslo" or "client 3"."""
    name = party["name"]
    kind = statement.valuation.explanation.party.lower()
    # A bare number would read as an amount.
    return f"{kind} {name}" if name.isdigit() else name


def _draw_shares(page: Page, statement: Statement) -> None:
    """Add a bar chart of the shares, with their 95% intervals or else their ranges over runs."""
    parties = list(statement["parties"].values())
    caption = f"Each {statement.valuation.explanation.party.lower()}'s share"
    caption += " of what is left after the base fees." if statement["base_fee"] else "."
    ranges = [party["share_interval"] for party in parties]
    if any(ranges):
        caption += " A line shows where the share would lie on other rows (95%)."
    elif any(party["low"] != party["high"] for party in parties):
        fee = statement["base_fee"] or 0
        divided = float(statement.terms.left_to_divide(len(parties)) or 1)
        ranges = [
            [(party["low"] - fee) / divided, (party["high"] - fee) / divided] for party in parties
        ]
        caption += " A line runs from the least to the most that any one run would pay."
    bars = [
        (_display_name(statement, party), party["share"], ends)
        for party, ends in zip(parties, ranges, strict=True)
    ]
    page.bars(bars, caption)


def derived_tables(statement: Statement) -> dict[str, pl.DataFrame]:
    """Return, by name, the tables of results that are saved with a payout report.

    The table "amounts" has a row for each party, with its "name", "share" and "amount" of money,
    any figures of the payout method's own, and any "currency" and "period". The method may add
    tables of intermediate results. All can be computed again from the report's measurements.
    """
    parties = statement["parties"].values()
    keys = statement.valuation.explanation.csv_keys
    amounts = pl.DataFrame({key: [party[key] for party in parties] for key in keys})
    money = [None if party.amount is None else str(party.amount) for party in parties]
    amounts = amounts.with_columns(amount=pl.Series(money, dtype=pl.String))
    terms = {key: pl.lit(statement[key]) for key in ("currency", "period") if statement[key]}
    amounts = amounts.with_columns(**terms)
    return {"amounts": amounts, **statement.valuation.tables}


def content_checksum(statement: Mapping[str, Any]) -> str:
    """Return a hash of the content of statement.json, without its checksums, id and date."""
    content = {key: value for key, value in statement.items() if key not in _UNHASHED_KEYS}

    def parse_number(text: str) -> float:
        """Return a number as a float, rounded so that every machine's arithmetic gives it."""
        if statement.get("rules", 1) < 3:
            return float(text)
        return round(float(text), _HASHED_DECIMALS) + 0.0  # Adding zero turns −0 into 0.

    # Another program may write 1.0 as 1, so every number is hashed as a float.
    return digest(json.loads(json.dumps(content), parse_int=parse_number, parse_float=parse_number))


def page_checksum(html: str) -> str:
    """Return the SHA-256 of a page, with each stretch of white space taken as one space."""
    return hashlib.sha256(" ".join(html.split()).encode()).hexdigest()


def score_sums(utilities: pl.DataFrame) -> dict[str, float]:
    """Return a checksum for each metric in a table of coalitions' scores, by column name.

    The checksum is the sum of the column's finite numbers. The columns of ``utilities`` that
    identify a row, such as "round" and "coalition", are left out.
    """
    scores = utilities.drop(KEY_COLUMNS, strict=False).cast(pl.Float64)
    return {column.name: column.filter(column.is_finite()).sum() for column in scores}  # type: ignore[misc]


def save(statement: Statement, parent: Path) -> Path:
    """Save a payout report as statement.html, statement.json and CSV tables in a folder.

    The statement gets its "id", which is a hash of its content, and the date when it was "issued".
    The folder is made inside ``parent`` and is named by the id. Return its path.
    """
    content_hash = content_checksum(statement)
    # The folder is named by the content, so that no statement replaces a different one.
    folder = parent / content_hash[:ID_LENGTH]
    statement.update(id=folder.name, issued=_date_of_issue(folder))
    page = compose(statement)
    tables = derived_tables(statement)
    score_checksums = {}
    if statement.evidence.games:
        tables["utilities"] = statement.evidence.table()
        score_checksums = score_sums(tables["utilities"])
    for name, table in tables.items():
        page.data(name, table)
    files = page.files("statement.html")
    checksums = {
        "content": content_hash,
        "page": page_checksum(files["statement.html"].decode()),
        "scores": score_checksums,
    }
    files["statement.json"] = json.dumps(statement | {"checksums": checksums}, indent=2).encode()
    write_outputs(folder, files)
    return folder


def _date_of_issue(folder: Path) -> str:
    """Return the date on which the statement in a folder was first saved, or else today's."""
    if "statement.json" in own_files(folder):
        saved = json.loads((folder / "statement.json").read_bytes())
        if "issued" in saved:
            return str(saved["issued"])
    return date.today().isoformat()
