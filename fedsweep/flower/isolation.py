"""Lets a user's code be called many times without adding to the log or advancing random state."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from fedsweep.seeds import seeded


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Mute Flower's log in this thread, and put the global random generators back afterwards."""
    logger, thread = logging.getLogger("flwr"), threading.get_ident()

    def from_elsewhere(entry: logging.LogRecord) -> bool:
        return entry.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        with seeded(None):
            yield
    finally:
        logger.removeFilter(from_elsewhere)
