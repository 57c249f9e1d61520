"""Reads a sweep's folder, to show its progress and to export its tables."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack, cast

import polars as pl

from fedsweep.api.types import Failure, Recorded, ReportOptions, Status
from fedsweep.errors import unknown_name_error
from fedsweep.kinds import part_of
from fedsweep.pages.result import with_notebook_display
from fedsweep.results.axes import has_recordings, run_title
from fedsweep.results.record import Record


def status(folder: str | Path) -> Status:
    """Return a dict on the progress of the sweep in ``folder``. It is safe while the sweep runs.

    ``runs`` holds the counts ``total``, ``done``, ``failed`` and ``pending``. Diverged runs count
    as done, and again under ``diverged``. ``failures`` lists each error with the runs that it
    stopped. ``damaged`` names result files that fail their checksum.

    If the folder holds training that was recorded from a Flower app, ``recordings`` lists each such
    run with its number of ``rounds`` and whether it has ``ended``, which is None where Flower does
    not tell.
    """
    return with_notebook_display(status_of(Record.open(folder)))


def status_of(record: Record) -> Status:
    """Return a dict on the progress of the sweep whose folder of results is ``record``.

    It has the sweep's ``name`` and ``folder``, and under ``runs`` the counts ``total``, ``done``,
    ``failed`` and ``pending``. ``diverged`` counts the done runs that diverged, and ``superseded``
    the stored runs that are no longer planned. ``failures`` lists each error with its runs, and
    ``damaged`` the corrupt result files. Runs recorded from a Flower app are listed in
    ``recordings``.
    """
    scan = record.scan()
    failed = scan.runs.filter(status="failed")
    failures = (
        failed.with_columns(titles=pl.Series(map(run_title, failed.to_dicts()), dtype=pl.String))
        .group_by("shard", "error", maintain_order=True)
        .agg(pl.col("run_id").alias("runs"), "titles")
    )
    state: Status = {
        "name": record.manifest["name"],
        "folder": str(record.folder),
        "runs": {
            "total": len(scan.runs),
            "done": scan.count("done", "diverged"),
            "failed": scan.count("failed"),
            "pending": scan.count("pending"),
        },
        "diverged": scan.count("diverged"),
        "superseded": scan.superseded,
        "failures": cast(list[Failure], failures.to_dicts()),
        "damaged": [str(path) for path in scan.damaged],
    }
    if has_recordings(scan.runs):
        state["recordings"] = [
            cast(Recorded, {key: row.get(key) for key in Recorded.__annotations__})
            for row in scan.runs.to_dicts()
        ]
    return state


def export(folder: str | Path, table: str, **options: Unpack[ReportOptions]) -> pl.DataFrame:
    """Return a table of the results of the sweep in ``folder``, as a polars frame.

    ``table`` is its name, such as "runs" for the runs' settings or "shares" for the clients' shares
    of the contribution. docs/reference/exports.md lists the tables. ``options`` are those of
    ``report``, which say how clients are valued, such as ``utility`` for the metric.
    """
    return pl.concat(export_pieces(folder, table, **options), how="diagonal")


def export_pieces(
    folder: str | Path, table: str, **options: Unpack[ReportOptions]
) -> Iterator[pl.DataFrame]:
    """Return an iterator over a table of a sweep's results, in frames of some rows each.

    In this way the whole table need not fit in memory. ``folder`` holds the sweep, ``table`` is a
    name such as "runs" or "shares", and ``options`` are those of ``report``, which say how clients
    are valued. Damaged result files are left out, and are named on standard error.
    """
    record = Record.open(folder)
    scan = record.scan()
    for path in scan.damaged:
        print(f"{path} is damaged and left out; `fedsweep rerun` runs it again.", file=sys.stderr)
    exports = part_of(record.kind, "exports")
    if table not in exports.TABLES:
        raise unknown_name_error("table", table, exports.TABLES)
    return exports.export(record, scan, table, options)
