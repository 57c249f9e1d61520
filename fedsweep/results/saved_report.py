"""The report that is in a sweep's folder, and what it was made from."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from fedsweep.results.files import write_atomically
from fedsweep.results.outputs import own_files
from fedsweep.results.record import Record

PAGE, REPORT_LOCK = "index.html", ".report.lock"


class SavedReport(NamedTuple):
    page: Path
    summary: str
    stamp: str


def note_report(record: Record, summary: str, stamp: str) -> None:
    """Say which state of the record the folder's report shows, once it is written whole."""
    page = own_files(record.folder / "report")[PAGE]
    content = json.dumps({"stamp": stamp, "summary": summary, "page": page})
    write_atomically(record.folder / ".reported", content.encode())


def last_report(record: Record) -> SavedReport | None:
    """None unless the folder's report is whole, and is the one that was noted last."""
    page = record.folder / "report" / PAGE
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads((record.folder / ".reported").read_bytes())
        if note["page"] == own_files(page.parent)[PAGE]:
            return SavedReport(page, note["summary"], note["stamp"])
    return None
