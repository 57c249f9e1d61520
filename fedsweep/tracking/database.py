"""What MLflow's client does not do for a database: create it quickly and safely, bring its schema
up to date, and move its artifacts.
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

_EXPERIMENTS = "UPDATE experiments SET artifact_location = :root WHERE artifact_location <> :root"
_RUNS = (
    "UPDATE runs SET artifact_uri = :root || '/' || run_uuid || '/artifacts' "
    "WHERE artifact_uri <> :root || '/' || run_uuid || '/artifacts'"
)
MOVING_ARTIFACTS = {
    "shared": [f"{_EXPERIMENTS} AND name = :name AND artifact_location LIKE 'file:%/mlartifacts'"],
    "own": [f"{_EXPERIMENTS} AND name = :name", f"{_RUNS} AND {IN_A_SWEEP_FOLDER}"],
    "copy": [_EXPERIMENTS, _RUNS],
}
"""By kind of database. Paths that the user set are replaced only in a temporary copy."""
_SCHEMA = "SELECT version_num FROM alembic_version"


def new_client(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return MlflowClient(uri)


def open_database(uri: str, artifacts: str, experiment: str, kind: str) -> "MlflowClient":
    """A client that puts the experiment's artifacts under ``artifacts``, if the sweep has moved."""
    import sqlalchemy

    url = sqlalchemy.make_url(uri)
    sqlite = url.get_backend_name() == "sqlite"
    if sqlite:
        create(Path(url.database or ""))
    options = {"connect_args": {"timeout": 20}} if sqlite else {}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
    # Connecting first also fails at once, where MLflow would try a refused login for minutes.
    with engine.begin() as connection:
        if url.get_backend_name() == "postgresql":  # One client at a time may create the tables.
            connection.execute(sqlalchemy.text("SELECT pg_advisory_xact_lock(240508044)"))
        client = new_client(uri)
        for update in MOVING_ARTIFACTS[kind]:
            connection.execute(sqlalchemy.text(update), {"root": artifacts, "name": experiment})
    return client


@contextlib.contextmanager
def transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path, timeout=20)) as connection, connection:
        yield connection


def create(path: Path) -> None:
    """MLflow cannot open a database whose creation was interrupted or raced: it appears whole."""

    def missing() -> bool:
        return not path.exists() or not path.stat().st_size

    if missing():
        with _draft_of(path) as draft:
            if missing():
                draft.write_bytes(_empty_database())
                with transaction(draft) as connection:
                    default = {"root": (path.absolute().parent / "mlruns" / "0").as_uri()}
                    connection.execute(_EXPERIMENTS, default)
                draft.replace(path)


def bring_up_to_date(path: Path) -> str:
    """Give a folder's own database the installed MLflow's schema, and return that schema's name.

    MLflow's migrations are not transactional, so they run on a copy, which then takes its place.
    """
    create(path)
    if _schema_of(path) != _installed_schema():
        with _draft_of(path) as draft:
            with transaction(path) as old, transaction(draft) as copy:
                old.backup(copy)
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
def _draft_of(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(path.with_name(f".{path.name}.lock")),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow") as scratch,
    ):
        yield Path(scratch) / "mlflow.db"


def _schema_of(path: Path) -> str:
    with transaction(path) as connection:
        return str(connection.execute(_SCHEMA).fetchone()[0])


@cache
def _installed_schema() -> str:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(_empty_database())
        return str(connection.execute(_SCHEMA).fetchone()[0])


@cache
def _empty_database() -> bytes:
    """As the installed MLflow makes it. That takes seconds, so it is kept with the kernels."""

    def made() -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            new_client(sqlite_address(path := Path(scratch) / "mlflow.db")).search_experiments()
            with transaction(path) as connection:
                connection.execute(_EXPERIMENTS, {"root": ""})
            with transaction(path) as connection:
                connection.execute("VACUUM")  # So that no copy holds this user's current folder.
            return path.read_bytes()

    return cached(kernel_folder() / f"mlflow-{version('mlflow')}.db", made)
