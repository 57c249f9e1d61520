"""Commands for real partners: value, dictionary, summary, verify and rename."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli.options import TABLES_PANEL, options_of, with_options
from fedsweep.cli.results import print_statement
from fedsweep.cli.sweeps import Address, AsJson, nearby, resumable
from fedsweep.errors import counted, printable

_MOST_SHOWN = 30


@with_options(
    lambda: [
        *options_of("partners.options:ValueOptions"),
        *options_of("clients.config:TableOptions", TABLES_PANEL),
    ]
)
def value(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A table, .npz, image folder or summary each."),
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: sweeps/value.")] = None,
    address: Address = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what each real partner's data is worth, from their files or summaries. Needs no config.

    It pays for what each partner's rows add to a model of them all, and saves a statement.

    \b
    Example:
      fedsweep value sites/*.csv --label disease --budget 100000
    """
    with resumable():
        statement = fedsweep.value(files, out=out, address=address, **options)
    print_statement(statement, as_json, with_notes=False)  # They were shown before the training.


_READING = "partners.summaries.options:SummaryReading", TABLES_PANEL


@with_options(
    lambda: [*options_of("partners.summaries.options:Predicting"), *options_of(*_READING)]
)
def dictionary(
    table: Annotated[Path, typer.Argument(help="Any one partner's table.")],
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("study.yaml"),
    **options: Any,
) -> None:
    """Draft the dictionary of columns that partners agree on before they summarise.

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


@with_options(lambda: options_of(*_READING))
def summary(
    table: Annotated[Path, typer.Argument(help="Your table. It stays with you.")],
    dictionary: Annotated[Path, typer.Option(metavar="FILE", help="The agreed dictionary.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="Yours, for the statement.")],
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
    """Write the private summary that leaves a partner, and a sheet that says what is in it.

    \b
    Example:
      fedsweep summary oslo.csv --dictionary study.yaml --name oslo --period "2026 Q4"
    """
    made = fedsweep.summary(
        table,
        dictionary,
        name,
        out=out,
        period=period,
        accept_weaker_privacy=accept_weaker_privacy,
        **options,
    )
    guarantee = "as exact sums"
    if made["privacy"]:
        guarantee = "with ε = {epsilon:g}, δ = {delta:g}".format(**made["privacy"])
    people = counted(made["people"], "person", "people")
    print(f"Summarised {counted(made['rows'], 'row')} of {people}, {guarantee}.", flush=True)
    if made["reused"]:
        print("The ledger already had this summary, so no more privacy was spent.", flush=True)
    _print_notes(made["notes"])
    print(f"Send:                         {nearby(Path(made['summary']))}")
    print(f"For your data protection:     {Path(made['sheet']).as_uri()}")


def _print_notes(notes: list[str]) -> None:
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
            help="Your own, to check that it was used; or all, to check the values too.",
        ),
    ] = None,
    concept: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Import this rule, if the statement used it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute a statement again from its evidence. Exits 1, naming each figure, if any differs."""
    found = fedsweep.verify(folder, concept=concept, summaries=files or ())
    lines = []
    for each in found["statements"]:
        changed = each["differences"]
        verdict = "does NOT hold" if changed else "holds: its figures follow from its evidence"
        lines += [f"{each['folder']} {verdict}.", *(f"  {line}" for line in changed[:_MOST_SHOWN])]
        more = len(changed) - _MOST_SHOWN
        lines += [f"  and {more:,} more, which --json lists"] * (more > 0)
        lines += [f"  Note: {note}" for note in each["notes"]]
    print(json.dumps(found, indent=2) if as_json else "\n".join(map(printable, lines)))
    if not found["holds"]:
        raise typer.Exit(1)


def rename(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A recording's folder.")],
    names: Annotated[list[str], typer.Argument(metavar="OLD=NEW...")],
) -> None:
    """Name a recording's clients, which Flower knows only by node id."""
    given: dict[str, str] = {}
    for pair in names:
        # A name that a client has stated may itself hold the sign.
        old, equals, new = (part.strip() for part in pair.rpartition("="))
        if not (old and equals and new):
            raise fedsweep.InputError(f"a name is given as OLD=NEW, not as {pair!r}")
        if given.setdefault(old, new) != new:
            raise fedsweep.InputError(f"{old!r} is given two names")
    print(f"The clients are now {printable(', '.join(fedsweep.rename(folder, given)))}.")
