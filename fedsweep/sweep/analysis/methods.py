"""This module judges every way of valuing clients that a sweep allows, by the same measures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from fedsweep.games.concepts import CONCEPTS
from fedsweep.games.money import budget_moved
from fedsweep.results.axes import UNCORRUPTED
from fedsweep.results.federations import StoredRun
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.corruption import singled_out
from fedsweep.sweep.analysis.stability import paired_shares, repeat_pairs, strategy_pairs
from fedsweep.sweep.valuation.values import round_weights, why_unsupported

COSTS = ("federations", "models_scored", "seconds")
"""What valuing one run costs: federations trained, models scored, and time."""
_NAME_SUFFIXES = {"neutral": ", neutral", "retrain": ", retrained"}
"""What each valuation rule adds to the name of a solution concept."""


class _Method(NamedTuple):
    """One way of valuing clients, with the shares that it gives and what it costs."""

    name: str
    runs: pl.DataFrame
    """The runs that the method values."""
    shares: np.ndarray
    """The shares in all of the sample's runs (runs × most clients). Only ``runs``' rows count."""
    costs: np.ndarray
    """A row of ``COSTS`` for each of ``runs``, or a single row of zeros."""
    is_truth: bool = False
    """Whether the method is the ground truth, which is not ranked against itself."""


def methods(contributions: Contributions) -> pl.DataFrame:
    """Return a table that compares the ways of valuing clients, the most accurate first.

    A row is one ``method``, such as "shapley", "size" or "equal". ``distance`` is the fraction of
    the budget that it misplaces against the ground truth, and ``rank_correlation`` compares its
    order of the clients with the true one. ``by_strategy`` and ``by_luck`` are the fractions that
    change hands under another strategy and in a repeated run. ``planted_found`` is how often a
    corrupted client stands out. The costs of one run are ``federations`` trained, ``models_scored``
    and ``seconds``.

    Shares are those of a payout. The rows are given for the whole sweep, and again for each value
    of each varied setting, which the columns ``axis`` and ``value`` name.
    """
    tables = []
    # Many methods value the same frame of runs, so its pairs are found once. The frame is kept
    # beside them, so that no other object can take its id.
    pairs_by_frame = {}
    for method in _all_methods(contributions):
        runs = method.runs
        if id(runs) not in pairs_by_frame:
            pairs_by_frame[id(runs)] = (runs, strategy_pairs(runs), repeat_pairs(runs))
        _, across_strategies, across_repeats = pairs_by_frame[id(runs)]
        tables.append(_judge_method(contributions, method, across_strategies, across_repeats))
    # Each method's first row is that of the whole sweep.
    tables.sort(key=lambda table: table["distance"].fill_null(np.inf)[0])
    return pl.concat(tables)


def _judge_method(
    contributions: Contributions,
    method: _Method,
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
    corrupted = runs.drop_nulls("planted")
    moved_by_strategy = budget_moved(*paired_shares(across_strategies, method.shares))
    moved_by_noise = budget_moved(*paired_shares(across_repeats, method.shares))
    parts = [
        runs.select(
            *keys,
            distance=pl.Series(budget_moved(shares, truth), nan_to_null=True),
            rank_correlation=_spearman(shares, truth, runs["clients"].to_numpy()),
        ),
        across_strategies.select(*keys, by_strategy=pl.Series(moved_by_strategy)),
        across_repeats.select(*keys, by_luck=pl.Series(moved_by_noise)),
        corrupted.select(
            *keys, planted_found=singled_out(corrupted, method.shares, sample.size_shares)
        ),
    ]
    frame = pl.concat(parts, how="diagonal").with_columns(method=pl.lit(method.name))
    values = ("distance", "rank_correlation", "by_strategy", "by_luck", "planted_found")
    if method.name == "equal":  # It is farthest from a truth that pays one client everything.
        frame = frame.with_columns(most_of_distance=1 - 1 / runs["clients"].to_numpy().max())
    costs = pl.DataFrame(method.costs, COSTS, orient="row").fill_nan(None).mean()
    table = means_by_condition(sample, frame, ["method"], *values)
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


def _all_methods(contributions: Contributions) -> Iterator[_Method]:
    """Yield every way of valuing clients that the sweep allows, with its shares and its cost.

    First come solution concepts such as the Shapley value, then custom contribution measures, and
    then baselines that need no training, such as paying by size.
    """
    runs_by_rule = contributions.distinct_runs.partition_by("valuation", as_dict=True)
    for (rule,), runs in runs_by_rule.items():
        yield from _solution_concepts(contributions, rule, runs)
    valued_by_round = [runs for (rule,), runs in runs_by_rule.items() if rule != "retrain"]
    if valued_by_round:
        yield from _custom_measures(contributions, valued_by_round[0])
    yield from _baselines(contributions, next(iter(runs_by_rule.values())))


def _solution_concepts(
    contributions: Contributions, rule: str, runs: pl.DataFrame
) -> Iterator[_Method]:
    """Yield a method for each solution concept that can solve the runs of one valuation rule.

    Besides the payout's concept, retrained runs get the Shapley value and others all linear ones.

    A solution concept, such as the Shapley value, turns coalitions' scores into clients' values,
    and a method holds the resulting shares and their cost. A valuation rule says how a coalition's
    model is made: by the run's own strategy, by plain averaging ("neutral"), or by retraining.
    """
    paying = contributions.paying
    stored = [contributions.sample.stored[index] for index in runs["index"]]
    costs = np.array([_costs(run, timer=1) for run in stored])
    linear = [name for name, concept in CONCEPTS.items() if concept.linear]
    if rule == "retrain":
        linear = linear[:1]
    for concept in dict.fromkeys([*linear, paying.concept]):
        conventions = paying.with_concept(concept)
        if concept == paying.concept:
            shares = contributions.paid
        elif any(why_unsupported(run.games, conventions) for run in stored):
            continue
        else:
            totals = contributions.totals_at("paid_round", conventions, runs)
            shares = contributions.shares_from_totals(totals, "clip")
        name = concept + _NAME_SUFFIXES.get(rule, "")
        is_truth = rule == "retrain" and concept == "shapley"
        yield _Method(name, runs, shares, costs, is_truth)


def _baselines(contributions: Contributions, runs: pl.DataFrame) -> Iterator[_Method]:
    """Yield the valuation methods that need no training, each with its shares and zero cost.

    "size" pays by number of examples, and "equal" pays all clients alike. Where available, "rows"
    pays what the command ``fedsweep value`` computes from the clients' tables of data. ``runs`` has
    a row for each run in ``contributions`` that the methods are to be judged on.
    """
    sample = contributions.sample
    no_cost = np.zeros((1, len(COSTS)))
    # A scenario changes the clients' rows after these were valued.
    valued = runs.filter(pl.col("dataset").is_in(list(sample.by_rows)), UNCORRUPTED)
    if len(valued):
        by_rows = [np.array(sample.by_rows.get(name, [])) for name in sample.runs["dataset"]]
        yield _Method("rows", valued, sample.padded(by_rows), no_cost)
    size_is_truth = not contributions.truth_is_retraining
    yield _Method("size", runs, sample.size_shares, no_cost, size_is_truth)
    equal = [np.full(run.clients, 1 / run.clients) for run in sample.stored]
    yield _Method("equal", runs, sample.padded(equal), no_cost)


def _custom_measures(contributions: Contributions, runs: pl.DataFrame) -> Iterator[_Method]:
    """Yield the shares and cost of paying by each contribution measure that runs have stored.

    A measure, such as cosine similarity, scores each client in each round. Its scores are weighted
    over the rounds and clipped at zero, as Shapley values are. ``runs`` has a row for each run in
    ``contributions`` to use.
    """
    sample = contributions.sample
    totals: dict[str, np.ndarray] = {}
    costs: dict[str, dict[int, list[float]]] = {}
    for index, last in runs.select("index", "paid_round").iter_rows():
        run = sample.stored[index]
        for timer, (name, scores) in enumerate(run.measures.items(), start=2):
            if name not in totals:
                totals[name] = np.zeros_like(sample.size_shares)
                costs[name] = {}
            weights = round_weights(min(last, run.rounds), contributions.paying.weights)
            totals[name][index, : run.clients] = weights @ scores[: len(weights)]
            _, _, seconds = _costs(run, timer)
            costs[name][index] = [1, np.nan, seconds]
    for name, costs_by_run in costs.items():
        shares = contributions.shares_from_totals(totals[name], "clip")
        measured = runs.filter(pl.col("index").is_in(list(costs_by_run)))
        yield _Method(name, measured, shares, np.array(list(costs_by_run.values())))


def _costs(run: StoredRun, timer: int) -> list[float]:
    """Return how many federations a run trained, how many models it scored, and its seconds.

    The seconds are those of training plus ``run.seconds[timer]``. Timer 1 is for scoring
    coalitions, and the timers from 2 on are for the custom measures.
    """
    seconds = np.nan if run.seconds is None else run.seconds[0] + run.seconds[timer]
    federations = run.models_scored if run.retrained else 1
    return [federations, run.models_scored, seconds]
