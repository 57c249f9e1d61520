"""Checks a built-in strategy's name and arguments against the table of built-in strategies."""

import contextlib
import math
from typing import Any

from fedsweep.builtin_strategies import STRATEGIES, Argument, NumberRange
from fedsweep.errors import InputError, unknown_name_error
from fedsweep.federation.settings import Strategy

DEFAULTS = {name: entry.defaults for name, entry in STRATEGIES.items()}
"""The default arguments of each built-in strategy."""


def builtin(name: str, /, **args: Any) -> Strategy:
    """Return the built-in strategy of this name, with its arguments checked and defaults added.

    Letter case, hyphens and underscores in the name are ignored.
    """
    name = _official_name(name)
    arguments = STRATEGIES[name].arguments
    unexpected = [key for key in args if key not in arguments]
    if unexpected and not arguments:
        raise InputError(f"{name} takes no arguments, but is given {unexpected[0]!r}")
    if unexpected:
        raise unknown_name_error(f"{name} argument", unexpected[0], arguments)
    checked = {
        key: _checked_argument(f"{name}'s {key}", arguments[key], value)
        for key, value in (DEFAULTS[name] | args).items()
    }
    return Strategy(name, checked)


def _official_name(given: str) -> str:
    """Return the standard spelling of a built-in strategy's name: FedAvg for ``fed_avg``.

    Letter case, hyphens and underscores are ignored, and aliases are accepted. An unknown name
    raises ``InputError``.
    """
    simplified = given.lower().replace("-", "").replace("_", "")
    for name, entry in STRATEGIES.items():
        if simplified == name.lower() or simplified in entry.aliases:
            return name
    raise unknown_name_error("strategy", given, STRATEGIES)


def _checked_argument(subject: str, argument: Argument, value: Any) -> Any:
    """Check the ``value`` that a user gave for a strategy's argument, and return it converted.

    ``argument`` says what is accepted: a number within a range, a list of strategies, or a boolean.
    A number may be given as text, and a list is returned sorted and with defaults filled in.
    Anything else raises ``InputError``, in which ``subject`` names the argument.
    """
    if isinstance(argument.accepts, NumberRange):
        return _checked_number(subject, argument.accepts, value)
    if argument.accepts == "strategies":
        return _checked_pool(subject, value)
    if not isinstance(value, bool):
        raise InputError(f"{subject} must be true or false, not {value!r}")
    return value


def _checked_number(subject: str, allowed: NumberRange, value: Any) -> Any:
    """Return ``value``, which may be text, as a number, or raise if it is not ``allowed``.

    ``subject`` names the setting in the error's message.
    """
    if isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            value = float(value)
    if type(value) not in (int, float) or not math.isfinite(value) or not allowed.contains(value):
        raise InputError(f"{subject} must be {allowed.description}, not {value!r}")
    return allowed.number_type(value)


def _checked_pool(subject: str, entries: Any) -> list[dict[str, Any]]:
    """Check a user's list of built-in strategies, and return it sorted and with defaults.

    Each of ``entries`` is a strategy's name, or a dict of its ``name`` and some arguments. Each
    item of the result is a dict of the name and all arguments. ``subject`` names the list in
    errors.
    """
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{subject} must be a list of built-in strategies")
    pool = []
    for entry in entries:
        args = dict(entry) if isinstance(entry, dict) else {"name": entry}
        name = str(args.pop("name", ""))
        member = builtin(name, **args)
        if not STRATEGIES[member.name].allowed_in_pool:
            raise InputError(f"{subject} holds aggregation rules; {member.name} is not one")
        pool.append({"name": member.name, **member.args})
    return sorted(pool, key=repr)
