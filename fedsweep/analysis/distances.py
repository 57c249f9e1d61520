"""How far shares lie from the size shares (Tables II and III), and the published figures."""

from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.intervals import means
from fedsweep.results.axes import DEALT

MEASURES = ("squared_euclidean", "chebyshev")

PAPER_SETUP = {
    "cifar10": (3, 600, 50_000),
    "cifar100": (3, 1000, 50_000),
    "mnist": (5, 120, 60_000),
    "fashion-mnist": (5, 160, 60_000),
}
"""The paper's clients, total epochs and training images."""


def lemma_1(clients: int, alpha: float) -> float:
    """An equal payout's expected squared distance from Dirichlet(α) size shares."""
    return (clients - 1) / (clients**2 * alpha + clients)


def run_distances(contributions: Contributions, shares: np.ndarray) -> pl.DataFrame:
    """The runs that have a ground truth, with their distances from it."""
    gaps = shares - contributions.sample.size_shares
    return contributions.runs.with_columns(
        squared_euclidean=np.square(gaps).sum(axis=1), chebyshev=np.abs(gaps).max(axis=1)
    ).filter(DEALT)


def distances(contributions: Contributions) -> pl.DataFrame:
    """Mean distances and final score for each cell and strategy, not multiplied by 100."""
    sample = contributions.sample
    by = [*sample.axes.table_row, "panel", "algorithm", "clients", "rounds"]
    runs = run_distances(contributions, contributions.shares)
    return sample.named(means(runs, by, *MEASURES, "score")).rename({"count": "runs"})


def equal_payout(contributions: Contributions) -> pl.DataFrame:
    """Per panel and α, an equal payout's distances on these seeds, and as Lemma 1 expects."""
    clients = contributions.runs[["clients"]].to_numpy()
    equal = (np.arange(contributions.shares.shape[1]) < clients) / clients
    trials = run_distances(contributions, equal).unique("trial", maintain_order=True)
    lemma = [
        lemma_1(clients, alpha) if split == "size" and copy_of is None else None
        for clients, alpha, split, copy_of in trials["clients", "alpha", "split", "copy_of"].rows()
    ]
    trials = trials.with_columns(expected=pl.Series(lemma, dtype=pl.Float64))
    table = means(trials, ["panel", "alpha"], *MEASURES, "expected")
    return table.drop("count", "seeds", "expected_low", "expected_high")


def held_out(contributions: Contributions) -> pl.DataFrame:
    """Each strategy's mean optimal R, and its distance with R chosen in and out of sample."""
    in_sample = run_distances(contributions, contributions.shares)
    shares = contributions.shares_of(contributions.totals_at("held_out_round"))
    outside = run_distances(contributions, shares)["squared_euclidean"]
    runs = in_sample.with_columns(
        in_sample="squared_euclidean",
        held_out=pl.when(pl.col("held_out_round").is_not_null()).then(outside),
    )
    runs = runs.drop_nulls("optimal_fraction").sort("order", maintain_order=True)
    by = ["strategy", *contributions.sample.axes.variant]
    return means(runs, by, "optimal_fraction", "in_sample", "held_out")


def published() -> pl.DataFrame:
    """The paper's Tables II and III, not multiplied by 100."""
    wide = pl.read_csv(Path(__file__).with_name("published.csv"), comment_prefix="#")
    column = pl.col("variable").str.split("/")
    return (
        wide.unpivot(index=["measure", "local_epochs", "algorithm"])
        .select(
            "local_epochs",
            "algorithm",
            pl.col("value") / 100,
            measure="published_" + pl.col("measure"),
            dataset=column.list.first(),
            alpha=column.list.last().cast(pl.Float64),
        )
        .pivot(on="measure", values="value")
    )


def beside_published(table: pl.DataFrame) -> pl.DataFrame:
    """The rows of ``distances`` that the paper also reports, beside the paper's figures."""
    clients = {dataset: setup[0] for dataset, setup in PAPER_SETUP.items()}
    alike = table.filter(
        pl.col("clients") == pl.col("dataset").replace_strict(clients, default=None),
        pl.col("panel") == pl.col("dataset"),
    )
    keys = ["dataset", "alpha", "local_epochs", "algorithm"]
    return alike.join(published(), on=keys, maintain_order="left")
