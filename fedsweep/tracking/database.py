"""What MLflow's client does not do for a database: create it safely, and move its artifacts."""

import tempfile
from pathlib import Path

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient

from fedsweep.tracking.address import sqlite_address
from fedsweep.tracking.ownership import IN_A_SWEEP_FOLDER

_EXPERIMENTS = "UPDATE experiments SET artifact_location = :root WHERE artifact_location <> :root"
_RUNS = (
    "UPDATE runs SET artifact_uri = :root || '/' || run_uuid || '/artifacts' "
    "WHERE artifact_uri <> :root || '/' || run_uuid || '/artifacts'"
)
_UPDATES = {
    "shared": [f"{_EXPERIMENTS} AND name = :name AND artifact_location LIKE 'file:%/mlartifacts'"],
    "own": [f"{_EXPERIMENTS} AND name = :name", f"{_RUNS} AND {IN_A_SWEEP_FOLDER}"],
    "copy": [_EXPERIMENTS, _RUNS],
}
"""By kind of database. Paths that the user set are replaced only in a temporary copy."""


def open_database(uri: str, artifacts: str, experiment: str, kind: str) -> MlflowClient:
    """A client that puts the experiment's artifacts under ``artifacts``, if the sweep has moved."""
    url = sqlalchemy.make_url(uri)
    sqlite = url.get_backend_name() == "sqlite"
    if sqlite:
        _create(Path(url.database or ""))
    options = {"connect_args": {"timeout": 20}} if sqlite else {}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
    # Connecting first also fails at once, where MLflow would try a refused login for minutes.
    with engine.begin() as connection:
        if url.get_backend_name() == "postgresql":  # One client at a time may create the tables.
            connection.execute(sqlalchemy.text("SELECT pg_advisory_xact_lock(240508044)"))
        client = MlflowClient(uri)
        for update in _UPDATES[kind]:
            connection.execute(sqlalchemy.text(update), {"root": artifacts, "name": experiment})
    return client


def _create(path: Path) -> None:
    """MLflow cannot open a database whose creation was interrupted or raced: it appears whole."""

    def missing() -> bool:
        return not path.exists() or not path.stat().st_size

    if not missing():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(path.with_name(f".{path.name}.lock")),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow") as scratch,
    ):
        if missing():
            draft = Path(scratch) / "mlflow.db"
            MlflowClient(sqlite_address(draft)).search_experiments()
            draft.replace(path)
