"""Shares across a sweep: each run's optimal halting round, each strategy's, and shares there."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.sample import Sample
from fedsweep.analysis.values import (
    ROUNDING,
    round_values,
    to_shares,
    totals,
    totals_by_halting_round,
)


class Contributions:
    """``runs`` adds to the sample's: ``optimal_round`` and ``optimal_fraction``; the strategy's
    ``halting_round``; and ``held_out_round``, the same but chosen without the run's own seed.
    """

    def __init__(self, sample: Sample, conventions: Conventions) -> None:
        self.sample, self.conventions = sample, conventions
        optimal = [self._optimal(i) if sample.has_truth else None for i in sample.runs["index"]]
        fraction, alike = pl.col("optimal_fraction"), ["strategy", *sample.axes.variant]
        others = [
            (total.over(alike) - total.over(*alike, "seed"))
            for total in (fraction.sum(), fraction.count())
        ]
        in_sample = _round_at(fraction.mean().over(alike)).fill_null(pl.col("rounds"))
        fixed = pl.min_horizontal("rounds", pl.lit(conventions.halting_round, pl.Int64))
        self.runs = (
            sample.runs.with_columns(pl.Series("optimal_round", optimal, pl.Int64))
            .with_columns(optimal_fraction=pl.col("optimal_round") / pl.col("rounds"))
            .with_columns(
                halting_round=fixed if conventions.halting_round else in_sample,
                held_out_round=_round_at(pl.when(others[1] > 0).then(others[0] / others[1])),
                paid_round=fixed,
            )
        )

    def _optimal(self, index: int) -> int:
        """The earliest R whose shares are nearest the size shares."""
        run, conventions = self.sample.stored[index], self.conventions
        if not conventions.solver.by_round:  # One linear programme per R would take days.
            conventions = replace(conventions, concept="shapley")
        raw = totals_by_halting_round(round_values(run, conventions).values, conventions.weights)
        gaps = to_shares(raw, conventions.negatives) - self.sample.size_shares[index, : run.clients]
        distances = np.square(gaps).sum(axis=1)
        return int(np.argmax(distances <= distances.min() + ROUNDING)) + 1

    def totals_at(self, column: str, conventions: Conventions | None = None) -> np.ndarray:
        """Totals (runs × most clients) up to each run's round in ``column``, or else its last."""
        rounds = self.runs[column].fill_null(self.runs["rounds"])
        return self.sample.matrix(
            [
                totals(run, conventions or self.conventions, 1, min(last, run.rounds))
                for run, last in zip(self.sample.stored, rounds, strict=True)
            ]
        )

    def shares_of(self, raw: np.ndarray, negatives: str | None = None) -> np.ndarray:
        shares, clients = np.zeros_like(raw), self.runs["clients"].to_numpy()
        for count in np.unique(clients):
            alike = (clients == count, slice(count))
            shares[alike] = to_shares(raw[alike], negatives or self.conventions.negatives)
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
        return self.totals if same else self.totals_at("paid_round")

    @cached_property
    def paid(self) -> np.ndarray:
        """At one round for every strategy, as in a payout: the fixed one, or else the last."""
        return self.shares_of(self.paid_totals)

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
        )


def _round_at(fraction: pl.Expr) -> pl.Expr:
    """The nearest round, at least 1; a half rounds up."""
    nearest = (fraction * pl.col("rounds") + 0.5 + 1e-9).floor()
    return nearest.clip(lower_bound=1).cast(pl.Int64)
