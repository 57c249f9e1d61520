"""Defines the commands for real partners: value, dictionary, summary, verify and rename."""

import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli.options import TABLES_PANEL, options_of, with_options
from fedsweep.cli.results import print_statement
from fedsweep.cli.sweeps import Address, AsJson, explain_how_to_resume, relative_to_cwd
from fedsweep.errors import counted, printable

_MAX_DIFFERENCES_LISTED = 30


def _value_options() -> Iterator[Any]:
    """Yield the command-line options of ``fedsweep value``: for valuing, and for reading tables."""
    yield from options_of("partners.options:ValueOptions")
    yield from options_of("clients.config:TableOptions", TABLES_PANEL)


def _summary_options() -> Iterator[Any]:
    """Yield the command-line options of ``fedsweep summary`` that say how to read a table."""
    yield from options_of("partners.summaries.options:SummaryReading", TABLES_PANEL)


def _dictionary_options() -> Iterator[Any]:
    """Yield the command-line options of ``fedsweep dictionary``: the label, and table reading."""
    yield from options_of("partners.summaries.options:Predicting")
    yield from _summary_options()


@with_options(_value_options)
def value(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Each partner's table, .npz, image folder or summary."
        ),
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: sweeps/value.")] = None,
    address: Address = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what each real partner's data is worth, from their files or summaries. Needs no config.

    It pays for what each partner's rows add to a model of them all, and saves a statement, which
    reports each partner's share. A summary is the file that `fedsweep summary` makes from a table.

    \b
    Example:
      fedsweep value sites/*.csv --label disease --budget 100000
    """
    with explain_how_to_resume():
        statement = fedsweep.value(files, out=out, address=address, **options)
    print_statement(statement, as_json, with_notes=False)  # They were shown before the training.


@with_options(_dictionary_options)
def dictionary(
    table: Annotated[Path, typer.Argument(help="Any one partner's table.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Default: study.yaml.")] = Path(
        "study.yaml"
    ),
    **options: Any,
) -> None:
    """Draft a data dictionary: a YAML file that describes the label and columns of a table.

    Partners agree on this file first. Each then uses it with `fedsweep summary` to compute
    statistics that it can share in place of its rows.

    \b
    Example:
      fedsweep dictionary oslo.csv --label disease --out study.yaml
    """
    if "label" not in options:
        raise fedsweep.InputError("name the column to predict with --label COL")
    drafted = fedsweep.dictionary(table, out=out, **options)
    _print_notes(drafted["notes"])
    if drafted["person"]:
        people = f"People are identified by {' and '.join(map(repr, drafted['person']))}."
    else:
        people = "Each row is taken for a different person."
    print(f"Drafted {out}, with {counted(len(drafted['columns']), 'column')}. {printable(people)}")
    print("Read it before you share it, since it describes your rows without noise.")
    print(
        f"Then each partner runs: fedsweep summary TABLE --dictionary {shlex.quote(str(out))} "
        "--name NAME --period PERIOD"
    )


@with_options(_summary_options)
def summary(
    table: Annotated[Path, typer.Argument(help="Your table. It stays with you.")],
    dictionary: Annotated[Path, typer.Option(metavar="FILE", help="The agreed dictionary.")],
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Your name, as statements will show it.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: NAME.json.")] = None,
    period: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The period that it covers, such as 2026 Q4.")
    ] = None,
    accept_weaker_privacy: Annotated[
        bool,
        typer.Option(
            "--accept-weaker-privacy",
            help="Consent to a dictionary that protects less than the default.",
        ),
    ] = False,
    **options: Any,
) -> None:
    """Write a private summary of your table to send out, and a sheet that says what is in it.

    The summary is a JSON file of sums over your rows, from which `fedsweep value` values your data.
    The dictionary is the file that all partners agreed on. It lists the columns, and says whether
    noise is added for differential privacy.

    \b
    Example:
      fedsweep summary oslo.csv --dictionary study.yaml --name oslo --period "2026 Q4"
    """
    result = fedsweep.summary(
        table,
        dictionary,
        name,
        out=out,
        period=period,
        accept_weaker_privacy=accept_weaker_privacy,
        **options,
    )
    privacy = result["privacy"]
    if privacy:
        guarantee = f"with ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g}"
    else:
        guarantee = "as exact sums"
    people = counted(result["people"], "person", "people")
    print(f"Summarised {counted(result['rows'], 'row')} of {people}, {guarantee}.", flush=True)
    if result["reused"]:
        print("The ledger already had this summary, so no more privacy was spent.", flush=True)
    _print_notes(result["notes"])
    print(f"Send:                         {relative_to_cwd(Path(result['summary']))}")
    print(f"For your data protection:     {Path(result['sheet']).as_uri()}")


def _print_notes(notes: list[str]) -> None:
    """Print notes to standard error, with any control characters made harmless."""
    for note in notes:
        print(printable(note), file=sys.stderr)


def verify(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A statement's folder, or one that holds some.")
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SUMMARY]...",
            help="Your own summary, to check that it was used; or all, to check the values too.",
        ),
    ] = None,
    concept: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Import this rule, if the statement used it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Recompute a saved payout statement from the results stored with it, and compare the two.

    A statement reports each partner's share or payment. The command exits with 1, naming each
    figure, if any differs.
    """
    result = fedsweep.verify(folder, concept=concept, summaries=files or ())
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        lines = [line for statement in result["statements"] for line in _verdict_lines(statement)]
        print("\n".join(map(printable, lines)))
    if not result["holds"]:
        raise typer.Exit(1)


def _verdict_lines(statement: Mapping[str, Any]) -> Iterator[str]:
    """Yield lines that say whether a saved payout report matched its recomputation.

    ``statement`` is the result of checking one report. It has the report's ``folder``, the
    ``differences`` that were found, and ``notes``. The verdict comes first, then the first few
    differences, and then the notes.
    """
    differences = statement["differences"]
    verdict = "does NOT hold" if differences else "holds: its figures follow from its evidence"
    yield f"{statement['folder']} {verdict}."
    if statement["id"]:
        yield f"  Its id is {statement['id']}. The other parties' copies must have the same id."
    for difference in differences[:_MAX_DIFFERENCES_LISTED]:
        yield f"  {difference}"
    unlisted = len(differences) - _MAX_DIFFERENCES_LISTED
    if unlisted > 0:
        yield f"  and {unlisted:,} more, which --json lists"
    for note in statement["notes"]:
        yield f"  Note: {note}"


def rename(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A recording's folder.")],
    names: Annotated[list[str], typer.Argument(metavar="OLD=NEW...")],
) -> None:
    """Name the clients of a recorded Flower federation, which Flower knows only by node id.

    DIR is the folder in which fedsweep recorded the training. Each OLD=NEW gives a client's present
    name and its new one.
    """
    renames: dict[str, str] = {}
    for pair in names:
        # The split is at the last "=", because a name that a client has stated may hold one.
        old, equals, new = (part.strip() for part in pair.rpartition("="))
        if not (old and equals and new):
            raise fedsweep.InputError(f"a name is given as OLD=NEW, not as {pair!r}")
        if renames.setdefault(old, new) != new:
            raise fedsweep.InputError(f"{old!r} is given two names")
    clients = fedsweep.rename(folder, renames)
    print(f"The clients are now {printable(', '.join(clients))}.")
