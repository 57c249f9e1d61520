"""The form that every statement has, and its folder."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.reports.page import Page
from fedsweep.reports.tabular import Table
from fedsweep.results.files import write_atomically
from fedsweep.seeds import digest

_NAMED = 6
"""Parties in the opening sentence."""


@dataclass(frozen=True)
class Party:
    name: str
    share: float
    amount: float | None
    interval: Sequence[float] | None
    """Of its share."""


@dataclass(frozen=True)
class Form:
    """``why`` follows who gets what. ``whiskers`` says what the parties' intervals are."""

    title: str
    budget: float | None
    parties: list[Party]
    why: list[str]
    whiskers: str
    table: Table
    columns: list[str]
    """What the table's headings mean."""
    warnings: Sequence[str]
    notes: Sequence[str]
    conventions: list[str]
    steps: Sequence[str]
    tables: dict[str, pl.DataFrame]

    def opening(self) -> str:
        ranked = sorted(self.parties, key=lambda party: -party.share)
        rest = ranked[_NAMED:] if len(ranked) > _NAMED + 1 else []

        def part(share: float, amount: float | None) -> str:
            return f"{share:.1%}" if amount is None else f"{amount:,.2f} ({share:.1%})"

        parts = [
            f"{p.name} gets {part(p.share, p.amount)}" for p in ranked[: len(ranked) - len(rest)]
        ]
        if rest:
            money = None if self.budget is None else sum(p.amount or 0 for p in rest)
            parts.append(f"the other {len(rest)} get {part(sum(p.share for p in rest), money)}")
        whole = "the whole" if self.budget is None else f"{self.budget:,.2f}"
        return f"Of {whole}, {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}."

    def page(self, drawn: bool = True) -> Page:
        page = Page(self.title)
        page.lead(self.opening())
        for paragraph in self.why:
            page.paragraph(paragraph)
        if drawn:
            from fedsweep.reports.canvas import theme
            from fedsweep.reports.shares import share_bars

            with theme():
                rows = [(p.name, p.share, p.interval) for p in self.parties]
                page.figure(
                    "shares", share_bars(rows), f"Each one's share. {self.whiskers}".strip()
                )
        for warning in self.warnings:
            page.warning(warning)
        page.heading("The figures")
        page.table(self.table, name="amounts")
        page.bullets(self.columns)
        for heading, lines in (
            ("Notes", self.notes),
            ("Conventions", self.conventions),
            ("How to check it", self.steps),
        ):
            if lines:
                page.heading(heading)
                page.bullets(lines)
        for name, frame in self.tables.items():
            page.data(name, frame)
        return page


def content_checksum(statement: Mapping[str, Any]) -> str:
    """The same however a program has written the numbers."""
    content = {key: value for key, value in statement.items() if key != "checksums"}
    return digest(json.loads(json.dumps(content), parse_int=float))


def page_checksum(html: str) -> str:
    return hashlib.sha256(" ".join(html.split()).encode()).hexdigest()


def score_sums(utilities: pl.DataFrame) -> dict[str, float]:
    scores = utilities.drop("run_id", "round", "split", "coalition", strict=False).cast(pl.Float64)
    return {column.name: column.filter(column.is_finite()).sum() for column in scores}  # type: ignore[misc]


def save(parent: Path, statement: Mapping[str, Any], form: Form) -> Path:
    """Into a folder named by its content, so that no statement overwrites another."""
    content, page = content_checksum(statement), form.page()
    checksums = {"content": content, "page": page_checksum(page.html())}
    sealed = {
        **statement,
        "checksums": checksums | {"scores": score_sums(form.tables["utilities"])},
    }
    folder = page.save(parent / content[:12] / "statement.html").parent
    write_atomically(folder / "statement.json", json.dumps(sealed, indent=2).encode())
    return folder


def span(ends: Sequence[float] | None, spec: str) -> str:
    return "–" if ends is None else f"{ends[0]:{spec}} to {ends[1]:{spec}}"


CENTS = (
    "An amount is that share of the budget, rounded down to the cent. The cents left over go to "
    "the largest remainders, and on a tie to the earlier in the table."
)
VERIFY = "“fedsweep verify” on this folder does all this, and names any figure that differs."
