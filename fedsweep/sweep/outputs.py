"""What is derived from the record: exported tables, the report, and the MLflow mirror."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep import __version__
from fedsweep.analysis.conventions import configured
from fedsweep.errors import InputError, unknown
from fedsweep.results.record import Record, Survey, write_atomically
from fedsweep.sweep.kinds import views_of
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.study import Report
from fedsweep.tracking.store import Store


def export(folder: str | Path, table: str, **options: Any) -> pl.DataFrame:
    """One of a sweep's tables. ``options`` are those of ``report``."""
    return pl.concat(export_pieces(folder, table, **options))


def export_pieces(folder: str | Path, table: str, **options: Any) -> Iterator[pl.DataFrame]:
    record = Record.open(folder)
    study = views_of(record)
    if table not in study.tables:
        raise unknown("table", table, study.tables)
    survey = record.survey()
    for path in survey.damaged:
        Bars().say(f"{path} is damaged and left out; `fedsweep rerun` runs it again.")
    return study.export(record, survey, table, options)


def report(folder: str | Path, **options: Any) -> dict[str, str]:
    """Write ``folder/report/`` and attach it to MLflow. Returns ``report`` and ``summary``.

    A horizontal sweep's ``options`` are ``utility``, ``empty``, ``weights``, ``halting_round``,
    ``negatives`` and ``concept``. They override its config's ``report``; see docs/report.md.
    """
    record = Record.open(folder)
    written = _write_report(record, record.survey(), options)
    store, bars = Store(record), Bars()
    with contextlib.suppress(InputError), store.lock():  # Else a running sweep attaches its own.
        attach(store, written, bars)
    return {"report": str(written.page), "summary": written.summary}


def _write_report(record: Record, survey: Survey, options: dict[str, Any]) -> Report:
    written = views_of(record).report(record, survey, options)
    note = {"stamp": _report_stamp(record, survey, options), "summary": written.summary}
    write_atomically(record.folder / ".reported", json.dumps(note).encode())
    (record.folder / ".attached").unlink(missing_ok=True)
    return written


def _report_stamp(record: Record, survey: Survey, options: dict[str, Any]) -> str:
    return survey.stamp(__version__, record.manifest["name"], configured(record) | options)


def refresh_report(record: Record) -> Report | None:
    """The default report, written anew only if the record has changed. None with nothing done."""
    survey, page = record.survey(), record.folder / "report" / "index.html"
    if not survey.count("done"):
        return None
    with contextlib.suppress(OSError, ValueError):
        note = json.loads((record.folder / ".reported").read_bytes())
        if page.exists() and note["stamp"] == _report_stamp(record, survey, {}):
            return Report(page, note["summary"])
    return _write_report(record, survey, {})


def attach(store: Store, written: Report, bars: Bars) -> None:
    """Attach the report to the MLflow experiment, unless it is there already."""
    marker = store.record.folder / ".attached"
    if marker.exists():
        return
    from fedsweep.tracking.mirror import attach_report

    try:
        attach_report(store, written.page.parent, written.summary)
        marker.touch()
    except Exception as error:  # MLflow's own errors, its database's or the network's.
        bars.say(_behind(store, error))


def sync(folder: str | Path) -> int:
    """Bring MLflow up to date from the record, and return how many runs it then holds of it."""
    store = Store(Record.open(folder))
    with store.lock(), Bars() as bars:
        try:
            count = _sync(store, bars)
        except InputError:
            raise
        except Exception as error:
            raise OSError(_behind(store, error)) from error
        with contextlib.suppress(FileNotFoundError):
            summary = json.loads((store.record.folder / ".reported").read_bytes())["summary"]
            attach(store, Report(store.record.folder / "report" / "index.html", summary), bars)
    return count


def _sync(store: Store, bars: Bars) -> int:
    from fedsweep.tracking.follower import catch_up
    from fedsweep.tracking.mirror import Mirror

    survey, describe = store.record.survey(), views_of(store.record).entries
    total = len(survey.runs) - survey.count("pending")
    bar, mirror = bars.add("Runs in MLflow", total), Mirror(store)
    if not mirror.has_report:
        (store.record.folder / ".attached").unlink(missing_ok=True)
    for count in catch_up(store, mirror, survey.runs, describe):
        bars.update(bar, count)
    store.mark_current(survey)
    return total


def sync_if_behind(store: Store, bars: Bars) -> bool:
    """Sync unless nothing has changed since the last time. False if MLflow stays behind."""
    try:
        if not store.is_current(store.record.survey()):
            with store.lock():
                _sync(store, bars)
    except Exception as error:
        bars.say(_behind(store, error))
        return False
    return True


def settle(store: Store, error: Exception | None, bars: Bars) -> bool:
    """Note how logging in the background ended. False if MLflow stays behind."""
    if error is None:
        store.mark_current(store.record.survey())
    else:
        bars.say(_behind(store, error))
    return error is None


def _behind(store: Store, error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    return (
        f"MLflow at {store.uri} is behind ({cause}). The record is whole: "
        f"`fedsweep sync` on {store.record.folder} catches up."
    )


@contextlib.contextmanager
def ui(folder: str | Path, port: int | None = None) -> Iterator[str]:
    """Serve MLflow on a sweep for the length of a ``with`` block, which gets the link to its runs.

    The port is 5000 if that is free. A sweep that logs to a server gets that server's link.
    """
    from fedsweep.tracking.server import serving

    store = Store(Record.open(folder))
    with Bars() as bars:
        sync_if_behind(store, bars)
    with contextlib.ExitStack() as stack:
        try:
            link = stack.enter_context(serving(store, port))
        except (InputError, OSError):
            raise
        except Exception as error:
            raise OSError(f"cannot open MLflow at {store.uri}: {error!s:.200}") from error
        yield link
