"""Stable hashes, and random generators that are seeded from an address.

An address is a tuple that names a generator's purpose and the settings that it may depend on. The
same address always gives the same numbers, whatever else has been drawn.
"""

import contextlib
import hashlib
import json
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_JSON = json.JSONEncoder(sort_keys=True)


def digest(*content: object) -> str:
    """Return the SHA-256 hash, in hexadecimal, of arguments that can be written as JSON.

    The hash is the same on every machine, and does not depend on the order of a dict's keys.
    """
    return hashlib.sha256(_JSON.encode(content).encode()).hexdigest()


def derive(*address: object) -> int:
    """Return a 60-bit seed by hashing the arguments, such as ``"split", dataset, alpha, seed``."""
    return int(digest(*address)[:15], 16)


def generator(*address: object) -> np.random.Generator:
    """Return a NumPy random generator whose seed is a hash of the arguments."""
    return np.random.default_rng(derive(*address))


def seed_global_generators(seed: int) -> None:
    """Seed the global random generators of Python, NumPy and, if it is loaded, PyTorch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")  # A Flower app or a loader need not use PyTorch.
    if torch:
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int | None, device: Any = None) -> Iterator[None]:
    """Seed the global random generators for a block of a user's code, and put them back after it.

    With a seed of None they are only put back. The generator of a ``device`` that is a GPU is
    included.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch = sys.modules.get("torch")
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if seed is not None:
            seed_global_generators(seed)
        if torch and device is not None and device.type == "cuda":
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            torch.cuda.manual_seed(seed)
        yield
