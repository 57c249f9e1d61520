"""Checking a built-in strategy's name and arguments."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from fedsweep.errors import InputError, unknown
from fedsweep.federation.settings import Strategy
from fedsweep.federation.strategies import STRATEGIES

DEFAULTS = {name: defaults for name, (_, defaults) in STRATEGIES.items()}
_NAMES = {name.lower(): name for name in DEFAULTS} | {"fedtrimavg": "FedTrimmedAvg"}

_Range = tuple[type, Callable[[float], bool], str]
_POSITIVE: _Range = (float, lambda x: x > 0, "a number above 0")
_DECAY: _Range = (float, lambda x: 0 <= x < 1, "a number from 0 to below 1")
_RANGES: dict[str, _Range] = {
    "server_learning_rate": _POSITIVE,
    "eta": _POSITIVE,
    "tau": _POSITIVE,
    "server_momentum": _DECAY,
    "beta_1": _DECAY,
    "beta_2": _DECAY,
    "beta": (float, lambda x: 0 <= x < 0.5, "a number from 0 to below 0.5"),
    "proximal_mu": (float, lambda x: x >= 0, "a number, at least 0"),
    "num_malicious_nodes": (int, lambda x: x >= 0 and x % 1 == 0, "a whole number, at least 0"),
    "num_nodes_to_select": (int, lambda x: x >= 1 and x % 1 == 0, "a whole number, at least 1"),
}


def builtin(name: str, /, **args: Any) -> Strategy:
    """The strategy of that name, in any letter case, with its arguments checked and completed."""
    proper = _NAMES.get(name.lower().replace("-", "").replace("_", ""))
    if proper is None:
        raise unknown("strategy", name, DEFAULTS)
    for key in args.keys() - DEFAULTS[proper].keys():
        if not DEFAULTS[proper]:
            raise InputError(f"{proper} takes no arguments, but is given {key!r}")
        raise unknown(f"{proper} argument", key, DEFAULTS[proper])
    given = DEFAULTS[proper] | args
    return Strategy(proper, {key: _checked(proper, key, value) for key, value in given.items()})


def _checked(strategy: str, key: str, value: Any) -> Any:
    if key == "pool":
        return _pool(value)
    if isinstance(DEFAULTS[strategy][key], bool):
        if isinstance(value, bool):
            return value
        raise InputError(f"{strategy}'s {key} must be true or false, not {value!r}")
    kind, allowed, wanted = _RANGES.get(key, (float, math.isfinite, "a number"))
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str | float) else value
    if type(value) not in (int, float) or not math.isfinite(value) or not allowed(value):
        raise InputError(f"{strategy}'s {key} must be {wanted}, not {value!r}")
    return kind(value)


def _pool(entries: Any) -> list[dict[str, Any]]:
    if not isinstance(entries, list) or not entries:
        raise InputError("FedRandom's pool must be a list of built-in strategies")
    pool = []
    for entry in entries:
        args = dict(entry) if isinstance(entry, dict) else {"name": entry}
        member = builtin(str(args.pop("name", "")), **args)
        if member.name in ("FedRandom", "FedProx", "SCAFFOLD"):
            raise InputError(f"FedRandom's pool holds aggregation rules; {member.name} is not one")
        pool.append({"name": member.name, **member.args})
    return sorted(pool, key=repr)
