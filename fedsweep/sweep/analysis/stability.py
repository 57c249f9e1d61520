"""How payouts move between strategies, between replicates, and between conventions."""

from dataclasses import replace

import numpy as np
import polars as pl

from fedsweep.games.money import budget_moved
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.results.axes import SEEDED
from fedsweep.seeds import generator
from fedsweep.sweep.analysis.conditions import means_by_condition
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.valuation.conventions import CHOICES
from fedsweep.sweep.valuation.values import total_stderr, unsupported

MOVES = ("budget_moved", "ranking_changed", "top_changed", "pairs_swapped")
_KEYS = ["index", "trial", "replicate", "strategy", "order"]


def strategy_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Runs that differ in strategy alone, each pair once. The second's columns end in ``_b``."""
    return _pairs(runs, "replicate", "order")


def replicate_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Runs that differ in batch order alone."""
    return _pairs(runs, "strategy", "replicate")


def luck_pairs(runs: pl.DataFrame) -> pl.DataFrame:
    """Runs that differ by luck alone: in their replicate or, for named clients, in their seed.

    Seeds are paired off, so that the pairs stay independent of each other.
    """
    alike = ["client_set", "strategy", "replicate"]
    real = runs.filter(~SEEDED)
    real = real.with_columns(trial=(pl.col("seed").rank("dense").over(alike) - 1) // 2)
    seeds = real.join(real.select(*alike, "trial", "index"), on=[*alike, "trial"], suffix="_b")
    seeds = seeds.filter(pl.col("index") < pl.col("index_b")).sort("index")
    others = replicate_pairs(runs.join(seeds.select("client_set"), on="client_set", how="anti"))
    return pl.concat([others, seeds], how="diagonal_relaxed")


def _pairs(runs: pl.DataFrame, same: str, differs: str) -> pl.DataFrame:
    return (
        runs.join(runs.select(_KEYS), on=["trial", same], suffix="_b")
        .filter(pl.col(differs) < pl.col(f"{differs}_b"))
        .sort("index", "index_b")
    )


def sides(pairs: pl.DataFrame, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return shares[pairs["index"].to_numpy()], shares[pairs["index_b"].to_numpy()]


def movement(pairs: pl.DataFrame, shares: np.ndarray) -> pl.DataFrame:
    """The pairs with their MOVES. Clients swap places only if each is strictly ahead once."""
    (a, b), clients = sides(pairs, shares), pairs["clients"].to_numpy()
    real, swaps = np.arange(a.shape[1]) < clients[:, None], np.zeros(len(a))
    for client in range(a.shape[1]):
        ahead, behind = a[:, [client]] - a > ROUNDING, b - b[:, [client]] > ROUNDING
        swaps += (ahead & behind & real & real[:, [client]]).sum(axis=1)
    tops = [side >= side.max(axis=1, keepdims=True) - ROUNDING for side in (a, b)]
    step = 1 / np.maximum(1, clients * (clients - 1) / 2)
    return pairs.with_columns(
        budget_moved=budget_moved(a, b),
        ranking_changed=swaps > 0,
        top_changed=~(tops[0] & tops[1]).any(axis=1),
        pairs_swapped=swaps * step,
        spread_of_pairs_swapped=step / 4,
    )


def noise(contributions: Contributions) -> pl.DataFrame:
    """The noise floor of each cell and strategy, at its halting round and in a payout."""
    moves = movement(luck_pairs(contributions.runs), contributions.shares)
    moves = moves.with_columns(by_luck=budget_moved(*sides(moves, contributions.paid)))
    axes = contributions.sample.axes
    table = means(moves, axes.table_row, "budget_moved", "by_luck")
    first = [*axes.cell, "strategy", "budget_moved"]
    return table.select(*first, pl.exclude(first)).rename({"count": "pairs"})


def discrepancies(contributions: Contributions) -> pl.DataFrame:
    """A row per pair of strategies and client: its share under the first minus the second.

    ``twin`` marks the pairs in which either strategy repeats an earlier one.
    """
    runs, sample = contributions.runs, contributions.sample
    pairs = strategy_pairs(runs)
    a, b = sides(pairs, contributions.shares)
    pair, client = np.nonzero(np.arange(a.shape[1]) < pairs[["clients"]].to_numpy())
    own = [axis for axis in sample.axes.selectors if axis.startswith("strategies.")]
    second = runs.select(pl.col("run_id", *own, "halting_round", "twin_of").name.suffix("_b"))
    table = pairs.hstack(second[pairs["index_b"]]).select(
        *(*sample.axes.trial, "replicate", "strategy", "strategy_b"),
        *(name + end for name in (*own, "run_id", "halting_round") for end in ("", "_b")),
        "panel",
        twin=pl.coalesce("twin_of", "twin_of_b").is_not_null(),
    )
    names = pl.Series([run.names for run in sample.stored], dtype=pl.List(pl.String))
    return table[pair].with_columns(
        client=client,
        name=names.gather(pairs["index"]).explode(),
        share=a[pair, client],
        share_b=b[pair, client],
        discrepancy=(a - b)[pair, client],
    )


def sensitivity(contributions: Contributions) -> pl.DataFrame:
    """The budget that moves when one convention changes and all else stays, by condition."""
    base, runs, stored = contributions.conventions, contributions.runs, contributions.sample.stored
    variants: dict[tuple[str, str], np.ndarray] = {}
    metrics = dict.fromkeys(stored[0].metrics, "")
    for option, choices in {"utility": metrics, **CHOICES}.items():
        for choice in choices:
            other = replace(base, **{option: choice})  # type: ignore[arg-type]
            if other == base or (option == "concept" and not other.solver.linear):
                continue
            if any(unsupported(run.games, other) for run in stored):
                continue
            same = option == "negatives"
            raw = contributions.totals if same else contributions.totals_at("halting_round", other)
            variants[option, choice] = contributions.shares_of(raw, other.negatives)
    if not runs["halting_round"].equals(runs["rounds"]):
        paid = contributions.paying == base and base.halting_round is None
        whole = contributions.paid_totals if paid else contributions.totals_at("rounds")
        variants["halting round", "all rounds"] = contributions.shares_of(whole)
    moves = pl.concat(
        runs.select(
            *dict.fromkeys(["seed", "twin_of", "valuation", *contributions.sample.conditions]),
            option=pl.lit(option),
            choice=pl.lit(choice),
            budget_moved=budget_moved(shares, contributions.shares),
        )
        for (option, choice), shares in variants.items()
    )
    moves = moves.filter(pl.col("twin_of").is_null())
    return means_by_condition(contributions.sample, moves, ["option", "choice"], "budget_moved")


def sampling_noise(contributions: Contributions) -> pl.DataFrame:
    """For sampled runs, the budget expected to move if only the sample were drawn again.

    Totals are redrawn from their standard errors, and held to their sum as the estimators' are.
    """
    conventions, runs = contributions.paying, contributions.runs
    moved: list[float | None] = []
    for run, last, raw in zip(
        contributions.sample.stored, runs["paid_round"], contributions.paid_totals, strict=True
    ):
        if all(game.method == "exact" for game in run.games):
            moved.append(None)
            continue
        spread = total_stderr(run.games, conventions, last)
        errors = generator("sampling", run.run_id).normal(size=(2, 200, run.clients)) * spread
        errors -= errors.mean(axis=2, keepdims=True)
        errors *= np.sqrt(run.clients / (run.clients - 1))
        redrawn = to_shares(raw[: run.clients] + errors, conventions.negatives)
        moved.append(float(budget_moved(*redrawn).mean()))
    return runs.with_columns(pl.Series("budget_moved", moved, pl.Float64)).drop_nulls(
        "budget_moved"
    )
