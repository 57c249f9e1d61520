"""The MLflow addresses and sweep folders that this user has chosen.

They are kept outside the sweep folders, because a shared folder is untrusted.
"""

import hashlib
import os
from pathlib import Path

from fedsweep.folders import state_folder

_unsaved: set[Path] = set()


def trust(what: str | Path) -> None:
    """Remember a choice. With a read-only home, it lasts only as long as this process."""
    note = _note(what)
    try:
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(what))
    except OSError:
        _unsaved.add(note)


def trusted(what: str | Path) -> bool:
    return _note(what) in _unsaved or os.access(_note(what), os.F_OK)


def _note(what: str | Path) -> Path:
    name = os.fsencode(what.resolve() if isinstance(what, Path) else what)
    return state_folder() / "trusted" / hashlib.sha256(name).hexdigest()
