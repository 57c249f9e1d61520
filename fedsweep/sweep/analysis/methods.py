"""This module judges every way of valuing clients by the same criteria, in one table."""

import numpy as np
import polars as pl

from fedsweep.games.money import budget_moved
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.corruption import detection
from fedsweep.sweep.analysis.estimators import estimation_errors
from fedsweep.sweep.analysis.method_list import COSTS, ValuationMethod
from fedsweep.sweep.analysis.stability import paired_shares, repeat_pairs, strategy_pairs

_CRITERIA = (
    "distance",
    "rank_correlation",
    "by_strategy",
    "by_luck",
    "planted_found",
    "detection_auroc",
    "clean_auroc",
    "estimator_error",
)


def compare_methods(contributions: Contributions, methods: list[ValuationMethod]) -> pl.DataFrame:
    """Return a table that compares the ways of valuing clients, the most accurate first.

    A row is one ``method``, such as "shapley", "size" or "equal". docs/reference/exports.md defines
    the columns. Shares are those of a payout. The rows are given for the whole sweep, and again for
    each value of each varied setting, which the columns ``axis`` and ``value`` name.
    """
    tables = []
    # Many methods value the same frame of runs, so its pairs are found once.
    pairs_by_frame = {}
    for method in methods:
        runs = method.runs
        if id(runs) not in pairs_by_frame:
            pairs_by_frame[id(runs)] = (strategy_pairs(runs), repeat_pairs(runs))
        tables.append(_judge_method(contributions, method, *pairs_by_frame[id(runs)]))
    # Each method's first row is that of the whole sweep.
    tables.sort(key=lambda table: table["distance"].fill_null(np.inf)[0])
    return pl.concat(tables)


def _judge_method(
    contributions: Contributions,
    method: ValuationMethod,
    across_strategies: pl.DataFrame,
    across_repeats: pl.DataFrame,
) -> pl.DataFrame:
    """Return a table of one valuation method's error, stability and cost, overall and by setting.

    The error is against the ground truth in ``contributions``. Stability is the fraction of the
    budget that changes hands within pairs of runs: ``across_strategies`` has those that differ only
    in strategy, and ``across_repeats`` those that differ only by chance.
    """
    sample = contributions.sample
    runs = method.runs
    index = runs["index"].to_numpy()
    shares = method.shares[index]
    truth = contributions.truth[index]
    if method.is_truth:
        truth = np.full_like(truth, np.nan)
    keys = ["seed", *(axis for axis in sample.conditions if axis != "valuation")]
    moved_by_strategy = budget_moved(*paired_shares(across_strategies, method.shares))
    moved_by_noise = budget_moved(*paired_shares(across_repeats, method.shares))
    parts = [
        runs.select(
            *keys,
            distance=pl.Series(budget_moved(shares, truth), nan_to_null=True),
            rank_correlation=_spearman(shares, truth, runs["clients"].to_numpy()),
            estimator_error=estimation_errors(contributions, method)["error"],
        ),
        across_strategies.select(*keys, by_strategy=pl.Series(moved_by_strategy)),
        across_repeats.select(*keys, by_luck=pl.Series(moved_by_noise)),
        detection(sample, runs, method.shares).select(
            *keys, "detection_auroc", "clean_auroc", planted_found="singled_out"
        ),
    ]
    frame = pl.concat(parts, how="diagonal").with_columns(method=pl.lit(method.name))
    if method.name == "equal":  # It is farthest from a truth that pays one client everything.
        frame = frame.with_columns(most_of_distance=1 - 1 / runs["clients"].to_numpy().max())
    costs = pl.DataFrame(method.costs, COSTS, orient="row").fill_nan(None).mean()
    table = means_by_condition(sample, frame, ["method"], *_CRITERIA)
    return table.drop("count").join(costs.with_columns(runs=len(runs)), how="cross")


def _spearman(shares: np.ndarray, truth: np.ndarray, clients: np.ndarray) -> pl.Series:
    """Return each run's rank correlation between ``shares`` and ``truth`` (runs × most clients).

    ``clients`` is each run's number of clients. The correlation is zero where all the shares are
    equal, and null where the truth is unknown.
    """
    correlations = np.zeros(len(shares))
    for count in np.unique(clients):
        rows = clients == count
        share_ranks = _centred_ranks(shares[rows, :count])
        true_ranks = _centred_ranks(truth[rows, :count])
        lengths = np.sqrt(np.square(share_ranks).sum(axis=1) * np.square(true_ranks).sum(axis=1))
        products = (share_ranks * true_ranks).sum(axis=1)
        correlations[rows] = products / np.where(lengths > 0, lengths, np.inf)
    return pl.Series(np.where(np.isnan(truth[:, 0]), np.nan, correlations), nan_to_null=True)


def _centred_ranks(rows: np.ndarray) -> np.ndarray:
    """Return the ranks within each row less their mean. Values equal to 12 decimals tie."""
    from scipy.stats import rankdata

    return rankdata(np.nan_to_num(rows).round(12), axis=1) - (rows.shape[1] + 1) / 2
