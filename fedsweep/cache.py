"""A cache on disk that many processes share, for slow results such as compiled kernels."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock

from fedsweep.seeds import digest

_CHECKSUM_BYTES = 32
"""A cache file starts with a SHA-256 checksum of this length, and its content follows."""


@cache
def source_digest() -> str:
    """Return a hash of the source files that the training kernels are compiled from."""
    package = Path(__file__).parent
    # The kernels take constants from the data package too.
    patterns = ("training/**/*.py", "training/**/*.cu", "data/*.py")
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    return digest([path.read_text("utf-8") for path in files])


def cached(entry: Path, make: Callable[[], bytes]) -> bytes:
    """Return the content cached in the file ``entry``, or call ``make`` and cache its result.

    If the file is missing or damaged, one process calls ``make`` while the others wait. If the
    folder cannot be written, every process calls ``make`` for itself.
    """
    content = _read_entry(entry)
    if content:
        return content
    with contextlib.suppress(OSError), FileLock(entry.with_suffix(".lock")):
        # Another process may have written the file while this one waited for the lock.
        content = _read_entry(entry)
        if not content:
            content = make()
            entry.write_bytes(_checksum(entry, content) + content)
    return content or make()


def _read_entry(entry: Path) -> bytes | None:
    """Return a cache file's content, or None if the file is unreadable or fails its checksum."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(entry, content) else None


def _checksum(entry: Path, content: bytes) -> bytes:
    """Return the SHA-256 hash of a cache file's name followed by its content."""
    return hashlib.sha256(entry.name.encode() + content).digest()
