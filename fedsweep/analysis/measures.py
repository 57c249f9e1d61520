"""Every frame that the report shows, each computed once and only if it is asked for."""

from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.analysis import distances, stability
from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.effects import effects
from fedsweep.analysis.intervals import means
from fedsweep.analysis.planted import planted
from fedsweep.analysis.remedies import remedies
from fedsweep.analysis.sample import load_sample
from fedsweep.errors import InputError
from fedsweep.results.record import Record, Scan

STRATEGY_CHANGE, ORDER_CHANGE = "another strategy", "another batch order"


class Measures:
    def __init__(self, record: Record, scan: Scan, conventions: Conventions) -> None:
        self.record, self.scan, self.conventions = record, scan, conventions
        self.sample = load_sample(record, scan, conventions)
        if not self.sample.stored:
            why = "; ".join(f"{count:,} {reason}" for reason, count in self.sample.left_out.items())
            raise InputError(f"{record.folder} has no finished run to report on: {why}")
        self.contributions = Contributions(self.sample, conventions)
        self.runs = self.contributions.runs

    @classmethod
    def of(cls, folder: str | Path, **options: Any) -> "Measures":
        record = Record.open(folder)
        if record.manifest["kind"] != "horizontal":
            raise InputError(f"{folder} holds a {record.manifest['kind']} study")
        return cls(record, record.scan(), Conventions.of(record, options))

    @cached_property
    def distances(self) -> pl.DataFrame:
        return distances.distances(self.contributions)

    @cached_property
    def equal_payout(self) -> pl.DataFrame:
        return distances.equal_payout(self.contributions)

    @cached_property
    def halting(self) -> pl.DataFrame:
        return distances.held_out(self.contributions)

    @cached_property
    def discrepancies(self) -> pl.DataFrame:
        return stability.discrepancies(self.contributions)

    @cached_property
    def moves(self) -> pl.DataFrame:
        """Every pair of runs that differ in one thing, which ``change`` names.

        Where the sweep values runs both ways, only the strategies' own games count here.
        """
        own = self.runs.filter(valuation="own")
        runs = self.runs if own.is_empty() else own
        parts = {
            ORDER_CHANGE: stability.replicate_pairs(runs).with_columns(
                strategy_b=pl.lit(None, pl.String)
            ),
            STRATEGY_CHANGE: stability.strategy_pairs(runs),
        }
        kept = ["panel", "alpha", "seed", "strategy", "strategy_b", *stability.MOVES]
        return pl.concat(
            stability.movement(pairs, self.contributions.shares).select(
                *kept, change=pl.lit(change)
            )
            for change, pairs in parts.items()
        )

    @cached_property
    def moves_overall(self) -> pl.DataFrame:
        return means(self.moves, ["change"], *stability.MOVES)

    @cached_property
    def moves_by_strategy(self) -> pl.DataFrame:
        """A pair of strategies counts for both."""
        other_side = self.moves.drop_nulls("strategy_b").with_columns(strategy="strategy_b")
        table = means(pl.concat([self.moves, other_side]), ["strategy", "change"], "budget_moved")
        return table.sort(pl.col("strategy").cast(pl.Enum(self.sample.strategies)), "change")

    @cached_property
    def effects(self) -> pl.DataFrame:
        return effects(self.contributions)

    @cached_property
    def sensitivity(self) -> pl.DataFrame:
        return stability.sensitivity(self.contributions)

    @cached_property
    def sampling(self) -> pl.DataFrame:
        """Per panel and strategy: the budget that sampling moves, beside the noise floor."""
        by = ["panel", "strategy"]
        sampled = stability.sampling_noise(self.contributions).rename({"budget_moved": "sampling"})
        floor = means(self.moves.filter(change=ORDER_CHANGE), by, "budget_moved")
        return means(sampled, by, "sampling").join(
            floor.drop("count", "seeds"), on=by, how="left", maintain_order="left"
        )

    @cached_property
    def planted(self) -> pl.DataFrame:
        return planted(self.contributions)

    @cached_property
    def remedies(self) -> pl.DataFrame:
        return remedies(self.contributions)
