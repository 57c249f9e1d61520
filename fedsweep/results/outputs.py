"""Writing reports and statements without replacing or deleting anything of the user's.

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
from fedsweep.results.files import publish, writable, write_atomically

_LIST = ".fedsweep-files.json"
_OUR_PAGE = b".span { text-align: center; border-bottom: 1px solid #d5dae3; }"
"""Identifies a report from before format 3, which has no list."""


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_at(path: Path) -> str | None:
    return _hash(path.read_bytes()) if path.is_file() and not path.is_symlink() else None


def own_files(folder: Path) -> dict[str, str]:
    """The hashes, by relative name, of the files here that are as fedsweep wrote them."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        listed = json.loads((folder / _LIST).read_bytes())
        # The list may come from someone else, so a name must not lead out of the folder.
        inside = (pair for pair in listed if re.fullmatch(r"(\w+/)?\w[\w.-]*", pair[0]))
        return {name: given for name, given in inside if _hash_at(folder / name) == given}
    return {}


def check_outputs(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Refuse a folder that cannot be written, or has a file of the user's under such a name.

    Returns its ``own_files``.
    """
    own, page = own_files(writable(folder)), folder / "index.html"
    if not (folder / _LIST).exists() and page.is_file() and _OUR_PAGE in page.read_bytes():
        return own
    for name in names:
        if name not in own and os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} would be replaced, but fedsweep did not write it, or it has been "
                "changed since; move it away, or choose another --out"
            )
    return own


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files by relative name, and remove those left over from the last such call.

    The last file is the one that a reader opens first, and ``publish`` treats it so.
    """
    before = {name: _hash_at(folder / name) for name in files}
    after = {name: _hash(content) for name, content in files.items()}
    own = check_outputs(folder, (name for name in files if before[name] != after[name]))
    stale = {name: given for name, given in own.items() if name not in files}
    if stale or before != after or own != after:
        # The list is written first and has both versions, so that a kill disowns no file.
        listed = [pair for each in (stale, before, after) for pair in each.items() if pair[1]]
        listing = {_LIST: json.dumps(listed).encode()}
        if folder.exists():
            write_atomically(folder / _LIST, listing.pop(_LIST))
        publish(folder, listing | dict(files), stale)
