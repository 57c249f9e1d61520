"""Every frame that the report shows, each computed once and only if it is asked for."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.results.axes import DEALT, SEEDED
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.analysis import distances, stability
from fedsweep.sweep.analysis.conditions import means_by_condition, overall
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.corruption import planted
from fedsweep.sweep.analysis.effects import effects
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.methods import methods
from fedsweep.sweep.analysis.remedies import remedies
from fedsweep.sweep.analysis.sample import load_sample, within
from fedsweep.sweep.analysis.shares import client_shares
from fedsweep.sweep.valuation.conventions import Conventions

STRATEGY_CHANGE, ORDER_CHANGE = "another strategy", "another batch order"


class Measures:
    """What speaks of money follows the conventions of ``paying``.

    A frame whose name ends in ``by_condition`` is as ``conditions.by_condition`` gives it.
    """

    def __init__(
        self,
        record: Record,
        scan: Scan,
        conventions: Conventions,
        paying: Conventions | None = None,
    ) -> None:
        self.record, self.scan, self.conventions = record, scan, conventions
        self.sample = load_sample(record, scan, conventions)
        if not self.sample.stored:
            why = "; ".join(f"{count:,} {reason}" for reason, count in self.sample.left_out.items())
            raise InputError(f"{record.folder} has no finished run to report on: {why}")
        self.contributions = Contributions(self.sample, conventions, paying)
        self.runs = self.contributions.runs

    @classmethod
    def of(cls, folder: str | Path, **options: Any) -> "Measures":
        record = Record.open(folder)
        if record.kind != "horizontal":
            raise InputError(f"{folder} holds a {record.kind} study")
        return cls.under(record, record.scan(), options)

    @classmethod
    def under(cls, record: Record, scan: Scan, options: Mapping[str, Any]) -> "Measures":
        scan, options = within(scan, options)
        conventions = Conventions.of(record, options), Conventions.of_payout(record, options)
        return cls(record, scan, *conventions)

    @property
    def several(self) -> bool:
        return self.federations > 1

    @property
    def federations(self) -> int:
        """How many sets of clients and settings there are, however each is valued."""
        return self.runs.filter(valuation=self.sample.valuation)["client_set"].n_unique()

    @cached_property
    def first_set(self) -> pl.DataFrame:
        """The runs on the first set of clients that a payout would pool.

        It pays real clients by retraining, where they were retrained.
        """
        retrained = self.runs.filter(~DEALT, valuation="retrain")
        return self.runs.filter(
            client_set=(retrained if len(retrained) else self.runs)["client_set"][0]
        )

    @cached_property
    def first_shares(self) -> pl.DataFrame:
        return client_shares(self.contributions, self.first_set)

    @cached_property
    def shares(self) -> pl.DataFrame:
        return client_shares(self.contributions)

    @cached_property
    def methods_by_condition(self) -> pl.DataFrame:
        return methods(self.contributions)

    @property
    def methods(self) -> pl.DataFrame:
        return overall(self.methods_by_condition)

    @cached_property
    def luck_means(self) -> str:
        """What differs between two runs whose difference is put down to luck."""
        if self.sample.recorded:
            return "the federation run again"
        seeds = self.runs.filter(~SEEDED)["seed"].n_unique() > 1
        if seeds and self.runs.filter(SEEDED).is_empty():
            return "another seed"
        config = self.record.manifest.get("config", {})
        given = {"vary_model": len(self.runs.filter(~DEALT)) > 0} | config | config.get("grid", {})
        more = ["initial model"] * bool(given["vary_model"])
        more += ["draw of any clients that sit out"] * ("participation" in given)
        return " and ".join([ORDER_CHANGE, *more]) + ", or for named clients another seed" * seeds

    @property
    def luck(self) -> str:
        return ORDER_CHANGE if self.luck_means == ORDER_CHANGE else "luck"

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
    def optimal_rounds(self) -> pl.DataFrame:
        return distances.optimal_rounds(self.contributions)

    @cached_property
    def discrepancies(self) -> pl.DataFrame:
        return stability.discrepancies(self.contributions)

    @cached_property
    def moves(self) -> pl.DataFrame:
        """Every pair of runs that differ in one thing, which ``change`` names, as payouts."""
        runs = self.contributions.distinct
        parts = {
            self.luck: stability.luck_pairs(runs).with_columns(strategy_b=pl.lit(None, pl.String)),
            STRATEGY_CHANGE: stability.strategy_pairs(runs),
        }
        kept = ["panel", *self.sample.axes.trial, "strategy", "strategy_b", *stability.MOVES]
        return pl.concat(
            stability.movement(pairs, self.contributions.paid).select(
                *kept, "spread_of_pairs_swapped", change=pl.lit(change)
            )
            for change, pairs in parts.items()
        )

    @cached_property
    def moves_by_condition(self) -> pl.DataFrame:
        return means_by_condition(self.sample, self.moves, ["change"], *stability.MOVES)

    @property
    def moves_overall(self) -> pl.DataFrame:
        return overall(self.moves_by_condition)

    @cached_property
    def moves_by_setting(self) -> pl.DataFrame:
        axes = self.sample.axes
        table = means(self.moves, ["panel", *axes.cell, *axes.variant, "change"], *stability.MOVES)
        panels = pl.col("panel").cast(pl.Enum(self.runs["panel"].unique(maintain_order=True)))
        return table.sort(panels, "alpha", "local_epochs", "change")

    @cached_property
    def moves_by_strategy(self) -> pl.DataFrame:
        """The moves, with each pair of strategies listed under both."""
        other_side = self.moves.drop_nulls("strategy_b").with_columns(strategy="strategy_b")
        return pl.concat([self.moves, other_side])

    @cached_property
    def effects_by_condition(self) -> pl.DataFrame:
        return effects(self.contributions)

    @property
    def effects(self) -> pl.DataFrame:
        return overall(self.effects_by_condition)

    @cached_property
    def sensitivity_by_condition(self) -> pl.DataFrame:
        return stability.sensitivity(self.contributions)

    @property
    def sensitivity(self) -> pl.DataFrame:
        return overall(self.sensitivity_by_condition)

    @cached_property
    def sampling(self) -> pl.DataFrame:
        """Per panel and strategy: the budget that sampling moves, beside the noise floor."""
        by = ["panel", "strategy"]
        sampled = stability.sampling_noise(self.contributions).rename({"budget_moved": "sampling"})
        floor = means(self.moves.filter(change=self.luck), by, "budget_moved")
        return means(sampled, by, "sampling").join(
            floor.drop("count", "seeds"), on=by, how="left", maintain_order="left"
        )

    @cached_property
    def planted(self) -> pl.DataFrame:
        return planted(self.contributions)

    @cached_property
    def remedies_by_condition(self) -> pl.DataFrame:
        return remedies(self.contributions)

    @property
    def remedies(self) -> pl.DataFrame:
        return overall(self.remedies_by_condition)
