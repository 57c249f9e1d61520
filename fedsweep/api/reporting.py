"""Writing a sweep's report."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fedsweep import __version__
from fedsweep.api.mirroring import try_to_attach
from fedsweep.api.types import Report, ReportOptions
from fedsweep.errors import InputError
from fedsweep.kinds import KINDS, part_of
from fedsweep.pages.result import shown
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs, write_outputs
from fedsweep.results.record import Record, Scan
from fedsweep.results.saved_report import PAGE, REPORT_LOCK, last_report, note_report
from fedsweep.sweep.valuation.conventions import configured
from fedsweep.tracking.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedsweep.pages.page import Page


def report(
    folder: str | Path,
    *,
    out: str | Path | None = None,
    tracking_uri: str | None = None,
    **options: Unpack[ReportOptions],
) -> Report:
    """Write ``folder/report/`` and attach it to MLflow. Returns ``report`` and ``summary``.

    A horizontal sweep's ``options`` are ``utility``, ``empty``, ``weights``, ``halting_round``,
    ``negatives`` and ``concept``. They override its config's ``report``; see docs/report.md. With
    ``out`` the report goes there, and neither the folder nor MLflow is touched.
    """
    record = Record.open(folder)
    destination = record.destination("report", out)
    check_outputs(destination, [PAGE])
    if out is not None:
        return shown(write_report(record, record.scan(), options, destination))
    store, bars = Store(record, tracking_uri), Bars()
    bars.say(store.note)
    written = _write(record, record.scan(), options)
    with contextlib.suppress(InputError), store.lock():  # Else a running sweep will attach it.
        try_to_attach(store, bars)
    return shown(written)


def figures(folder: str | Path, **options: Unpack[ReportOptions]) -> dict[str, "Figure"]:
    """The report's figures by name, as matplotlib objects to show, change or save."""
    record = Record.open(folder)
    return dict(_compose(record, record.scan(), options)[0].figures)


def _compose(record: Record, scan: Scan, options: Mapping[str, Any]) -> tuple["Page", str]:
    if record.kind in KINDS and not KINDS[record.kind].report:
        raise InputError(f"{record.folder} holds a search; run its tuned.yaml to get a report")
    return part_of(record.kind, "report")(record, scan, options)


def write_report(record: Record, scan: Scan, options: Mapping[str, Any], folder: Path) -> Report:
    """Report on whatever has finished, into ``folder``."""
    page, summary = _compose(record, scan, options)
    write_outputs(folder, page.files(PAGE))
    return {"report": str(folder / PAGE), "summary": summary}


def refresh_report(record: Record) -> Report | None:
    """The default report, written anew only if the record has changed. None with nothing done."""
    scan, last = record.scan(), last_report(record)
    if not scan.count("done"):
        return None
    if last and last.stamp == _stamp(record, scan, {}, last.summary):
        return {"report": str(last.page), "summary": last.summary}
    return _write(record, scan, {})


def _write(record: Record, scan: Scan, options: Mapping[str, Any]) -> Report:
    with record.exclusive(REPORT_LOCK):
        written = write_report(record, scan, options, record.folder / "report")
        note_report(record, written["summary"], _stamp(record, scan, options, written["summary"]))
    return written


def _stamp(record: Record, scan: Scan, options: Mapping[str, Any], summary: str) -> str:
    conventions = {key: str(value) for key, value in {**configured(record), **options}.items()}
    return scan.stamp(__version__, record.manifest["name"], conventions, summary)
