"""Writing files and folders so that they appear whole or not at all, and checksums inside files."""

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

_CHECKSUM_PREFIX = b"fedsweep-sha256:"
_CHECKSUM_DIGITS = 64
BLANK_CHECKSUM = _CHECKSUM_PREFIX + b"0" * _CHECKSUM_DIGITS
"""The placeholder that a writer puts into a file's content, for ``with_checksum`` to fill in."""
_ABANDONED_AFTER_SECONDS = 3600


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace a file in one step, so that a reader never sees part of it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        try:
            _write_new_file(partial, content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def _write_new_file(path: Path, content: bytes) -> None:
    """Create a file and any missing parent folders, and wait until the content is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def publish(folder: Path, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
    """Write ``files`` into a folder and delete those in ``remove``, or on failure change nothing.

    Both are given by names relative to the folder, and other files in the folder are left alone.
    The last of ``files`` marks the set as complete: even if the writer is killed, that file never
    stands beside another version of the others.
    """
    staging_parent = folder if folder.exists() else folder.parent
    staging = staging_parent / f".{secrets.token_hex(4)}.staged"
    try:
        _remove_abandoned_staging(staging_parent)
        for name, content in files.items():
            _write_new_file(staging / "new" / name, content)
        if not folder.exists():
            with contextlib.suppress(OSError):  # Another writer may have made it just now.
                (staging / "new").replace(folder)
                return
        _swap_in_staged_files(folder, staging, list(files), remove)
    except OSError as error:
        raise OSError(error.errno, f"cannot write into {folder}: {error.strerror}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _swap_in_staged_files(
    folder: Path, staging: Path, names: list[str], remove: Iterable[str]
) -> None:
    """Replace files in ``folder`` with new versions that are ready in ``staging/new``.

    ``names`` are the files to put in place, and ``remove`` are further files to take away, all as
    paths relative to the folder. The old files are first moved to ``staging/old``. After any error
    or interrupt, the moves made so far are undone.
    """
    moves: list[tuple[Path, Path]] = []

    def move(source: Path, target: Path) -> None:
        """Rename a file, after noting the move so that it can be undone."""
        target.parent.mkdir(parents=True, exist_ok=True)
        moves.append((source, target))
        source.replace(target)

    try:
        # The last file is the first to go and the last to come.
        for name in (*reversed(names), *remove):
            if (folder / name).is_dir():
                raise IsADirectoryError(errno.EISDIR, f"{name} is a folder")
            if os.path.lexists(folder / name):
                move(folder / name, staging / "old" / name)
        for name in names:
            move(staging / "new" / name, folder / name)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _remove_abandoned_staging(folder: Path) -> None:
    """Delete the staging folders that killed writers left in a folder over an hour ago."""
    for staging in folder.glob(".????????.staged"):
        with contextlib.suppress(OSError):
            if staging.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(staging)


def check_writable(folder: Path) -> Path:
    """Return a folder's path, or refuse the folder if it could not be created or written into.

    Call this before doing any work whose results are to go there.
    """
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write into {folder}: {nearest} is read-only, or is no folder")
    return folder


def with_checksum(content: bytes) -> bytes:
    """Return a file's bytes with a SHA-256 checksum of them written into their placeholder.

    ``content`` must hold a field of "fedsweep-sha256:" and 64 digits, and the last such field is
    filled in. The checksum is the hash of the whole content while those digits are all zero, as
    they are in ``BLANK_CHECKSUM``.
    """
    before, _, digits_and_after = content.rpartition(_CHECKSUM_PREFIX)
    after = digits_and_after[_CHECKSUM_DIGITS:]
    checksum = hashlib.sha256(before + BLANK_CHECKSUM + after).hexdigest()
    return before + _CHECKSUM_PREFIX + checksum.encode() + after


def checksum_holds(content: bytes) -> bool | None:
    """Return whether the content matches the checksum inside it, or None if it has no checksum."""
    if _CHECKSUM_PREFIX not in content:
        return None
    return with_checksum(content) == content
