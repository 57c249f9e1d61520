"""Checking and resolving the address of an MLflow store, and finding the one a folder names."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from fedsweep.errors import InputError
from fedsweep.results.record import Record
from fedsweep.trust import trust, trusted

_SERVER_LOGIN_ADVICE = "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
_LOGIN_ADVICE = {
    "http": _SERVER_LOGIN_ADVICE,
    "https": _SERVER_LOGIN_ADVICE,
    "sqlite": "leave it out",
    "postgresql": "set PGPASSWORD, or put it in ~/.pgpass",
    "mysql": "put it in an option file, and end the address with ?read_default_file=FILE",
    "mssql": "log through an MLflow server, or use a login that needs no password",
}
"""For each supported scheme, how to log in without putting a password into the address."""


def checked_address(uri: str) -> str:
    """Return an MLflow address unchanged, or refuse one with an unknown scheme or a password."""
    parts = urlsplit(uri)
    advice = _LOGIN_ADVICE.get(parts.scheme.partition("+")[0])
    if advice is None:
        raise InputError(f"{uri!r} must start with http://, https:// or a database's scheme")
    if parts.password or re.search(r"(?i)\b(password|passwd|pwd)=", unquote(parts.query)):
        raise InputError(f"the address holds a password, which would be stored; instead, {advice}")
    return uri


def sqlite_address(path: Path) -> str:
    """Return the ``sqlite:///`` address of a database file."""
    return f"sqlite:///{quote(path.as_posix(), safe='/: ')}"


def resolve_address(uri: str, start: Path) -> str:
    """Return an MLflow address in a standard form.

    A relative SQLite path is taken to begin at the folder ``start``. Any other address loses its
    trailing slashes.
    """
    if uri.startswith("sqlite:///"):
        return sqlite_address(start / unquote(uri.removeprefix("sqlite:///")))
    return uri.rstrip("/")


def named_address(record: Record) -> str | None:
    """Return the MLflow address that a sweep's stored config gives, or None if it has none.

    ``record`` is the sweep's folder of results. The address is the config's ``tracking.uri``.
    Anyone may have written it, so check with ``is_chosen`` that the user trusts it before
    connecting.
    """
    settings = record.manifest.get("config", record.manifest)
    uri = settings.get("tracking", {}).get("uri")
    return resolve_address(str(uri), record.config_folder) if uri else None


def trust_address(record: Record) -> None:
    """Remember the MLflow address that a sweep folder names as one that the user trusts.

    Call this only when the folder's sweep.json has just been written from the user's own settings.
    """
    if uri := named_address(record):
        trust(uri)


def is_chosen(uri: str) -> bool:
    """Return whether the user has trusted an address, or has set it in ``MLFLOW_TRACKING_URI``."""
    return trusted(uri) or uri == os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
