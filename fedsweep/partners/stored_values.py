"""Keeps the values that ``fedsweep value`` found by rows, so that another budget can be paid."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.results.files import BLANK_CHECKSUM, checksum_holds, with_checksum, write_atomically
from fedsweep.results.record import VALUES_FILE


def read_values(folder: Path) -> dict[str, Any] | None:
    """Return the facts of the valuation that is stored in a folder, or None if there is none.

    A file that fails its checksum is refused, since it is damaged or is the user's own.

    The facts are a dict of the partners' values and of how they were computed, as ``write_values``
    stored it.
    """
    path = folder / VALUES_FILE
    if not path.exists():
        return None
    content = path.read_bytes()
    if not checksum_holds(content):
        raise InputError(
            f"{path} is damaged, or is not fedsweep's; move it away, and run `fedsweep value` again"
        )
    return dict(json.loads(content)["facts"])


def write_values(folder: Path, facts: Mapping[str, Any] | None) -> None:
    """Store the facts of a valuation in a folder, or with None delete those that are stored.

    They are deleted after retraining, so that the folder always pays as its latest valuation did.

    The facts are a dict of the partners' values and of how they were computed, from which a budget
    can be paid out later.
    """
    earlier = read_values(folder)  # This refuses to replace a file of the user's.
    if facts is not None:
        content = json.dumps({"facts": facts, "checksum": BLANK_CHECKSUM.decode()}, indent=2)
        write_atomically(folder / VALUES_FILE, with_checksum(content.encode()))
    elif earlier:
        (folder / VALUES_FILE).unlink()
