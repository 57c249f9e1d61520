"""Choosing and opening the MLflow store that a sweep is logged to.

Nothing here imports MLflow until a client is needed.
"""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fedsweep.overrides import environment, replaced
from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record
from fedsweep.seeds import digest
from fedsweep.tracking.address import (
    checked_address,
    is_chosen,
    named_address,
    resolve_address,
    sqlite_address,
)
from fedsweep.tracking.database import (
    bring_up_to_date,
    new_client,
    open_database,
    refresh_statistics,
)
from fedsweep.tracking.experiment import ClientExperiment, Experiment
from fedsweep.tracking.ownership import check_database
from fedsweep.tracking.sqlite import TESTED_SCHEMAS, SqliteExperiment
from fedsweep.trust import trust

# A server that is down must cost seconds, not minutes, since the folder holds every result anyway.
# So the client's few retries wait only where the server asks for it, with Retry-After.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

_LOGIN_VARIABLES = (
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_AUTH",
    "MLFLOW_TRACKING_AWS_SIGV4",
    "MLFLOW_TRACKING_CLIENT_CERT_PATH",
)
_MARKER_FILES = {"runs": ".synced", "report": ".attached"}
"""For each part of a sweep, the file that says which state of it was last logged."""


class Store:
    """The MLflow server or database that a sweep is logged to.

    It is the ``uri`` that the user gives, or else the folder's ``tracking.uri``, or else the file
    mlflow.db in the folder. A folder's address that this user never chose is passed over.

    Args:
        record: The sweep's folder.
        uri: An address that the user gave. It is trusted from now on.
        allow_untrusted_server: Whether a server that only the folder names is used after all. It
            is then called with no login.
        scratch: A temporary folder to write in, if the sweep's folder must not be written to.

    Attributes:
        uri: The address that was chosen.
        note: A message for the user if the folder's address is untrusted, and otherwise "".
        own: Whether the store is the folder's own mlflow.db, or its copy in ``scratch``.
        served: Whether the store is an HTTP server.
        anonymous: Whether that server is called with no login.
        database: The path of the folder's own mlflow.db, or of its copy.
        artifacts: The ``file:`` address of the folder's mlartifacts.
    """

    def __init__(
        self,
        record: Record,
        uri: str | None = None,
        allow_untrusted_server: bool = False,
        scratch: Path | None = None,
    ) -> None:
        """Choose the MLflow server or database for the sweep in the folder ``record``.

        It is ``uri``, which is trusted from now on, or else the address in the folder's config if
        the user trusts that, or else the folder's mlflow.db. With ``allow_untrusted_server``, an
        untrusted HTTP server in the config is used too, but gets no login. ``scratch`` is a
        temporary folder to write in, in place of the sweep's.
        """
        self.record = record
        self._writable_record = record if scratch is None else Record(scratch)
        self.database = self._writable_record.folder / "mlflow.db"
        self.artifacts = (record.folder / "mlartifacts").as_uri()
        self.note = ""
        self.anonymous = False

        if uri is not None:
            uri = resolve_address(checked_address(uri), Path.cwd())
            trust(uri)
        uri = uri or named_address(record)
        if uri is not None and not is_chosen(uri):
            # A database knows its user even without a password, so it has no anonymous call.
            self.anonymous = allow_untrusted_server and _is_server(uri)
            self.note = _untrusted_address_note(uri, self.anonymous)
            if not self.anonymous:
                uri = None
        self.own: bool = uri is None
        self.uri: str = uri or sqlite_address(self.database)
        self.served = _is_server(self.uri)

        if self.own:
            original = record.folder / "mlflow.db"
            check_database(original)
            if scratch and original.is_file():
                shutil.copyfile(original, self.database)

    @contextlib.contextmanager
    def lock(self, wait: bool = False) -> Iterator[None]:
        """Be the only process that logs this folder to MLflow, inside the block.

        If another is doing so, raise an ``InputError``, or with ``wait`` wait for it. Every call to
        an untrusted server must be made inside the block, where the user's login is hidden.
        """
        refusal = None if wait else f"another fedsweep is logging {self.record.folder} to MLflow"
        with (
            self._writable_record.exclusive(".mlflow.lock", refusal),
            _logged_out() if self.anonymous else contextlib.nullcontext(),
        ):
            yield

    def experiment(self) -> Experiment:
        """Open and return the sweep's MLflow experiment, and create it if need be."""
        name = self.record.manifest["name"]
        if self.served:
            return ClientExperiment(new_client(self.uri), name, None, self._may_write_to)
        kind = self._database_kind()
        if self.own:
            if not self.database.exists():  # A new database holds nothing of what was logged.
                for part in _MARKER_FILES:
                    self._marker_path(part).unlink(missing_ok=True)
            if bring_up_to_date(self.database) in TESTED_SCHEMAS:
                self.refresh_statistics()
                return SqliteExperiment(self.database, name, self.artifacts, kind)
        client = open_database(self.uri, self.artifacts, name, kind)
        self.refresh_statistics()
        return ClientExperiment(client, name, self.artifacts, self._may_write_to)

    def refresh_statistics(self) -> None:
        """Keep a SQLite database's statistics current. Other databases do that by themselves."""
        if self.uri.startswith("sqlite:///"):
            refresh_statistics(Path(unquote(self.uri.removeprefix("sqlite:///"))))

    def _database_kind(self) -> str:
        """Return which database is logged to, since that decides which paths in it may be changed.

        It is "own" for the sweep folder's mlflow.db, "copy" for a temporary copy of that, and
        "shared" for a database that the user named.
        """
        if not self.own:
            return "shared"
        return "own" if self._writable_record is self.record else "copy"

    def _may_write_to(self, artifact_uri: str, mlflow_id: str) -> bool:
        """Return whether it is safe to write an MLflow run's artifact files to ``artifact_uri``.

        MLflow supplies that address, and ``mlflow_id`` is its id for the run. The sweep folder's
        own database may name only the run's folder under mlartifacts/. An untrusted server may name
        only its own "mlflow-artifacts:" storage. A server or database that the user chose may name
        any place.
        """
        # Only a store that the user chose can direct files to a place of its own choosing.
        if self.own:
            return mlflow_id.isalnum() and artifact_uri == f"{self.artifacts}/{mlflow_id}/artifacts"
        return not self.anonymous or artifact_uri.startswith("mlflow-artifacts:")

    def has(self, part: str, stamp: str) -> bool:
        """Return whether MLflow already has the present state of the sweep's runs or report.

        ``part`` is "runs" or "report", and ``stamp`` is a hash of its present state. This is
        compared with the hash that ``mark`` last saved in the folder, so MLflow itself is not
        asked.
        """
        if self.own and not self.database.exists():
            return False
        marker = self._marker_path(part)
        return marker.is_file() and marker.read_bytes() == self._marker_content(stamp)

    def mark(self, part: str, stamp: str) -> None:
        """Save a marker file which says that the sweep's runs or its report are fully in MLflow.

        ``part`` is "runs" or "report", and ``stamp`` is a hash of the state that was logged.
        ``has`` checks the marker later, to avoid logging the same again.
        """
        write_atomically(self._marker_path(part), self._marker_content(stamp))

    def _marker_path(self, part: str) -> Path:
        """Return the file that says which state of the "runs" or the "report" was last logged."""
        return self._writable_record.folder / _MARKER_FILES[part]

    def _marker_content(self, stamp: str) -> bytes:
        """Return the bytes for the marker file that remembers what was last logged to MLflow.

        They are a hash of ``stamp`` (itself a hash of the state of the results), the MLflow address
        and the experiment's name. So the marker stops matching if any of these changes.
        """
        location = None if self.own else (self.uri, self.artifacts)
        return digest(stamp, location, self.record.manifest["name"]).encode()


def _is_server(uri: str) -> bool:
    """Return whether an MLflow address is that of an HTTP server, and not of a database."""
    return urlsplit(uri).scheme in ("http", "https")


def _untrusted_address_note(uri: str, anonymous: bool) -> str:
    """Return the message that says what is done about an untrusted address, and how to allow it.

    ``uri`` is an MLflow address that a sweep's folder names. With ``anonymous``, it is used but
    gets no login. Otherwise the folder's own database is used instead.
    """
    consequence = "it gets no login" if anonymous else "its own mlflow.db is used instead"
    escaped = repr(uri)[1:-1]
    return (
        f"The folder names the MLflow address {uri!r}, which you have not chosen, so "
        f"{consequence}. To allow it, add --tracking-uri {shlex.quote(escaped)}"
    )


@contextlib.contextmanager
def _logged_out() -> Iterator[None]:
    """Hide the user's MLflow credentials inside the block."""
    from mlflow.utils import credentials

    # MLflow looks for a login on every request, in variables and in files, and has no off switch.
    nobody = credentials.MlflowCreds(None, None)
    with (
        environment({"NETRC": os.devnull, **dict.fromkeys(_LOGIN_VARIABLES, None)}),
        replaced(credentials, read_mlflow_creds=lambda: nobody),
    ):
        yield
