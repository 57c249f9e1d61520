"""Writes a sweep's report, and keeps it up to date with the stored results."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fedsweep import __version__
from fedsweep.api.mirroring import try_to_attach_report
from fedsweep.api.types import Report, ReportOptions
from fedsweep.errors import InputError
from fedsweep.kinds import KINDS, part_of
from fedsweep.pages.result import with_notebook_display
from fedsweep.progress import Bars
from fedsweep.results.outputs import check_outputs, write_outputs
from fedsweep.results.record import Record, Scan
from fedsweep.results.saved_report import PAGE, REPORT_LOCK, last_report, note_report
from fedsweep.sweep.valuation.conventions import stored_report_options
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
    """Write an HTML report on the sweep stored in ``folder`` to ``folder/report/``.

    Returns a dict with the page's path as ``report``, and a few lines of results as ``summary``.
    The report is also attached to MLflow, at ``tracking_uri`` if that is given. With ``out`` the
    report goes there, and neither the folder nor MLflow is touched.

    A horizontal sweep's ``options`` say how clients are valued: ``utility`` (the metric), ``empty``
    (the empty coalition's score), ``weights`` (of the rounds), ``halting_round`` (the last round
    that counts), ``negatives`` (whether negative totals are clipped) and ``concept`` (such as
    "shapley" or "banzhaf", or a list to compare). ``estimator_budget`` tries each estimator on the
    exact games. They override its config's ``report`` section; see docs/reference/report.md.
    """
    record = Record.open(folder)
    destination = record.destination("report", out)
    check_outputs(destination, [PAGE])
    if out is not None:
        return with_notebook_display(write_report(record, record.scan(), options, destination))
    store = Store(record, tracking_uri)
    bars = Bars()
    bars.say(store.note)
    written = _write_own_report(record, record.scan(), options)
    # If the store is locked, a sweep is running and will attach the report itself.
    with contextlib.suppress(InputError), store.lock():
        try_to_attach_report(store, bars)
    return with_notebook_display(written)


def figures(folder: str | Path, **options: Unpack[ReportOptions]) -> dict[str, "Figure"]:
    """Return the figures of a sweep's report by name, as matplotlib objects to show or change.

    ``folder`` holds the sweep's results. ``options`` are those of ``report``, such as ``utility``,
    the metric by which clients are valued. No report is written.
    """
    record = Record.open(folder)
    page, _ = _compose_page(record, record.scan(), options)
    return dict(page.figures)


def _compose_page(record: Record, scan: Scan, options: Mapping[str, Any]) -> tuple["Page", str]:
    """Build a sweep's report in memory, and return its page and its findings as plain text.

    ``record`` is the sweep's folder of results. Its kind of study decides what the report holds.
    ``scan`` has each run's status, and ``options`` are the keywords of ``report``.
    """
    if record.kind in KINDS and not KINDS[record.kind].report:
        raise InputError(f"{record.folder} holds a search; run its tuned.yaml to get a report")
    compose = part_of(record.kind, "report")
    return compose(record, scan, options)


def write_report(record: Record, scan: Scan, options: Mapping[str, Any], folder: Path) -> Report:
    """Write a report on the finished runs into ``folder``, and return its path and summary.

    ``record`` is the sweep's folder of results. ``scan`` has each run's status, and ``options`` are
    the keywords of ``report``. The result has the HTML page's path as ``report``, and a few lines
    of findings as ``summary``.
    """
    page, summary = _compose_page(record, scan, options)
    write_outputs(folder, page.files(PAGE))
    return {"report": str(folder / PAGE), "summary": summary}


def refresh_report(record: Record) -> Report | None:
    """Write the HTML report in the sweep folder ``record``, unless it is up to date already.

    The report uses the config's own options. Return a dict with the page's path as ``report`` and a
    few lines of findings as ``summary``, or None if no run has finished.
    """
    scan = record.scan()
    last = last_report(record)
    if not scan.count("done"):
        return None
    if last and last.stamp == _report_stamp(record, scan, {}, last.summary):
        return {"report": str(last.page), "summary": last.summary}
    return _write_own_report(record, scan, {})


def _write_own_report(record: Record, scan: Scan, options: Mapping[str, Any]) -> Report:
    """Write the report into the sweep's own folder ``record``, and return its path and summary.

    ``scan`` has each run's status, and ``options`` are the keywords of ``report``. A hash of both
    is saved too, to tell later whether the report is out of date.
    """
    with record.exclusive(REPORT_LOCK):
        written = write_report(record, scan, options, record.folder / "report")
        note_report(
            record, written["summary"], _report_stamp(record, scan, options, written["summary"])
        )
    return written


def _report_stamp(record: Record, scan: Scan, options: Mapping[str, Any], summary: str) -> str:
    """Return a hash of everything that a report depends on, to tell when it is out of date.

    That is the runs' status in ``scan``, the name and report settings of the sweep folder
    ``record``, the ``options`` that override those, the report's ``summary`` text, and fedsweep's
    version.
    """
    conventions = {
        key: str(value) for key, value in {**stored_report_options(record), **options}.items()
    }
    return scan.stamp(__version__, record.manifest["name"], conventions, summary)
