"""What ``value`` found by rows, kept in its folder so that another budget can be paid."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.results.files import BLANK_CHECKSUM, checksum_holds, with_checksum, write_atomically
from fedsweep.results.record import VALUES


def read_values(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / VALUES).exists():
        return None
    if not checksum_holds(content := path.read_bytes()):
        raise InputError(
            f"{path} is damaged, or is not fedsweep's; move it away, and run `fedsweep value` again"
        )
    return dict(json.loads(content)["facts"])


def write_values(folder: Path, facts: Mapping[str, Any] | None) -> None:
    """None forgets them, so that the folder pays as its latest valuation did."""
    earlier = read_values(folder)  # It refuses a file of the user's.
    if facts is not None:
        content = json.dumps({"facts": facts, "checksum": BLANK_CHECKSUM.decode()}, indent=2)
        write_atomically(folder / VALUES, with_checksum(content.encode()))
    elif earlier:
        (folder / VALUES).unlink()
