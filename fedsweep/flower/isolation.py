"""Lets a user's code be called many times without adding to the log or advancing random state."""

import contextlib
import logging
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Mute Flower's log in this thread, and put the global random generators back afterwards."""
    logger, thread = logging.getLogger("flwr"), threading.get_ident()

    def from_elsewhere(entry: logging.LogRecord) -> bool:
        return entry.thread != thread

    with contextlib.ExitStack() as stack:
        logger.addFilter(from_elsewhere)
        stack.callback(logger.removeFilter, from_elsewhere)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch = sys.modules.get("torch")  # A Flower app need not use PyTorch.
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def reseed(seed: int) -> None:
    """Seed the global random generators of Python, NumPy and PyTorch.

    Call this inside ``isolated``. A strategy that draws noise then draws the same for every
    coalition.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(seed)
