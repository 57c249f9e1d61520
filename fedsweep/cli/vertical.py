"""The ``divide`` and ``vertical`` commands."""

import json
import re
from collections.abc import Iterable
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

_RULES = (
    "talmud (the nucleolus), proportional, cea, cel, adjusted-proportional or random-arrival "
    "(the Shapley value)."
)


def divide(
    estate: Annotated[float, typer.Option(metavar="E", help="What there is to divide.")],
    claims: Annotated[str, typer.Option(metavar="A,B,C", help="The claims; NAME=A names one.")],
    rule: Annotated[str, typer.Option(metavar="R", help=_RULES)] = "talmud",
    budget: Annotated[str | None, typer.Option(metavar="X", help="Money to divide.")] = None,
    seed: Annotated[int, typer.Option(help="For random arrival beyond 20 claims.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Divide an estate among claims by a bankruptcy rule.

    Example: fedsweep divide --estate 147 --claims 106,52,99 --budget 10000
    """
    names, amounts = _claims(claims)
    division = fedsweep.divide(estate, amounts, rule, budget, seed)
    if as_json:
        print(json.dumps({"names": names, **division.as_json()}, indent=2))
    else:
        print(_division_text(names, division))


def _division_text(names: list[str], division: "Division") -> str:
    from fedsweep.pages.tabular import DisplayTable

    def number(value: float) -> str:
        return f"{value:,.2f}" if abs(value) >= 1e4 else f"{value:,.6g}"

    columns: dict[str, Iterable[str]] = {
        "claimant": names,
        "claim": map(number, division.claims),
        "award": map(number, division.awards),
    }
    if division.stderr is not None:
        columns["std. error"] = [f"{error:.2g}" for error in division.stderr]
    columns["share"] = [f"{share:.2%}" for share in division.shares]
    if division.amounts:
        columns["amount"] = [f"{amount:,}" for amount in division.amounts]
    table = DisplayTable([list(columns)], list(zip(*columns.values(), strict=True)))
    lines = [f"Estate {number(division.estate)}, {division.rule} rule", "", table.text(), ""]
    if division.surplus:
        lines.append(f"Surplus: {number(division.surplus)}")
    if division.retained:
        lines.append(f"Not paid out: {division.retained:,} of {division.budget:,}")
    return "\n".join(lines + division.notes).rstrip()


def _claims(text: str) -> tuple[list[str], list[float]]:
    names, amounts, items = [], [], text.split(",")
    for position, item in enumerate(items, 1):
        name, _, number = (part.strip() for part in item.rpartition("="))
        # Bare digits after a comma may go on from the number before, as thousands or as decimals.
        if position > 1 and item.strip().isdigit() and not item[0].isspace():
            before = items[position - 2]
            thousands = len(number) == 3 and re.search(r"(?<![\d.])\d{1,3}$", before)
            decimals = text.count("=") > 1 and re.search(r"=\s*\d+$", before)
            if decimals or (thousands and re.search(r"=|, ", text)):
                raise InputError(
                    f"{before.strip()},{number} could be one claim or two; write numbers with no "
                    "thousands separator and with a decimal point, and name every claim or none"
                )
        try:
            # The 000 of 1,000 would otherwise pass for a second claim.
            if re.match(r"0\d", number):
                raise ValueError
            amounts.append(float(number))
        except ValueError:
            raise InputError(
                f"claim {position} is {item!r}; write plain numbers between commas, with no "
                "thousands separator, like --claims 1000,52.5,99"
            ) from None
        names.append(name or str(position))
    return names, amounts


@with_options(
    lambda: [
        *options_of("vertical.config:PayoutConfig"),
        *options_of("tables.options:TableFormat", TABLES_PANEL),
    ]
)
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
    from fedsweep.vertical.text import what_was_read

    layout = {key: options.pop(key) for key in TableFormat.model_fields if key in options}
    options |= {"parties": _parties(party or []) or None, "format": layout}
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
        print(what_was_read(statement))
    print_statement(statement, as_json)


def _parties(options: list[str]) -> dict[str, str]:
    parties: dict[str, str] = {}
    for given in options:
        name, _, columns = (part.strip() for part in given.partition("="))
        if not name or not columns:
            raise InputError(f"--party takes NAME=COLS, like bank=balance,loans, not {given!r}")
        if name in parties:
            raise InputError(f"the party {name!r} is given twice; list its columns in one --party")
        parties[name] = columns
    return parties
