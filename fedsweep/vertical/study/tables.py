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
    """Aggregate a sweep's results over seeds, into a row for each dataset and number of parties.

    ``runs`` has a row for each run, and ``parties`` one for each run and party. The estate is the
    parties' joint gain in score, and a claim is the gain from one alone.

    The result has the number of "seeds"; the mean "active_score" (of the label holder alone),
    "federated_score" and "estate", with "estate_sd"; the median "claims_per_estate"; the number of
    "bankrupt" runs, whose claims exceed the estate; the mean "budget_moved" by paying Shapley
    values instead of the nucleolus; and how many claims cannot be told from zero
    ("claims_like_noise" of "claims_tested").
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
    """Format a sweep's mean results as a table for its report, with a line between datasets.

    ``summary`` comes from ``summarise``, and has a row for each dataset and number of parties. The
    table shows the scores of the label holder alone and with all parties, the gain, and statistics
    on how the gain is divided.
    """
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
    """Format one dataset's mean results at one number of parties as nine cells of a table.

    ``row`` is a row from ``summarise``. The cells are the dataset, the number of parties, the label
    holder's score alone and with all parties (× 100), the joint gain ± its standard deviation, the
    parties' single gains over the joint gain, how many seeds have that ratio above 1, the part of a
    budget that Shapley values would move, and how many single gains look like noise.
    """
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

    A claim is the gain in ``metric`` from one party alone, and there is a column for each party
    under each of the three headings. The axioms are efficiency, null player and symmetry, which are
    tested with the real parties, an added party of noise, and an added clone. The runs must have
    the same number of parties.

    This is Table 1 of "Using the Nucleolus for Incentive Allocation in Vertical Federated
    Learning".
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

    ``axioms`` has each party's payout in each run, with and without those added parties. The result
    has the number of "runs"; how often noise seemed to raise the score ("noise_positive"), its mean
    "noise_share", and how often it was recognised ("noise_flagged" of "noise_tested"); the cloned
    party's mean "share_alone" and "share_with_clone"; and how often the clone was recognised
    ("clone_flagged").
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
    """Format, for a report, a table of what a party of noise and a cloned party are paid.

    ``results`` comes from ``summarise_noise_and_clones``, and has a row for each dataset. The table
    shows how often noise seems to help, its mean share, a party's share without and with its clone,
    and how often each was recognised.
    """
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
