"""What is made of each kind of record. None of it needs the config, or loads what runs one."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedsweep.api.types import Report
from fedsweep.errors import InputError, unknown
from fedsweep.results.record import Record, Scan

if TYPE_CHECKING:
    from fedsweep.reports.page import Page

_MODULES = {
    "horizontal": ("analysis.exports", "tracking.horizontal", "reports.horizontal"),
    "vertical": ("analysis.vertical.outcomes", "tracking.vertical", "reports.vertical.report"),
    "tuning": ("analysis.trials", "tracking.trials", None),
}
"""By kind, those that have its ``TABLES`` and ``export``, its ``entries``, and ``compose``."""


class Views:
    def __init__(self, record: Record) -> None:
        self.record, kind = record, str(record.manifest["kind"])
        if kind not in _MODULES:
            raise unknown("kind of study", kind, _MODULES)
        self._tables, self._entries, self._report = _MODULES[kind]

    def export(self, scan: Scan, table: str, options: Mapping[str, Any]) -> Iterator[pl.DataFrame]:
        """A table, in one or more pieces."""
        module = pkgutil.resolve_name(f"fedsweep.{self._tables}")
        if table not in module.TABLES:
            raise unknown("table", table, module.TABLES)
        return module.export(self.record, scan, table, options)

    def entries(self, frame: pl.DataFrame) -> Iterable[Any]:
        """What MLflow shows of stored rows, which come with their plan columns."""
        return pkgutil.resolve_name(f"fedsweep.{self._entries}:entries")(frame)

    def report(self, scan: Scan, options: Mapping[str, Any], out: Path | None = None) -> Report:
        """Report on whatever has finished, into ``out`` or else the folder's ``report``."""
        page, summary = self.page(scan, options)
        path = page.save((out or self.record.folder / "report") / "index.html", clear=out is None)
        return {"report": str(path), "summary": summary}

    def page(self, scan: Scan, options: Mapping[str, Any]) -> tuple["Page", str]:
        """The report before it is saved, and its summary."""
        if self._report is None:
            folder = self.record.folder
            raise InputError(f"{folder} holds a search; run its tuned.yaml to get a report")
        return pkgutil.resolve_name(f"fedsweep.{self._report}:compose")(self.record, scan, options)
