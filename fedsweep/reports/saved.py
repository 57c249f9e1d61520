"""The report that is in a sweep's folder, and what it was made from."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record

REPORT_LOCK = ".report.lock"


class SavedReport(NamedTuple):
    page: Path
    summary: str
    stamp: str


def note_report(record: Record, summary: str, stamp: str) -> None:
    content = json.dumps({"stamp": stamp, "summary": summary})
    write_atomically(record.folder / ".reported", content.encode())


def last_report(record: Record) -> SavedReport | None:
    page = record.folder / "report" / "index.html"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads((record.folder / ".reported").read_bytes())
        if page.exists():
            return SavedReport(page, note["summary"], note["stamp"])
    return None
