"""Gives new names to the clients of a recorded Flower federation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError, checked_name, unknown_name_error
from fedsweep.results.axes import has_recordings
from fedsweep.results.record import Record
from fedsweep.results.recordings import attendance, first_clash


def rename(folder: str | Path, names: Mapping[Any, str]) -> list[str]:
    """Rename the clients recorded from a Flower app in ``folder``, and return all clients' names.

    ``names`` maps present names to new ones, and the result has the names as they now are. They
    hold for every replicate (repeated run of the app) in the folder, also for one that is still
    running or comes later.

    Clients that get the same name are merged, as a node must be that reconnected under a new id.
    That is refused if they ever replied in the same round.
    """
    record = Record.open(folder)
    if not has_recordings(record.plan()):
        raise InputError(f"{folder} holds no recording; a sweep's clients are named in its config")
    if reason := record.unwritable():
        raise InputError(reason)
    renames = {str(old): checked_name(str(new)) for old, new in names.items()}
    with record.exclusive(".lock"):
        runs = record.scan().runs
        names_by_run = runs["names"].drop_nulls().to_list()
        earlier_renames = record.new_names()
        present = list(dict.fromkeys(name for run in names_by_run for name in run))
        for old in renames.keys() - present:
            already_done = earlier_renames.get(old) == renames[old]
            if not already_done:
                raise unknown_name_error("client", old, present)
        renames = {old: new for old, new in renames.items() if old in present}
        _check_merges(record, runs, renames)

        # The file maps the names as first recorded, so earlier renames are carried forward.
        first_time = {old: new for old, new in renames.items() if old not in earlier_renames}
        carried_forward = {old: renames.get(new, new) for old, new in earlier_renames.items()}
        record.write_names(first_time | carried_forward)
    return list(dict.fromkeys(renames.get(name, name) for name in present))


def _check_merges(record: Record, runs: pl.DataFrame, renames: Mapping[str, str]) -> None:
    """Raise ``InputError`` if ``renames`` would give one name to two clients of the same round."""
    for frame in record.read(runs):
        for names, masks in frame["names", "round_participants"].rows():
            new_names = [renames.get(name, name) for name in names]
            clash = first_clash(new_names, attendance(masks, len(names)))
            if clash:
                raise InputError(
                    f"two clients of one replicate would both be called {clash[0]!r}, and they "
                    f"cannot be merged, since both replied in round {clash[1]}"
                )
