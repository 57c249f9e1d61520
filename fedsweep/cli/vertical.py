"""Defines the commands for vertical federations and bankruptcy rules: vertical and divide."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fedsweep
from fedsweep.cli.options import TABLES_PANEL, options_of, with_options
from fedsweep.cli.results import print_statement
from fedsweep.cli.sweeps import AsJson
from fedsweep.errors import InputError

if TYPE_CHECKING:
    from fedsweep.games.division import Division

_RULE_HELP = (
    "The bankruptcy rule: talmud (the nucleolus), proportional, cea, cel, adjusted-proportional or "
    "random-arrival (the Shapley value)."
)


def divide(
    estate: Annotated[float, typer.Option(metavar="E", help="What there is to divide.")],
    claims: Annotated[str, typer.Option(metavar="A,B,C", help="The claims; NAME=A names one.")],
    rule: Annotated[str, typer.Option(metavar="R", help=_RULE_HELP)] = "talmud",
    budget: Annotated[str | None, typer.Option(metavar="X", help="Money to divide.")] = None,
    seed: Annotated[
        int, typer.Option(help="The seed for sampling random arrival beyond 20 claims.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Divide a sum (the estate) among claims that may exceed it, by a bankruptcy rule.

    Example: fedsweep divide --estate 147 --claims 106,52,99 --budget 10000
    """
    names, values = _parse_claims(claims)
    division = fedsweep.divide(estate, values, rule, budget, seed)
    if as_json:
        print(json.dumps({"names": names, **division.as_json()}, indent=2))
    else:
        print(_division_text(names, division))


def _division_text(names: list[str], division: "Division") -> str:
    """Return the text that shows how a sum was divided among claims by a bankruptcy rule.

    It has a table with each claimant's name (from ``names``), claim, award and percentage share,
    and any standard error and amount of money. Lines below it give any surplus, any money that is
    not paid out, and the notes of ``division``.
    """
    from fedsweep.pages.tabular import DisplayTable

    columns: dict[str, Iterable[str]] = {
        "claimant": names,
        "claim": map(_format_number, division.claims),
        "award": map(_format_number, division.awards),
    }
    if division.stderr is not None:
        columns["std. error"] = [f"{error:.2g}" for error in division.stderr]
    columns["share"] = [f"{share:.2%}" for share in division.shares]
    if division.amounts:
        columns["amount"] = [f"{amount:,}" for amount in division.amounts]
    table = DisplayTable([list(columns)], list(zip(*columns.values(), strict=True)))
    lines = [
        f"Estate {_format_number(division.estate)}, {division.rule} rule",
        "",
        table.text(),
        "",
    ]
    if division.surplus:
        lines.append(f"Surplus: {_format_number(division.surplus)}")
    if division.retained:
        lines.append(f"Not paid out: {division.retained:,} of {division.budget:,}")
    return "\n".join(lines + division.notes).rstrip()


def _format_number(value: float) -> str:
    """Write a large number with two decimals, and a smaller one with six significant digits."""
    return f"{value:,.2f}" if abs(value) >= 1e4 else f"{value:,.6g}"


def _parse_claims(text: str) -> tuple[list[str], list[float]]:
    """Parse "106,52" or "bank=106,telco=52" into names and claims. The default names are 1, 2, …"""
    names = []
    claims = []
    items = text.split(",")
    for position, item in enumerate(items, 1):
        name, _, number = (part.strip() for part in item.rpartition("="))
        if position > 1:
            _refuse_ambiguous_comma(items[position - 2], item, text)
        claim = _parse_number(number)
        if claim is None:
            raise InputError(
                f"claim {position} is {item!r}; write plain numbers between commas, with no "
                "thousands separator, like --claims 1000,52.5,99"
            )
        names.append(name or str(position))
        claims.append(claim)
    return names, claims


def _parse_number(text: str) -> float | None:
    """Return the number in a text, or None if there is none or it has a needless leading zero."""
    # The 000 of 1,000 would otherwise pass for a second claim.
    if re.match(r"0\d", text):
        return None
    try:
        return float(text)
    except ValueError:
        return None


def _refuse_ambiguous_comma(before: str, after: str, text: str) -> None:
    """Raise InputError if a comma in a list of claims might be part of a number, as in a=1,500.

    ``text`` is the whole comma-separated list, and ``before`` and ``after`` are the items on either
    side of the comma.
    """
    # Bare digits after a comma may go on from the number before, as thousands or as decimals.
    digits = after.strip()
    if not digits.isdigit() or after[0].isspace():
        return
    like_thousands = len(digits) == 3 and re.search(r"(?<![\d.])\d{1,3}$", before)
    like_decimals = text.count("=") > 1 and re.search(r"=\s*\d+$", before)
    has_names_or_spaces = re.search(r"=|, ", text)
    if like_decimals or (like_thousands and has_names_or_spaces):
        raise InputError(
            f"{before.strip()},{digits} could be one claim or two; write numbers with no "
            "thousands separator and with a decimal point, and name every claim or none"
        )


def _vertical_options() -> Iterator[Any]:
    """Yield the command-line options of ``fedsweep vertical``: the payout, and table reading."""
    yield from options_of("vertical.config:PayoutConfig")
    yield from options_of("tables.options:TableFormat", TABLES_PANEL)


@with_options(_vertical_options)
def vertical(
    file: Annotated[Path, typer.Argument(help="A CSV, Parquet or Excel table, or a YAML config.")],
    party: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=COLS", help="A passive party and its columns. Repeat for each."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save a statement in a folder of its own here."),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Pay the parties of a vertical federation for what their columns add.

    FILE is a table, or a YAML config, which options override. COLS is a
    comma-separated list of names, positions from 1, ranges (age:chol, 3-7) and patterns (word_*).
    Training is a simulation, with no encryption.

    \b
    Example:
      fedsweep vertical customers.csv --label churn --active age,plan \\
        --party bank=balance,loans --party telco=calls,roaming --budget 10000
    """
    from rich.console import Console
    from rich.progress import Progress

    from fedsweep.tables.options import TableFormat
    from fedsweep.vertical.text import describe_data

    table_format = {key: options.pop(key) for key in TableFormat.model_fields if key in options}
    options |= {"parties": _parse_parties(party or []) or None, "format": table_format}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Training", total=None)
        statement = fedsweep.vertical_payout(
            file,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            out=out,
            **options,
        )
    if not as_json:
        print(describe_data(statement))
    print_statement(statement, as_json)


def _parse_parties(options: list[str]) -> dict[str, str]:
    """Parse each ``--party NAME=COLS`` into a party's name and the text listing its columns."""
    parties: dict[str, str] = {}
    for given in options:
        name, _, columns = (part.strip() for part in given.partition("="))
        if not name or not columns:
            raise InputError(f"--party takes NAME=COLS, like bank=balance,loans, not {given!r}")
        if name in parties:
            raise InputError(f"the party {name!r} is given twice; list its columns in one --party")
        parties[name] = columns
    return parties
