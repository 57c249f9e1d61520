"""Keeping MLflow up with a sweep's record and report, and serving it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fedsweep.errors import InputError
from fedsweep.progress import Bars
from fedsweep.results.record import Record
from fedsweep.results.saved_report import REPORT_LOCK, last_report
from fedsweep.tracking.logger import catch_up
from fedsweep.tracking.mirror import Mirror, attach_report
from fedsweep.tracking.ownership import untrusted_artifacts
from fedsweep.tracking.store import Store


def _attach(store: Store) -> None:
    """Attach the folder's report to the MLflow experiment, unless it is there already."""
    with store.record.exclusive(REPORT_LOCK):
        if (last := last_report(store.record)) and not store.has("report", last.stamp):
            attach_report(store, last.page.parent, last.summary)
            store.mark("report", last.stamp)


def try_to_attach(store: Store, bars: Bars) -> None:
    try:
        _attach(store)
    except Exception as error:  # MLflow's own errors, its database's or the network's.
        bars.say(_behind(store, error))


def sync(folder: str | Path, *, tracking_uri: str | None = None) -> int:
    """Bring MLflow up to date from the record, and return how many runs it then holds of it.

    ``tracking_uri``, here and in ``report``, ``ui`` and ``rerun``, is the MLflow address to use.
    It is remembered as one that you have chosen; see docs/format.md.
    """
    record = Record.open(folder)
    if reason := record.unwritable():
        raise InputError(f"{reason}; `fedsweep ui` shows its runs without writing there")
    store = Store(record, tracking_uri, allow_untrusted_server=True)
    with store.lock(), Bars() as bars:
        bars.say(store.note)
        try:
            count = _sync(store, bars)
            _attach(store)
        except InputError:
            raise
        except Exception as error:
            raise OSError(_behind(store, error)) from error
    return count


def _sync(store: Store, bars: Bars) -> int:
    scan = store.record.scan()
    total = len(scan.runs) - scan.count("pending")
    bar, mirror = bars.add("Runs in MLflow", total), Mirror(store)
    if not mirror.has_report:
        store.mark("report", "missing")
    for count in catch_up(store, mirror, scan.runs):
        bars.update(bar, count)
    store.mark("runs", scan.stamp())
    return total


def sync_if_behind(store: Store, bars: Bars) -> bool:
    """Sync unless nothing has changed since the last time. False if MLflow stays behind."""
    try:
        if not store.has("runs", store.record.scan().stamp()):
            _sync(store, bars)
    except Exception as error:
        bars.say(_behind(store, error))
        return False
    return True


def note_logging(store: Store, error: Exception | None, bars: Bars) -> bool:
    """Note how logging in the background ended. False if MLflow stays behind."""
    if error is None:
        store.mark("runs", store.record.scan().stamp())
    else:
        bars.say(_behind(store, error))
    return error is None


def _behind(store: Store, error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    if isinstance(error, ModuleNotFoundError):
        cause += ": install the database's driver"
    mend = " If its mlflow.db is damaged, delete that first." if store.own else ""
    return (
        f"MLflow at {store.uri} is behind ({cause}). The record is whole: "
        f"`fedsweep sync` on {store.record.folder} catches up.{mend}"
    )


@contextlib.contextmanager
def ui(
    folder: str | Path, port: int | None = None, *, tracking_uri: str | None = None
) -> Iterator[str]:
    """Serve MLflow on a sweep for the length of a ``with`` block, which gets the link to its runs.

    The port is 5000 if that is free. A sweep that logs to a server gets that server's link.
    """
    from fedsweep.tracking.server import serving

    record = Record.open(folder)
    with contextlib.ExitStack() as stack:
        with Bars() as bars:
            scratch = None
            if reason := record.unwritable() or untrusted_artifacts(record):
                bars.say(f"{reason}, so what you change in MLflow is not kept there.")
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            store = Store(record, tracking_uri, scratch=scratch)
            bars.say(store.note)
            with contextlib.suppress(InputError), store.lock():  # Else a running sweep logs.
                if sync_if_behind(store, bars) and not scratch:
                    try_to_attach(store, bars)
        try:
            link = stack.enter_context(serving(store, port))
        except (InputError, OSError):
            raise
        except Exception as error:
            raise OSError(f"cannot open MLflow at {store.uri}: {error!s:.200}") from error
        yield link
