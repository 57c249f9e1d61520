"""A folder that many processes share, for what takes seconds to make, such as compiled kernels."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock

from fedsweep.seeds import digest


@cache
def source_digest() -> str:
    """A hash of the code that kernels are made from. They take constants from ``data`` too."""
    package = Path(__file__).parent
    patterns = "training/**/*.py", "training/**/*.cu", "data/*.py"
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    return digest([path.read_text("utf-8") for path in files])


def cached(entry: Path, make: Callable[[], bytes]) -> bytes:
    """The entry's content. One process makes what is missing or damaged while the others wait.

    Where the folder cannot be written, each process makes its own.
    """

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(entry.name.encode() + code).digest()

    def stored() -> bytes | None:
        with contextlib.suppress(OSError):
            content = entry.read_bytes()
            return content[32:] if content[:32] == checksum(content[32:]) else None
        return None

    if code := stored():
        return code
    with contextlib.suppress(OSError), FileLock(entry.with_suffix(".lock")):
        if not (code := stored()):
            code = make()
            entry.write_bytes(checksum(code) + code)
    return code or make()
