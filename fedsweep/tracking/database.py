"""Creating, upgrading and opening MLflow's SQL databases.

This covers what MLflow's client does not do: creating a database quickly and safely, bringing its
schema up to date, and correcting its artifact paths after the sweep's folder has moved.
"""

import contextlib
import logging
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from fedsweep.cache import cached
from fedsweep.folders import kernel_folder
from fedsweep.tracking.address import sqlite_address
from fedsweep.tracking.ownership import IN_A_SWEEP_FOLDER

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MOVE_EXPERIMENTS = (
    "UPDATE experiments SET artifact_location = :root WHERE artifact_location <> :root"
)
_MOVE_RUNS = (
    "UPDATE runs SET artifact_uri = :root || '/' || run_uuid || '/artifacts' "
    "WHERE artifact_uri <> :root || '/' || run_uuid || '/artifacts'"
)
ARTIFACT_PATH_UPDATES = {
    "shared": [
        f"{_MOVE_EXPERIMENTS} AND name = :name AND artifact_location LIKE 'file:%/mlartifacts'"
    ],
    "own": [f"{_MOVE_EXPERIMENTS} AND name = :name", f"{_MOVE_RUNS} AND {IN_A_SWEEP_FOLDER}"],
    "copy": [_MOVE_EXPERIMENTS, _MOVE_RUNS],
}
"""The SQL that points artifact paths at ``:root``, for each kind of database.

A ``shared`` database is one that the user named, ``own`` is the sweep folder's mlflow.db, and
``copy`` is a temporary copy of that. Paths that the user set are replaced only in a copy.
"""
_FEW_RUNS = 200
"""Any query on this many runs is quick."""
_SCHEMA_QUERY = "SELECT version_num FROM alembic_version"


def new_client(uri: str) -> "MlflowClient":
    """Import MLflow and return a client for an address, with MLflow's log cut down to warnings."""
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return MlflowClient(uri)


def open_database(uri: str, artifacts: str, experiment: str, kind: str) -> "MlflowClient":
    """Return an MLflow client for the SQL database at ``uri``, and create any missing tables.

    In case the sweep's folder has moved, the named experiment's artifact paths are pointed at the
    address ``artifacts``.

    ``kind`` says which stored paths may change. It is "shared" for a database that the user named,
    "own" for the sweep folder's mlflow.db, or "copy" for a temporary copy of that. Paths that the
    user set are replaced only in a copy.
    """
    import sqlalchemy

    url = sqlalchemy.make_url(uri)
    options = {}
    if url.get_backend_name() == "sqlite":
        create_database(Path(url.database or ""))
        options["connect_args"] = {"timeout": 20}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
    # Connecting first also fails at once, where MLflow would try a refused login for minutes.
    with engine.begin() as connection:
        if url.get_backend_name() == "postgresql":  # One client at a time may create the tables.
            connection.execute(sqlalchemy.text("SELECT pg_advisory_xact_lock(240508044)"))
        client = new_client(uri)
        for update in ARTIFACT_PATH_UPDATES[kind]:
            connection.execute(sqlalchemy.text(update), {"root": artifacts, "name": experiment})
    return client


@contextlib.contextmanager
def transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to a SQLite file. Commit after the block, or roll back if it fails."""
    with contextlib.closing(sqlite3.connect(path, timeout=20)) as connection, connection:
        yield connection


def refresh_statistics(path: Path) -> None:
    """Have SQLite count its tables again, if the number of runs has grown by half since it did.

    Without such statistics it picks the wrong index, and MLflow takes half a minute to sort 20,000
    runs by a metric.
    """
    with transaction(path) as connection:
        (runs,) = connection.execute("SELECT count(*) FROM runs").fetchone()
        counted = None
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_stat1'").fetchone():
            query = "SELECT max(CAST(stat AS INTEGER)) FROM sqlite_stat1 WHERE tbl = 'runs'"
            (counted,) = connection.execute(query).fetchone()
        if runs <= max(_FEW_RUNS, 1.5 * (counted or 0)):
            return
        connection.execute("PRAGMA analysis_limit = 10000")
        connection.execute("BEGIN IMMEDIATE")
        # This changes the schema, which makes a running MLflow server read the statistics again.
        connection.execute("DROP TABLE IF EXISTS sqlite_stat1")
        connection.execute("ANALYZE")


def create_database(path: Path) -> None:
    """Create an empty MLflow database in a SQLite file, unless the file already has content."""
    if _has_content(path):
        return
    # MLflow cannot open a database whose creation was interrupted or raced, so it is made as a
    # draft and then renamed.
    with _locked_draft(path) as draft:
        if _has_content(path):  # Another process made it while this one waited for the lock.
            return
        draft.write_bytes(_empty_database())
        with transaction(draft) as connection:
            default_artifacts = (path.absolute().parent / "mlruns" / "0").as_uri()
            connection.execute(_MOVE_EXPERIMENTS, {"root": default_artifacts})
        draft.replace(path)


def _has_content(path: Path) -> bool:
    """Return whether a file exists and is not empty."""
    return path.exists() and path.stat().st_size > 0


def bring_up_to_date(path: Path) -> str:
    """Create an MLflow database in a SQLite file, or upgrade it to the installed MLflow's schema.

    Return the id of that schema, which is its Alembic revision, such as "f4a9b2c7d1e6". An
    ``OSError`` is raised if the upgrade fails.
    """
    create_database(path)
    if _schema_of(path) != _installed_schema():
        # MLflow's migrations are not transactional, so they run on a copy that then takes the
        # database's place.
        with _locked_draft(path) as draft:
            with transaction(path) as original, transaction(draft) as copy:
                original.backup(copy)
            command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_address(draft)]
            result = subprocess.run(command, cwd=draft.parent, capture_output=True, text=True)
            if result.returncode:
                raise OSError(
                    f"MLflow {version('mlflow')} cannot upgrade {path}, which a later MLflow may "
                    f"have written: {result.stderr.strip().splitlines()[-1]}"
                )
            draft.replace(path)
    return _installed_schema()


@contextlib.contextmanager
def _locked_draft(path: Path) -> Iterator[Path]:
    """Lock a database file, and yield a temporary path near it at which to build a replacement."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(path.with_name(f".{path.name}.lock")),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow") as scratch,
    ):
        yield Path(scratch) / "mlflow.db"


def _schema_of(path: Path) -> str:
    """Return the id of the schema that an MLflow database in a SQLite file has."""
    with transaction(path) as connection:
        return str(connection.execute(_SCHEMA_QUERY).fetchone()[0])


@cache
def _installed_schema() -> str:
    """Return the id of the schema that the installed MLflow gives to a new database."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(_empty_database())
        return str(connection.execute(_SCHEMA_QUERY).fetchone()[0])


@cache
def _empty_database() -> bytes:
    """Return the bytes of an empty SQLite database for the installed MLflow, from a disk cache."""
    # MLflow takes seconds to make one, so it is cached beside the compiled kernels.
    return cached(kernel_folder() / f"mlflow-{version('mlflow')}.db", _make_empty_database)


def _make_empty_database() -> bytes:
    """Have MLflow create a SQLite database, and return its bytes with no local path in them."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "mlflow.db"
        new_client(sqlite_address(path)).search_experiments()
        with transaction(path) as connection:
            connection.execute(_MOVE_EXPERIMENTS, {"root": ""})
        with transaction(path) as connection:
            connection.execute("VACUUM")  # So that no copy holds this user's current folder.
        return path.read_bytes()
