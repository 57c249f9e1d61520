"""Commands that read a sweep's record: report, export and payout."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.cli.sweeps import AsJson, Folder, TrackingUri, assignments


def _choice(choices: str, text: str) -> Any:
    return typer.Option(metavar=choices, help=f"{text} Default: {choices.split('|')[0]}.")


Utility = Annotated[
    str | None,
    typer.Option(metavar="METRIC", help="Any that is stored. Default: the first of the config's."),
]
Empty = Annotated[
    str | None,
    _choice("previous|zero|chance|omit", "The empty coalition's worth, or omit its term."),
]
Weights = Annotated[str | None, _choice("linear|uniform", "The weight of each round.")]
Negatives = Annotated[str | None, _choice("clip|raw", "What becomes of a negative total.")]
Concept = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Such as banzhaf or prenucleolus, or your own as MODULE:FUNCTION. Default: shapley.",
    ),
]
Halting = Annotated[
    int | None, typer.Option(metavar="R", help="A fixed halting round. Default: each strategy's.")
]
_Select = typer.Option(help="Choose runs by this axis.")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def report(
    folder: Folder,
    utility: Utility = None,
    empty: Empty = None,
    weights: Weights = None,
    halting_round: Halting = None,
    negatives: Negatives = None,
    concept: Concept = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write it here, and leave the sweep alone.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write DIR/report/: index.html, figures, CSV and LaTeX tables.

    Here and in export, the config's `report` section takes the place of the defaults.
    """
    options = _given(utility=utility, empty=empty, weights=weights, negatives=negatives)
    options |= _given(halting_round=halting_round, concept=concept)
    written = fedsweep.report(folder, out=out, tracking_uri=tracking_uri, **options)
    print(f"{written['summary']}\n\nReport:  {Path(written['report']).as_uri()}")


def export(
    folder: Folder,
    table: str,
    utility: Utility = None,
    empty: Empty = None,
    weights: Weights = None,
    halting_round: Halting = None,
    negatives: Negatives = None,
    concept: Concept = None,
) -> None:
    """Print a table as CSV.

    TABLE is runs, clients, utilities, shapley, measures, contributions, shares, distances, noise or
    methods. For a vertical study it is runs, parties, axioms or scores.
    """
    from fedsweep.api.reading import export_pieces
    from fedsweep.reports.tabular import to_csv

    options = _given(utility=utility, empty=empty, weights=weights, negatives=negatives)
    options |= _given(halting_round=halting_round, concept=concept)
    with contextlib.suppress(BrokenPipeError):  # The reader, such as head, has all that it wants.
        for number, piece in enumerate(export_pieces(folder, table, **options)):
            sys.stdout.write(to_csv(piece, header=number == 0))


def payout(
    folder: Folder,
    budget: Annotated[str, typer.Option(metavar="AMOUNT", help="The money to divide.")],
    halting_round: Annotated[
        int | None, typer.Option(metavar="R", help="The last round that counts. Default: all.")
    ] = None,
    rounds: Annotated[
        str | None, typer.Option(metavar="A:B", help="Pay for rounds A to B, both included.")
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Pay by this run alone.")] = None,
    dataset: Annotated[str | None, _Select] = None,
    alpha: Annotated[float | None, _Select] = None,
    seed: Annotated[int | None, _Select] = None,
    local_epochs: Annotated[int | None, _Select] = None,
    strategy: Annotated[str | None, _Select] = None,
    replicate: Annotated[int | None, _Select] = None,
    split: Annotated[str | None, _Select] = None,
    scenario: Annotated[str | None, _Select] = None,
    valuation: Annotated[str | None, _Select] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=VALUE", help="Choose runs by any axis, as in training.lr=0.01."),
    ] = None,
    utility: Utility = None,
    empty: Empty = None,
    weights: Weights = None,
    concept: Concept = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where statements go. Default: DIR/payouts.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Divide a budget among one federation's clients; save a statement.

    Where several strategies or replicates are chosen, the amounts follow their mean shares.
    """
    from fedsweep.reports.statement import as_text

    options = _given(run=run, dataset=dataset, alpha=alpha, seed=seed, local_epochs=local_epochs)
    options |= _given(strategy=strategy, replicate=replicate, split=split, scenario=scenario)
    options |= _given(valuation=valuation, utility=utility, empty=empty, weights=weights)
    options |= _given(concept=concept, halting_round=halting_round, rounds=_period(rounds))
    statement = fedsweep.payout(
        folder, budget, where=assignments(where, "--where"), out=out, **options
    )
    print(json.dumps(statement, indent=2) if as_json else as_text(statement))


def _period(rounds: str | None) -> tuple[int, int] | None:
    if rounds is None:
        return None
    first, _, last = rounds.partition(":")
    if not (first.strip().isdecimal() and last.strip().isdecimal()):
        raise fedsweep.InputError(
            f"--rounds takes the first and last round, like 1:10, not {rounds}"
        )
    return int(first), int(last)
