"""The tables that ``fedsweep export`` prints."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.distances import distances
from fedsweep.analysis.sample import VARIANT, load_sample
from fedsweep.analysis.stability import noise
from fedsweep.analysis.values import round_values, unsupported
from fedsweep.errors import InputError
from fedsweep.results.horizontal import StoredRun, read_runs
from fedsweep.results.record import Record, Survey

AXES = ["dataset", "alpha", "seed", "local_epochs", "strategy", "replicate"]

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
    },
}


def export(
    record: Record, survey: Survey, table: str, conventions: Conventions
) -> Iterator[pl.DataFrame]:
    """A table in pieces. Those of single runs include a diverged run's finite rounds."""
    if table == "runs":
        yield _runs(record, survey)
    elif table in _PER_RUN:
        yield from _per_run(record, survey, table, conventions)
    else:
        contributions = Contributions(load_sample(record, survey, conventions), conventions)
        if table == "contributions":
            yield contribution_table(contributions)
        else:
            yield (
                distance_table(distances(contributions))
                if table == "distances"
                else noise(contributions)
            )


def _runs(record: Record, survey: Survey) -> pl.DataFrame:
    stored = [f.select("run_id", "accuracy") for f in record.read(survey.runs, ["accuracy"])]
    none = pl.DataFrame(schema={"run_id": pl.String, "accuracy": pl.Float64})
    runs = survey.runs.join(pl.concat([none, *stored]), "run_id", "left", maintain_order="left")
    return runs.select(
        "run_id", *AXES, "rounds", "status", "accuracy", "clients", *VARIANT, "shard"
    )


def _per_run(
    record: Record, survey: Survey, table: str, conventions: Conventions
) -> Iterator[pl.DataFrame]:
    narrow = table == "utilities" and (survey.runs["clients"] < 64).all()
    masks = {"coalition": pl.Int64} if narrow else {}
    pieces = (
        {"clients": _clients, "utilities": _utilities, "shapley": shapley_table}[table](
            run, conventions
        )
        for run in read_runs(record, survey.runs)
    )
    empty = pl.DataFrame(schema={"run_id": pl.String, **_PER_RUN[table]})
    yield next(pieces, empty).cast(masks)  # type: ignore[arg-type]
    yield from (piece.cast(masks) for piece in pieces)  # type: ignore[arg-type]


def _clients(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    columns = {"client": np.arange(run.clients), "size": run.sizes, "name": run.names}
    return pl.DataFrame({"run_id": run.run_id, **columns})


def _utilities(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    return run.utilities()


def shapley_table(run: StoredRun, conventions: Conventions) -> pl.DataFrame:
    if conventions.concept == "prenucleolus":
        raise InputError("the prenucleolus solves a run's weighted game, so no round has values")
    if reason := unsupported(run, conventions):
        raise InputError(f"run {run.run_id}: {reason}")
    values, stderr = round_values(run, conventions)
    methods = [game.method for game in run.irregular] if run.irregular else ["exact"] * run.rounds
    number, client = np.divmod(np.arange(values.size), run.clients)
    columns = {"round": number + 1, "client": client, "value": values.ravel()}
    frame = pl.DataFrame(columns | {"stderr": stderr.ravel()})
    frame = frame.with_columns(method=pl.Series(methods, dtype=pl.String).gather(number))
    return frame.select(pl.lit(run.run_id).alias("run_id"), pl.all())


def contribution_table(contributions: Contributions) -> pl.DataFrame:
    return contributions.by_client().select(
        *("run_id", "client", "halting_round", "share", "size_share"),
        *("total", "equal_fallback", "optimal_round", "name"),
    )


def distance_table(table: pl.DataFrame) -> pl.DataFrame:
    first = [
        "dataset",
        "alpha",
        "local_epochs",
        "strategy",
        "runs",
        "squared_euclidean",
        "chebyshev",
    ]
    return table.select(*first, pl.exclude(*first, "panel", "algorithm"))
