"""Checking that the mlflow.db in a sweep's folder is fedsweep's, and points only inside it."""

import contextlib
import sqlite3
from pathlib import Path

from fedsweep.errors import InputError
from fedsweep.results.record import Record
from fedsweep.trust import trusted

IN_A_SWEEP_FOLDER = "artifact_uri LIKE 'file:%/mlartifacts/' || run_uuid || '/artifacts'"
"""The SQL condition on runs whose artifacts are where fedsweep puts them."""
_IS_SOMEONE_ELSES = """
SELECT NOT EXISTS (SELECT 1 FROM tags WHERE key LIKE 'fedsweep.%')
AND NOT EXISTS (SELECT 1 FROM experiments WHERE artifact_location LIKE 'file:%/mlartifacts')
AND (EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM experiments WHERE name <> 'Default'))
"""
"""Asks whether a database has runs or experiments, of which none is fedsweep's."""
_HAS_ARTIFACTS_ELSEWHERE = f"SELECT EXISTS (SELECT 1 FROM runs WHERE NOT {IN_A_SWEEP_FOLDER})"


def _query_is_true(database: Path, query: str) -> bool:
    """Return the answer to a yes-or-no query on a SQLite file, which is opened read-only.

    A database without MLflow's tables answers True. A missing, empty or damaged file answers False.
    """
    if not database.is_file() or not database.stat().st_size:
        return False
    try:
        address = f"{database.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            return bool(connection.execute(query).fetchone()[0])
    except sqlite3.DatabaseError as error:  # MLflow reports a damaged file when it opens it.
        return "no such" in str(error)


def check_database(database: Path) -> None:
    """Refuse a SQLite file that holds the user's own data and nothing that fedsweep logged."""
    if _query_is_true(database, _IS_SOMEONE_ELSES):
        raise InputError(
            f"{database} is not fedsweep's, and logging there would change it; move it away, or "
            "name another store with --tracking-uri"
        )


def untrusted_artifacts(record: Record) -> str | None:
    """Return why a sweep's mlflow.db is unsafe to serve in MLflow's web interface, or None.

    ``record`` is the sweep's folder of results. Its database is unsafe if the user has not trusted
    the folder and a run's artifact path points somewhere other than a sweep's mlartifacts/, which
    could expose other files. The caller then serves a copy with those paths replaced.
    """
    if trusted(record.folder):
        return None
    if not _query_is_true(record.folder / "mlflow.db", _HAS_ARTIFACTS_ELSEWHERE):
        return None
    return f"{record.folder} is not known to be yours, and its mlflow.db points outside it"
