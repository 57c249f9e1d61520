"""The list of MLflow addresses and sweep folders that this user has chosen to trust.

Each choice is a marker file in the user's state folder. The markers are kept outside the sweep
folders, because a folder that someone else shared cannot vouch for itself.
"""

import hashlib
import os
from pathlib import Path

from fedsweep.folders import state_folder

_unsaved_markers: set[Path] = set()
"""The marker files that this process could not write."""


def trust(what: str | Path) -> None:
    """Remember that the user trusts an MLflow address (a string) or a sweep folder (a path).

    If the user's home is read-only, the choice lasts only as long as this process.
    """
    marker = _marker_path(what)
    try:
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.write_bytes(os.fsencode(what))
    except OSError:
        _unsaved_markers.add(marker)


def trusted(what: str | Path) -> bool:
    """Return whether the user trusts an MLflow address (a string) or a sweep folder (a path)."""
    marker = _marker_path(what)
    return marker in _unsaved_markers or os.access(marker, os.F_OK)


def _marker_path(what: str | Path) -> Path:
    """Return the path of the file whose existence marks an address or a folder as trusted."""
    name = os.fsencode(what.resolve() if isinstance(what, Path) else what)
    return state_folder() / "trusted" / hashlib.sha256(name).hexdigest()
