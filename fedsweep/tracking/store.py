"""Where a sweep's MLflow data lives. Nothing here imports MLflow until a client is needed."""

import contextlib
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch
from urllib.parse import urlsplit

from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record
from fedsweep.seeds import digest
from fedsweep.tracking.address import (
    checked_address,
    is_chosen,
    named_address,
    resolved,
    sqlite_address,
)
from fedsweep.tracking.ownership import check_database
from fedsweep.trust import trust

if TYPE_CHECKING:
    from mlflow import MlflowClient

# A server that is down must cost seconds, not minutes: the record holds everything meanwhile.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

_LOGIN = ("TOKEN", "AUTH", "AWS_SIGV4", "CLIENT_CERT_PATH")


class Store:
    """The ``uri`` that the user gives, else the folder's ``tracking.uri``, else SQLite in it.

    An address in the folder that this user never chose is passed over, and ``note`` says so. Only
    with ``allow_untrusted_server`` is such a server called, and then with no login. ``scratch``
    stands in for a folder that must not be written to.
    """

    def __init__(
        self,
        record: Record,
        uri: str | None = None,
        allow_untrusted_server: bool = False,
        scratch: Path | None = None,
    ) -> None:
        self.record, self._home = record, record if scratch is None else Record(scratch)
        self.database = self._home.folder / "mlflow.db"
        self.artifacts = (record.folder / "mlartifacts").as_uri()
        if uri is not None:
            trust(uri := resolved(checked_address(uri), Path.cwd()))
        uri, self.note, self.anonymous = uri or named_address(record), "", False
        if uri is not None and not is_chosen(uri):
            # A database knows its user even without a password, so it has no anonymous call.
            self.anonymous = allow_untrusted_server and _served(uri)
            instead = "it gets no login" if self.anonymous else "its own mlflow.db is used instead"
            self.note = (
                f"The folder names the MLflow address {uri!r}, which you have not chosen, so "
                f"{instead}. To allow it, add --tracking-uri {shlex.quote(repr(uri)[1:-1])}"
            )
            uri = uri if self.anonymous else None
        self.own: bool = uri is None
        self.uri: str = uri or sqlite_address(self.database)
        self.served = _served(self.uri)
        if self.own:
            check_database(record.folder / "mlflow.db")
        if scratch and self.own and (record.folder / "mlflow.db").is_file():
            shutil.copyfile(record.folder / "mlflow.db", self.database)

    @contextlib.contextmanager
    def lock(self, wait: bool = False) -> Iterator[None]:
        """Be the only one to log this folder. Every call to an untrusted server is made inside."""
        refusal = f"another fedsweep is logging {self.record.folder} to MLflow"
        with (
            self._home.exclusive(".mlflow.lock", None if wait else refusal),
            _logged_out() if self.anonymous else contextlib.nullcontext(),
        ):
            yield

    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        if self.served:
            return MlflowClient(self.uri)
        from fedsweep.tracking.database import open_database

        if self.own and not self.database.exists():
            for part in ("runs", "report"):
                self._marker(part).unlink(missing_ok=True)
        kind = "shared" if not self.own else "own" if self._home is self.record else "copy"
        return open_database(self.uri, self.artifacts, self.record.manifest["name"], kind)

    def experiment(self, client: "MlflowClient") -> str:
        """The id of the sweep's experiment, which is created if need be."""
        from mlflow import MlflowException

        name = self.record.manifest["name"]
        if (found := client.get_experiment_by_name(name)) is None:
            artifacts = None if self.served else self.artifacts
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return str(client.create_experiment(name, artifacts, tags))
            except MlflowException:  # Another sweep of this name may have come first.
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def may_write_to(self, artifact_uri: str, mlflow_id: str) -> bool:
        """Only a store that the user chose can direct files to a place of its own choosing."""
        if self.own:
            return mlflow_id.isalnum() and artifact_uri == f"{self.artifacts}/{mlflow_id}/artifacts"
        return not self.anonymous or artifact_uri.startswith("mlflow-artifacts:")

    def has(self, part: str, stamp: str) -> bool:
        """Whether this store was last brought up to this state of its ``runs`` or ``report``."""
        path = self._marker(part)
        present = self.database.exists() or not self.own
        return present and path.is_file() and path.read_bytes() == self._stamp(stamp)

    def mark(self, part: str, stamp: str) -> None:
        write_atomically(self._marker(part), self._stamp(stamp))

    def _marker(self, part: str) -> Path:
        return self._home.folder / {"runs": ".synced", "report": ".attached"}[part]

    def _stamp(self, stamp: str) -> bytes:
        where = None if self.own else (self.uri, self.artifacts)
        return digest(stamp, where, self.record.manifest["name"]).encode()


def _served(uri: str) -> bool:
    return urlsplit(uri).scheme in ("http", "https")


@contextlib.contextmanager
def _logged_out() -> Iterator[None]:
    """MLflow looks a login up for every request, in variables and in files, and has no switch."""
    from mlflow.utils import credentials

    nobody = credentials.MlflowCreds(None, None)
    with (
        patch.dict(os.environ, NETRC=os.devnull),
        patch.object(credentials, "read_mlflow_creds", lambda: nobody),
    ):
        for name in _LOGIN:
            os.environ.pop(f"MLFLOW_TRACKING_{name}", None)
        yield
