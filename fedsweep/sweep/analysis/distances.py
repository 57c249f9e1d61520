"""This module measures how far the clients' shares lie from their shares of the examples.

Those distances are Tables II and III of the paper (arXiv 2405.08044), whose figures it also reads.
"""

from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.results.axes import DIFFER_ONLY_IN_SIZE, PARTITIONED
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means

MEASURES = ("squared_euclidean", "chebyshev")

PAPER_SETUP = {
    "cifar10": (3, 600, 50_000),
    "cifar100": (3, 1000, 50_000),
    "mnist": (5, 120, 60_000),
    "fashion-mnist": (5, 160, 60_000),
}
"""For each dataset, the paper's numbers of clients, of epochs in all, and of training images."""


def lemma_1(clients: int, alpha: float) -> float:
    """Return the expected squared distance between equal shares and Dirichlet(α) size shares.

    The size shares are the clients' fractions of the examples, drawn from a symmetric Dirichlet
    distribution with concentration ``alpha``. This is Lemma 1 of arXiv 2405.08044.
    """
    return (clients - 1) / (clients**2 * alpha + clients)


def run_distances(contributions: Contributions, shares: np.ndarray) -> pl.DataFrame:
    """Return the runs on a partitioned dataset, with the distances of ``shares`` from size shares.

    ``shares`` is runs × most clients, with a row for each run in ``contributions``. A size share is
    a client's fraction of all the training examples. The added columns are ``squared_euclidean``
    and ``chebyshev``.
    """
    gaps = shares - contributions.sample.size_shares
    return contributions.runs.with_columns(
        squared_euclidean=np.square(gaps).sum(axis=1), chebyshev=np.abs(gaps).max(axis=1)
    ).filter(PARTITIONED)


def _equal_shares(contributions: Contributions) -> np.ndarray:
    """Return the shares (runs × most clients) of a payout that gives every client the same."""
    clients = contributions.runs[["clients"]].to_numpy()
    return (np.arange(contributions.shares.shape[1]) < clients) / clients


def distances(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how far the clients' shares lie from their fractions of the examples.

    There is a row for each strategy in each combination of settings. It has the number of ``runs``,
    the final score, and the mean ``squared_euclidean`` and ``chebyshev`` distances, not multiplied
    by 100. Each mean has its 95% interval in columns that end in ``_low`` and ``_high``.

    Each distance has three more columns. ``_sd`` is the standard deviation between seeds. Where
    size is the ground truth, ``_beats_equal`` says that the 95% interval of the gain over equal
    shares lies above zero, and ``_best`` that the strategy's interval lies below that of every
    other strategy in the same setting.
    """
    sample = contributions.sample
    by = [*sample.axes.table_row, "clients", "rounds", "halting_round", "size_is_truth"]
    by += ["twin_of", "panel", "variant", "algorithm"]
    runs = run_distances(contributions, contributions.shares)
    equal = run_distances(contributions, _equal_shares(contributions))
    gains = {f"{name}_gain": equal[name] - runs[name] for name in MEASURES}
    runs = runs.with_columns(**gains, size_is_truth=DIFFER_ONLY_IN_SIZE)
    table = means(runs, by, *MEASURES, "score", *gains).hstack(_deviations(runs, by))
    for name in MEASURES:
        table = table.with_columns(_significance_marks(name))
    table = table.drop("^.*_gain(_low|_high)?$")
    return sample.with_metric_name(table).rename({"count": "runs"})


def _deviations(runs: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """Return the standard deviation of each group's per-seed mean distances, in group order.

    Rows are grouped by the columns ``by``. The distances, between the clients' shares and their
    fractions of the examples, are the columns ``squared_euclidean`` and ``chebyshev``. The result
    names them with the suffix ``_sd``.
    """
    seeds = runs.group_by(*by, "seed", maintain_order=True).agg(pl.col(MEASURES).mean())
    spread = pl.col(MEASURES).std().name.suffix("_sd")
    return seeds.group_by(by, maintain_order=True).agg(spread).drop(by)


def _significance_marks(name: str) -> list[pl.Expr]:
    """Return the boolean columns ``NAME_beats_equal`` and ``NAME_best`` for one distance.

    ``name`` is the column of a distance between a strategy's shares and the clients' fractions of
    the examples. Judged by 95% intervals, the first says that the strategy is nearer than an equal
    payout, and the second that it is nearer than every other strategy. Both are false where those
    fractions are not the ground truth.
    """
    setting = ["panel", "alpha", "local_epochs"]
    # A strategy that is equivalent to an earlier one competes with nobody.
    competes = pl.col("twin_of").is_null()
    lows = pl.col(f"{name}_low").fill_null(-np.inf).filter(competes)
    second_lowest = lows.sort().slice(1, 1).first().over(setting)
    # A missing interval could lie anywhere, so then no strategy is the best.
    all_known = pl.col(f"{name}_low").is_not_null().all().over(setting)
    marks = {
        "beats_equal": pl.col(f"{name}_gain_low") > 0,
        "best": competes & all_known & (pl.col(f"{name}_high") < second_lowest),
    }
    return [
        (mark & pl.col("size_is_truth")).fill_null(False).alias(f"{name}_{suffix}")
        for suffix, mark in marks.items()
    ]


def equal_payout(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how far equal shares lie from the clients' fractions of the examples.

    There is a row for each ``panel`` (a dataset with any unusual settings) and ``alpha`` (the
    Dirichlet concentration of the partition). ``squared_euclidean`` and ``chebyshev`` are the mean
    distances over the seeds, each with a 95% interval (``_low``, ``_high``) and a standard
    deviation (``_sd``). ``expected`` is the theoretical mean of the squared distance, (n − 1) /
    (n²α + n) for n clients, or null where that formula does not apply. The formula is Lemma 1 of
    arXiv 2405.08044.
    """
    runs = run_distances(contributions, _equal_shares(contributions))
    trials = runs.unique("trial", maintain_order=True)
    lemma = [
        lemma_1(clients, alpha) if split == "size" and copy_of is None else None
        for clients, alpha, split, copy_of in trials["clients", "alpha", "split", "copy_of"].rows()
    ]
    # An equal payout is farthest when one client has every example.
    most = {f"most_of_{name}": 1 - 1 / pl.col("clients") for name in MEASURES}
    trials = trials.with_columns(**most, expected=pl.Series(lemma, dtype=pl.Float64))
    table = means(trials, ["panel", "alpha"], *MEASURES, "expected")
    table = table.hstack(_deviations(trials, ["panel", "alpha"]))
    return table.drop("count", "seeds", "expected_low", "expected_high")


def optimal_rounds(contributions: Contributions) -> pl.DataFrame:
    """Return a table of each run's best round at which to stop counting clients' values.

    A row has a ``run_id``, the run's settings and its number of ``rounds``. ``optimal_round`` is
    the round at which to stop so that the clients' shares lie nearest their fractions of the
    examples, and ``optimal_fraction`` is that round divided by ``rounds``. ``halting_round`` is the
    round that the report uses for the run's strategy, by default from the mean over its runs.
    """
    rounds = ("rounds", "optimal_round", "optimal_fraction", "halting_round")
    runs = contributions.runs.drop_nulls("optimal_round")
    return runs.select("run_id", *contributions.sample.axes.selectors, *rounds, "panel")


def held_out_distances(contributions: Contributions) -> pl.DataFrame:
    """Return a table of each strategy's best round at which to stop counting clients' values.

    A run's best round is the one at which to stop counting values so that the clients' shares lie
    nearest their fractions of the examples. ``optimal_fraction`` is its mean, as a fraction of the
    run's rounds. ``in_sample`` is the mean squared distance between those two kinds of share when
    the round is fitted to all runs, and ``held_out`` when it is fitted to the other seeds only.
    """
    in_sample = run_distances(contributions, contributions.shares)
    shares = contributions.shares_from_totals(contributions.totals_at("held_out_round"))
    out_of_sample = run_distances(contributions, shares)["squared_euclidean"]
    runs = in_sample.with_columns(
        in_sample="squared_euclidean",
        held_out=pl.when(pl.col("held_out_round").is_not_null()).then(out_of_sample),
    )
    runs = runs.drop_nulls("optimal_fraction").sort("order", maintain_order=True)
    by = ["strategy", *contributions.sample.axes.variant]
    return means(runs, by, "optimal_fraction", "in_sample", "held_out")


def published() -> pl.DataFrame:
    """Return the results that arXiv 2405.08044 reports in its Tables II and III.

    There is a row for each ``dataset``, ``alpha`` (the Dirichlet concentration), ``local_epochs``
    and ``algorithm`` (the strategy). ``published_squared_euclidean`` and ``published_chebyshev``
    are the distances between the clients' shares and their fractions of the examples, not
    multiplied by 100.
    """
    wide = pl.read_csv(Path(__file__).with_name("published.csv"), comment_prefix="#")
    dataset_and_alpha = pl.col("variable").str.split("/")
    return (
        wide.unpivot(index=["measure", "local_epochs", "algorithm"])
        .select(
            "local_epochs",
            "algorithm",
            pl.col("value") / 100,
            measure="published_" + pl.col("measure"),
            dataset=dataset_and_alpha.list.first(),
            alpha=dataset_and_alpha.list.last().cast(pl.Float64),
        )
        .pivot(on="measure", values="value")
    )


def beside_published(table: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of ``table`` that arXiv 2405.08044 also reports, with its figures added.

    ``table`` has measured distances between the clients' shares and their fractions of the
    examples. Rows match by dataset, number of clients, Dirichlet α, local epochs and strategy, and
    gain the columns ``published_squared_euclidean`` and ``published_chebyshev``. That paper does
    not say how its coalitions' models were built, so runs that build them by plain averaging
    ("neutral") are compared too.
    """
    clients = {dataset: setup[0] for dataset, setup in PAPER_SETUP.items()}
    comparable = table.filter(
        pl.col("clients") == pl.col("dataset").replace_strict(clients, default=None),
        pl.col("variant").is_in(["", "neutral"]),
    )
    keys = ["dataset", "alpha", "local_epochs", "algorithm"]
    return comparable.join(published(), on=keys, maintain_order="left")


def typical_miss(table: pl.DataFrame) -> float:
    """Return the geometric mean factor by which squared distances miss the published ones.

    ``table`` has the measured ``squared_euclidean`` beside the paper's
    ``published_squared_euclidean``. Too high and too low count alike, so the result is at least 1.
    """
    ratios = (table["squared_euclidean"] / table["published_squared_euclidean"]).to_numpy()
    return float(np.exp(np.abs(np.log(ratios.clip(min=1e-12))).mean()))
