"""Where a sweep's MLflow data lives. Nothing here imports MLflow until a client is needed."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from fedsweep.results.record import Record, Survey

if TYPE_CHECKING:
    from mlflow import MlflowClient

# A server that is down must cost seconds, not minutes: the record holds everything meanwhile.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/: ')}"


class Store:
    """The config's ``tracking.uri``, or else SQLite in the sweep folder."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.database = record.folder / "mlflow.db"
        given = record.manifest.get("config", record.manifest).get("tracking", {}).get("uri")
        if given and given.startswith("sqlite:///"):  # A relative path starts at the config.
            home = Path(record.manifest.get("config_folder", record.folder))
            given = _sqlite(home / unquote(given.removeprefix("sqlite:///")))
        self.own: bool = given is None
        self.uri: str = given or _sqlite(self.database)
        self.served = urlsplit(self.uri).scheme in ("http", "https")

    def lock(self) -> contextlib.AbstractContextManager[None]:
        refusal = f"another fedsweep is logging {self.record.folder} to MLflow"
        return self.record.exclusive(".mlflow.lock", refusal)

    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        if self.own and not self.database.exists():
            # MLflow cannot open a database whose creation was interrupted, so it appears whole.
            with tempfile.TemporaryDirectory(dir=self.record.folder, prefix=".mlflow") as scratch:
                draft = Path(scratch) / self.database.name
                MlflowClient(_sqlite(draft)).search_experiments()
                draft.replace(self.database)
        return MlflowClient(self.uri)

    def experiment(self, client: "MlflowClient") -> str:
        """The id of the sweep's experiment, which is created if need be."""
        name = self.record.manifest["name"]
        found = client.get_experiment_by_name(name)
        if found is None:
            artifacts = None if self.served else (self.record.folder / "mlartifacts").as_uri()
            tags = {"mlflow.experimentKind": "custom_model_development"}
            return str(client.create_experiment(name, artifacts, tags))
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def is_current(self, survey: Survey) -> bool:
        """Whether this store was last brought up to exactly this state of the record."""
        path = self.record.folder / ".synced"
        present = self.database.exists() or not self.own
        return present and path.is_file() and path.read_text() == self._stamp(survey)

    def mark_current(self, survey: Survey) -> None:
        (self.record.folder / ".synced").write_text(self._stamp(survey))

    def _stamp(self, survey: Survey) -> str:
        return survey.stamp(None if self.own else self.uri, self.record.manifest["name"])
