"""Files that appear whole or not at all, and that carry their own checksum."""

import hashlib
import os
import secrets
from pathlib import Path

from fedsweep.errors import InputError

_MARK, _DIGITS = b"fedsweep-sha256:", 64
BLANK_CHECKSUM = _MARK + b"0" * _DIGITS


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader never sees part of it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def writable(folder: Path) -> Path:
    """Refuse a folder that could not be written, before any work is done for it."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write into {folder}: {nearest} is read-only, or is no folder")
    return folder


def with_checksum(content: bytes) -> bytes:
    """Fill in the last checksum in ``content`` with the hash of it all, that field being blank."""
    before, _, after = content.rpartition(_MARK)
    checksum = hashlib.sha256(before + BLANK_CHECKSUM + after[_DIGITS:]).hexdigest()
    return before + _MARK + checksum.encode() + after[_DIGITS:]


def checksum_holds(content: bytes) -> bool | None:
    """Whether the content matches its checksum, or None if it has none."""
    return with_checksum(content) == content if _MARK in content else None
