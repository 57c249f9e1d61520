"""Context managers that change environment variables, or a library's attributes, for a block."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables inside the block, and restore them after. None unsets one."""
    previous = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    """Set environment variables, and unset those whose value is None."""
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes of a library's module or class inside the block, and restore them after.

    This is for behaviour that the library has no setting for, and pyproject.toml caps the
    library's version for that reason. An ``OSError`` is raised if an attribute does not exist.
    """
    # The replacements keep ports closed and logins private, so none may be skipped in silence.
    missing = sorted(attributes.keys() - set(dir(owner)))
    if missing:
        library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        raise OSError(
            f"fedsweep does not work with this version of {library}, which has no {missing[0]}; "
            "install fedsweep again, so that pip picks a version that it was tested with"
        )
    previous = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(owner, name, value)
