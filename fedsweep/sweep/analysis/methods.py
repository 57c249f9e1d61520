"""Every way of valuing clients that a sweep allows, judged by the same measures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from fedsweep.games.concepts import CONCEPTS
from fedsweep.games.money import budget_moved
from fedsweep.results.federations import StoredRun
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.corruption import singled_out
from fedsweep.sweep.analysis.stability import luck_pairs, sides, strategy_pairs
from fedsweep.sweep.valuation.values import round_weights, unsupported

COSTS = ("federations", "models_scored", "seconds")


class _Method(NamedTuple):
    """``shares`` has a row for each of the sample's runs, of which it values these ``runs``.

    ``costs`` has one for each of those. A method that ``is_truth`` is not ranked against itself.
    """

    name: str
    runs: pl.DataFrame
    shares: np.ndarray
    costs: np.ndarray
    is_truth: bool = False


def methods(contributions: Contributions) -> pl.DataFrame:
    """A row per condition and method, the nearest to the ground truth first.

    ``distance`` is the budget that would have to move to reach the truth. Shares are a payout's.
    """
    rows, pairs = [], {}
    for method in _methods(contributions):
        if (key := id(method.runs)) not in pairs:  # The frame is kept, so its id stays its own.
            pairs[key] = method.runs, strategy_pairs(method.runs), luck_pairs(method.runs)
        rows.append(_row(contributions, method, *pairs[key][1:]))
    # Each method's first row is that of the whole sweep.
    return pl.concat(sorted(rows, key=lambda own: own["distance"].fill_null(np.inf)[0]))


def _row(
    contributions: Contributions, method: _Method, by_strategy: pl.DataFrame, by_luck: pl.DataFrame
) -> pl.DataFrame:
    index, runs = method.runs["index"].to_numpy(), method.runs
    shares, truth = method.shares[index], contributions.truth[index]
    truth = np.full_like(truth, np.nan) if method.is_truth else truth
    keys = ["seed", *(axis for axis in contributions.sample.conditions if axis != "valuation")]
    planted = runs.drop_nulls("planted")
    found = singled_out(planted, method.shares, contributions.sample.size_shares)
    parts = [
        runs.select(
            *keys,
            distance=pl.Series(budget_moved(shares, truth), nan_to_null=True),
            rank_correlation=_spearman(shares, truth, runs["clients"].to_numpy()),
        ),
        by_strategy.select(
            *keys, by_strategy=pl.Series(budget_moved(*sides(by_strategy, method.shares)))
        ),
        by_luck.select(*keys, by_luck=pl.Series(budget_moved(*sides(by_luck, method.shares)))),
        planted.select(*keys, planted_found=found),
    ]
    frame = pl.concat(parts, how="diagonal").with_columns(method=pl.lit(method.name))
    values = frame.columns[len(keys) : -1]
    if method.name == "equal":  # It is farthest from a truth that pays one client everything.
        frame = frame.with_columns(most_of_distance=1 - 1 / runs["clients"].to_numpy().max())
    costs = pl.DataFrame(method.costs, COSTS, orient="row").fill_nan(None).mean()
    table = means_by_condition(contributions.sample, frame, ["method"], *values)
    return table.drop("count").join(costs.with_columns(runs=len(runs)), how="cross")


def _spearman(shares: np.ndarray, truth: np.ndarray, clients: np.ndarray) -> pl.Series:
    """Each run's rank correlation. It is zero where all the shares are equal."""
    found = np.zeros(len(shares))
    for count in np.unique(clients):
        a, b = (_centred_ranks(side[clients == count, :count]) for side in (shares, truth))
        lengths = np.sqrt(np.square(a).sum(axis=1) * np.square(b).sum(axis=1))
        found[clients == count] = (a * b).sum(axis=1) / np.where(lengths > 0, lengths, np.inf)
    return pl.Series(np.where(np.isnan(truth[:, 0]), np.nan, found), nan_to_null=True)


def _centred_ranks(rows: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    return rankdata(np.nan_to_num(rows).round(12), axis=1) - (rows.shape[1] + 1) / 2


def _methods(contributions: Contributions) -> Iterator[_Method]:
    sample, paying = contributions.sample, contributions.paying
    by_rule = contributions.distinct.partition_by("valuation", as_dict=True)
    for (rule,), runs in by_rule.items():
        stored = [sample.stored[index] for index in runs["index"]]
        costs = np.array([_costs(run, 1) for run in stored])
        linear = [name for name, concept in CONCEPTS.items() if concept.linear]
        for concept in dict.fromkeys([*linear[: 1 if rule == "retrain" else None], paying.concept]):
            conventions = paying.named(concept)
            if concept == paying.concept:
                shares = contributions.paid
            elif any(unsupported(run.games, conventions) for run in stored):
                continue
            else:
                shares = contributions.shares_of(
                    contributions.totals_at("paid_round", conventions, runs), "clip"
                )
            name = concept + {"neutral": ", neutral", "retrain": ", retrained"}.get(rule, "")
            yield _Method(name, runs, shares, costs, (rule, concept) == ("retrain", "shapley"))
    by_round = [runs for (rule,), runs in by_rule.items() if rule != "retrain"]
    yield from _measured(contributions, by_round[0]) if by_round else ()
    runs = next(iter(by_rule.values()))
    # A scenario changes the clients' rows after these were valued.
    valued = runs.filter(pl.col("dataset").is_in(list(sample.by_rows)), scenario="clean")
    if len(valued):
        each = [np.array(sample.by_rows.get(name, [])) for name in sample.runs["dataset"]]
        yield _Method("rows", valued, sample.matrix(each), np.zeros((1, 3)))
    yield _Method(
        "size", runs, sample.size_shares, np.zeros((1, 3)), not contributions.by_retraining
    )
    yield _Method(
        "equal",
        runs,
        sample.matrix([np.full(run.clients, 1 / run.clients) for run in sample.stored]),
        np.zeros((1, 3)),
    )


def _measured(contributions: Contributions, runs: pl.DataFrame) -> Iterator[_Method]:
    """A measure's scores are weighted over the rounds and clipped, as values are."""
    sample, raw, costs = contributions.sample, {}, dict[str, dict[int, list[float]]]()
    for index, last in runs.select("index", "paid_round").iter_rows():
        run = sample.stored[index]
        for place, (name, scores) in enumerate(run.measures.items(), start=2):
            if name not in raw:
                raw[name], costs[name] = np.zeros_like(sample.size_shares), {}
            weights = round_weights(min(last, run.rounds), contributions.paying.weights)
            raw[name][index, : run.clients] = weights @ scores[: len(weights)]
            costs[name][index] = [1, np.nan, _costs(run, place)[2]]
    for name, own in costs.items():
        shares = contributions.shares_of(raw[name], "clip")
        measured = pl.col("index").is_in(list(own))
        yield _Method(name, runs.filter(measured), shares, np.array(list(own.values())))


def _costs(run: StoredRun, place: int) -> list[float]:
    """A run's ``COSTS``. Its seconds are those of training, and of the valuation at this place."""
    spent = np.nan if run.seconds is None else run.seconds[0] + run.seconds[place]
    return [run.models_scored if run.retrained else 1, run.models_scored, spent]
