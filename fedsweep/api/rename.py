"""Gives new names to the clients of a recorded Flower federation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError, checked_name, unknown_name_error
from fedsweep.results.axes import has_recordings
from fedsweep.results.record import Record


def rename(folder: str | Path, names: Mapping[Any, str]) -> list[str]:
    """Rename the clients recorded from a Flower app in ``folder``, and return all clients' names.

    ``names`` maps present names to new ones, and the result has the names as they now are. They
    hold for every replicate (repeated run of the app) in the folder, also for one that is still
    running or comes later.
    """
    record = Record.open(folder)
    if not has_recordings(record.plan()):
        raise InputError(f"{folder} holds no recording; a sweep's clients are named in its config")
    if reason := record.unwritable():
        raise InputError(reason)
    renames = {str(old): checked_name(str(new)) for old, new in names.items()}
    with record.exclusive(".lock"):
        names_by_run = record.scan().runs["names"].drop_nulls().to_list()
        earlier_renames = record.new_names()
        present = list(dict.fromkeys(name for run in names_by_run for name in run))
        for old in renames.keys() - present:
            already_done = earlier_renames.get(old) == renames[old]
            if not already_done:
                raise unknown_name_error("client", old, present)
        renames = {old: new for old, new in renames.items() if old in present}
        for run in names_by_run:
            _check_distinct([renames.get(name, name) for name in run])

        # The file maps the names as first recorded, so earlier renames are carried forward.
        first_time = {old: new for old, new in renames.items() if old not in earlier_renames}
        carried_forward = {old: renames.get(new, new) for old, new in earlier_renames.items()}
        record.write_names(first_time | carried_forward)
    return list(dict.fromkeys(renames.get(name, name) for name in present))


def _check_distinct(names: list[str]) -> None:
    """Raise ``InputError`` if renaming would give two clients of one run the same name."""
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two clients of one replicate would both be called {name!r}")
