"""Builds the tables of the vertical report. Scores are in points, which are hundredths."""

from typing import Any

import polars as pl

from fedsweep.pages.tabular import Cell, DisplayTable, Row
from fedsweep.vertical.study.analysis import solve
from fedsweep.vertical.study.experiment import CLONE, NOISE, axiom_members
from fedsweep.vertical.study.stored import VerticalRun


def _format_percent(fraction: float | None) -> str:
    """Write a fraction as a percentage, or None as a dash."""
    return "–" if fraction is None else f"{fraction:.1%}"


def _format_count(part: int | None, whole: int) -> str:
    """Write a count as in "3 of 20", or as a dash if the whole is zero."""
    return f"{part} of {whole}" if whole else "–"


def summarise(runs: pl.DataFrame, parties: pl.DataFrame) -> pl.DataFrame:
    """Aggregate the finished seeds into a row for each dataset and number of parties.

    ``runs`` and ``parties`` are the exported tables of those names.
    """
    estate = pl.col("estate")
    flags = parties.group_by("run_id").agg(
        noisy=pl.col("like_noise").sum(), tested=pl.col("like_noise").count()
    )
    return (
        runs.join(flags, on="run_id", maintain_order="left")
        .group_by("dataset", "parties", maintain_order=True)
        .agg(
            pl.len().alias("seeds"),
            pl.col("active_score", "federated_score", "estate").mean(),
            estate_sd=estate.std(),
            claims_per_estate=(pl.col("claims") / estate).filter(estate > 0).median(),
            bankrupt=((estate > 0) & (pl.col("claims") > estate)).sum(),
            budget_moved=pl.col("budget_moved").mean(),
            claims_like_noise=pl.col("noisy").sum(),
            claims_tested=pl.col("tested").sum(),
        )
    )


def summary_table(summary: pl.DataFrame) -> DisplayTable:
    """Format the rows from ``summarise`` for the report, with a rule between datasets."""
    header = [
        "dataset",
        "parties",
        "active",
        "all",
        "estate",
        "claims / estate",
        "bankrupt",
        "moved by Shapley",
        "like noise",
    ]
    rows = [_summary_row(row) for row in summary.iter_rows(named=True)]
    return DisplayTable([header], rows, breaks=summary["dataset"].arg_unique().to_list())


def _summary_row(row: dict[str, Any]) -> Row:
    """Format the results of one dataset and number of parties as a table's cells."""
    deviation = "" if row["estate_sd"] is None else f"± {100 * row['estate_sd']:.1f}"
    return [
        row["dataset"],
        str(row["parties"]),
        f"{100 * row['active_score']:.1f}",
        f"{100 * row['federated_score']:.1f}",
        Cell(f"{100 * row['estate']:.1f}", deviation),
        "–" if row["claims_per_estate"] is None else f"{row['claims_per_estate']:.2f}",
        _format_count(row["bankrupt"], row["seeds"]),
        _format_percent(row["budget_moved"]),
        _format_count(row["claims_like_noise"], row["claims_tested"]),
    ]


def axiom_table(runs: list[VerticalRun], metric: str) -> DisplayTable:
    """Return each run's claims, nucleolus and Shapley values, in a row for each fairness axiom.

    This is the paper's Table 1. The runs must have the same number of parties.

    A claim is the gain in ``metric`` from one party alone. The axioms are efficiency, null player
    and symmetry, which are tested with the real parties, an added party of noise, and an added
    clone.
    """
    width = runs[0].parties + 1
    groups = [Cell(title, span=width) for title in ("claims", "nucleolus", "Shapley value")]
    names = [f"H{party + 1}" for party in range(width)]
    rows: list[Row] = []
    for run in runs:
        for axiom in axiom_members(run.parties):
            solution = solve(run, metric, axiom)
            row = [run.dataset, axiom, f"{100 * solution.division.estate:.2f}"]
            for values in (solution.division.claims, solution.division.awards, solution.shapley):
                row += [f"{100 * value:.2f}" for value in values]
                row += ["–"] * (width - len(values))
            rows.append(row)
    header: list[Row] = [["", "", "", *groups], ["dataset", "property", "estate", *names * 3]]
    return DisplayTable(header, rows, labels=2, breaks=range(0, len(rows), 3))


def summarise_noise_and_clones(axioms: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each dataset, on what a party of noise gets and what cloning a party gains.

    ``axioms`` is the exported table of that name. Each row covers all of its dataset's runs.
    """
    noise = pl.col("party") == NOISE
    clone = pl.col("party") == CLONE
    original = pl.col("party") == "H" + pl.col("parties").cast(pl.String)
    before = pl.col("axiom") == "efficiency"
    after = pl.col("axiom") == "symmetry"
    return axioms.group_by("dataset", maintain_order=True).agg(
        runs=noise.sum(),
        noise_positive=(pl.col("claim") > 0).filter(noise).sum(),
        noise_share=pl.col("share").filter(noise).mean(),
        noise_flagged=pl.col("like_noise").filter(noise).sum(),
        noise_tested=pl.col("like_noise").filter(noise).count(),
        share_alone=pl.col("share").filter(before & original).mean(),
        share_with_clone=pl.col("share").filter(after & (original | clone)).sum() / clone.sum(),
        clone_flagged=pl.col("like_copy").filter(clone).sum(),
    )


def noise_and_clones_table(results: pl.DataFrame) -> DisplayTable:
    """Format the rows from ``summarise_noise_and_clones`` for the report."""
    header: list[Row] = [
        ["", Cell("noise party", span=3), Cell("last party's share", span=2), ""],
        [
            "dataset",
            "claim above 0",
            "mean share",
            "flagged",
            "alone",
            "with clone",
            "clone flagged",
        ],
    ]
    rows: list[Row] = [
        [
            row["dataset"],
            _format_count(row["noise_positive"], row["runs"]),
            _format_percent(row["noise_share"]),
            _format_count(row["noise_flagged"], row["noise_tested"]),
            _format_percent(row["share_alone"]),
            _format_percent(row["share_with_clone"]),
            _format_count(row["clone_flagged"], row["runs"]),
        ]
        for row in results.iter_rows(named=True)
    ]
    return DisplayTable(header, rows)


def dataset_table(runs: list[VerticalRun]) -> DisplayTable:
    """Return a table of each run's dataset: its label, positive class, rows and columns."""
    rows = [
        [
            run.dataset,
            run.label,
            ", ".join(run.positive) or "none: several classes",
            f"{run.rows:,}",
            str(sum(map(len, run.columns[: run.parties + 1]))),
        ]
        for run in runs
    ]
    return DisplayTable([["dataset", "label", "positive class", "rows", "columns"]], rows, labels=3)
