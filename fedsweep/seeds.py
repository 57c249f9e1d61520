"""Randomness by address: a generator is named by its purpose and the settings it may depend on."""

import hashlib
import json

import numpy as np

_JSON = json.JSONEncoder(sort_keys=True)


def digest(*content: object) -> str:
    """SHA-256 of JSON-like content, the same on every machine and in every key order."""
    return hashlib.sha256(_JSON.encode(content).encode()).hexdigest()


def derive(*address: object) -> int:
    """A 60-bit seed for an address such as ``("split", dataset, alpha, seed)``."""
    return int(digest(*address)[:15], 16)


def generator(*address: object) -> np.random.Generator:
    return np.random.default_rng(derive(*address))
