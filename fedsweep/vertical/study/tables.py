"""The tables of the vertical report. Scores are in points, which are hundredths."""

import polars as pl

from fedsweep.pages.tabular import Cell, DisplayTable, Row
from fedsweep.vertical.study.analysis import solve
from fedsweep.vertical.study.experiment import CLONE, NOISE, federations
from fedsweep.vertical.study.stored import VerticalRun


def _percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def _count(part: int | None, whole: int) -> str:
    return f"{part} of {whole}" if whole else "–"


def summarise(runs: pl.DataFrame, parties: pl.DataFrame) -> pl.DataFrame:
    """A row per dataset and number of parties, over its finished seeds."""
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
    header = [
        *("dataset", "parties", "active", "all", "estate", "claims / estate"),
        *("bankrupt", "moved by Shapley", "like noise"),
    ]
    rows: list[Row] = [
        [
            row["dataset"],
            str(row["parties"]),
            f"{100 * row['active_score']:.1f}",
            f"{100 * row['federated_score']:.1f}",
            Cell(
                f"{100 * row['estate']:.1f}",
                "" if row["estate_sd"] is None else f"± {100 * row['estate_sd']:.1f}",
            ),
            "–" if row["claims_per_estate"] is None else f"{row['claims_per_estate']:.2f}",
            _count(row["bankrupt"], row["seeds"]),
            _percent(row["budget_moved"]),
            _count(row["claims_like_noise"], row["claims_tested"]),
        ]
        for row in summary.iter_rows(named=True)
    ]
    return DisplayTable([header], rows, breaks=summary["dataset"].arg_unique().to_list())


def axiom_table(runs: list[VerticalRun], metric: str) -> DisplayTable:
    """The paper's Table 1 for each run. They must have the same number of parties."""
    width = runs[0].parties + 1
    groups = [Cell(title, span=width) for title in ("claims", "nucleolus", "Shapley value")]
    names = [f"H{party + 1}" for party in range(width)]
    rows: list[Row] = []
    for run in runs:
        for axiom in federations(run.parties):
            solution = solve(run, metric, axiom)
            row = [run.dataset, axiom, f"{100 * solution.division.estate:.2f}"]
            for values in solution.division.claims, solution.division.awards, solution.shapley:
                row += [f"{100 * value:.2f}" for value in values] + ["–"] * (width - len(values))
            rows.append(row)
    header: list[Row] = [["", "", "", *groups], ["dataset", "property", "estate", *names * 3]]
    return DisplayTable(header, rows, labels=2, breaks=range(0, len(rows), 3))


def stress(axioms: pl.DataFrame) -> pl.DataFrame:
    """Per dataset, over all runs: what the noise party gets, and what cloning gains."""
    noise, clone = pl.col("party") == NOISE, pl.col("party") == CLONE
    original = pl.col("party") == "H" + pl.col("parties").cast(pl.String)
    before, after = pl.col("axiom") == "efficiency", pl.col("axiom") == "symmetry"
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


def stress_table(results: pl.DataFrame) -> DisplayTable:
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
            _count(row["noise_positive"], row["runs"]),
            _percent(row["noise_share"]),
            _count(row["noise_flagged"], row["noise_tested"]),
            _percent(row["share_alone"]),
            _percent(row["share_with_clone"]),
            _count(row["clone_flagged"], row["runs"]),
        ]
        for row in results.iter_rows(named=True)
    ]
    return DisplayTable(header, rows)


def dataset_table(runs: list[VerticalRun]) -> DisplayTable:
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
