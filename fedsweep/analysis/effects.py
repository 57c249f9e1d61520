"""Which pairs of strategies really pay differently.

The noise floor is no threshold: paired strategies share their batch noise, so a real effect can lie
below it. What tells an effect from noise is that it repeats. If two strategies were alike, each
replicate's vector of share differences would be as likely with its sign reversed. So we measure how
well a trial's replicates agree, pool that over trials, and compare with random reversals.
"""

import numpy as np
import polars as pl

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.intervals import means
from fedsweep.analysis.stability import sides, strategy_pairs
from fedsweep.games.money import budget_moved
from fedsweep.results.axes import DEALT
from fedsweep.seeds import generator
from fedsweep.valuation.values import ROUNDING

LEVEL = 0.05
"""The chance of calling any pair different when none is (Holm's correction)."""


def sign_flip_p(differences: np.ndarray, flips: int = 9999) -> float:
    """The p-value for share differences (trials × replicates × clients), zero where missing."""
    # Each trial counts alike, so that one wild trial cannot decide or drown the rest.
    scale = np.sqrt(np.square(differences).sum(axis=(1, 2), keepdims=True))
    unit = (differences / np.maximum(scale, ROUNDING)).astype(np.float32)
    rng, agreement = generator("sign flips"), np.zeros(flips + 1)
    for start in range(0, len(unit), 64):
        block = unit[start : start + 64]
        signs = rng.integers(2, size=(*block.shape[:2], flips + 1), dtype=np.int8) * 2 - 1
        signs[:, :, 0] = 1
        sums = (block.transpose(0, 2, 1) @ signs.astype(np.float32)).reshape(-1, flips + 1)
        agreement += np.einsum("ij,ij->j", sums, sums)
    return float(np.mean(agreement >= agreement[0] * (1 - 1e-5)))


def effects(contributions: Contributions) -> pl.DataFrame:
    """A row per pair of strategies, with ``p`` (corrected) and a ``verdict``.

    Shares are compared at one halting round. Each strategy's own R is fitted to these same runs,
    and a chance gap between two of them would repeat in every replicate like a real effect.
    """
    pairs = strategy_pairs(contributions.runs).sort("order", "order_b", maintain_order=True)
    pairs = pairs.with_columns(
        own_round=budget_moved(*sides(pairs, contributions.shares)),
        same_round=budget_moved(*sides(pairs, contributions.paid)),
    )
    by = ["valuation", "strategy", "strategy_b"]
    pairs = pairs.sort(pl.col("valuation") != "own", maintain_order=True)
    groups = pairs.partition_by(by, maintain_order=True)
    flips = max(100 * len(groups), 9999 if len(pairs) < 10_000 else 1999)
    tests = [_test(group, contributions.paid, flips) for group in groups]
    raw = [p for p, _ in tests if p is not None]
    corrected = dict(zip(sorted(raw), _holm(sorted(raw)), strict=True))
    verdicts = []
    for p, least in tests:
        if p is None:
            verdicts.append("identical" if least == 0 else "not tested")
        elif corrected[p] <= LEVEL:
            verdicts.append("differ")
        else:
            verdicts.append("too few runs" if least * len(raw) > LEVEL else "not shown")
    return means(pairs, by, "own_round", "same_round").with_columns(
        p=pl.Series([None if p is None else corrected[p] for p, _ in tests], dtype=pl.Float64),
        verdict=pl.Series(verdicts, dtype=pl.String),
    )


def _test(pairs: pl.DataFrame, shares: np.ndarray, flips: int) -> tuple[float | None, float]:
    """The p-value if there is one, and the least that this many replicates could give."""
    a, b = sides(pairs, shares)
    if np.abs(a - b).max() <= ROUNDING:
        return None, 0.0
    # Trials of one dataset, α and seed share their batch order, so they are reversed together.
    # Real clients stay the same under every seed, so their seeds are what repeats.
    seeded = ~DEALT & (pl.col("seed").n_unique().over("dataset") > 1)
    pairs = pairs.with_columns(
        seed=pl.when(~seeded).then("seed"),
        trial=pl.when(seeded).then("client_set").otherwise("trial"),
        within=pl.when(seeded).then("replicate").otherwise(0),
        replicate=pl.when(seeded).then(pl.col("seed").rank("dense") - 1).otherwise("replicate"),
    )
    draw, slot, replicate = (
        pairs.select(
            pl.struct("dataset", "alpha", "seed").rank("dense") - 1,
            slot=pl.struct("trial", "within").rank("dense").over("dataset", "alpha", "seed") - 1,
            replicate="replicate",
        )
        .to_numpy()
        .T
    )
    repeats = pairs.n_unique(["dataset", "alpha", "seed", "replicate"]) - (draw.max() + 1)
    if not repeats:
        return None, 1.0
    differences = np.zeros((draw.max() + 1, replicate.max() + 1, slot.max() + 1, a.shape[1]))
    differences[draw, replicate, slot] = a - b
    return sign_flip_p(differences.reshape(*differences.shape[:2], -1), flips), 0.5**repeats


def _holm(ascending: list[float]) -> list[float]:
    scaled = np.array(ascending) * np.arange(len(ascending), 0, -1)
    return list(np.minimum(1, np.maximum.accumulate(scaled)).tolist())
