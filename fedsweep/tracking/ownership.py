"""Telling the mlflow.db that fedsweep keeps in a sweep's folder from one of the user's own."""

import contextlib
import sqlite3
from pathlib import Path

from fedsweep.errors import InputError
from fedsweep.results.record import Record
from fedsweep.trust import trusted

IN_A_SWEEP_FOLDER = "artifact_uri LIKE 'file:%/mlartifacts/' || run_uuid || '/artifacts'"
"""The SQL condition on runs whose artifacts are where fedsweep puts them."""
_SOMEONE_ELSES = """
SELECT NOT EXISTS (SELECT 1 FROM tags WHERE key LIKE 'fedsweep.%')
AND NOT EXISTS (SELECT 1 FROM experiments WHERE artifact_location LIKE 'file:%/mlartifacts')
AND (EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM experiments WHERE name <> 'Default'))
"""


def _ask(database: Path, question: str) -> bool:
    """Run a yes-or-no query without writing. A database that lacks MLflow's tables answers yes."""
    if not database.is_file() or not database.stat().st_size:
        return False
    try:
        address = f"{database.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            return bool(connection.execute(question).fetchone()[0])
    except sqlite3.DatabaseError as error:  # MLflow reports a damaged file when it opens it.
        return "no such" in str(error)


def check_database(database: Path) -> None:
    if _ask(database, _SOMEONE_ELSES):
        raise InputError(
            f"{database} is not fedsweep's, and logging there would change it; move it away, or "
            "name another store with --tracking-uri"
        )


def untrusted_artifacts(record: Record) -> str | None:
    """The reason, if any, to serve a copy of the database with its artifact paths replaced."""
    elsewhere = f"SELECT EXISTS (SELECT 1 FROM runs WHERE NOT {IN_A_SWEEP_FOLDER})"
    if trusted(record.folder) or not _ask(record.folder / "mlflow.db", elsewhere):
        return None
    return f"{record.folder} is not known to be yours, and its mlflow.db points outside it"
