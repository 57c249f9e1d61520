"""Defines the commands that read a sweep's stored results: report, export and payout."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli.options import keyword_option, options_of, with_options
from fedsweep.cli.streams import write_data
from fedsweep.cli.sweeps import (
    AsJson,
    Folder,
    TrackingUri,
    parse_assignments,
    parse_key_values,
    relative_to_cwd,
    shell_command,
)

_CHOOSING_RUNS_PANEL = "Choosing runs"


def _valuation_options(several_concepts: bool = False) -> Iterator[Any]:
    """Yield the options that say how coalitions' stored scores become clients' values."""
    yield keyword_option(
        "utility", "METRIC", "The stored metric to value by. Default: the first of the config's."
    )
    yield keyword_option(
        "empty", "previous|zero|chance|omit", "The empty coalition's utility. Default: previous."
    )
    yield keyword_option("weights", "linear|uniform", "The weight of each round. Default: linear.")
    yield keyword_option(
        "concept",
        "NAME",
        "The solution concept, such as banzhaf, prenucleolus or MODULE:FUNCTION. Default: shapley."
        + (" Repeat it to compare several." if several_concepts else ""),
        multiple=several_concepts,
    )


def _report_options() -> Iterator[Any]:
    """Yield the options that ``report`` and ``export`` share."""
    yield from _valuation_options(several_concepts=True)
    yield keyword_option(
        "estimator_budget",
        "N",
        "Try each estimator on the exact games, with N coalitions a round. Repeat it for more.",
        type=int,
        multiple=True,
    )
    yield keyword_option(
        "negatives", "clip|raw", "What becomes of a negative total. Default: clip."
    )
    yield keyword_option(
        "halting_round", "R", "A fixed halting round. Default: each strategy's.", type=int
    )
    yield keyword_option("round_scale", "none|unit", "Rescale each round's values. Default: none.")
    yield keyword_option(
        "where",
        "AXIS=VALUE",
        "Use only these runs, as in alpha=1. Repeat it for more axes, or for more values of one.",
        multiple=True,
    )


def _parse_where(options: dict[str, Any]) -> dict[str, Any]:
    """Return a command's options with any ``--where AXIS=VALUE`` filters parsed into a dict.

    An axis is a setting that varies between a sweep's runs, such as alpha. The ``where`` entry
    becomes a list of the accepted values for each axis.
    """
    if "where" not in options:
        return options
    return options | {"where": parse_key_values(options["where"], "--where")}


def _payout_options() -> Iterator[Any]:
    """Yield the command-line options of ``fedsweep payout``, which divides money among clients.

    They set the terms of payment, how clients' values are computed, and which stored runs are used.
    """
    from fedsweep.results.axes import AXES

    yield from options_of("statements.terms:Terms", without=["budget"])
    yield from _valuation_options()
    yield keyword_option(
        "halting_round", "R", "The last round that counts. Default: all.", type=int
    )
    yield keyword_option(
        "run", "ID", "Pay by this run alone.", rich_help_panel=_CHOOSING_RUNS_PANEL
    )
    for axis in AXES:
        if axis.key:
            yield keyword_option(
                axis.name,
                "VALUE",
                "Choose runs by this axis.",
                type=axis.dtype.to_python(),
                rich_help_panel=_CHOOSING_RUNS_PANEL,
            )


@with_options(_report_options)
def report(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write it here, and leave the sweep alone.")
    ] = None,
    tracking_uri: TrackingUri = None,
    **options: Any,
) -> None:
    """Write a sweep's report to DIR/report/: index.html, figures, and CSV and LaTeX tables.

    Here and in export, an option that is not given takes its value from the `report` section of the
    sweep's config, if that sets it, in place of the default shown.
    """
    written = fedsweep.report(folder, out=out, tracking_uri=tracking_uri, **_parse_where(options))
    print(f"{written['summary']}\n\nReport:  {Path(written['report']).as_uri()}")


@with_options(_report_options)
def export(folder: Folder, table: str, **options: Any) -> None:
    """Print one of a sweep's tables as CSV.

    TABLE is runs, clients, utilities, shapley, measures, contributions, shares, distances,
    optimal_rounds, discrepancies, noise, methods, removal or estimators. For a vertical study it is
    runs, parties, axioms or scores.
    """
    from fedsweep.api.reading import export_pieces
    from fedsweep.pages.tabular import to_csv

    pieces = export_pieces(folder, table, **_parse_where(options))
    # A thread turns each piece into text while the next one is computed.
    with ThreadPoolExecutor(1) as formatter:
        text = formatter.submit(to_csv, next(pieces))
        for piece in pieces:
            if not write_data(text.result()):
                return
            text = formatter.submit(to_csv, piece, header=False)
        write_data(text.result())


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
    """Divide a budget of money among one federation's clients, by their values in a sweep.

    It prints and saves a statement, which reports what each client is paid. Where several
    aggregation strategies or replicates (repeats with another seed) are chosen, the amounts follow
    their mean shares.
    """
    options |= {"where": parse_assignments(where, "--where"), "rounds": _parse_rounds(rounds)}
    print_statement(fedsweep.payout(folder, budget, out=out, **options), as_json)


def print_statement(statement: Any, as_json: bool, with_notes: bool = True) -> None:
    """Print a statement, the report of each client's share or payment, as JSON or as text.

    The text includes the statement's notes if ``with_notes`` is true. If the statement was saved,
    the text ends with its location and the command that verifies it.
    """
    from fedsweep.statements.text import as_text

    print(json.dumps(statement, indent=2) if as_json else as_text(statement, with_notes))
    if statement["statement"] and not as_json:
        folder = Path(statement["statement"].removesuffix("statement.html"))
        print(f"\nStatement:  {(folder / 'statement.html').as_uri()}")
        print(f"Check it:   {shell_command('verify', relative_to_cwd(folder))}")


def _parse_rounds(rounds: str | None) -> tuple[int, int] | None:
    """Parse a range such as "1:10" into its first and last round. None stays None."""
    if rounds is None:
        return None
    first, _, last = rounds.partition(":")
    if not (first.strip().isdecimal() and last.strip().isdecimal()):
        raise fedsweep.InputError(
            f"--rounds takes the first and last round, like 1:10, not {rounds}"
        )
    return int(first), int(last)
