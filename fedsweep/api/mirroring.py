"""Keeps MLflow up to date with a sweep's stored results and report, and serves its web UI."""

import contextlib
import re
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


def _attach_latest_report(store: Store) -> None:
    """Attach the folder's report to the MLflow experiment, unless it is there already."""
    with store.record.exclusive(REPORT_LOCK):
        last = last_report(store.record)
        if last and not store.has("report", last.stamp):
            attach_report(store, last.page.parent, last.summary)
            store.mark("report", last.stamp)


def try_to_attach_report(store: Store, bars: Bars) -> None:
    """Attach the folder's report to MLflow. If that fails, print why instead of raising.

    ``store`` is the MLflow server or database that the sweep is logged to. ``bars`` is the progress
    display, which prints the message.
    """
    try:
        _attach_latest_report(store)
    except Exception as error:  # MLflow's own errors, its database's or the network's.
        bars.say(_describe_failure(store, error))


def sync(folder: str | Path, *, tracking_uri: str | None = None) -> int:
    """Log a sweep's stored results and report to MLflow, and return how many runs it then holds.

    ``tracking_uri``, here and in ``report``, ``ui`` and ``rerun``, is the MLflow address to use.
    It is remembered as one that you have chosen; see docs/reference/format.md.
    """
    record = Record.open(folder)
    if reason := record.unwritable():
        raise InputError(f"{reason}; `fedsweep ui` shows its runs without writing there")
    store = Store(record, tracking_uri, allow_untrusted_server=True)
    with store.lock(), Bars() as bars:
        bars.say(store.note)
        try:
            count = _log_missing_runs(store, bars)
            _attach_latest_report(store)
        except InputError:
            raise
        except Exception as error:
            raise OSError(_describe_failure(store, error)) from error
    return count


def _log_missing_runs(store: Store, bars: Bars) -> int:
    """Log the sweep's runs that MLflow lacks, and return how many have finished or failed in all.

    ``store`` is the MLflow server or database that the sweep is logged to. ``bars`` shows the
    progress.
    """
    scan = store.record.scan()
    total = len(scan.runs) - scan.count("pending")
    bar = bars.add("Runs in MLflow", total)
    mirror = Mirror(store)
    if not mirror.has_report:
        store.mark("report", "missing")
    for count in catch_up(store, mirror, scan.runs):
        bars.update(bar, count)
    store.mark("runs", scan.stamp())
    return total


def sync_if_behind(store: Store, bars: Bars) -> bool:
    """Log a sweep's stored runs to MLflow if any have changed since they were last logged.

    ``store`` is the MLflow server or database, and knows the sweep's folder. Return whether MLflow
    is now up to date. A failure is not raised, but printed on ``bars``, the progress display.
    """
    try:
        if not store.has("runs", store.record.scan().stamp()):
            _log_missing_runs(store, bars)
    except Exception as error:
        bars.say(_describe_failure(store, error))
        return False
    return True


def conclude_background_logging(store: Store, error: Exception | None, bars: Bars) -> bool:
    """Record how the thread that logged runs to MLflow ended, and return whether it logged all.

    If ``error`` is None, a marker file notes that the MLflow ``store`` is up to date. Otherwise the
    error that stopped the thread is printed on ``bars``, the progress display.
    """
    if error is None:
        store.mark("runs", store.record.scan().stamp())
    else:
        bars.say(_describe_failure(store, error))
    return error is None


def _describe_failure(store: Store, error: Exception) -> str:
    """Return a message that says why MLflow could not be updated, and how to catch up."""
    cause = " ".join(str(error).split())[:200]
    if isinstance(error, ModuleNotFoundError):
        cause += ": install the database's driver"
    advice = ""
    if "database is locked" in cause:
        advice = " The database is only busy, as with a slow query in MLflow's pages, so keep it."
    elif store.own and re.search("malformed|not a database|no such table", cause):
        advice = " Its mlflow.db is damaged: move that away first, as it may hold notes of yours."
    return (
        f"MLflow at {store.uri} is behind ({cause}). The stored results are complete: "
        f"`fedsweep sync` on {store.record.folder} catches up.{advice}"
    )


@contextlib.contextmanager
def ui(
    folder: str | Path, port: int | None = None, *, tracking_uri: str | None = None
) -> Iterator[str]:
    """Serve MLflow's web interface for the sweep in ``folder`` during a ``with`` block.

    The block gets the URL of the sweep's table of runs. Any runs that MLflow lacks are logged
    first. ``port`` defaults to 5000, or any free port if that is taken. ``tracking_uri`` is an
    MLflow address to use in place of the sweep's. A sweep that logs to a server gets that server's
    link.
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
            # If the store is locked, a running sweep is logging to it already.
            with contextlib.suppress(InputError), store.lock():
                if sync_if_behind(store, bars) and not scratch:
                    try_to_attach_report(store, bars)
        try:
            link = stack.enter_context(serving(store, port))
        except (InputError, OSError):
            raise
        except Exception as error:
            raise OSError(f"cannot open MLflow at {store.uri}: {error!s:.200}") from error
        yield link
