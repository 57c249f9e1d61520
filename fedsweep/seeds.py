"""Stable hashes, and random generators that are seeded from an address.

An address is a tuple that names a generator's purpose and the settings that it may depend on. The
same address always gives the same numbers, whatever else has been drawn.
"""

import hashlib
import json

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
