"""What a Flower strategy tells its clients. A sweep's clients follow it, or it is refused."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedsweep.errors import InputError

Sent = dict[str, float | int]
"""Settings of a client's training, by fedsweep's names for them."""

_COUNT = int, lambda x: x >= 1 and x % 1 == 0
_AMOUNT = float, lambda x: x >= 0
_SETTINGS: dict[str, tuple[type, Callable[[float], bool]]] = {
    "lr": _AMOUNT,
    "momentum": (float, lambda x: 0 <= x < 1),
    "weight_decay": _AMOUNT,
    "proximal_mu": _AMOUNT,
    "batch_size": _COUNT,
    "local_epochs": _COUNT,
    "local_steps": _COUNT,
}
_OTHER_NAMES = {"learning_rate": "lr", "epochs": "local_epochs"}
_ROUND_NUMBERS = ("server_round", "current_round", "round")


class Unfollowable(InputError):
    """An instruction that a sweep's clients would have to ignore."""


def followed(config: Mapping[str, Any]) -> Sent:
    """The settings in a message's config."""
    sent: Sent = {}
    for key, given in config.items():
        name = key.lower().replace("-", "_")
        if (name := _OTHER_NAMES.get(name, name)) in _ROUND_NUMBERS:
            continue
        if name not in _SETTINGS:
            raise Unfollowable(
                f"it sends its clients the setting {key!r}, and a sweep's clients follow only "
                f"{', '.join(_SETTINGS)}. To value it with clients of your own, record a real "
                "federation"
            )
        (kind, allowed), value = _SETTINGS[name], math.nan
        with contextlib.suppress(TypeError, ValueError):
            value = float(given)
        if not (math.isfinite(value) and allowed(value)):
            raise Unfollowable(f"it sends its clients {key} = {given!r:.40}, which is out of range")
        sent[name] = kind(value)
    return sent


def check_model(arrays: Sequence[np.ndarray], model: Mapping[str, np.ndarray]) -> None:
    same = len(arrays) == len(model) and all(
        sent.shape == own.shape and np.allclose(sent, own, equal_nan=True)
        for sent, own in zip(arrays, model.values(), strict=False)
    )
    if not same:
        raise Unfollowable(
            "it sends its clients other arrays than the global model, from which a sweep's clients "
            "always start"
        )
