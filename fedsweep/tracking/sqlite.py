"""Writing a folder's own mlflow.db directly, with many runs in one transaction.

MLflow's client takes six commits a run, and seconds to import. The rows here are those that it
would write, on the schemas that tests/tracking/test_sqlite.py has compared with it.
"""

import math
import shutil
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from fedsweep.tracking.database import MOVING_ARTIFACTS, transaction
from fedsweep.tracking.entry import MlflowRun, mlflow_key
from fedsweep.tracking.experiment import KIND, Experiment, Logged, start_and_end

TESTED_SCHEMAS = {"f4a9b2c7d1e6"}
"""MLflow's names for them, from its table alembic_version."""

_POINT = "(key, value, timestamp, run_uuid, step, is_nan) VALUES (?, ?, ?, ?, ?, ?)"
_INSERTS = {
    "runs": "(run_uuid, name, status, start_time, end_time, artifact_uri, experiment_id, "
    "source_type, source_name, entry_point_name, user_id, source_version, lifecycle_stage) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, 'UNKNOWN', '', '', 'unknown', '', 'active')",
    "tags": "(key, value, run_uuid) VALUES (?, ?, ?)",
    "params": "(key, value, run_uuid) VALUES (?, ?, ?)",
    "metrics": _POINT,
    "latest_metrics": _POINT,
}
_ACTIVE = "FROM runs WHERE experiment_id = ? AND lifecycle_stage = 'active'"
_FIND = (
    "SELECT experiment_id, lifecycle_stage FROM experiments "
    "WHERE workspace = 'default' AND name = ?"
)


class SqliteExperiment(Experiment):
    def __init__(self, path: Path, name: str, artifacts: str, kind: str) -> None:
        self.path, self.artifacts, now = path, artifacts, round(1000 * time.time())
        with transaction(path) as connection:
            for update in MOVING_ARTIFACTS[kind]:
                connection.execute(update, {"root": artifacts, "name": name})
            if (found := connection.execute(_FIND, [name]).fetchone()) is None:
                connection.execute(
                    "INSERT INTO experiments (name, artifact_location, lifecycle_stage, "
                    "creation_time, last_update_time) VALUES (?, ?, 'active', ?, ?)",
                    (name, artifacts, now, now),
                )
                found = connection.execute(_FIND, [name]).fetchone()
                tags = ((*pair, found[0]) for pair in KIND.items())
                connection.executemany("INSERT INTO experiment_tags VALUES (?, ?, ?)", tags)
            self.id = str(found[0])
            if found[1] == "deleted":
                restore = "SET lifecycle_stage = 'active', {} WHERE experiment_id = ?".format
                connection.execute(f"UPDATE runs {restore('deleted_time = NULL')}", [self.id])
                connection.execute(
                    f"UPDATE experiments {restore('last_update_time = ?')}", (now, self.id)
                )

    def runs(self, marked: str | None = None) -> list[Logged]:
        tags: dict[str, dict[str, str]] = defaultdict(dict)
        with transaction(self.path) as connection:
            listing = f"SELECT run_uuid, status {_ACTIVE} ORDER BY start_time DESC, run_uuid"
            runs = connection.execute(listing, [self.id]).fetchall()
            ours = "SELECT run_uuid, key, value FROM tags WHERE key GLOB 'fedsweep.*'"
            for mlflow_id, key, value in connection.execute(ours):
                tags[mlflow_id][key] = value
        found = (Logged(mlflow_id, status, tags[mlflow_id]) for mlflow_id, status in runs)
        return [run for run in found if marked is None or marked in run.tags]

    def add(self, entries: Sequence[MlflowRun]) -> None:
        self._insert({_new_id(): entry for entry in entries})

    def add_files(self, entry: MlflowRun, folder: Path, names: Sequence[str]) -> None:
        root = Path(unquote(urlsplit(self.artifacts).path)) / (mlflow_id := _new_id())
        try:
            for name in names:
                (target := root / "artifacts" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, target)
            self._insert({mlflow_id: entry})
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            raise

    def _insert(self, entries: dict[str, MlflowRun]) -> None:
        rows: dict[str, list[tuple[Any, ...]]] = {table: [] for table in _INSERTS}
        for mlflow_id, entry in entries.items():
            (start, end), name = start_and_end(entry), entry.name[:250]
            artifacts = f"{self.artifacts}/{mlflow_id}/artifacts"
            rows["runs"].append((mlflow_id, name, entry.status, start, end, artifacts, self.id))
            tags = {**entry.tags, "mlflow.runName": name}
            params = {mlflow_key(key): value for key, value in entry.params.items()}
            rows["tags"] += [(*pair, mlflow_id) for pair in tags.items()]
            rows["params"] += [(*pair, mlflow_id) for pair in params.items()]
            points = [
                (
                    mlflow_key(key),
                    y if math.isfinite(y) else _finite(y),
                    start,
                    mlflow_id,
                    x,
                    y != y,
                )
                for key, y, x in entry.metrics
            ]
            rows["metrics"] += points
            rows["latest_metrics"] += {point[0]: point for point in points}.values()
        with transaction(self.path) as connection:
            for table, columns in _INSERTS.items():
                connection.executemany(f"INSERT INTO {table} {columns}", rows[table])

    def delete(self, mlflow_id: str) -> None:
        with transaction(self.path) as connection:
            connection.execute(
                "UPDATE runs SET lifecycle_stage = 'deleted', deleted_time = ? WHERE run_uuid = ?",
                (round(1000 * time.time()), mlflow_id),
            )

    def tag(self, key: str) -> str | None:
        with transaction(self.path) as connection:
            query = "SELECT value FROM experiment_tags WHERE key = ? AND experiment_id = ?"
            return next((row[0] for row in connection.execute(query, (key, self.id))), None)

    def set_tag(self, key: str, value: str) -> None:
        with transaction(self.path) as connection:
            connection.execute(
                "REPLACE INTO experiment_tags VALUES (?, ?, ?)", (key, value, self.id)
            )


def _new_id() -> str:
    """It starts with the time, so that new rows go to the end of the indexes on runs."""
    return f"{time.time_ns():016x}{uuid.uuid4().hex[16:]}"


def _finite(value: float) -> float:
    """MLflow stores NaN as a flagged zero, and infinity as the largest float."""
    return 0.0 if math.isnan(value) else math.copysign(sys.float_info.max, value)
