"""The ``divide`` and ``vertical`` commands."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from fedsweep.cli import tables
from fedsweep.cli.sweeps import AsJson
from fedsweep.cli.tables import option
from fedsweep.errors import InputError

_RULES = (
    "talmud (the nucleolus), proportional, cea, cel, adjusted-proportional or random-arrival "
    "(the Shapley value)."
)
Budget = Annotated[str | None, typer.Option(metavar="X", help="Money to divide, to the cent.")]


def divide(
    estate: Annotated[float, typer.Option(metavar="E", help="What there is to divide.")],
    claims: Annotated[str, typer.Option(metavar="A,B,C", help="The claims; NAME=A names one.")],
    rule: Annotated[str, typer.Option(metavar="R", help=_RULES)] = "talmud",
    budget: Budget = None,
    seed: Annotated[int, typer.Option(help="For random arrival beyond 20 claims.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Divide an estate among claims by a bankruptcy rule.

    Example: fedsweep divide --estate 147 --claims 106,52,99 --budget 10000
    """
    from fedsweep.cli.vertical_text import division_text
    from fedsweep.games.division import divide

    names, amounts = _claims(claims)
    division = divide(estate, amounts, rule, budget, seed)
    if as_json:
        print(json.dumps({"names": names, **division.as_json()}, indent=2))
    else:
        print(division_text(names, division))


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


def vertical(
    file: Annotated[Path, typer.Argument(help="A CSV, Parquet or Excel table, or a YAML config.")],
    label: Annotated[
        str | None, option("COL", "The column to predict: classes or amounts.")
    ] = None,
    active: Annotated[list[str] | None, option("COLS", "The label holder's own columns.")] = None,
    party: Annotated[
        list[str] | None, option("NAME=COLS", "A passive party and its columns. Repeat for each.")
    ] = None,
    budget: Budget = None,
    positive: Annotated[
        str | None,
        option("VALUES", "The positive class. Default: 1, yes or true, else the rarer."),
    ] = None,
    metric: Annotated[
        str | None, option("M", "Such as auc or rmse. Default: f1 for classes, r2 for amounts.")
    ] = None,
    rule: Annotated[str | None, option("R", f"{_RULES} Default: talmud.")] = None,
    repeats: Annotated[int | None, option("N", "Splits to average over. Default: 20.")] = None,
    test_size: Annotated[float | None, option("F", "Share of test rows. Default: 0.3.")] = None,
    c: Annotated[
        float | None, typer.Option("--c", metavar="C", help="Inverse L2 penalty. Default: 1.")
    ] = None,
    seed: Annotated[int | None, option("N", "Decides the splits. Default: 0.")] = None,
    retrain: Annotated[
        bool,
        typer.Option("--retrain", help="Also give Shapley values from training every coalition."),
    ] = False,
    join: Annotated[
        str | None,
        option("HOW", "Of files: exact, ignore-zeros, ignore-case, ignore-both or row-order."),
    ] = None,
    categorical: tables.Categorical = None,
    group: tables.Group = None,
    keep_columns: tables.KeepColumns = None,
    keep_spelling: tables.KeepSpelling = False,
    keep_duplicates: tables.KeepDuplicates = False,
    delimiter: tables.Delimiter = None,
    decimal: tables.Decimal = None,
    date_order: tables.DateOrder = None,
    sheet: tables.Sheet = None,
    header: tables.Header = None,
    skip_rows: tables.SkipRows = None,
    encoding: tables.Encoding = None,
    missing: tables.Missing = None,
    out: Annotated[
        Path | None, option("DIR", "Save a statement in a folder of its own here.")
    ] = None,
    as_json: AsJson = False,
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

    from fedsweep.api.vertical import vertical_payout
    from fedsweep.cli.vertical_text import statement_text

    layout = {
        "delimiter": delimiter,
        "decimal": decimal,
        "header": header,
        "skip_rows": skip_rows,
        "encoding": encoding,
        "missing": missing,
        "date_order": date_order,
        "keep_spelling": keep_spelling or None,
        "sheet": sheet,
    }
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Training", total=None)
        statement = vertical_payout(
            file,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            out=out,
            label=label,
            active=active,
            parties=_parties(party or []) or None,
            budget=budget,
            positive=positive,
            metric=metric,
            rule=rule,
            repeats=repeats,
            test_size=test_size,
            c=c,
            seed=seed,
            retrain=retrain or None,
            categorical=categorical,
            group=group,
            join=join,
            keep_columns=keep_columns,
            keep_duplicates=keep_duplicates or None,
            format={key: value for key, value in layout.items() if value is not None},
        )
    print(json.dumps(statement.as_json(), indent=2) if as_json else statement_text(statement))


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
