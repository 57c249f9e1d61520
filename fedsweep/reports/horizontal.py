"""The horizontal study's report."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.exports import contribution_table
from fedsweep.analysis.measures import Measures
from fedsweep.reports import sections
from fedsweep.reports.canvas import theme
from fedsweep.reports.findings import findings
from fedsweep.reports.layouts import paper_table
from fedsweep.reports.page import Page
from fedsweep.results.record import Record, Scan


def write_report(
    record: Record, scan: Scan, options: Mapping[str, Any], out: Path | None = None
) -> tuple[Path, str]:
    """Write the report. Returns its page, and its findings and main table as plain text."""
    measures = Measures(record, scan, Conventions.of(record, options))
    page, found = Page(f"{record.manifest['name']}: who contributed how much"), findings(measures)
    page.bullets(found)
    for path in scan.damaged:
        page.warning(f"{path.name} is damaged and left out; “fedsweep rerun” runs it again.")
    with theme():
        for section in sections.SECTIONS:
            section(page, measures)
    page.data("contributions", contribution_table(measures.contributions))
    page.heading("About this report")
    if scan.superseded:
        page.paragraph(f"{scan.superseded:,} stored runs have other settings and are not used.")
    page.paragraph(
        "Small print under a mean is its 95% bootstrap interval over seeds: one seed gives none, "
        "and a handful gives one that is too narrow. The folders beside this page hold each figure "
        f"as PNG and PDF, and each table as CSV and LaTeX. The method follows “{sections.PAPER}”."
    )
    summary = [textwrap.fill(f"- {line}", 100, subsequent_indent="  ") for line in found]
    if measures.sample.has_truth:
        table = paper_table(
            measures.distances,
            measures.equal_payout,
            "squared_euclidean",
            measures.sample.strategies,
        )
        summary += ["", "Squared distance to the size shares × 100 (lower is better)", table.text()]
    path = (out or record.folder / "report") / "index.html"
    return page.save(path, clear=out is None), "\n".join(summary)
