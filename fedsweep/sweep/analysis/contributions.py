"""Shares across a sweep: each run's optimal halting round, each strategy's, and shares there."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.results.axes import DEALT, SIZE_IS_TRUTH
from fedsweep.sweep.analysis.sample import Sample
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, totals, totals_by_halting_round

_CANCELLING = 5
"""Totals nearly cancel where their sizes add up to this many times their sum."""


class Contributions:
    """``runs`` adds to the sample's: ``optimal_round`` and ``optimal_fraction``; the strategy's
    ``halting_round``; ``held_out_round``, the same but chosen without the run's own seed; and
    ``paid_round``. That and the ``paid`` shares follow the conventions of ``paying``.
    """

    def __init__(
        self, sample: Sample, conventions: Conventions, paying: Conventions | None = None
    ) -> None:
        self.sample, self.conventions = sample, conventions
        self.paying = replace(paying or conventions, negatives="clip")
        fitted = DEALT & (pl.col("valuation") != "retrain")
        optimal = [
            self._optimal(index) if fits else None
            for index, fits in sample.runs.select("index", fitted).iter_rows()
        ]
        fraction, alike = pl.col("optimal_fraction"), ["strategy", *sample.axes.variant]
        others = [
            (total.over(alike) - total.over(*alike, "seed"))
            for total in (fraction.sum(), fraction.count())
        ]
        in_sample = pl.when(fitted).then(_round_at(fraction.mean().over(alike))).otherwise("rounds")
        self.runs = (
            sample.runs.with_columns(pl.Series("optimal_round", optimal, pl.Int64))
            .with_columns(optimal_fraction=pl.col("optimal_round") / pl.col("rounds"))
            .with_columns(
                spread_of_optimal_fraction=0.15,  # Optimal rounds heap at the first and the last.
                halting_round=_fixed(conventions) if conventions.halting_round else in_sample,
                held_out_round=_round_at(pl.when(others[1] > 0).then(others[0] / others[1])),
                paid_round=_fixed(self.paying),
            )
        )

    @cached_property
    def distinct(self) -> pl.DataFrame:
        """The runs without twins, for an average over strategies to count each rule once."""
        return self.runs.filter(pl.col("twin_of").is_null())

    def _optimal(self, index: int) -> int:
        """The earliest R whose shares are nearest the size shares."""
        run, conventions = self.sample.stored[index], self.conventions
        if not conventions.solver.by_round:  # One linear programme per R would take days.
            conventions = replace(conventions, concept="shapley")
        raw = totals_by_halting_round(
            round_values(run.games, conventions).values, conventions.weights
        )
        gaps = to_shares(raw, conventions.negatives) - self.sample.size_shares[index, : run.clients]
        distances = np.square(gaps).sum(axis=1)
        return int(np.argmax(distances <= distances.min() + ROUNDING)) + 1

    def totals_at(
        self, column: str, conventions: Conventions | None = None, runs: pl.DataFrame | None = None
    ) -> np.ndarray:
        """Totals (runs × most clients) up to each run's round in ``column``, or else its last.

        Given some ``runs``, the others' rows are zero.
        """
        found, runs = np.zeros_like(self.sample.size_shares), self.runs if runs is None else runs
        for index, last in zip(runs["index"], runs[column].fill_null(runs["rounds"]), strict=True):
            run = self.sample.stored[index]
            own = totals(run.games, conventions or self.conventions, last)
            found[index, : run.clients] = own
        return found

    def shares_of(self, raw: np.ndarray, negatives: str | None = None) -> np.ndarray:
        shares, clients = np.zeros_like(raw), self.runs["clients"].to_numpy()
        for count in np.unique(clients):
            alike = (clients == count, slice(count))
            shares[alike] = to_shares(
                raw[alike], negatives or self.conventions.negatives, self.sample.took_part[alike]
            )
        return shares

    @cached_property
    def totals(self) -> np.ndarray:
        return self.totals_at("halting_round")

    @cached_property
    def shares(self) -> np.ndarray:
        """At each strategy's halting round, as in the paper."""
        return self.shares_of(self.totals)

    @cached_property
    def paid_totals(self) -> np.ndarray:
        same = self.runs["paid_round"].equals(self.runs["halting_round"])
        if same and self.paying == replace(self.conventions, negatives="clip"):
            return self.totals
        return self.totals_at("paid_round", self.paying)

    @cached_property
    def paid(self) -> np.ndarray:
        """Each run's shares, as ``fedsweep payout`` would give them for that run alone."""
        return self.shares_of(self.paid_totals, "clip")

    @cached_property
    def retrained(self) -> np.ndarray:
        """For each run, the Shapley shares of its clients' mean retrained game, or NaN.

        That is the game under the run's own strategy, or failing that under any.
        """
        axes, found = self.sample.axes, np.full_like(self.sample.size_shares, np.nan)
        if "retrain" not in self.runs["valuation"]:
            return found
        same = [e for e in axes.clients if not e.meta.output_name().startswith("valuation")]
        usual, retrains = Conventions(self.paying.utility), pl.col("valuation") == "retrain"
        raw = self.totals_at("rounds", usual, self.runs.filter(retrains))
        for keys in (same, [*same, pl.col("strategy")]):
            groups = self.runs.group_by(keys).agg("index", truth=pl.col("index").filter(retrains))
            for index, truth in groups.select("index", "truth").iter_rows():
                if truth:
                    count, found[index] = self.sample.stored[truth[0]].clients, 0
                    found[index, :count] = to_shares(raw[truth, :count].mean(axis=0), "clip")
        return found

    @property
    def by_retraining(self) -> bool:
        """Whether the ground truth is that of retraining, for which size only stands in."""
        return "retrain" in self.runs["valuation"]

    @cached_property
    def truth(self) -> np.ndarray:
        """Each run's true shares, or NaN. Size is true only of clean clients dealt at random."""
        if self.by_retraining:
            return self.retrained
        known = self.runs.select(SIZE_IS_TRUTH.fill_null(False)).to_numpy()
        return np.where(known, self.sample.size_shares, np.nan)

    @cached_property
    def nearly_cancels(self) -> np.ndarray:
        """Whether each run's values sum to so little that its raw shares are unstable."""
        return np.abs(self.shares).sum(axis=1) > _CANCELLING

    def cancelling(self) -> str | None:
        """A warning, if any run's totals nearly cancel."""
        if not (count := int(self.nearly_cancels.sum())):
            return None
        return (
            f"In {counted(count, 'run')} the positive and negative totals nearly cancel, so raw "
            f"shares reach {np.abs(self.shares).max():,.0%} and mean little, as does any average "
            "of them. “export contributions” marks those runs; “--negatives clip” avoids it."
        )

    def by_client(self) -> pl.DataFrame:
        """A row per run and client."""
        index, client = np.nonzero(
            np.arange(self.shares.shape[1]) < self.runs[["clients"]].to_numpy()
        )
        return self.runs[index].with_columns(
            client=client,
            name=pl.Series(
                [name for run in self.sample.stored for name in run.names], dtype=pl.String
            ),
            share=self.shares[index, client],
            size_share=self.sample.size_shares[index, client],
            total=self.totals[index, client],
            equal_fallback=(self.totals.max(axis=1) <= ROUNDING)[index],
            nearly_cancels=self.nearly_cancels[index],
            retrained_share=pl.Series(self.retrained[index, client], nan_to_null=True),
        )


def _fixed(conventions: Conventions) -> pl.Expr:
    return pl.min_horizontal("rounds", pl.lit(conventions.halting_round, pl.Int64))


def _round_at(fraction: pl.Expr) -> pl.Expr:
    """The nearest round, at least 1; a half rounds up."""
    nearest = (fraction * pl.col("rounds") + 0.5 + 1e-9).floor()
    return nearest.clip(lower_bound=1).cast(pl.Int64)
