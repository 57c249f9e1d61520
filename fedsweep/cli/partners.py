"""Commands for real partners: value, verify and rename."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli import tables
from fedsweep.cli.sweeps import Address, AsJson, command, resumable
from fedsweep.cli.tables import option
from fedsweep.cli.vertical import Budget

_MOST_SHOWN = 30


def value(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="A table, .npz or image folder each.")
    ],
    label: Annotated[str | None, option("COL", "The column to predict, in tables.")] = None,
    by: Annotated[str | None, option("COL", "In one file, the column that names partners.")] = None,
    test: Annotated[
        Path | None, option("FILE", "The test set. Default: a share of each partner's rows.")
    ] = None,
    positive: Annotated[str | None, option("VALUES", "Classes to set against the rest.")] = None,
    ignore: Annotated[list[str] | None, option("COLS", "Columns not to learn from.")] = None,
    metric: Annotated[
        str | None, option("M", "Default: auc, balanced_accuracy or r2, as the label suits.")
    ] = None,
    budget: Budget = None,
    within: Annotated[
        float, typer.Option(metavar="F", help="The most luck in any share, as a 95% half-width.")
    ] = 0.01,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the replicates.")] = 0,
    max_replicates: Annotated[
        int | None, option("N", "Give up there. Default: 8 to 500, by the work.")
    ] = None,
    out: Annotated[Path | None, option("DIR", "Default: sweeps/value.")] = None,
    address: Address = None,
    image_size: Annotated[int | None, option("N", "Scale image files to this side.")] = None,
    test_share: Annotated[float | None, option("F", "Of each one's rows. Default: 0.2.")] = None,
    categorical: tables.Categorical = None,
    group: tables.Group = None,
    keep_columns: tables.KeepColumns = None,
    keep_spelling: tables.KeepSpelling = False,
    delimiter: tables.Delimiter = None,
    decimal: tables.Decimal = None,
    date_order: tables.DateOrder = None,
    sheet: tables.Sheet = None,
    header: tables.Header = None,
    skip_rows: tables.SkipRows = None,
    encoding: tables.Encoding = None,
    missing: tables.Missing = None,
    as_json: AsJson = False,
) -> None:
    """Say what each real partner's data is worth, from their own files. Needs no config.

    It trains a model for each group of partners, repeats that until luck hardly matters, and saves
    a statement.

    \b
    Example:
      fedsweep value sites/*.csv --label disease --budget 100000
    """
    with resumable():
        found = fedsweep.value(
            files,
            label,
            by=by,
            test=test,
            positive=positive,
            ignore=ignore,
            metric=metric,
            budget=budget,
            within=within,
            seed=seed,
            max_replicates=max_replicates,
            image_size=image_size,
            out=out,
            address=address,
            test_share=test_share,
            categorical=categorical,
            group=group,
            keep_columns=keep_columns,
            keep_spelling=keep_spelling or None,
            delimiter=delimiter,
            decimal=decimal,
            date_order=date_order,
            sheet=sheet,
            header=header,
            skip_rows=skip_rows,
            encoding=encoding,
            missing=missing,
        )
    print(json.dumps(found, indent=2) if as_json else _value_text(found))


def _value_text(found: Mapping[str, Any]) -> str:
    from fedsweep.metrics import score_text, title
    from fedsweep.reports.statement import amounts_table
    from fedsweep.reports.tabular import printable

    metric, folder = found["metric"], Path(found["statement"])
    base, everyone = (score_text(metric, found["scores"][key]) for key in ("base_rate", "everyone"))
    clients = [{"name": name, **party} for name, party in found["parties"].items()]
    short = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    return "\n".join(
        [
            f"Test {title(metric)}: {everyone} with every partner, and {base} from the base rate.",
            *("", amounts_table(clients, metric, found["budget"]).text(), ""),
            "Luck is what more replicates would remove. The data's range is what other test rows "
            "would change.",
            *(f"Warning: {printable(warning)}" for warning in found["warnings"]),
            f"Statement:  {(folder / 'statement.html').as_uri()}",
            f"Check it:   {command('verify', short)}",
        ]
    )


def verify(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A statement's folder, or one that holds some.")
    ],
    concept: Annotated[
        str | None, option("MODULE:FUNCTION", "Import this rule, if the statement used it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute a statement again from its games. Exits 1, naming each figure, if any differs."""
    from fedsweep.reports.tabular import printable

    found = fedsweep.verify(folder, concept=concept)
    lines = []
    for each in found["statements"]:
        changed = each["differences"]
        verdict = "does NOT hold" if changed else "holds: its figures follow from its games"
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
    from fedsweep.reports.tabular import printable

    given: dict[str, str] = {}
    for pair in names:
        # A name that a client has stated may itself hold the sign.
        old, equals, new = (part.strip() for part in pair.rpartition("="))
        if not (old and equals and new):
            raise fedsweep.InputError(f"a name is given as OLD=NEW, not as {pair!r}")
        if given.setdefault(old, new) != new:
            raise fedsweep.InputError(f"{old!r} is given two names")
    print(f"The clients are now {printable(', '.join(fedsweep.rename(folder, given)))}.")
