"""A statement's page, and the folder that it is saved in."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.pages.page import Page
from fedsweep.results.outputs import write_outputs
from fedsweep.seeds import digest
from fedsweep.statements.evidence import KEYS
from fedsweep.statements.statement import Statement

_MOST_NAMED = 6
"""The opening sentence names this many parties, and sums up the others."""
_NOBODY = "Nobody is paid, since no party has a claim."
_LAST_STEPS = (
    "An amount is any base fee, and that share of the rest of the budget, rounded down to the "
    "cent. The cents left over go to the largest remainders, and on a tie to the earlier in the "
    "table.",
    "“fedsweep verify” on this folder does all this, and names any figure that differs.",
)


def compose(statement: Statement) -> Page:
    words = statement.valuation.explanation
    page = Page(
        ", ".join(filter(None, [f"Payout statement: {words.subject}", statement["period"]]))
    )
    paid = any(party["share"] for party in statement["parties"].values())
    first, *more = [*[_opening(statement)] * paid, *statement.headline] or [_NOBODY]
    page.lead(first)
    for warning in more:
        page.warning(warning)
    for paragraph in filter(None, [" ".join(statement.terms_text), *words.why]):
        page.paragraph(paragraph)
    if paid:
        _draw_shares(page, statement)
    for warning in statement.further_warnings:
        page.warning(warning)
    page.heading("The figures")
    page.table(statement.table(), name="amounts")
    page.bullets([f"{c.heading}: {c.meaning}." for c in statement.shown_columns if c.meaning])
    for heading, lines in (
        ("Notes", [*words.summary, *statement["notes"]]),
        ("Conventions", words.conventions),
        ("How to check it", [*words.steps, *_LAST_STEPS]),
    ):
        page.heading(heading)
        page.bullets(lines)
    return page


def _opening(statement: Statement) -> str:
    ranked = sorted(statement["parties"].values(), key=lambda party: -party["share"])
    named = _MOST_NAMED if len(ranked) > _MOST_NAMED + 1 else len(ranked)

    def pay(parties: list[Any]) -> str:
        share = f"{sum(party.share for party in parties):.1%}"
        return f"{sum(p.amount for p in parties):,} ({share})" if statement.budget else share

    parts = [f"{_called(statement, party)} gets {pay([party])}" for party in ranked[:named]]
    if rest := ranked[named:]:
        parts.append(f"the other {len(rest)} get {pay(rest)}")
    whole = statement.sum_text(statement.budget) if statement.budget else "the whole"
    return f"Of {whole}, {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}."


def _called(statement: Statement, party: Mapping[str, Any]) -> str:
    """A party's name for a sentence or a figure, where a bare number would read as an amount."""
    name, kind = party["name"], statement.valuation.explanation.party.lower()
    return f"{kind} {name}" if name.isdigit() else name


def _draw_shares(page: Page, statement: Statement) -> None:
    parties = list(statement["parties"].values())
    caption = f"Each {statement.valuation.explanation.party.lower()}'s share."
    lines = [party["share_interval"] for party in parties]
    if any(lines):
        caption += " A line shows where the share would lie on other rows (95%)."
    elif any(party["low"] != party["high"] for party in parties):
        fee, left = statement["base_fee"] or 0, statement.terms.left_to_divide(len(parties)) or 1
        lines = [[(party[end] - fee) / float(left) for end in ("low", "high")] for party in parties]
        caption += " A line runs from the least to the most that any one run would pay."
    bars = [(_called(statement, p), p["share"], at) for p, at in zip(parties, lines, strict=True)]
    page.bars(bars, caption)


def derived_tables(statement: Statement) -> dict[str, pl.DataFrame]:
    """The saved tables that follow from the evidence, by name."""
    parties, keys = statement["parties"].values(), statement.valuation.explanation.csv_keys
    amounts = pl.DataFrame({key: [party[key] for party in parties] for key in keys})
    money = [None if party.amount is None else str(party.amount) for party in parties]
    amounts = amounts.with_columns(amount=pl.Series(money, dtype=pl.String))
    given = {key: pl.lit(statement[key]) for key in ("currency", "period") if statement[key]}
    amounts = amounts.with_columns(**given)
    return {"amounts": amounts, **statement.valuation.tables}


def content_checksum(statement: Mapping[str, Any]) -> str:
    """A hash of the JSON that is the same however a program has written the numbers."""
    content = {key: value for key, value in statement.items() if key != "checksums"}
    return digest(json.loads(json.dumps(content), parse_int=float))


def page_checksum(html: str) -> str:
    return hashlib.sha256(" ".join(html.split()).encode()).hexdigest()


def score_sums(utilities: pl.DataFrame) -> dict[str, float]:
    scores = utilities.drop(KEYS, strict=False).cast(pl.Float64)
    return {column.name: column.filter(column.is_finite()).sum() for column in scores}  # type: ignore[misc]


def save(statement: Statement, parent: Path) -> Path:
    """Save it in a folder that is named by its content, so that none replaces another."""
    page = compose(statement)
    games = {"utilities": statement.evidence.table()} if statement.evidence.games else {}
    for name, table in (derived_tables(statement) | games).items():
        page.data(name, table)
    files, content = page.files("statement.html"), content_checksum(statement)
    checksums = {
        "content": content,
        "page": page_checksum(files["statement.html"].decode()),
        "scores": score_sums(games["utilities"]) if games else {},
    }
    files["statement.json"] = json.dumps(statement | {"checksums": checksums}, indent=2).encode()
    write_outputs(parent / content[:12], files)
    return parent / content[:12]
