"""Reads what a Flower strategy tells its clients, and refuses what a sweep's cannot follow."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedsweep.errors import InputError

Sent = dict[str, float | int]
"""Settings of a client's training, by fedsweep's names for them."""

_COUNT = int, lambda x: x >= 1 and x % 1 == 0
_NOT_NEGATIVE = float, lambda x: x >= 0
_SETTINGS: dict[str, tuple[type, Callable[[float], bool]]] = {
    "lr": _NOT_NEGATIVE,
    "momentum": (float, lambda x: 0 <= x < 1),
    "weight_decay": _NOT_NEGATIVE,
    "proximal_mu": _NOT_NEGATIVE,
    "batch_size": _COUNT,
    "local_epochs": _COUNT,
    "local_steps": _COUNT,
}
_OTHER_NAMES = {"learning_rate": "lr", "epochs": "local_epochs"}
_ROUND_NUMBERS = ("server_round", "current_round", "round")


class Unfollowable(InputError):
    """An instruction that a sweep's clients would have to ignore."""


def parse_instructions(config: Mapping[str, Any]) -> Sent:
    """Return the training settings in the ``config`` that a Flower strategy sends a client.

    The result maps names to numbers. The names are ``lr``, ``momentum``, ``weight_decay``,
    ``proximal_mu``, ``batch_size``, ``local_epochs`` and ``local_steps``, and spellings such as
    ``learning-rate`` are converted. A key that only gives the round's number is ignored. Any other
    key, or a value out of range, raises ``Unfollowable``.
    """
    sent: Sent = {}
    for key, given in config.items():
        name = key.lower().replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        if name in _ROUND_NUMBERS:
            continue
        if name not in _SETTINGS:
            raise Unfollowable(
                f"it sends its clients the setting {key!r}, and a sweep's clients follow only "
                f"{', '.join(_SETTINGS)}. To value it with clients of your own, record a real "
                "federation"
            )
        number_type, allowed = _SETTINGS[name]
        try:
            value = float(given)
        except (TypeError, ValueError):
            value = math.nan
        if not (math.isfinite(value) and allowed(value)):
            raise Unfollowable(f"it sends its clients {key} = {given!r:.40}, which is out of range")
        sent[name] = number_type(value)
    return sent


def check_model(arrays: Sequence[np.ndarray], model: Mapping[str, np.ndarray]) -> None:
    """Refuse the ``arrays`` that a strategy sends its clients unless they equal ``model``."""
    same = len(arrays) == len(model) and all(
        sent.shape == expected.shape and np.allclose(sent, expected, equal_nan=True)
        for sent, expected in zip(arrays, model.values(), strict=False)
    )
    if not same:
        raise Unfollowable(
            "it sends its clients other arrays than the global model, from which a sweep's clients "
            "always start"
        )
