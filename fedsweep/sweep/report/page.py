"""This module assembles a horizontal sweep's report, as an HTML page and as a text summary."""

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
from fedsweep.sweep.analysis.sample import apply_where
from fedsweep.sweep.report import sections
from fedsweep.sweep.report.findings import findings
from fedsweep.sweep.report.footnotes import paper_convention_remark, paper_shares, payout_shares
from fedsweep.sweep.report.layouts import paper_table
from fedsweep.sweep.report.opening import first_shares, shares_table
from fedsweep.sweep.report.paper import PAPER
from fedsweep.sweep.report.training import compose_training_report


def compose(record: Record, scan: Scan, options: Mapping[str, Any]) -> tuple[Page, str]:
    """Return the report's page, and its findings and main table as plain text.

    ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with the
    status of each. ``options`` may select runs with ``where``, and say how scores become shares.
    """
    chosen, _ = apply_where(scan, options)
    finished = chosen.runs.filter(status="done")
    if len(finished) and (finished["valuation"] == "none").all():
        return compose_training_report(record, chosen)
    measures = Measures.from_record(record, scan, options)
    several = measures.has_several_federations
    subject = "how contributions vary" if several else "who contributed how much"
    page = Page(f"{record.manifest['name']}: {subject}", links_to_files=True)
    sentences = findings(measures)
    if options.get("where"):
        sentences.insert(1, _describe_selection(measures, options["where"]))
    with theme():
        if several:
            page.lead(sentences[0])
            page.bullets(sentences[1:])
        else:
            with page.footnote(payout_shares(measures)):
                first_shares(page, measures)
            page.heading("What this sweep shows")
            page.bullets(sentences)
        _add_data_warnings(page, record, scan)
        page.contents()
        for section, footnote in sections.SECTIONS:
            with page.footnote(footnote(measures)):
                section(page, measures)
    _add_closing_notes(page, scan)
    with page.footnote(paper_shares(measures)):
        contributions = contribution_table(measures.contributions)
        page.download("contributions", contributions, "Every client's share in every run.")
    return page, _text_summary(measures, sentences)


def _describe_selection(measures: Measures, where: Mapping[str, Any]) -> str:
    """Return sentences that tell a report's reader which runs the filter ``where`` has kept.

    The keys of ``where`` name settings, whose values are read from the runs in ``measures``. An
    example is "This is the part of the sweep where alpha is 1, 10. Halting rounds are fitted to it
    alone."
    """
    clauses = []
    for axis in where:
        values = ", ".join(as_text(value) for value in measures.runs[axis].unique().sort())
        clauses.append(f"{axis} is {values}")
    chosen = "; ".join(clauses)
    return f"This is the part of the sweep where {chosen}. Halting rounds are fitted to it alone."


def _add_data_warnings(page: Page, record: Record, scan: Scan) -> None:
    """Add warnings about damaged files of results, and those that reading the datasets gave.

    ``page`` is the report. ``record`` is the sweep's folder of stored results, and ``scan`` lists
    its planned runs with the status of each.
    """
    for path in scan.damaged:
        page.warning(f"{path.name} is damaged and left out; “fedsweep rerun” runs it again.")
    for dataset in record.manifest.get("read", {}).values():
        for warning in dataset["warnings"]:
            page.warning(warning)


def _add_closing_notes(page: Page, scan: Scan) -> None:
    """Add the last section, which says how to read the report and where its files are."""
    page.heading("About this report")
    if scan.superseded:
        page.paragraph(f"{scan.superseded:,} stored runs have other settings and are not used.")
    page.paragraph(
        "Small print under a mean is its 95% interval over seeds; one seed gives none. The links "
        "lead to the folders figures and tables beside this page, so keep the three together. The "
        f"method follows “{PAPER}”."
    )


def _text_summary(measures: Measures, sentences: list[str]) -> str:
    """Return the report's summary for the terminal: ``sentences`` as bullets, then a table.

    If the clients come from partitioning a dataset, the table has each strategy's distance between
    their shares and their fractions of the examples. Otherwise a single federation gets a table of
    its clients' shares, and several get none. ``measures`` holds the sweep's results.
    """
    lines = [
        textwrap.fill(f"- {printable(sentence)}", 100, subsequent_indent="  ")
        for sentence in sentences
    ]
    if measures.sample.has_partitioned_clients:
        # Where some clients differ in more than size, those rows are left to the page.
        distances = measures.distances
        if distances["size_is_truth"].any():
            distances = distances.filter("size_is_truth")
        table = paper_table(
            distances,
            measures.equal_payout,
            "squared_euclidean",
            measures.sample.strategies,
        )
        heading = "Squared distance to the size shares × 100 at halting round R (lower is better)"
        remark = paper_convention_remark(measures)
        lines += ["", f"{heading}.{remark}" if remark else heading, table.text()]
    elif not measures.has_several_federations:
        lines += ["", shares_table(measures.first_shares, {}).text()]
    return "\n".join(lines)
