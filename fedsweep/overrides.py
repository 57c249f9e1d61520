"""Changing the environment, or a library's private setting, for the length of a block."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables, and unset those that are None."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.environ.get(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replace what a library has no setting for. pyproject.toml caps its version for that reason.

    These keep ports closed and logins private, so a version that lacks one is an error.
    """
    for name in attributes.keys() - set(dir(owner)):
        library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        raise OSError(
            f"fedsweep does not work with this version of {library}, which has no {name}; install "
            "fedsweep again, so that pip picks a version that it was tested with"
        )
    before = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
