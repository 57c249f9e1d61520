"""The horizontal study's report."""

import textwrap
from collections.abc import Mapping
from typing import Any

from fedsweep.errors import printable
from fedsweep.pages.canvas import theme
from fedsweep.pages.page import Page
from fedsweep.results.axes import as_text
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.analysis.exports import contribution_table
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report import sections
from fedsweep.sweep.report.findings import findings
from fedsweep.sweep.report.layouts import paper_table
from fedsweep.sweep.report.opening import first_shares, shares_table
from fedsweep.sweep.report.paper import PAPER


def compose(record: Record, scan: Scan, options: Mapping[str, Any]) -> tuple[Page, str]:
    """The report's page, and its findings and main table as plain text."""
    measures = Measures.under(record, scan, options)
    subject = "how contributions vary" if measures.several else "who contributed how much"
    page, found = Page(f"{record.manifest['name']}: {subject}"), findings(measures)
    if where := options.get("where"):
        values = (", ".join(map(as_text, measures.runs[axis].unique().sort())) for axis in where)
        chosen = "; ".join(f"{axis} is {own}" for axis, own in zip(where, values, strict=True))
        found.insert(
            1,
            f"This is the part of the sweep where {chosen}. Halting rounds are fitted to it alone.",
        )
    with theme():
        if measures.several:
            page.lead(found[0])
            page.bullets(found[1:])
        else:
            first_shares(page, measures)
            page.heading("What this sweep shows")
            page.bullets(found)
        for path in scan.damaged:
            page.warning(f"{path.name} is damaged and left out; “fedsweep rerun” runs it again.")
        for read in record.manifest.get("read", {}).values():
            for warning in read["warnings"]:
                page.warning(warning)
        page.contents()
        for section in sections.SECTIONS:
            section(page, measures)
    page.data("contributions", contribution_table(measures.contributions))
    page.heading("About this report")
    if scan.superseded:
        page.paragraph(f"{scan.superseded:,} stored runs have other settings and are not used.")
    page.paragraph(
        "Small print under a mean is its 95% interval over seeds; one seed gives none. The folders "
        "beside this page hold each figure as PNG and PDF, and each table as CSV and LaTeX. The "
        f"method follows “{PAPER}”."
    )
    summary = [textwrap.fill(f"- {printable(line)}", 100, subsequent_indent="  ") for line in found]
    if measures.sample.has_truth:
        table = paper_table(
            measures.distances,
            measures.equal_payout,
            "squared_euclidean",
            measures.sample.strategies,
        )
        heading = "Squared distance to the size shares × 100 at halting round R (lower is better)"
        summary += ["", heading, table.text()]
    else:
        summary += [] if measures.several else ["", shares_table(measures.first_shares, {}).text()]
    return page, "\n".join(summary)
