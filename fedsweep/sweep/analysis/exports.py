"""The tables that ``fedsweep export`` prints."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.results.axes import AXES, USUAL, Axes, paid_metric
from fedsweep.results.federations import StoredRun, final_scores, read_runs
from fedsweep.results.record import Record, Scan
from fedsweep.statements.evidence import games_table
from fedsweep.sweep.analysis.conditions import overall
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.distances import MEASURES, distances, optimal_rounds
from fedsweep.sweep.analysis.methods import methods
from fedsweep.sweep.analysis.sample import load_sample, within
from fedsweep.sweep.analysis.shares import client_shares
from fedsweep.sweep.analysis.stability import discrepancies, noise
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.runs import values_table
from fedsweep.sweep.valuation.values import unsupported

TABLES = (
    *("runs", "clients", "utilities", "shapley", "measures"),
    *(
        "contributions",
        "shares",
        "distances",
        "optimal_rounds",
        "discrepancies",
        "noise",
        "methods",
    ),
)

_PER_RUN = {
    "clients": {"client": pl.Int64, "size": pl.Int64, "name": pl.String},
    "utilities": {
        "round": pl.Int64,
        "coalition": pl.String,
        "accuracy": pl.Float64,
        "loss": pl.Float64,
    },
    "shapley": {
        "round": pl.Int64,
        "client": pl.Int64,
        "value": pl.Float64,
        "stderr": pl.Float64,
        "method": pl.String,
        "name": pl.String,
    },
    "measures": {
        "measure": pl.String,
        "round": pl.Int64,
        "client": pl.Int64,
        "value": pl.Float64,
        "name": pl.String,
    },
}


def export(
    record: Record, scan: Scan, table: str, options: Mapping[str, Any]
) -> Iterator[pl.DataFrame]:
    """A table in pieces. Those of single runs include a diverged run's finite rounds."""
    scan, options = within(scan, options)
    conventions = Conventions.of(record, options)
    if table == "runs":
        yield _runs(record, scan)
    elif table in _PER_RUN:
        yield from _per_run(record, scan, table, conventions)
    else:
        sample = load_sample(record, scan, conventions)
        if not sample.stored and table in ("shares", "methods"):
            raise InputError(f"{record.folder} has no finished run")
        contributions = Contributions(sample, conventions, Conventions.of_payout(record, options))
        if warning := contributions.cancelling():
            print(f"Warning: {warning}", file=sys.stderr)
        across: dict[str, Callable[[Contributions], pl.DataFrame]] = {
            "contributions": contribution_table,
            "shares": lambda found: client_shares(found).drop("panel", "client_set", "origin"),
            "distances": lambda found: distance_table(distances(found)),
            "noise": noise,
            "optimal_rounds": lambda found: optimal_rounds(found).drop("panel"),
            "discrepancies": lambda found: discrepancies(found).drop("panel"),
            "methods": lambda found: overall(methods(found)),
        }
        yield across[table](contributions)


def _runs(record: Record, scan: Scan) -> pl.DataFrame:
    axes, stored = Axes(scan.runs), list(final_scores(record, scan.runs))
    none = pl.DataFrame(schema={"run_id": pl.String, paid_metric(scan.runs): pl.Float64})
    scores = pl.concat(stored or [none], how="diagonal")
    runs = scan.runs.join(scores, "run_id", "left", maintain_order="left")
    named = [axis.name for axis in AXES if axis.key and not axis.usual]
    first, *others = scores.columns[1:]
    columns = ["run_id", *named, "rounds", "status", first, "clients", *USUAL, "shard"]
    others += ["ended"] * ("ended" in runs.columns)
    return pl.DataFrame([runs[name] for name in (*columns, *axes.grid, *others)])


def _per_run(
    record: Record, scan: Scan, table: str, conventions: Conventions
) -> Iterator[pl.DataFrame]:
    narrow = table == "utilities" and (scan.runs["clients"] < 64).all()
    masks = {"coalition": pl.Int64} if narrow else {}
    make = {"clients": _clients, "utilities": _utilities, "measures": _measures}
    pieces = (make.get(table, _values)(run, conventions) for run in read_runs(record, scan.runs))
    empty = pl.DataFrame(schema={"run_id": pl.String, **_PER_RUN[table]})
    yield next(pieces, empty).cast(masks)  # type: ignore[arg-type]
    yield from (piece.cast(masks) for piece in pieces)  # type: ignore[arg-type]


def _clients(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    columns = {"client": np.arange(run.clients), "size": run.sizes, "name": run.names}
    return pl.DataFrame({"run_id": run.run_id, **columns})


def _utilities(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    """An estimator may draw a coalition twice, and this lists it once."""
    table = games_table(run.games, run_id=run.run_id)
    if any(game.method != "exact" for game in run.games):
        table = table.unique(["round", "coalition"], keep="first", maintain_order=True)
    return table["run_id", "round", "coalition", *run.games[0].scores]


def _measures(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    rows = [
        (run.run_id, name, number + 1, client, float(value), run.names[client])
        for name, scores in run.measures.items()
        for (number, client), value in np.ndenumerate(scores)
    ]
    return pl.DataFrame(rows, {"run_id": pl.String, **_PER_RUN["measures"]}, orient="row")


def _values(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    if not conventions.solver.by_round:
        raise InputError(
            f"the {conventions.concept} solves a run's weighted game, so no round has values"
        )
    if reason := unsupported(run.games, conventions):
        raise InputError(f"run {run.run_id}: {reason}")
    return values_table(run.run_id, run.names, run.games, conventions)


def contribution_table(contributions: Contributions) -> pl.DataFrame:
    return contributions.by_client().select(
        *("run_id", "client", "halting_round", "share", "size_share"),
        *("total", "equal_fallback", "optimal_round", "name", "nearly_cancels", "retrained_share"),
    )


def distance_table(table: pl.DataFrame) -> pl.DataFrame:
    first = ("dataset", "alpha", "local_epochs", "strategy", "runs", *MEASURES)
    return table.select(*first, pl.exclude(*first, "panel", "variant", "algorithm"))
