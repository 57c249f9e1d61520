"""This module holds every table that a report shows. Each is computed once, when first needed."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.results.axes import CLIENTS_DEPEND_ON_SEED, PARTITIONED
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.analysis import distances, stability
from fedsweep.sweep.analysis.conditions import means_by_condition, overall
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.corruption import corrupted_clients
from fedsweep.sweep.analysis.effects import effects
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.methods import methods
from fedsweep.sweep.analysis.remedies import remedies
from fedsweep.sweep.analysis.sample import apply_where, load_sample
from fedsweep.sweep.analysis.shares import client_shares
from fedsweep.sweep.valuation.conventions import Conventions

# These label what differs between two runs, in the column ``change`` and in the report.
STRATEGY_CHANGE = "another strategy"
ORDER_CHANGE = "another batch order"


class Measures:
    """The results of a horizontal sweep, as polars tables that are computed when first needed.

    A table whose name ends in ``by_condition`` has rows for the whole sweep, and again for each
    value of each varied setting, which its columns ``axis`` and ``value`` name.
    """

    def __init__(
        self,
        record: Record,
        scan: Scan,
        conventions: Conventions,
        paying: Conventions | None = None,
    ) -> None:
        """Load the finished runs, and refuse a sweep that has none.

        Results about money follow the conventions in ``paying``, if given, and others follow
        ``conventions``.

        ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with
        the status of each. The conventions are the choices that turn coalitions' scores into
        shares, such as the metric, the rounds' weights and the solution concept.
        """
        self.record = record
        self.scan = scan
        self.conventions = conventions
        self.sample = load_sample(record, scan, conventions)
        if not self.sample.stored:
            why = "; ".join(f"{count:,} {reason}" for reason, count in self.sample.left_out.items())
            raise InputError(f"{record.folder} has no finished run to report on: {why}")
        self.contributions = Contributions(self.sample, conventions, paying)
        self.runs = self.contributions.runs

    @classmethod
    def of(cls, folder: str | Path, **options: Any) -> "Measures":
        """Return the results of the sweep in ``folder``, under the options of a report.

        ``options`` may select runs with ``where``, and say how scores become shares, as with
        ``utility`` for the metric and ``concept`` for the solution concept.
        """
        record = Record.open(folder)
        if record.kind != "horizontal":
            raise InputError(f"{folder} holds a {record.kind} study")
        return cls.from_record(record, record.scan(), options)

    @classmethod
    def from_record(cls, record: Record, scan: Scan, options: Mapping[str, Any]) -> "Measures":
        """Return the results of a sweep that is already open, under the options of a report.

        ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with
        the status of each. ``options`` may select runs with ``where``, and say how scores become
        shares.
        """
        scan, options = apply_where(scan, options)
        conventions = Conventions.of(record, options)
        return cls(record, scan, conventions, paying=Conventions.of_payout(record, options))

    @property
    def has_several_federations(self) -> bool:
        """Whether the sweep has more than one set of clients and settings."""
        return self.federations > 1

    @property
    def federations(self) -> int:
        """The number of distinct federations in the sweep, each with its clients and settings.

        Runs that differ only in strategy, in being repeats, or in how clients are valued count as
        one.
        """
        return self.runs.filter(valuation=self.sample.valuation)["client_set"].n_unique()

    @cached_property
    def first_set(self) -> pl.DataFrame:
        """The runs that a payout for the sweep's first set of clients would pool."""
        # A payout pays real clients by retraining, where they were retrained.
        retrained = self.runs.filter(~PARTITIONED, valuation="retrain")
        candidates = retrained if len(retrained) else self.runs
        return self.runs.filter(client_set=candidates["client_set"][0])

    @cached_property
    def first_shares(self) -> pl.DataFrame:
        """Each client's share and its ranges, for the sweep's first set of clients.

        There is a row for each client. The ranges are the 95% interval over repeated runs, and the
        least and the most that one strategy would pay.
        """
        return client_shares(self.contributions, self.first_set)

    @cached_property
    def shares(self) -> pl.DataFrame:
        """Each client's share and its ranges, for every set of clients in the sweep.

        There is a row for each client of each set. The ranges are the 95% interval over repeated
        runs, and the least and the most that one strategy would pay.
        """
        return client_shares(self.contributions)

    @cached_property
    def methods_by_condition(self) -> pl.DataFrame:
        """The error, stability and cost of each valuation method, overall and by setting."""
        return methods(self.contributions)

    @property
    def methods(self) -> pl.DataFrame:
        """The error, stability and cost of each valuation method, over the whole sweep."""
        return overall(self.methods_by_condition)

    @cached_property
    def noise_sources(self) -> str:
        """A phrase for what differs between repeated runs, such as "another batch order"."""
        if self.sample.recorded:
            return "the federation run again"
        named_seeds_vary = self.runs.filter(~CLIENTS_DEPEND_ON_SEED)["seed"].n_unique() > 1
        if named_seeds_vary and self.runs.filter(CLIENTS_DEPEND_ON_SEED).is_empty():
            return "another seed"
        config = self.record.manifest.get("config", {})
        defaults = {"vary_model": len(self.runs.filter(~PARTITIONED)) > 0}
        settings = defaults | config | config.get("grid", {})
        sources = [ORDER_CHANGE]
        if settings["vary_model"]:
            sources.append("initial model")
        if "participation" in settings:
            sources.append("draw of any clients that sit out")
        phrase = " and ".join(sources)
        if named_seeds_vary:
            phrase += ", or for named clients another seed"
        return phrase

    @property
    def noise_label(self) -> str:
        """The label for two runs that differ only by chance: "another batch order" or "luck".

        It marks such pairs in the column ``change`` of the tables that compare payouts.
        """
        return ORDER_CHANGE if self.noise_sources == ORDER_CHANGE else "luck"

    @cached_property
    def distances(self) -> pl.DataFrame:
        """Each strategy's mean distances to the size shares in each setting (Tables II and III).

        A size share is a client's fraction of all the training examples. The tables are those of
        arXiv 2405.08044.
        """
        return distances.distances(self.contributions)

    @cached_property
    def equal_payout(self) -> pl.DataFrame:
        """An equal payout's mean distances to the size shares, per dataset, variant and α.

        A size share is a client's fraction of all the training examples. A variant is an unusual
        setting, such as label skew or a corrupted client. α is the Dirichlet concentration by which
        the data is partitioned.
        """
        return distances.equal_payout(self.contributions)

    @cached_property
    def halting(self) -> pl.DataFrame:
        """Each strategy's mean optimal halting round, and its distances in and out of sample.

        A run's optimal halting round is the round at which to stop counting values so that the
        clients' shares lie nearest their fractions of the training examples. The distances are the
        squared ones that remain, with the round fitted to all seeds and to the other seeds only.
        """
        return distances.held_out_distances(self.contributions)

    @cached_property
    def optimal_rounds(self) -> pl.DataFrame:
        """Each run's optimal halting round, beside the halting round of its strategy.

        A run's optimal halting round is the round at which to stop counting values so that the
        clients' shares lie nearest their fractions of the training examples. A strategy's comes
        from the mean over its runs.
        """
        return distances.optimal_rounds(self.contributions)

    @cached_property
    def discrepancies(self) -> pl.DataFrame:
        """Each client's share under one strategy less its share under another, for all pairs."""
        return stability.discrepancies(self.contributions)

    @cached_property
    def moves(self) -> pl.DataFrame:
        """How far payouts move between each two runs that differ only in strategy, or by noise.

        The column ``change`` says which of the two it is.
        """
        runs = self.contributions.distinct_runs
        repeats = stability.repeat_pairs(runs).with_columns(strategy_b=pl.lit(None, pl.String))
        parts = {
            self.noise_label: repeats,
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
        """How far another strategy and noise move payouts on average, overall and by setting.

        The budget moved is the fraction of the money that must change hands to turn one payout into
        another. Noise is the variation between repeated runs with the same clients and strategy.
        """
        return means_by_condition(self.sample, self.moves, ["change"], *stability.MOVES)

    @property
    def moves_overall(self) -> pl.DataFrame:
        """How far another strategy and noise move payouts on average, over the whole sweep.

        The budget moved is the fraction of the money that must change hands to turn one payout into
        another. Noise is the variation between repeated runs with the same clients and strategy.
        """
        return overall(self.moves_by_condition)

    @cached_property
    def moves_by_setting(self) -> pl.DataFrame:
        """How far another strategy and noise move payouts, in each combination of settings.

        The budget moved is the fraction of the money that must change hands to turn one payout into
        another. Noise is the variation between repeated runs with the same clients and strategy.
        """
        axes = self.sample.axes
        table = means(self.moves, ["panel", *axes.cell, *axes.variant, "change"], *stability.MOVES)
        panels = pl.col("panel").cast(pl.Enum(self.runs["panel"].unique(maintain_order=True)))
        return table.sort(panels, "alpha", "local_epochs", "change")

    @cached_property
    def moves_by_strategy(self) -> pl.DataFrame:
        """How far payouts move between pairs of runs, in a form to group by ``strategy``.

        Each row is two runs that differ only in strategy, or only by chance. A pair with two
        strategies is listed once under each of them.
        """
        other_side = self.moves.drop_nulls("strategy_b").with_columns(strategy="strategy_b")
        return pl.concat([self.moves, other_side])

    @cached_property
    def effects_by_condition(self) -> pl.DataFrame:
        """A test of whether each pair of strategies pays differently, overall and by setting."""
        return effects(self.contributions)

    @property
    def effects(self) -> pl.DataFrame:
        """A test of whether each pair of strategies pays differently, over the whole sweep."""
        return overall(self.effects_by_condition)

    @cached_property
    def sensitivity_by_condition(self) -> pl.DataFrame:
        """The budget that moves when one convention changes, overall and by setting.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept. The budget moved is the fraction of
        the money that must change hands to turn one payout into another.
        """
        return stability.sensitivity(self.contributions)

    @property
    def sensitivity(self) -> pl.DataFrame:
        """The budget that moves when one convention changes, over the whole sweep.

        The conventions are the choices that turn coalitions' scores into shares, such as the
        metric, the rounds' weights and the solution concept. The budget moved is the fraction of
        the money that must change hands to turn one payout into another.
        """
        return overall(self.sensitivity_by_condition)

    @cached_property
    def sampling(self) -> pl.DataFrame:
        """The budget moved by sampling coalitions and by noise, per dataset and strategy.

        The budget moved is the fraction of the money that must change hands to turn one payout into
        another. Here the two payouts come from two samples of coalitions, or from two repeats of a
        run.
        """
        by = ["panel", "strategy"]
        sampled = stability.sampling_noise(self.contributions).rename({"budget_moved": "sampling"})
        floor = means(self.moves.filter(change=self.noise_label), by, "budget_moved")
        return means(sampled, by, "sampling").join(
            floor.drop("count", "seeds"), on=by, how="left", maintain_order="left"
        )

    @cached_property
    def planted(self) -> pl.DataFrame:
        """The share of the client that a scenario corrupted, and how often it is singled out.

        A scenario corrupts one client on purpose, as by adding label noise or making it a copy of
        another. A payout singles it out by paying it the least for its size or, for a copy, most
        like its original.
        """
        return corrupted_clients(self.contributions)

    @cached_property
    def remedies_by_condition(self) -> pl.DataFrame:
        """The stability and cost of each way to steady payouts, overall and by setting."""
        return remedies(self.contributions)

    @property
    def remedies(self) -> pl.DataFrame:
        """The stability and cost of each way to steady payouts, over the whole sweep."""
        return overall(self.remedies_by_condition)
