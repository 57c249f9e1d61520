"""Divisions and vertical statements as plain text."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from fedsweep.games.division import Division
from fedsweep.reports.tabular import Table, printable

if TYPE_CHECKING:
    from fedsweep.vertical.payouts import Interval, Statement


def _table(columns: dict[str, Sequence[str]], labels: int = 1) -> str:
    return Table([list(columns)], list(zip(*columns.values(), strict=True)), labels).text()


def _number(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 1e4 else f"{value:,.6g}"


def division_text(names: list[str], division: Division) -> str:
    columns: dict[str, Sequence[str]] = {
        "claimant": names,
        "claim": [_number(claim) for claim in division.claims],
        "award": [_number(award) for award in division.awards],
    }
    if division.stderr is not None:
        columns["std. error"] = [f"{error:.2g}" for error in division.stderr]
    columns["share"] = [f"{share:.2%}" for share in division.shares]
    if division.amounts:
        columns["amount"] = [f"{amount:,}" for amount in division.amounts]
    lines = [f"Estate {_number(division.estate)}, {division.rule} rule", "", _table(columns), ""]
    if division.surplus:
        lines.append(f"Surplus: {_number(division.surplus)}")
    if division.retained:
        lines.append(f"Not paid out: {division.retained:,} of {division.budget:,}")
    return "\n".join(lines + division.notes).rstrip()


def _range(interval: "Interval", spec: str) -> str:
    return "" if interval is None else f"{interval[0]:{spec}} to {interval[1]:{spec}}"


def _classes(values: list[str]) -> str:
    return ", ".join(map(_shown, values[:8])) + (", …" if len(values) > 8 else "")


def _shown(text: str) -> str:
    """A user's text, cut to fit a table."""
    text = printable(text)
    return text if len(text) <= 40 else f"{text[:39]}…"


def _runs(lines: list[int], most: int = 12) -> str:
    """Such as 3, 7–9."""
    runs = [[*run] for _, run in groupby(enumerate(sorted(lines)), lambda at: at[1] - at[0])]
    texts = [f"{run[0][1]}" + f"–{run[-1][1]}" * (len(run) > 1) for run in runs[:most]]
    return ", ".join(texts) + ", … (--json lists all)" * (len(runs) > most)


def _what_was_read(s: "Statement") -> list[str]:
    columns: dict[str, Sequence[str]] = {
        "file": [_shown(column.file) for column in s.columns],
        "column": [_shown(column.name) for column in s.columns],
        "holder": [_shown(column.holder or "nobody") for column in s.columns],
        "type": [column.type for column in s.columns],
        "missing": [f"{column.missing:,}" for column in s.columns],
    }
    if len(set(columns["file"])) == 1:
        del columns["file"]
    lines = [*_table(columns, len(columns) - 1).splitlines(), ""]
    if s.classes:
        counts = [f"{_shown(name)} ({rows:,})" for name, rows in sorted(s.classes.items())]
        lines.append(f"Classes: {', '.join(counts[:100])}" + ", …" * (len(counts) > 100))
    grouped = f" in {s.groups:,} groups" if s.groups else ""
    lines.append(f"Rows: {s.rows:,} used{grouped}" + ", none dropped" * (not s.dropped))
    for rows in s.dropped:
        where = f"line{'s' * (len(rows.lines) > 1)} {_runs(rows.lines)}"
        lines.append(f"Dropped from {rows.file}: {len(rows.lines):,} {rows.reason}; {where}")
    return ["What was read", *(f"  {line}".rstrip() for line in lines), ""]


def _label(s: "Statement") -> str:
    if s.label_range:
        return f"Label: {_shown(s.label)}, amounts from {_range(s.label_range, ',.10g')}."
    if not s.positive:
        return f"Label: {_shown(s.label)}, with {len(s.classes)} classes."
    return (
        f"Label: {_shown(s.label)}. Positive class: {_classes(s.positive)} "
        f"({s.positive_rows:,} of {s.rows:,} rows), against {_classes(s.negative)}."
    )


def statement_text(statement: "Statement") -> str:
    from fedsweep.metrics import title

    s, parties = statement, statement.parties.values()
    metric = title(s.metric)
    splits = "one split" if s.repeats == 1 else f"mean of {s.repeats} splits"
    lines = [
        *_what_was_read(s),
        _label(s),
        f"Test {metric}, {splits}: {s.active_score:.4f} for the active party alone, "
        f"{s.federated_score:.4f} with every party.",
        f"Estate: {s.estate:.4f}, divided by the {s.rule} rule.",
        "",
    ]
    points: dict[str, Sequence[str]] = {
        "party": list(s.parties),
        "claim": [f"{party.raw_claim:.4f}" for party in parties],
        "award": [f"{party.award:.4f}" for party in parties],
        "Shapley": [f"{party.shapley:.4f}" for party in parties],
        "share": [f"{party.share:.1%}" for party in parties],
    }
    ranges: dict[str, Sequence[str]] = {
        "party": list(s.parties),
        "claim": [_range(party.claim_interval, ".4f") for party in parties],
        "award": [_range(party.award_interval, ".4f") for party in parties],
        "share": [_range(party.share_interval, ".1%") for party in parties],
    }
    if s.budget:
        points["amount"] = [f"{party.amount:,}" for party in parties]
        ranges["amount"] = [_range(party.amount_interval, ",.2f") for party in parties]
    if all(party.retrained_shapley is not None for party in parties):
        points["retrained Shapley"] = [f"{party.retrained_shapley:.4f}" for party in parties]
        ranges["retrained Shapley"] = [_range(p.retrained_shapley_interval, ".4f") for p in parties]
    lines += [_table(points), ""]
    if s.surplus:
        lines.append(f"Surplus: {s.surplus:.4f}, which stays with the active party.")
    if s.retained:
        lines.append(f"The active party keeps {s.retained:,} of the budget of {s.budget:,}.")
    if s.repeats > 1:
        lines += [""] if lines[-1] else []
        lines.append(f"{s.level:.0%} intervals (estate: {_range(s.estate_interval, '.4f')})")
        lines.append(_table(ranges))
    lines += [""] if lines[-1] else []
    lines += [f"Note: {printable(note)}" for note in s.notes]
    lines += [f"Warning: {printable(warning)}" for warning in s.warnings]
    if s.statement:
        lines.append(f"Statement:  {Path(s.statement, 'statement.html').as_uri()}")
    return "\n".join(lines).rstrip()
