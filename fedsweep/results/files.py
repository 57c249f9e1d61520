"""Files and folders that appear whole or not at all, and files that carry their own checksum."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedsweep.errors import InputError

_MARK, _DIGITS = b"fedsweep-sha256:", 64
BLANK_CHECKSUM = _MARK + b"0" * _DIGITS


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader never sees part of it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        try:
            _write(partial, content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def publish(folder: Path, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
    """Put files into a folder by relative name, and ``remove`` others: all of that, or none.

    They are staged first. A new folder then takes one rename. In an existing one, which may hold
    other files, they are renamed one by one, and that is undone after any error or interrupt. The
    last file is the first to go and the last to come, so even a killed writer leaves it only beside
    its own.
    """
    home = folder if folder.exists() else folder.parent
    stage, moved = home / f".{secrets.token_hex(4)}.staged", list[tuple[Path, Path]]()

    def move(source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        moved.append((source, target))
        source.replace(target)

    try:
        _remove_abandoned(home)
        for name, content in files.items():
            _write(stage / "new" / name, content)
        if not folder.exists():
            with contextlib.suppress(OSError):  # Another writer may have made it just now.
                (stage / "new").replace(folder)
                return
        for name in (*reversed(list(files)), *remove):
            if (folder / name).is_dir():
                raise IsADirectoryError(errno.EISDIR, f"{name} is a folder")
            if os.path.lexists(folder / name):
                move(folder / name, stage / "old" / name)
        for name in files:
            move(stage / "new" / name, folder / name)
    except BaseException as error:
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                target.replace(source)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"cannot write into {folder}: {error.strerror}") from error
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    """What a killed writer had staged over an hour ago."""
    for stage in folder.glob(".????????.staged"):
        with contextlib.suppress(OSError):
            if stage.stat().st_mtime < time.time() - 3600:
                shutil.rmtree(stage)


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
