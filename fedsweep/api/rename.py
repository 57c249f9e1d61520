"""Naming a recording's clients afterwards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError, as_name, unknown
from fedsweep.results.axes import recorded
from fedsweep.results.record import Record


def rename(folder: str | Path, names: Mapping[Any, str]) -> list[str]:
    """Give a recording's clients new ``names``, by their present ones. Returns all as they now are.

    They hold for every replicate in the folder, also for one that is still running or comes later.
    """
    record = Record.open(folder)
    if not recorded(record.plan()):
        raise InputError(f"{folder} holds no recording; a sweep's clients are named in its config")
    if reason := record.unwritable():
        raise InputError(reason)
    given = {str(old): as_name(str(new)) for old, new in names.items()}
    with record.exclusive(".lock"):
        runs, known = record.scan().runs["names"].drop_nulls().to_list(), record.new_names()
        present = list(dict.fromkeys(name for run in runs for name in run))
        for old in given.keys() - present:
            if known.get(old) != given[old]:  # Else this was done already.
                raise unknown("client", old, present)
        given = {old: new for old, new in given.items() if old in present}
        for run in runs:
            renamed = [given.get(name, name) for name in run]
            for twice in (name for name in renamed if renamed.count(name) > 1):
                raise InputError(f"two clients of one replicate would both be called {twice!r}")
        fresh = {old: new for old, new in given.items() if old not in known}
        record.write_names(fresh | {old: given.get(new, new) for old, new in known.items()})
    return list(dict.fromkeys(given.get(name, name) for name in present))
