"""This module measures how payouts move between strategies, replicates and conventions.

A table of pairs has a row for each two runs. It holds the first run's columns, and some of the
second's with names that end in ``_b``.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.games.direction import DIRECTION
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.results.axes import CLIENTS_DEPEND_ON_SEED
from fedsweep.seeds import generator
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.valuation.conventions import CHOICES
from fedsweep.sweep.valuation.values import total_stderr, why_unsupported

MOVES = ("budget_moved", "ranking_changed", "top_changed", "pairs_swapped")
"""The columns that say how much two payouts differ; see ``movement``."""
_SECOND_RUN_COLUMNS = ["index", "trial", "replicate", "strategy", "order"]


def strategy_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each pair of runs that differ only in strategy.

    It has the first run's columns, and some of the second's with names that end in ``_b``.
    """
    return _pairs(runs, same="replicate", differs="order")


def replicate_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each pair of runs that are replicates of each other.

    A replicate is a repeat of a run on the same clients with other randomness, such as the batch
    order. The second run's columns end in ``_b``.
    """
    return _pairs(runs, same="strategy", differs="replicate")


def repeat_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each pair of runs that have the same clients and differ only by chance.

    They are either replicates, which differ in randomness such as the batch order, or runs under
    two seeds on clients that the dataset itself defines. The second run's columns end in ``_b``.
    """
    same = ["client_set", "strategy", "replicate"]
    # Each seed is in one pair only, so that the pairs stay independent of each other.
    pair_number = (pl.col("seed").rank("dense").over(same) - 1) // 2
    named = runs.filter(~CLIENTS_DEPEND_ON_SEED).with_columns(trial=pair_number)
    by_seed = named.join(named.select(*same, "trial", "index"), on=[*same, "trial"], suffix="_b")
    by_seed = by_seed.filter(pl.col("index") < pl.col("index_b")).sort("index")
    other_runs = runs.join(by_seed.select("client_set"), on="client_set", how="anti")
    return pl.concat([replicate_pairs(other_runs), by_seed], how="diagonal_relaxed")


def _pairs(runs: pl.DataFrame, same: str, differs: str) -> pl.DataFrame:
    """Return each two runs of a trial that agree in column ``same`` but not in ``differs``.

    A trial is the runs that have the same clients and initial model. Each pair is one row, in which
    the second run's columns end in ``_b``.
    """
    return (
        runs.join(runs.select(_SECOND_RUN_COLUMNS), on=["trial", same], suffix="_b")
        .filter(pl.col(differs) < pl.col(f"{differs}_b"))
        .sort("index", "index_b")
    )


def paired_shares(pairs: pl.DataFrame, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the clients' shares in the first run of each pair, and those in the second.

    ``shares`` is runs × clients. ``pairs`` has a row for each pair of runs, whose columns ``index``
    and ``index_b`` are row numbers in ``shares``. Both results are pairs × clients.
    """
    return shares[pairs["index"].to_numpy()], shares[pairs["index_b"].to_numpy()]


def movement(pairs: pl.DataFrame, shares: np.ndarray) -> pl.DataFrame:
    """Return pairs of runs with added columns that say how much their ``shares`` differ.

    ``budget_moved`` is the fraction of the budget that changes hands, and ``pairs_swapped`` the
    fraction of pairs of clients that swap places. ``ranking_changed`` says that any pair does, and
    ``top_changed`` that no client is the best paid in both runs.
    """
    first, second = paired_shares(pairs, shares)
    clients = pairs["clients"].to_numpy()
    is_client = np.arange(first.shape[1]) < clients[:, None]  # The other columns are padding.
    swaps = np.zeros(len(first))
    for client in range(first.shape[1]):
        # Two clients swap places only if each is strictly ahead once.
        ahead_in_first = first[:, [client]] - first > ROUNDING
        behind_in_second = second - second[:, [client]] > ROUNDING
        both_are_clients = is_client & is_client[:, [client]]
        swaps += (ahead_in_first & behind_in_second & both_are_clients).sum(axis=1)
    top_in_first = first >= first.max(axis=1, keepdims=True) - ROUNDING
    top_in_second = second >= second.max(axis=1, keepdims=True) - ROUNDING
    one_swap = 1 / np.maximum(1, clients * (clients - 1) / 2)
    return pairs.with_columns(
        budget_moved=budget_moved(first, second),
        ranking_changed=swaps > 0,
        top_changed=~(top_in_first & top_in_second).any(axis=1),
        pairs_swapped=swaps * one_swap,
        spread_of_pairs_swapped=one_swap / 4,
    )


def noise(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how much payouts differ between repeats of the same run.

    There is a row for each combination of settings and strategy, which counts its ``pairs`` of
    runs. ``budget_moved`` and ``by_luck`` are the mean fraction of the money that changes hands
    within a pair. The first counts clients' values up to the round that was fitted to the strategy,
    and the second counts them as a payout does. Each mean has its 95% interval in columns that end
    in ``_low`` and ``_high``.
    """
    moves = movement(repeat_pairs(contributions.runs), contributions.shares)
    moves = moves.with_columns(by_luck=budget_moved(*paired_shares(moves, contributions.paid)))
    axes = contributions.sample.axes
    table = means(moves, axes.table_row, "budget_moved", "by_luck")
    first = [*axes.cell, "strategy", "budget_moved"]
    return table.select(*first, pl.exclude(first)).rename({"count": "pairs"})


def discrepancies(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how each client's share differs between each two strategies.

    A row is one client in two runs that differ only in ``strategy`` and ``strategy_b``. It has the
    runs' settings, the client's ``name``, its ``share`` and ``share_b`` of the budget, and
    ``discrepancy``, the first less the second. ``twin`` marks the pairs in which either strategy is
    equivalent to an earlier one.
    """
    runs = contributions.runs
    sample = contributions.sample
    pairs = strategy_pairs(runs)
    first, second = paired_shares(pairs, contributions.shares)
    pair, client = np.nonzero(np.arange(first.shape[1]) < pairs[["clients"]].to_numpy())
    strategy_settings = [axis for axis in sample.axes.selectors if axis.startswith("strategies.")]
    columns_of_both = [*strategy_settings, "run_id", "halting_round"]
    second_runs = runs.select(pl.col(*columns_of_both, "twin_of").name.suffix("_b"))
    columns = [*sample.axes.trial, "replicate", "strategy", "strategy_b"]
    for name in columns_of_both:
        columns += [name, f"{name}_b"]
    table = pairs.hstack(second_runs[pairs["index_b"]]).select(
        *columns, "panel", twin=pl.coalesce("twin_of", "twin_of_b").is_not_null()
    )
    names = pl.Series([run.names for run in sample.stored], dtype=pl.List(pl.String))
    return table[pair].with_columns(
        client=client,
        name=names.gather(pairs["index"]).explode(),
        share=first[pair, client],
        share_b=second[pair, client],
        discrepancy=(first - second)[pair, client],
    )


def sensitivity(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how much the clients' shares change when one option changes.

    Each row names an ``option`` for turning scores into shares and the ``choice`` that it is
    changed to, such as "weights" and "uniform". ``budget_moved`` is the mean fraction of the money
    that then changes hands.

    The rows are given for the whole sweep, and again for each value of each varied setting, which
    the columns ``axis`` and ``value`` name.
    """
    sample = contributions.sample
    keys = list(dict.fromkeys(["seed", "twin_of", "valuation", *sample.conditions]))
    moves = pl.concat(
        contributions.runs.select(
            *keys,
            option=pl.lit(option),
            choice=pl.lit(choice),
            budget_moved=budget_moved(shares, contributions.shares),
        )
        for (option, choice), shares in _shares_under_other_conventions(contributions).items()
    )
    has_options = pl.col("valuation") != DIRECTION
    moves = moves.filter(pl.col("twin_of").is_null(), has_options)
    return means_by_condition(sample, moves, ["option", "choice"], "budget_moved")


def _shares_under_other_conventions(
    contributions: Contributions,
) -> dict[tuple[str, str], np.ndarray]:
    """Return the shares (runs × most clients) that follow from changing one convention at a time.

    The conventions are the choices that turn coalitions' scores into shares, such as the metric,
    the rounds' weights and the solution concept. The keys are (option, choice), such as ("weights",
    "uniform"). A change that some run does not support is left out.
    """
    base = contributions.conventions
    stored = contributions.sample.stored
    shares = {}
    for option, choices in {"utility": stored[0].metrics, **CHOICES}.items():
        for choice in choices:
            changed = replace(base, **{option: choice})  # type: ignore[arg-type]
            if changed == base or (option == "concept" and not changed.solver.linear):
                continue
            if any(why_unsupported(run.games, changed) for run in stored):
                continue
            if option == "negatives":  # This option acts only after the totals are summed.
                totals = contributions.totals
            else:
                totals = contributions.totals_at("halting_round", changed)
            shares[option, choice] = contributions.shares_from_totals(totals, changed.negatives)
    if not contributions.runs["halting_round"].equals(contributions.runs["rounds"]):
        if contributions.paying == base and base.halting_round is None:
            totals = contributions.paid_totals
        else:
            totals = contributions.totals_at("rounds")
        shares["halting round", "all rounds"] = contributions.shares_from_totals(totals)
    return shares


def sampling_noise(contributions: Contributions) -> pl.DataFrame:
    """Return the runs that sampled coalitions, with the budget that another sample would move.

    The expectation comes from redrawing the clients' totals by their standard errors.

    The budget moved is the fraction of the money that must change hands to turn one payout into
    another. It is the added column ``budget_moved``.
    """
    conventions = contributions.paying
    runs = contributions.runs
    moved: list[float | None] = []
    for run, last, totals in zip(
        contributions.sample.stored, runs["paid_round"], contributions.paid_totals, strict=True
    ):
        if not any(game.sampled for game in run.games):
            moved.append(None)
            continue
        stderr = total_stderr(run.games, conventions, last)
        errors = generator("sampling", run.run_id).normal(size=(2, 200, run.clients)) * stderr
        # Hold the totals to their sum as the estimators do, and restore the variance that it costs.
        errors -= errors.mean(axis=2, keepdims=True)
        errors *= np.sqrt(run.clients / (run.clients - 1))
        first, second = to_shares(totals[: run.clients] + errors, conventions.negatives)
        moved.append(float(budget_moved(first, second).mean()))
    runs = runs.with_columns(pl.Series("budget_moved", moved, pl.Float64))
    return runs.drop_nulls("budget_moved")
