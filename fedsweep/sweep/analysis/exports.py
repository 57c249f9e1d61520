"""This module makes the tables that ``fedsweep export`` prints for a horizontal sweep."""

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.direction import is_direction
from fedsweep.results.axes import AXES, AXIS_DEFAULTS, Axes, paid_metric
from fedsweep.results.federations import StoredRun, final_scores, read_runs
from fedsweep.results.record import Record, Scan
from fedsweep.statements.evidence import games_table
from fedsweep.sweep.analysis.conditions import overall
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.distances import MEASURES, distances, optimal_rounds
from fedsweep.sweep.analysis.estimators import estimator_runs
from fedsweep.sweep.analysis.method_list import list_methods
from fedsweep.sweep.analysis.methods import compare_methods
from fedsweep.sweep.analysis.removal import removal_curves
from fedsweep.sweep.analysis.sample import apply_where, as_paid, load_sample
from fedsweep.sweep.analysis.shares import client_shares
from fedsweep.sweep.analysis.stability import discrepancies, noise
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.report_settings import ReportSettings
from fedsweep.sweep.valuation.runs import values_table
from fedsweep.sweep.valuation.values import why_unsupported

TABLES = (
    "runs",
    "clients",
    "utilities",
    "shapley",
    "measures",
    "contributions",
    "shares",
    "distances",
    "optimal_rounds",
    "discrepancies",
    "noise",
    "methods",
    "removal",
    "estimators",
)
_TABLES_OF_METHODS = ("methods", "removal", "estimators")
"""The tables that compare valuation methods, and so can have several solution concepts."""

_PER_RUN_SCHEMAS = {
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
"""The columns, after ``run_id``, of each table that is exported in pieces."""
_RUNS_IN_A_PIECE = 128


def export(
    record: Record, scan: Scan, table: str, options: Mapping[str, Any]
) -> Iterator[pl.DataFrame]:
    """Yield the rows of one of a sweep's tables of results, in one or more frames.

    ``table`` is one of ``TABLES``. "runs" has each run's settings, status and final scores.
    "clients", "utilities", "shapley" and "measures" come in pieces, and include a diverged
    run's finite rounds. The others, such as "shares" and "methods", summarise all finished runs.

    ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with the
    status of each. ``options`` may select runs with ``where``, and say how scores become shares.
    """
    if table != "runs" and table not in _PER_RUN_SCHEMAS:
        scan = as_paid(scan, options)
    scan, options = apply_where(scan, options)
    settings = ReportSettings.of(record, options)
    conventions = settings.conventions
    if options.get("concept") and len(settings.concepts) > 1 and table not in _TABLES_OF_METHODS:
        raise InputError(f"the table {table} follows one concept; methods and removal take several")
    if table == "runs":
        yield _runs_table(record, scan)
    elif table in _PER_RUN_SCHEMAS:
        yield from _per_run_pieces(record, scan, table, conventions)
    else:
        sample = load_sample(record, scan, conventions)
        if not sample.stored and table in ("shares", *_TABLES_OF_METHODS):
            raise InputError(f"{record.folder} has no finished run")
        contributions = Contributions(sample, conventions, settings.paying)
        warning = contributions.cancellation_warning()
        if warning:
            print(f"Warning: {warning}", file=sys.stderr)
        if table in _TABLES_OF_METHODS:
            yield _table_of_methods(contributions, settings, table)
        else:
            yield _table_across_runs(contributions, table)


def _table_of_methods(
    contributions: Contributions, settings: ReportSettings, table: str
) -> pl.DataFrame:
    """Return one of ``_TABLES_OF_METHODS``, or say what the sweep lacks for it."""
    methods = list_methods(contributions, settings)
    if table == "methods":
        return overall(compare_methods(contributions, methods))
    if table == "removal":
        rows = removal_curves(contributions, methods)
        lack = "every coalition retrained: add retrain to valuation.rule, within valuation.budget"
    else:
        rows = estimator_runs(contributions, methods).drop("panel")
        lack = "sampled games: pass --estimator-budget with fewer coalitions than a round has"
    if rows.is_empty():
        print(f"Warning: the table {table} is empty. It needs {lack}.", file=sys.stderr)
    return rows


def _table_across_runs(contributions: Contributions, table: str) -> pl.DataFrame:
    """Return one of the exported tables that need all of a sweep's runs at once.

    ``contributions`` holds the clients' shares in every run. ``table`` is "contributions" (shares
    per run), "shares" (pooled over runs), "distances" (from the clients' fractions of the
    examples), "noise" (differences between repeats), "optimal_rounds" (where to stop counting
    values) or "discrepancies" (differences between strategies).
    """
    makers: dict[str, Callable[[], pl.DataFrame]] = {
        "contributions": lambda: contribution_table(contributions),
        "shares": lambda: client_shares(contributions).drop("panel", "client_set", "origin"),
        "distances": lambda: distance_table(distances(contributions)),
        "noise": lambda: noise(contributions),
        "optimal_rounds": lambda: optimal_rounds(contributions).drop("panel"),
        "discrepancies": lambda: discrepancies(contributions).drop("panel"),
    }
    return makers[table]()


def _runs_table(record: Record, scan: Scan) -> pl.DataFrame:
    """Return a row for each planned run, with its settings, its status and its final scores.

    ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with the
    status of each.
    """
    axes = Axes(scan.runs)
    stored_scores = list(final_scores(record, scan.runs))
    no_scores = pl.DataFrame(schema={"run_id": pl.String, paid_metric(scan.runs): pl.Float64})
    scores = pl.concat(stored_scores or [no_scores], how="diagonal")
    runs = scan.runs.join(scores, "run_id", "left", maintain_order="left")
    main_axes = [axis.name for axis in AXES if axis.key and not axis.usual]
    first_metric, *other_metrics = scores.columns[1:]
    columns = [
        "run_id",
        *main_axes,
        "rounds",
        "status",
        first_metric,
        "clients",
        *AXIS_DEFAULTS,
        "shard",
    ]
    columns += [*axes.grid, *other_metrics]
    if "ended" in runs.columns:
        columns.append("ended")
    return pl.DataFrame([runs[name] for name in columns])


def _per_run_pieces(
    record: Record, scan: Scan, table: str, conventions: Conventions
) -> Iterator[pl.DataFrame]:
    """Yield each stored run's rows of a table, or one empty frame if no run is stored.

    ``table`` is "clients", "utilities", "measures" or "shapley". ``record`` is the sweep's folder
    of stored results, and ``scan`` lists its planned runs with the status of each. The conventions
    are the choices that turn coalitions' scores into shares, such as the metric, the rounds'
    weights and the solution concept.
    """
    masks_fit_an_integer = table == "utilities" and (scan.runs["clients"] < 64).all()
    casts = {"coalition": pl.Int64} if masks_fit_an_integer else {}
    runs = scan.runs
    if table in ("utilities", "shapley"):
        runs = runs.filter(pl.col("valuation") != "none")
    if table == "shapley":
        pieces = _value_pieces(read_runs(record, runs), conventions)
    else:
        rows_of = {"clients": _client_rows, "utilities": _utility_rows, "measures": _measure_rows}
        pieces = map(rows_of[table], read_runs(record, runs))
    empty = pl.DataFrame(schema={"run_id": pl.String, **_PER_RUN_SCHEMAS[table]})
    yield next(pieces, empty).cast(casts)  # type: ignore[arg-type]
    for piece in pieces:
        yield piece.cast(casts)  # type: ignore[arg-type]


def _client_rows(run: StoredRun) -> pl.DataFrame:
    """Return a row for each of a run's clients, with its number of examples and its name."""
    columns = {"client": np.arange(run.clients), "size": run.sizes, "name": run.names}
    return pl.DataFrame({"run_id": run.run_id, **columns})


def _utility_rows(run: StoredRun) -> pl.DataFrame:
    """Return a table of the test scores of each coalition's model in each round of a run.

    The columns are ``run_id``, ``round``, ``coalition`` (a bit mask of its clients) and one for
    each metric. A coalition that was sampled twice in a round is listed once.
    """
    table = games_table(run.games, run_id=run.run_id)
    if any(game.sampled for game in run.games):
        # An estimator may draw a coalition twice.
        table = table.unique(["round", "coalition"], keep="first", maintain_order=True)
    return table["run_id", "round", "coalition", *run.games[0].scores]


def _measure_rows(run: StoredRun) -> pl.DataFrame:
    """Return a table of the scores that a run's further contribution measures gave.

    A measure, such as cosine similarity, scores each client in each round. The columns are
    ``run_id``, ``measure``, ``round`` (from 1), ``client``, ``value`` and the client's ``name``.
    """
    rows = []
    for name, scores in run.measures.items():
        for (round_index, client), value in np.ndenumerate(scores):
            rows.append(
                (run.run_id, name, round_index + 1, client, float(value), run.names[client])
            )
    return pl.DataFrame(rows, {"run_id": pl.String, **_PER_RUN_SCHEMAS["measures"]}, orient="row")


def _value_pieces(runs: Iterator[StoredRun], conventions: Conventions) -> Iterator[pl.DataFrame]:
    """Yield each client's value, such as its Shapley value, in each round, for many runs at a time.

    ``conventions`` holds the choices by which a run's scores of coalitions become values. An
    ``InputError`` is raised if they do not suit a run, or give no values by round.
    """
    while batch := list(islice(runs, _RUNS_IN_A_PIECE)):
        for run in batch:
            if not (conventions.solver.by_round or is_direction(run.games)):
                raise InputError(
                    f"the {conventions.concept} solves a run's weighted game, so no round has "
                    "values"
                )
            if reason := why_unsupported(run.games, conventions):
                raise InputError(f"run {run.run_id}: {reason}")
        yield values_table([(run.run_id, run.names, run.games) for run in batch], conventions)


def contribution_table(contributions: Contributions) -> pl.DataFrame:
    """Return the table for export that has a row for each client in each finished run.

    Its columns are ``run_id``, ``client``, ``name``, ``total`` (the client's weighted sum of values
    up to ``halting_round``), ``share`` (its fraction of the budget), ``size_share`` (of the
    examples), ``retrained_share`` (by retraining each coalition) and ``optimal_round`` (where the
    first two shares are nearest). ``equal_fallback`` marks runs with no positive total, and
    ``nearly_cancels`` those whose totals sum to nearly zero. If some runs have the direction rule,
    ``overlap`` has each one's, and ``adds_up`` says whether a payout would accept it.
    """
    direction = ["overlap", "adds_up"] if contributions.runs["overlap"].count() else []
    return contributions.by_client().select(
        "run_id",
        "client",
        "halting_round",
        "share",
        "size_share",
        "total",
        "equal_fallback",
        "optimal_round",
        "name",
        "nearly_cancels",
        "retrained_share",
        *direction,
    )


def distance_table(table: pl.DataFrame) -> pl.DataFrame:
    """Return a table of distances with its main columns first, and no internal ones.

    ``table`` has each strategy's mean distances between the clients' shares and their fractions of
    the examples. The result starts with ``dataset``, ``alpha``, ``local_epochs``, ``strategy``,
    ``runs``, ``squared_euclidean`` and ``chebyshev``, and lacks ``panel``, ``variant`` and
    ``algorithm``.
    """
    first = ("dataset", "alpha", "local_epochs", "strategy", "runs", *MEASURES)
    return table.select(*first, pl.exclude(*first, "panel", "variant", "algorithm"))
