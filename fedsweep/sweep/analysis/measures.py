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
from fedsweep.sweep.analysis.corruption import corrupted_clients, detection_by_scenario
from fedsweep.sweep.analysis.effects import effects
from fedsweep.sweep.analysis.estimators import estimator_runs
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.method_list import ValuationMethod, list_methods
from fedsweep.sweep.analysis.methods import compare_methods
from fedsweep.sweep.analysis.remedies import remedies
from fedsweep.sweep.analysis.removal import removal_curves
from fedsweep.sweep.analysis.sample import apply_where, as_paid, load_sample
from fedsweep.sweep.analysis.shares import client_shares
from fedsweep.sweep.valuation.report_settings import ReportSettings

# These label what differs between two runs, in the column ``change`` and in the report.
STRATEGY_CHANGE = "another strategy"
ORDER_CHANGE = "another batch order"


class Measures:
    """The results of a horizontal sweep, as polars tables that are computed when first needed.

    A table whose name ends in ``by_condition`` has rows for the whole sweep, and again for each
    value of each varied setting, which its columns ``axis`` and ``value`` name.
    """

    def __init__(self, record: Record, scan: Scan, settings: ReportSettings) -> None:
        """Load the finished runs, and refuse a sweep that has none.

        ``record`` is the sweep's folder of stored results, and ``scan`` lists its planned runs with
        the status of each. ``settings`` say how coalitions' scores become shares.
        """
        self.record = record
        self.scan = scan
        self.settings = settings
        self.conventions = conventions = settings.conventions
        self.sample = load_sample(record, scan, conventions)
        if not self.sample.stored:
            why = "; ".join(f"{count:,} {reason}" for reason, count in self.sample.left_out.items())
            raise InputError(f"{record.folder} has no finished run to report on: {why}")
        self.contributions = Contributions(self.sample, conventions, settings.paying)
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
        scan, options = apply_where(as_paid(scan, options), options)
        return cls(record, scan, ReportSettings.of(record, options))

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
        """The rows of ``runs`` that have the same clients as the plan's first run.

        The report opens with these clients' shares. A payout prefers runs that retrain a model for
        each coalition of real clients. So if there are any, the first of those is taken in place of
        the first run.
        """
        # A payout pays real clients by retraining, where they were retrained.
        retrained = self.runs.filter(~PARTITIONED, valuation="retrain")
        candidates = retrained if len(retrained) else self.runs
        return self.runs.filter(client_set=candidates["client_set"][0])

    @cached_property
    def first_shares(self) -> pl.DataFrame:
        """A table with a row for each client of the sweep's first federation.

        A row has a client's ``name``, its ``size`` in examples and its ``share`` of the budget.
        ``share_low`` and ``share_high`` are the 95% interval over repeated runs, and
        ``strategy_low`` and ``strategy_high`` are the least and the most that one strategy would
        pay. ``size_share`` is its fraction of the examples, and ``retrained_share`` its share by
        retraining each coalition, if that was run.
        """
        return client_shares(self.contributions, self.first_set)

    @cached_property
    def shares(self) -> pl.DataFrame:
        """A table with a row for each client of every federation in the sweep.

        A row has a client's ``name``, its ``size`` in examples and its ``share`` of the budget.
        ``share_low`` and ``share_high`` are the 95% interval over repeated runs, and
        ``strategy_low`` and ``strategy_high`` are the least and the most that one strategy would
        pay. ``size_share`` is its fraction of the examples, and ``retrained_share`` its share by
        retraining each coalition, if that was run.
        """
        return client_shares(self.contributions)

    @cached_property
    def method_list(self) -> list[ValuationMethod]:
        """Every way of valuing clients that the sweep allows, with its shares and its cost."""
        return list_methods(self.contributions, self.settings)

    @cached_property
    def main_methods(self) -> list[ValuationMethod]:
        """The methods in the order of ``methods``, without estimators whose exact values are in."""
        by_name = {method.name: method for method in self.method_list}
        ranked = (by_name[name] for name in self.methods["method"])
        return [method for method in ranked if not method.has_exact_version]

    @cached_property
    def methods_by_condition(self) -> pl.DataFrame:
        """The table ``methods``, for the whole sweep and for each value of each varied setting."""
        return compare_methods(self.contributions, self.method_list)

    @property
    def methods(self) -> pl.DataFrame:
        """A table with each valuation method's error, stability, detection and cost.

        A row is one ``method``, such as "shapley", "size" or "equal", and the nearest to the ground
        truth is first. docs/reference/exports.md defines the columns.
        """
        return overall(self.methods_by_condition)

    @cached_property
    def detection(self) -> pl.DataFrame:
        """A table of how well each method finds the corrupted clients in each scenario."""
        return detection_by_scenario(self.sample, self.main_methods)

    @cached_property
    def removal(self) -> pl.DataFrame:
        """A table of the retrained model's score as each method's best or worst clients leave."""
        return removal_curves(self.contributions, self.method_list)

    @cached_property
    def estimators(self) -> pl.DataFrame:
        """A table of each estimator's error and evaluations, at each budget and in each run."""
        return estimator_runs(self.contributions, self.method_list)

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
        """The report's words for the difference between two runs that differ only by chance.

        They are "another batch order" if the order of batches is the only source of chance, and
        otherwise "a repeated run". They mark such pairs in the column ``change`` of the tables that
        compare payouts.
        """
        return ORDER_CHANGE if self.noise_sources == ORDER_CHANGE else "a repeated run"

    @cached_property
    def distances(self) -> pl.DataFrame:
        """A table of how far the clients' shares lie from their fractions of the examples.

        There is a row for each strategy in each combination of settings. It has the mean
        ``squared_euclidean`` and ``chebyshev`` distances and the final score, with 95% intervals.
        These are Tables II and III of arXiv 2405.08044.
        """
        return distances.distances(self.contributions)

    @cached_property
    def equal_payout(self) -> pl.DataFrame:
        """A table of how far equal shares lie from the clients' fractions of the examples.

        There is a row for each ``panel`` (a dataset with any unusual settings) and ``alpha`` (the
        Dirichlet concentration of the partition). ``squared_euclidean`` and ``chebyshev`` are the
        mean distances over the seeds, each with a 95% interval (``_low``, ``_high``) and a standard
        deviation (``_sd``). ``expected`` is the theoretical mean of the squared distance, (n − 1) /
        (n²α + n) for n clients, or null where that formula does not apply.
        """
        return distances.equal_payout(self.contributions)

    @cached_property
    def halting(self) -> pl.DataFrame:
        """A table of each strategy's best round at which to stop counting clients' values.

        A run's best round is the one at which to stop counting values so that the clients' shares
        lie nearest their fractions of the examples. ``optimal_fraction`` is its mean, as a fraction
        of the run's rounds. ``in_sample`` is the mean squared distance between those two kinds of
        share when the round is fitted to all runs, and ``held_out`` when it is fitted to the other
        seeds only.
        """
        return distances.held_out_distances(self.contributions)

    @cached_property
    def optimal_rounds(self) -> pl.DataFrame:
        """A table of each run's best round at which to stop counting clients' values.

        A row has a ``run_id``, the run's settings and its number of ``rounds``. ``optimal_round``
        is the round at which to stop so that the clients' shares lie nearest their fractions of the
        examples, and ``optimal_fraction`` is that round divided by ``rounds``. ``halting_round`` is
        the round that the report uses for the run's strategy, by default from the mean over its
        runs.
        """
        return distances.optimal_rounds(self.contributions)

    @cached_property
    def discrepancies(self) -> pl.DataFrame:
        """A table of how each client's share differs between each two strategies.

        A row is one client in two runs that differ only in ``strategy`` and ``strategy_b``. It has
        the runs' settings, the client's ``name``, its ``share`` and ``share_b`` of the budget, and
        ``discrepancy``, the first less the second. ``twin`` marks the pairs in which either
        strategy is equivalent to an earlier one.
        """
        return stability.discrepancies(self.contributions)

    @cached_property
    def moves(self) -> pl.DataFrame:
        """A table with a row for each two runs that differ only in strategy, or by chance.

        ``change`` is "another strategy" for the former, and ``noise_label`` for the latter.
        ``budget_moved`` is the fraction of the money that changes hands between their payouts, and
        ``pairs_swapped`` the fraction of pairs of clients that swap places. ``ranking_changed`` and
        ``top_changed`` say whether the clients' order, or the best-paid one, changes.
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
        """A table of how much payouts differ between two runs, at each varied setting.

        The means are of ``budget_moved`` (the fraction of the money that changes hands between two
        runs), ``ranking_changed`` and ``top_changed`` (whether the order of the clients, or the
        best-paid one, changes) and ``pairs_swapped`` (the fraction of pairs of clients that swap
        places). The column ``change`` is "another strategy", or else labels repeats of a run that
        differ only by chance.

        The rows are given for the whole sweep, and again for each value of each varied setting,
        which the columns ``axis`` and ``value`` name.
        """
        return means_by_condition(self.sample, self.moves, ["change"], *stability.MOVES)

    @property
    def moves_overall(self) -> pl.DataFrame:
        """A table of how much payouts differ between two runs, over the whole sweep.

        The means are of ``budget_moved`` (the fraction of the money that changes hands between two
        runs), ``ranking_changed`` and ``top_changed`` (whether the order of the clients, or the
        best-paid one, changes) and ``pairs_swapped`` (the fraction of pairs of clients that swap
        places). The column ``change`` is "another strategy", or else labels repeats of a run that
        differ only by chance.
        """
        return overall(self.moves_by_condition)

    @cached_property
    def moves_by_setting(self) -> pl.DataFrame:
        """A table of how much two runs' payouts differ, in each combination of settings.

        The means are of ``budget_moved`` (the fraction of the money that changes hands between two
        runs), ``ranking_changed`` and ``top_changed`` (whether the order of the clients, or the
        best-paid one, changes) and ``pairs_swapped`` (the fraction of pairs of clients that swap
        places). The column ``change`` is "another strategy", or else labels repeats of a run that
        differ only by chance.
        """
        axes = self.sample.axes
        table = means(self.moves, ["panel", *axes.cell, *axes.variant, "change"], *stability.MOVES)
        panels = pl.col("panel").cast(pl.Enum(self.runs["panel"].unique(maintain_order=True)))
        return table.sort(panels, "alpha", "local_epochs", "change")

    @cached_property
    def moves_by_strategy(self) -> pl.DataFrame:
        """A table of pairs of runs and how their payouts differ, to group by ``strategy``.

        Each row is two runs that differ only in strategy, or only by chance, as ``change`` says.
        ``budget_moved`` is the fraction of the money that changes hands between them. A pair with
        two strategies is listed once under each of them.
        """
        other_side = self.moves.drop_nulls("strategy_b").with_columns(strategy="strategy_b")
        return pl.concat([self.moves, other_side])

    @cached_property
    def effects_by_condition(self) -> pl.DataFrame:
        """A table of tests of whether two strategies pay differently, at each setting.

        Each row names ``strategy`` and ``strategy_b``, with a corrected p-value ``p`` and a
        ``verdict``: "differ", "not shown", "identical", "too few runs" or "not tested".
        ``same_round`` is the mean fraction of the budget that changes hands between the two.
        ``own_round`` is the same, with each strategy counted only up to the last round fitted to
        it.

        The rows are given for the whole sweep, and again for each value of each varied setting,
        which the columns ``axis`` and ``value`` name.
        """
        return effects(self.contributions)

    @property
    def effects(self) -> pl.DataFrame:
        """A table of tests of whether two strategies pay differently, over the whole sweep.

        Each row names ``strategy`` and ``strategy_b``, with a corrected p-value ``p`` and a
        ``verdict``: "differ", "not shown", "identical", "too few runs" or "not tested".
        ``same_round`` is the mean fraction of the budget that changes hands between the two.
        ``own_round`` is the same, with each strategy counted only up to the last round fitted to
        it.
        """
        return overall(self.effects_by_condition)

    @cached_property
    def sensitivity_by_condition(self) -> pl.DataFrame:
        """A table of how much the shares depend on each option, at each varied setting.

        Each row names an ``option`` for turning scores into shares and the ``choice`` that it is
        changed to, such as "weights" and "uniform". ``budget_moved`` is the mean fraction of the
        money that then changes hands.

        The rows are given for the whole sweep, and again for each value of each varied setting,
        which the columns ``axis`` and ``value`` name.
        """
        return stability.sensitivity(self.contributions)

    @property
    def sensitivity(self) -> pl.DataFrame:
        """A table of how much the shares depend on each option, over the whole sweep.

        Each row names an ``option`` for turning scores into shares and the ``choice`` that it is
        changed to, such as "weights" and "uniform". ``budget_moved`` is the mean fraction of the
        money that then changes hands.
        """
        return overall(self.sensitivity_by_condition)

    @cached_property
    def sampling(self) -> pl.DataFrame:
        """A table of the error that comes from scoring only a sample of the coalitions.

        There is a row for each ``panel`` (the dataset's name with any unusual settings) and
        ``strategy``. ``sampling`` is the mean fraction of the budget that another sample of
        coalitions would give to other clients. For comparison, ``budget_moved`` is that fraction
        between two repeats of a run.
        """
        by = ["panel", "strategy"]
        sampled = stability.sampling_noise(self.contributions).rename({"budget_moved": "sampling"})
        floor = means(self.moves.filter(change=self.noise_label), by, "budget_moved")
        return means(sampled, by, "sampling").join(
            floor.drop("count", "seeds"), on=by, how="left", maintain_order="left"
        )

    @cached_property
    def planted(self) -> pl.DataFrame:
        """A table of how payouts treat the corrupted clients, by rule, setting and strategy."""
        return corrupted_clients(self.contributions)

    @cached_property
    def remedies_by_condition(self) -> pl.DataFrame:
        """A table that compares the ways to make payouts steadier, at each varied setting.

        A row is one ``remedy``, such as "plain" (none), "consensus" (averaging over strategies and
        repeats) or "retraining" (a model for each coalition). ``between_replicates`` and
        ``between_strategies`` are the fractions of the budget that change hands in a repeat and
        under another strategy. ``distance`` is the squared distance to the true shares, and
        ``federations`` is how many must be trained for one payout. A column named after the metric
        has the final score.

        The rows are given for the whole sweep, and again for each value of each varied setting,
        which the columns ``axis`` and ``value`` name.
        """
        return remedies(self.contributions)

    @property
    def remedies(self) -> pl.DataFrame:
        """A table that compares the ways to make payouts steadier, over the whole sweep.

        A row is one ``remedy``, such as "plain" (none), "consensus" (averaging over strategies and
        repeats) or "retraining" (a model for each coalition). ``between_replicates`` and
        ``between_strategies`` are the fractions of the budget that change hands in a repeat and
        under another strategy. ``distance`` is the squared distance to the true shares, and
        ``federations`` is how many must be trained for one payout. A column named after the metric
        has the final score.
        """
        return overall(self.remedies_by_condition)
