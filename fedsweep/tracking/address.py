"""The address of an MLflow store: what one may look like, and which one a sweep folder names."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from fedsweep.errors import InputError
from fedsweep.results.record import Record
from fedsweep.trust import trust, trusted

_SERVER_LOGIN = "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
_LOGINS = {
    "http": _SERVER_LOGIN,
    "https": _SERVER_LOGIN,
    "sqlite": "leave it out",
    "postgresql": "set PGPASSWORD, or put it in ~/.pgpass",
    "mysql": "put it in an option file, and end the address with ?read_default_file=FILE",
    "mssql": "log through an MLflow server, or use a login that needs no password",
}


def checked_address(uri: str) -> str:
    """An address that a user gave, if it is one and may be stored."""
    parts = urlsplit(uri)
    login = _LOGINS.get(parts.scheme.partition("+")[0])
    if login is None:
        raise InputError(f"{uri!r} must start with http://, https:// or a database's scheme")
    if parts.password or re.search(r"(?i)\b(password|passwd|pwd)=", unquote(parts.query)):
        raise InputError(f"the address holds a password, which would be stored; instead, {login}")
    return uri


def sqlite_address(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/: ')}"


def resolved(uri: str, start: Path) -> str:
    """A relative SQLite path begins at ``start``."""
    if uri.startswith("sqlite:///"):
        return sqlite_address(start / unquote(uri.removeprefix("sqlite:///")))
    return uri.rstrip("/")


def named_address(record: Record) -> str | None:
    """The folder's ``tracking.uri``, which anyone may have written."""
    uri = record.manifest.get("config", record.manifest).get("tracking", {}).get("uri")
    return resolved(str(uri), record.config_folder) if uri else None


def trust_address(record: Record) -> None:
    """For a folder whose manifest has just been written from the user's own settings."""
    if uri := named_address(record):
        trust(uri)


def is_chosen(uri: str) -> bool:
    return trusted(uri) or uri == os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
