"""This module measures how far each estimator's Shapley values lie from the exact ones."""

import numpy as np
import polars as pl

from fedsweep.games.money import budget_moved
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.method_list import ValuationMethod, mean_evaluations

_SCHEMA = {
    "method": pl.String,
    "budget": pl.Int64,
    "evaluations": pl.Float64,
    "error": pl.Float64,
    "relative_error": pl.Float64,
}


def estimation_errors(contributions: Contributions, method: ValuationMethod) -> pl.DataFrame:
    """Return a method's ``error`` and ``relative_error`` in each of its runs.

    ``error`` is the fraction of the budget that would have to move to reach the exact shares.
    ``relative_error`` is the Euclidean distance between the estimated and the exact totals, over
    the length of the exact ones. Both are null if the method does not sample, or if the exact
    values are not stored.
    """
    index = method.runs["index"].to_numpy()
    errors = np.full((len(index), 2), np.nan)
    if method.sampling:
        exact = method.sampling.exact_totals
        all_exact = np.zeros_like(method.totals)
        all_exact[index] = np.nan_to_num(exact)
        exact_shares = contributions.shares_from_totals(all_exact, "clip")[index]
        moved = budget_moved(method.shares[index], exact_shares)
        errors[:, 0] = np.where(np.isnan(exact[:, 0]), np.nan, moved)
        length = np.linalg.norm(exact, axis=1)
        distance = np.linalg.norm(method.totals[index] - exact, axis=1)
        errors[:, 1] = distance / np.where(length > 0, length, np.nan)
    return pl.DataFrame(errors, ["error", "relative_error"], orient="row").fill_nan(None)


def estimator_runs(contributions: Contributions, methods: list[ValuationMethod]) -> pl.DataFrame:
    """Return a row for each run under each estimator and budget, beside the run's settings.

    ``method`` is the estimator, and ``budget`` the most coalitions that it may score in a round.
    ``evaluations`` is the mean number of different ones that it did score. ``estimation_errors``
    describes ``error`` and ``relative_error``. The exact runs of the same valuation rules are
    listed too, with the method "exact".
    """
    settings = ["run_id", "panel", *contributions.sample.axes.selectors]
    tables = [contributions.runs.select(settings).clear().hstack(pl.DataFrame(schema=_SCHEMA))]
    for method in methods:
        if method.sampling:
            table = method.runs.select(
                *settings,
                method=pl.lit(method.sampling.estimator),
                budget=pl.lit(method.sampling.budget),
                evaluations=method.sampling.evaluations,
            )
            tables.append(table.hstack(estimation_errors(contributions, method)))
    rules = pl.concat(table["valuation"] for table in tables).to_list()
    exact = contributions.distinct_runs.filter(
        pl.col("estimator").is_null(), pl.col("valuation").is_in(rules)
    )
    stored = [contributions.sample.stored[index] for index in exact["index"]]
    coalitions = pl.Series(mean_evaluations(stored), dtype=pl.Float64)
    tables.append(
        exact.select(settings).with_columns(
            method=pl.lit("exact"),
            budget=coalitions.ceil(),
            evaluations=coalitions,
            error=0.0,
            relative_error=0.0,
        )
    )
    return pl.concat(table.cast(_SCHEMA) for table in tables)  # type: ignore[arg-type]
