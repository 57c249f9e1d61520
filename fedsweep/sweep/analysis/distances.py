"""How far shares lie from the size shares (Tables II and III), and the published figures."""

from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.results.axes import DEALT, SIZE_IS_TRUTH
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means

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


def _equal_shares(contributions: Contributions) -> np.ndarray:
    clients = contributions.runs[["clients"]].to_numpy()
    return (np.arange(contributions.shares.shape[1]) < clients) / clients


def distances(contributions: Contributions) -> pl.DataFrame:
    """Mean distances and final score for each cell and strategy, not multiplied by 100.

    ``MEASURE_sd`` is the standard deviation between seeds. Where size is the truth,
    ``MEASURE_beats_equal`` says that the interval of the gain over an equal payout lies above zero,
    and ``MEASURE_best`` that a strategy's interval lies below that of every other in its cell.
    """
    sample = contributions.sample
    by = [*sample.axes.table_row, "clients", "rounds", "halting_round", "size_is_truth"]
    by += ["twin_of", "panel", "variant", "algorithm"]
    runs = run_distances(contributions, contributions.shares)
    equal = run_distances(contributions, _equal_shares(contributions))
    gains = {f"{name}_gain": equal[name] - runs[name] for name in MEASURES}
    runs = runs.with_columns(**gains, size_is_truth=SIZE_IS_TRUTH)
    table = means(runs, by, *MEASURES, "score", *gains).hstack(_deviations(runs, by))
    table = table.with_columns(mark for name in MEASURES for mark in _marks(name))
    return sample.named(table.drop("^.*_gain(_low|_high)?$")).rename({"count": "runs"})


def _deviations(runs: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """For each group, in the order of ``means``, the standard deviation of its seeds' means."""
    seeds = runs.group_by(*by, "seed", maintain_order=True).agg(pl.col(MEASURES).mean())
    spread = pl.col(MEASURES).std().name.suffix("_sd")
    return seeds.group_by(by, maintain_order=True).agg(spread).drop(by)


def _marks(name: str) -> list[pl.Expr]:
    """A twin competes with nobody. A missing interval could be any, so it rules a best out."""
    cell, rival = ["panel", "alpha", "local_epochs"], pl.col("twin_of").is_null()
    lows = pl.col(f"{name}_low").fill_null(-np.inf).filter(rival)
    runner_up = lows.sort().slice(1, 1).first().over(cell)
    known = pl.col(f"{name}_low").is_not_null().all().over(cell)
    marks = {
        "beats_equal": pl.col(f"{name}_gain_low") > 0,
        "best": rival & known & (pl.col(f"{name}_high") < runner_up),
    }
    return [
        (mark & pl.col("size_is_truth")).fill_null(False).alias(f"{name}_{what}")
        for what, mark in marks.items()
    ]


def equal_payout(contributions: Contributions) -> pl.DataFrame:
    """Per panel and α, an equal payout's distances on these seeds, and as Lemma 1 expects."""
    runs = run_distances(contributions, _equal_shares(contributions))
    trials = runs.unique("trial", maintain_order=True)
    lemma = [
        lemma_1(clients, alpha) if split == "size" and copy_of is None else None
        for clients, alpha, split, copy_of in trials["clients", "alpha", "split", "copy_of"].rows()
    ]
    # It is farthest when one client has every example.
    most = {f"most_of_{name}": 1 - 1 / pl.col("clients") for name in MEASURES}
    trials = trials.with_columns(**most, expected=pl.Series(lemma, dtype=pl.Float64))
    table = means(trials, ["panel", "alpha"], *MEASURES, "expected")
    table = table.hstack(_deviations(trials, ["panel", "alpha"]))
    return table.drop("count", "seeds", "expected_low", "expected_high")


def optimal_rounds(contributions: Contributions) -> pl.DataFrame:
    """Each run's optimal halting round, beside the one that the tables use for it."""
    rounds = ("rounds", "optimal_round", "optimal_fraction", "halting_round")
    runs = contributions.runs.drop_nulls("optimal_round")
    return runs.select("run_id", *contributions.sample.axes.selectors, *rounds, "panel")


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
    """The rows of ``distances`` that the paper also reports, beside the paper's figures.

    The paper does not say which rule built its coalitions, so the neutral game is compared too.
    """
    clients = {dataset: setup[0] for dataset, setup in PAPER_SETUP.items()}
    alike = table.filter(
        pl.col("clients") == pl.col("dataset").replace_strict(clients, default=None),
        pl.col("variant").is_in(["", "neutral"]),
    )
    keys = ["dataset", "alpha", "local_epochs", "algorithm"]
    return alike.join(published(), on=keys, maintain_order="left")


def typical_miss(table: pl.DataFrame) -> float:
    """The geometric mean of the factors by which squared distances miss the published ones."""
    ratios = (table["squared_euclidean"] / table["published_squared_euclidean"]).to_numpy()
    return float(np.exp(np.abs(np.log(ratios.clip(min=1e-12))).mean()))
