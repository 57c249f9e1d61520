"""Writing a folder's own mlflow.db directly, with many runs in one transaction.

MLflow's client takes six commits a run, and seconds to import. The rows here are those that it
would write, on the schemas that tests/tracking/test_sqlite.py has compared with it.
"""

import math
import shutil
import sqlite3
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from fedsweep.tracking.database import ARTIFACT_PATH_UPDATES, transaction
from fedsweep.tracking.entry import LONGEST_NAME, MlflowRun, mlflow_key
from fedsweep.tracking.experiment import EXPERIMENT_TAGS, Experiment, LoggedRun, start_and_end

TESTED_SCHEMAS = {"f4a9b2c7d1e6"}
"""The schemas that may be written directly, by their ids in MLflow's table alembic_version."""

_METRIC_COLUMNS = "(key, value, timestamp, run_uuid, step, is_nan) VALUES (?, ?, ?, ?, ?, ?)"
_INSERTS = {
    "runs": "(run_uuid, name, status, start_time, end_time, artifact_uri, experiment_id, "
    "source_type, source_name, entry_point_name, user_id, source_version, lifecycle_stage) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, 'UNKNOWN', '', '', 'unknown', '', 'active')",
    "tags": "(key, value, run_uuid) VALUES (?, ?, ?)",
    "params": "(key, value, run_uuid) VALUES (?, ?, ?)",
    "metrics": _METRIC_COLUMNS,
    "latest_metrics": _METRIC_COLUMNS,
}
"""For each table that holds part of a run, the SQL that follows ``INSERT INTO table``."""
_UPDATE_RUN = "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?"
_LIST_RUNS = (
    "SELECT run_uuid, status FROM runs WHERE experiment_id = ? AND lifecycle_stage = 'active' "
    "ORDER BY start_time DESC, run_uuid"
)
_LIST_OUR_TAGS = "SELECT run_uuid, key, value FROM tags WHERE key GLOB 'fedsweep.*'"
_FIND_EXPERIMENT = (
    "SELECT experiment_id, lifecycle_stage FROM experiments "
    "WHERE workspace = 'default' AND name = ?"
)


class SqliteExperiment(Experiment):
    """An MLflow experiment in a SQLite file, which is read and written without importing MLflow.

    Args:
        path: The database, whose schema must be one of ``TESTED_SCHEMAS``.
        name: The experiment's name.
        artifacts: The ``file:`` address of the folder for its artifacts.
        kind: A key of ``ARTIFACT_PATH_UPDATES``, which says which stored paths are moved there.
    """

    def __init__(self, path: Path, name: str, artifacts: str, kind: str) -> None:
        """Open the experiment ``name`` in the SQLite file ``path``, creating or undeleting it.

        Stored artifact paths are pointed at the address ``artifacts``, in case the folder has
        moved. ``kind`` says which may change: it is "own" for the sweep's mlflow.db, or "copy" for
        a temporary copy, in which even paths that the user set are replaced.
        """
        self.path = path
        self.artifacts = artifacts
        with transaction(path) as connection:
            for update in ARTIFACT_PATH_UPDATES[kind]:
                connection.execute(update, {"root": artifacts, "name": name})
            row = connection.execute(_FIND_EXPERIMENT, [name]).fetchone()
            if row is None:
                row = _create_experiment(connection, name, artifacts)
            experiment_id, lifecycle_stage = row
            self.id = str(experiment_id)
            if lifecycle_stage == "deleted":
                _restore_experiment(connection, self.id)

    def runs(self, marked: str | None = None) -> list[LoggedRun]:
        """Return the MLflow id, status and tags of this experiment's undeleted runs, latest first.

        Only tags that start with "fedsweep." are read. If ``marked`` is given, it is such a tag's
        name, and only runs that have that tag are returned.
        """
        tags: dict[str, dict[str, str]] = defaultdict(dict)
        with transaction(self.path) as connection:
            rows = connection.execute(_LIST_RUNS, [self.id]).fetchall()
            for mlflow_id, key, value in connection.execute(_LIST_OUR_TAGS):
                tags[mlflow_id][key] = value
        runs = (LoggedRun(mlflow_id, status, tags[mlflow_id]) for mlflow_id, status in rows)
        return [run for run in runs if marked is None or marked in run.tags]

    def add(self, entries: Sequence[MlflowRun]) -> list[str]:
        """Write each entry as a new run, all in one commit, and return the runs' MLflow ids."""
        by_id = {_new_run_id(): entry for entry in entries}
        rows = self._rows(by_id)
        try:
            self._place_files(by_id)
            with transaction(self.path) as connection:
                for table, columns in _INSERTS.items():
                    connection.executemany(f"INSERT INTO {table} {columns}", rows[table])
        except BaseException:
            for mlflow_id in by_id:
                shutil.rmtree(self._folder_of(mlflow_id), ignore_errors=True)
            raise
        return list(by_id)

    def update(self, entries: Mapping[str, MlflowRun]) -> None:
        """Add metrics and files to open runs, which are keyed by MLflow id, and set their tags."""
        rows = self._rows(entries)
        self._place_files(entries)
        ends = [(status, end, mlflow_id) for mlflow_id, _, status, _, end, *_ in rows["runs"]]
        with transaction(self.path) as connection:
            for table in ("tags", "metrics", "latest_metrics"):
                connection.executemany(f"REPLACE INTO {table} {_INSERTS[table]}", rows[table])
            connection.executemany(_UPDATE_RUN, ends)

    def _folder_of(self, mlflow_id: str) -> Path:
        """Return the folder that holds a run's artifacts."""
        return Path(unquote(urlsplit(self.artifacts).path)) / mlflow_id

    def _place_files(self, entries: Mapping[str, MlflowRun]) -> None:
        """Put the files of entries, which are keyed by MLflow id, among their runs' artifacts."""
        for mlflow_id, entry in entries.items():
            for name, source in entry.files.items():
                target = self._folder_of(mlflow_id) / "artifacts" / name
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    target.hardlink_to(source)  # A saved model then takes no more space.
                except OSError:
                    shutil.copyfile(source, target)

    def _rows(self, entries: Mapping[str, MlflowRun]) -> dict[str, list[tuple[Any, ...]]]:
        """Return the SQL rows, by table, that store entries which are keyed by their MLflow ids."""
        rows: dict[str, list[tuple[Any, ...]]] = {table: [] for table in _INSERTS}
        for mlflow_id, entry in entries.items():
            for table, new_rows in self._rows_by_table(mlflow_id, entry).items():
                rows[table] += new_rows
        return rows

    def _rows_by_table(self, mlflow_id: str, entry: MlflowRun) -> dict[str, list[tuple[Any, ...]]]:
        """Return the SQL rows that store the run ``entry`` under ``mlflow_id``, by table name.

        The keys are MLflow's tables "runs", "tags", "params", "metrics" and "latest_metrics". Each
        value is a list of tuples, ready for that table's INSERT statement in ``_INSERTS``.
        """
        start, end = start_and_end(entry)
        end_time = None if entry.status == "RUNNING" else end
        name = entry.name[:LONGEST_NAME]
        artifacts = f"{self.artifacts}/{mlflow_id}/artifacts"
        tags = {**entry.tags, "mlflow.runName": name} if name else entry.tags
        params = {mlflow_key(key): value for key, value in entry.params.items()}
        points = [
            (
                mlflow_key(key),
                value if math.isfinite(value) else _finite_stand_in(value),
                end,
                mlflow_id,
                step,
                math.isnan(value),
            )
            for key, value, step in entry.metrics
        ]
        last_point_by_key = {point[0]: point for point in points}
        return {
            "runs": [(mlflow_id, name, entry.status, start, end_time, artifacts, self.id)],
            "tags": [(key, value, mlflow_id) for key, value in tags.items()],
            "params": [(key, value, mlflow_id) for key, value in params.items()],
            "metrics": points,
            "latest_metrics": list(last_point_by_key.values()),
        }

    def tags_of(self, mlflow_id: str) -> dict[str, str]:
        """Return all the tags of the run that has this MLflow id, its description among them."""
        query = "SELECT key, value FROM tags WHERE run_uuid = ?"
        with transaction(self.path) as connection:
            return dict(connection.execute(query, [mlflow_id]))

    def delete(self, mlflow_id: str) -> None:
        """Mark the run that has this MLflow id as deleted."""
        with transaction(self.path) as connection:
            connection.execute(
                "UPDATE runs SET lifecycle_stage = 'deleted', deleted_time = ? WHERE run_uuid = ?",
                (_now_in_milliseconds(), mlflow_id),
            )

    def tag(self, key: str) -> str | None:
        """Return the value of one of the experiment's tags, or None if it is not set."""
        query = "SELECT value FROM experiment_tags WHERE key = ? AND experiment_id = ?"
        with transaction(self.path) as connection:
            row = connection.execute(query, (key, self.id)).fetchone()
        return None if row is None else row[0]

    def set_tag(self, key: str, value: str) -> None:
        """Set one of the experiment's tags."""
        with transaction(self.path) as connection:
            connection.execute(
                "REPLACE INTO experiment_tags VALUES (?, ?, ?)", (key, value, self.id)
            )


def _create_experiment(
    connection: sqlite3.Connection, name: str, artifacts: str
) -> tuple[int, str]:
    """Insert a new experiment with its tags, and return its id and its lifecycle stage."""
    now = _now_in_milliseconds()
    connection.execute(
        "INSERT INTO experiments (name, artifact_location, lifecycle_stage, "
        "creation_time, last_update_time) VALUES (?, ?, 'active', ?, ?)",
        (name, artifacts, now, now),
    )
    experiment_id, lifecycle_stage = connection.execute(_FIND_EXPERIMENT, [name]).fetchone()
    tags = [(key, value, experiment_id) for key, value in EXPERIMENT_TAGS.items()]
    connection.executemany("INSERT INTO experiment_tags VALUES (?, ?, ?)", tags)
    return experiment_id, lifecycle_stage


def _restore_experiment(connection: sqlite3.Connection, experiment_id: str) -> None:
    """Make a deleted experiment and all its runs active again."""
    connection.execute(
        "UPDATE runs SET lifecycle_stage = 'active', deleted_time = NULL WHERE experiment_id = ?",
        [experiment_id],
    )
    connection.execute(
        "UPDATE experiments SET lifecycle_stage = 'active', last_update_time = ? "
        "WHERE experiment_id = ?",
        (_now_in_milliseconds(), experiment_id),
    )


def _now_in_milliseconds() -> int:
    """Return the present time in whole milliseconds since the Unix epoch, as MLflow stores it."""
    return round(1000 * time.time())


def _new_run_id() -> str:
    """Return a new MLflow run id of 32 hexadecimal digits."""
    # It starts with the time, so that new rows go to the end of the indexes on runs.
    return f"{time.time_ns():016x}{uuid.uuid4().hex[16:]}"


def _finite_stand_in(value: float) -> float:
    """Return the number that MLflow stores for NaN (zero) or infinity (the largest float)."""
    return 0.0 if math.isnan(value) else math.copysign(sys.float_info.max, value)
