"""Commands that read a sweep's record: report, export and payout."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli.options import option, options_of, with_options
from fedsweep.cli.streams import write_data
from fedsweep.cli.sweeps import AsJson, Folder, TrackingUri, assignments, command, nearby, pairs

_CONVENTIONS = {
    "utility": ("METRIC", "Any that is stored. Default: the first of the config's."),
    "empty": ("previous|zero|chance|omit", "The empty coalition's worth. Default: previous."),
    "weights": ("linear|uniform", "The weight of each round. Default: linear."),
    "concept": ("NAME", "Such as banzhaf, prenucleolus or MODULE:FUNCTION. Default: shapley."),
}


def _report_options() -> Iterator[Any]:
    yield from (option(name, *words) for name, words in _CONVENTIONS.items())
    yield option("negatives", "clip|raw", "What becomes of a negative total. Default: clip.")
    yield option("halting_round", "R", "A fixed halting round. Default: each strategy's.", type=int)
    yield option("round_scale", "none|unit", "Rescale each round's values. Default: none.")
    part = "Use only these runs, as in alpha=1. Repeat it for more axes, or for more values of one."
    yield option("where", "AXIS=VALUE", part, multiple=True)


def _with_where(options: dict[str, Any]) -> dict[str, Any]:
    return (
        options | {"where": pairs(options["where"], "--where")} if "where" in options else options
    )


def _payout_options() -> Iterator[Any]:
    from fedsweep.results.axes import AXES

    yield from options_of("statements.terms:Terms", without=["budget"])
    yield from (option(name, *words) for name, words in _CONVENTIONS.items())
    yield option("halting_round", "R", "The last round that counts. Default: all.", type=int)
    yield option("run", "ID", "Pay by this run alone.", rich_help_panel="Choosing runs")
    for axis in (axis for axis in AXES if axis.key):
        settings = {"type": axis.dtype.to_python(), "rich_help_panel": "Choosing runs"}
        yield option(axis.name, "VALUE", "Choose runs by this axis.", **settings)


@with_options(_report_options)
def report(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write it here, and leave the sweep alone.")
    ] = None,
    tracking_uri: TrackingUri = None,
    **options: Any,
) -> None:
    """Write DIR/report/: index.html, figures, CSV and LaTeX tables.

    Here and in export, the config's `report` section takes the place of the defaults.
    """
    written = fedsweep.report(folder, out=out, tracking_uri=tracking_uri, **_with_where(options))
    print(f"{written['summary']}\n\nReport:  {Path(written['report']).as_uri()}")


@with_options(_report_options)
def export(folder: Folder, table: str, **options: Any) -> None:
    """Print a table as CSV.

    TABLE is runs, clients, utilities, shapley, measures, contributions, shares, distances,
    optimal_rounds, discrepancies, noise or methods. For a vertical study it is runs, parties,
    axioms or scores.
    """
    from fedsweep.api.reading import export_pieces
    from fedsweep.pages.tabular import to_csv

    for number, piece in enumerate(export_pieces(folder, table, **_with_where(options))):
        if not write_data(to_csv(piece, header=number == 0)):
            break


@with_options(_payout_options)
def payout(
    folder: Folder,
    budget: Annotated[str, typer.Option(metavar="AMOUNT", help="The money to divide.")],
    rounds: Annotated[
        str | None, typer.Option(metavar="A:B", help="Pay for rounds A to B, both included.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=VALUE", help="Choose runs by any axis, as in training.lr=0.01."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where statements go. Default: DIR/payouts.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Divide a budget among one federation's clients; save a statement.

    Where several strategies or replicates are chosen, the amounts follow their mean shares.
    """
    options |= {"where": assignments(where, "--where"), "rounds": _period(rounds)}
    print_statement(fedsweep.payout(folder, budget, out=out, **options), as_json)


def print_statement(statement: Any, as_json: bool, with_notes: bool = True) -> None:
    from fedsweep.statements.text import as_text

    print(json.dumps(statement, indent=2) if as_json else as_text(statement, with_notes))
    if statement["statement"] and not as_json:
        folder = Path(statement["statement"].removesuffix("statement.html"))
        print(f"\nStatement:  {(folder / 'statement.html').as_uri()}")
        print(f"Check it:   {command('verify', nearby(folder))}")


def _period(rounds: str | None) -> tuple[int, int] | None:
    if rounds is None:
        return None
    first, _, last = rounds.partition(":")
    if not (first.strip().isdecimal() and last.strip().isdecimal()):
        raise fedsweep.InputError(
            f"--rounds takes the first and last round, like 1:10, not {rounds}"
        )
    return int(first), int(last)
