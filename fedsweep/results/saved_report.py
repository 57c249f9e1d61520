"""Remembering which results a folder's report shows, so that it is not made again needlessly."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from fedsweep.results.files import write_atomically
from fedsweep.results.outputs import own_files
from fedsweep.results.record import Record

PAGE = "index.html"
REPORT_LOCK = ".report.lock"
_NOTE_FILE = ".reported"


class SavedReport(NamedTuple):
    """A complete report in a sweep's folder."""

    page: Path
    """The path of its HTML page."""
    summary: str
    """Its findings as plain text."""
    stamp: str
    """A hash of the state of the results that it was made from."""


def note_report(record: Record, summary: str, stamp: str) -> None:
    """Remember that a complete report was just written, so that it can be reused later.

    A hidden file in the sweep's folder ``record`` gets the report's ``summary`` (its findings as
    text), a hash of its HTML page, and ``stamp``, which is a hash of the state of the results that
    the report was made from.
    """
    page_hash = own_files(record.folder / "report")[PAGE]
    content = json.dumps({"stamp": stamp, "summary": summary, "page": page_hash})
    write_atomically(record.folder / _NOTE_FILE, content.encode())


def last_report(record: Record) -> SavedReport | None:
    """Return the path, summary and results hash of the last report in a sweep's folder.

    Return None if there is no report, or if its HTML page has changed since ``note_report`` saved
    those facts.
    """
    page = record.folder / "report" / PAGE
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads((record.folder / _NOTE_FILE).read_bytes())
        if note["page"] == own_files(page.parent)[PAGE]:
            return SavedReport(page, note["summary"], note["stamp"])
    return None
