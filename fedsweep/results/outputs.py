"""Writing reports and statements without replacing or deleting any of the user's files.

An output folder keeps a list of the files that fedsweep wrote there, with their hashes. A file that
is not on the list, or has been changed since, belongs to the user.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedsweep.errors import InputError
from fedsweep.results.files import check_writable, publish, write_atomically

_FILE_LIST = ".fedsweep-files.json"
_OLD_REPORT_SIGNATURE = b".span { text-align: center; border-bottom: 1px solid #d5dae3; }"
"""A line of CSS that identifies the page of a report from before format 3, which has no list."""
_SAFE_NAME = re.compile(r"(\w+/)?\w[\w.-]*")


def _hash(content: bytes) -> str:
    """Return the SHA-256 hash of the content, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def _hash_of_file(path: Path) -> str | None:
    """Return the hash of a file's content, or None if the path is a link or is not a file."""
    return _hash(path.read_bytes()) if path.is_file() and not path.is_symlink() else None


def own_files(folder: Path) -> dict[str, str]:
    """Return the files that fedsweep wrote in a folder and that have not been changed since.

    The result maps each file's relative name to its hash. It is empty if the folder's list of
    files is missing or damaged.
    """
    with contextlib.suppress(OSError, ValueError, TypeError):
        listed = json.loads((folder / _FILE_LIST).read_bytes())
        # The list may come from someone else, so a name must not lead out of the folder.
        inside = (pair for pair in listed if _SAFE_NAME.fullmatch(pair[0]))
        return {
            name: listed_hash
            for name, listed_hash in inside
            if _hash_of_file(folder / name) == listed_hash
        }
    return {}


def check_outputs(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Raise ``InputError`` unless the files ``names`` can safely be written into ``folder``.

    They cannot if the folder is not writable, or if one would replace a file that the user made or
    edited. Otherwise, return the SHA-256 hash of each file there that fedsweep wrote and that is
    unchanged since, by its path relative to the folder.
    """
    ours = own_files(check_writable(folder))
    if _holds_old_report(folder):
        return ours
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} would be replaced, but fedsweep did not write it, or it has been "
                "changed since; move it away, or choose another --out"
            )
    return ours


def _holds_old_report(folder: Path) -> bool:
    """Return whether a folder holds a report that an older version of fedsweep wrote.

    Before version 3 of the format, a report came with no list of the files that fedsweep had
    written.
    """
    if (folder / _FILE_LIST).exists():
        return False
    page = folder / "index.html"
    return page.is_file() and _OLD_REPORT_SIGNATURE in page.read_bytes()


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a report's or payout's files into a folder, and delete its outdated ones.

    ``files`` maps each path, relative to ``folder``, to its content. Files that an earlier call
    wrote there are deleted if they are unedited and not in ``files``. An ``InputError`` is raised
    if a user's file would be replaced.

    The last of ``files`` should be the one that a reader opens first, such as index.html, since it
    appears only once the others are in place.
    """
    old_hashes = {name: _hash_of_file(folder / name) for name in files}
    new_hashes = {name: _hash(content) for name, content in files.items()}
    changed = [name for name in files if old_hashes[name] != new_hashes[name]]
    ours = check_outputs(folder, changed)
    if not changed and ours == new_hashes:
        return
    stale = {name: file_hash for name, file_hash in ours.items() if name not in files}

    # The list is written first and has both the old hashes and the new. So if the writer is
    # killed, no file of ours is later mistaken for the user's.
    listed = [*stale.items(), *old_hashes.items(), *new_hashes.items()]
    file_list = json.dumps([(name, file_hash) for name, file_hash in listed if file_hash]).encode()
    if folder.exists():
        write_atomically(folder / _FILE_LIST, file_list)
        publish(folder, files, stale)
    else:
        publish(folder, {_FILE_LIST: file_list, **files}, stale)
