"""What is derived from the record: exported tables, the report, and the MLflow mirror."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep import __version__
from fedsweep.analysis.conventions import configured
from fedsweep.errors import InputError, unknown
from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record, Survey
from fedsweep.sweep.kinds import views_of
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.study import Report
from fedsweep.tracking.store import Store

_REPORT_LOCK = ".report.lock"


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


def report(
    folder: str | Path,
    *,
    out: str | Path | None = None,
    tracking_uri: str | None = None,
    **options: Any,
) -> dict[str, str]:
    """Write ``folder/report/`` and attach it to MLflow. Returns ``report`` and ``summary``.

    A horizontal sweep's ``options`` are ``utility``, ``empty``, ``weights``, ``halting_round``,
    ``negatives`` and ``concept``. They override its config's ``report``; see docs/report.md. With
    ``out`` the report goes there, and neither the folder nor MLflow is touched.
    """
    record = Record.open(folder)
    destination = record.destination("report", out)
    if out is not None:
        written = views_of(record).report(record, record.survey(), options, destination)
    else:
        store, bars = Store(record, tracking_uri), Bars()
        bars.say(store.note)
        written = _write_report(record, record.survey(), options)
        with contextlib.suppress(InputError), store.lock():  # Else a running sweep will attach it.
            try_to_attach(store, bars)
    return {"report": str(written.page), "summary": written.summary}


def _write_report(record: Record, survey: Survey, options: dict[str, Any]) -> Report:
    with record.exclusive(_REPORT_LOCK):
        written = views_of(record).report(record, survey, options, None)
        note = {"stamp": _report_stamp(record, survey, options, written.summary)}
        content = json.dumps(note | {"summary": written.summary})
        write_atomically(record.folder / ".reported", content.encode())
    return written


def _report_stamp(record: Record, survey: Survey, options: dict[str, Any], summary: str) -> str:
    return survey.stamp(__version__, record.manifest["name"], configured(record) | options, summary)


def _last_report(record: Record) -> tuple[Report, str] | None:
    """The report that is in the folder, and its stamp."""
    page = record.folder / "report" / "index.html"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads((record.folder / ".reported").read_bytes())
        if page.exists():
            return Report(page, note["summary"]), note["stamp"]
    return None


def refresh_report(record: Record) -> Report | None:
    """The default report, written anew only if the record has changed. None with nothing done."""
    survey, last = record.survey(), _last_report(record)
    if not survey.count("done"):
        return None
    if last and last[1] == _report_stamp(record, survey, {}, last[0].summary):
        return last[0]
    return _write_report(record, survey, {})


def _attach(store: Store) -> None:
    """Attach the folder's report to the MLflow experiment, unless it is there already."""
    with store.record.exclusive(_REPORT_LOCK):
        if (last := _last_report(store.record)) and not store.has("report", last[1]):
            from fedsweep.tracking.mirror import attach_report

            attach_report(store, last[0].page.parent, last[0].summary)
            store.mark("report", last[1])


def try_to_attach(store: Store, bars: Bars) -> None:
    try:
        _attach(store)
    except Exception as error:  # MLflow's own errors, its database's or the network's.
        bars.say(_behind(store, error))


def sync(folder: str | Path, *, tracking_uri: str | None = None) -> int:
    """Bring MLflow up to date from the record, and return how many runs it then holds of it.

    ``tracking_uri``, here and in ``report``, ``ui`` and ``rerun``, is the MLflow address to use.
    It is remembered as one that you have chosen; see docs/sharing.md.
    """
    record = Record.open(folder)
    if reason := record.unwritable():
        raise InputError(f"{reason}; `fedsweep ui` shows its runs without writing there")
    store = Store(record, tracking_uri, strangers=True)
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
    from fedsweep.tracking.follower import catch_up
    from fedsweep.tracking.mirror import Mirror

    survey, describe = store.record.survey(), views_of(store.record).entries
    total = len(survey.runs) - survey.count("pending")
    bar, mirror = bars.add("Runs in MLflow", total), Mirror(store)
    if not mirror.has_report:
        store.mark("report", "missing")
    for count in catch_up(store, mirror, survey.runs, describe):
        bars.update(bar, count)
    store.mark("runs", survey.stamp())
    return total


def sync_if_behind(store: Store, bars: Bars) -> bool:
    """Sync unless nothing has changed since the last time. False if MLflow stays behind."""
    try:
        if not store.has("runs", store.record.survey().stamp()):
            _sync(store, bars)
    except Exception as error:
        bars.say(_behind(store, error))
        return False
    return True


def settle(store: Store, error: Exception | None, bars: Bars) -> bool:
    """Note how logging in the background ended. False if MLflow stays behind."""
    if error is None:
        store.mark("runs", store.record.survey().stamp())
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
            if reason := record.unwritable():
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
