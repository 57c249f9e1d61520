"""Where a sweep's MLflow data lives. Nothing here imports MLflow until a client is needed."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from fedsweep.overrides import environment, replaced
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
from fedsweep.tracking.database import bring_up_to_date, new_client, open_database
from fedsweep.tracking.experiment import ClientExperiment, Experiment
from fedsweep.tracking.ownership import check_database
from fedsweep.tracking.sqlite import TESTED_SCHEMAS, SqliteExperiment
from fedsweep.trust import trust

# A server that is down must cost seconds, not minutes: the record holds everything meanwhile. So
# the client's few retries wait only where the server asks for it, with Retry-After.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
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

    def experiment(self) -> Experiment:
        """The sweep's experiment, which is created if need be."""
        name = self.record.manifest["name"]
        if self.served:
            return ClientExperiment(new_client(self.uri), name, None, self._may_write_to)
        kind = "shared" if not self.own else "own" if self._home is self.record else "copy"
        if self.own and not self.database.exists():
            for part in ("runs", "report"):
                self._marker(part).unlink(missing_ok=True)
        if self.own and bring_up_to_date(self.database) in TESTED_SCHEMAS:
            return SqliteExperiment(self.database, name, self.artifacts, kind)
        client = open_database(self.uri, self.artifacts, name, kind)
        return ClientExperiment(client, name, self.artifacts, self._may_write_to)

    def _may_write_to(self, artifact_uri: str, mlflow_id: str) -> bool:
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
    unset = {f"MLFLOW_TRACKING_{name}": None for name in _LOGIN}
    with (
        environment({"NETRC": os.devnull, **unset}),
        replaced(credentials, read_mlflow_creds=lambda: nobody),
    ):
        yield
