"""This module finds the halting round of each run and strategy, and the clients' shares there.

A halting round is the last round whose values count. A run's optimal one is the round at which its
shares are nearest the clients' fractions of the training examples, which are their size shares.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.direction import DIRECTION, MOST_OVERLAP, is_direction, solve_direction
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.results.axes import DIFFER_ONLY_IN_SIZE, PARTITIONED
from fedsweep.sweep.analysis.sample import Sample
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, totals, totals_by_halting_round

_CANCELLING = 5
"""Totals nearly cancel where their absolute values add up to this many times their sum."""


class Contributions:
    """The clients' total values and shares in every finished run of a sweep.

    Arrays have the shape (runs × most clients), and are padded with zeros. The table ``runs`` is
    the sample's, with these columns added:

    - ``optimal_round``: the halting round that brings the run's shares nearest the size shares.
    - ``optimal_fraction``: that round as a fraction of the run's rounds.
    - ``halting_round``: the strategy's halting round, from the mean of its runs' fractions.
    - ``held_out_round``: likewise, but chosen without the runs of this run's seed.
    - ``paid_round``: the last round that a payout would count.
    - ``overlap``: for a run of the direction rule, the overlap of its clients' effects.
    - ``adds_up``: for such a run, whether that overlap lets the rule pay.
    """

    def __init__(
        self, sample: Sample, conventions: Conventions, paying: Conventions | None = None
    ) -> None:
        """Find each run's and each strategy's halting round, the last round whose values count.

        ``sample`` holds the sweep's finished runs. The conventions are the choices that turn
        coalitions' scores into shares, such as the metric, the rounds' weights and the solution
        concept. ``paying`` holds a payout's conventions, if they differ.
        """
        self.sample = sample
        self.conventions = conventions
        self.paying = replace(paying or conventions, negatives="clip")
        self.runs = self._with_overlap(self._runs_with_halting_rounds())

    def _with_overlap(self, runs: pl.DataFrame) -> pl.DataFrame:
        """Add the columns ``overlap`` and ``adds_up``, which only direction runs have values in."""
        overlaps = [
            solve_direction(run.games).overlap if is_direction(run.games) else None
            for run in self.sample.stored
        ]
        overlap = pl.Series(overlaps, dtype=pl.Float64)
        return runs.with_columns(overlap=overlap, adds_up=overlap <= MOST_OVERLAP)

    def _runs_with_halting_rounds(self) -> pl.DataFrame:
        """Return the table of finished runs, with columns for the last round whose values count.

        ``optimal_round`` is the round at which a run's shares lie nearest the clients' fractions of
        the examples, and ``optimal_fraction`` is that round over the number of rounds.
        ``halting_round`` comes from its mean over the strategy's runs, unless the user fixed one,
        and ``held_out_round`` from its mean over the other seeds. ``paid_round`` is the last round
        that a payout counts.
        """
        can_be_fitted = PARTITIONED & ~pl.col("valuation").is_in(["retrain", DIRECTION])
        optimal_rounds = [
            self._optimal_round(index) if fitted else None
            for index, fitted in self.sample.runs.select("index", can_be_fitted).iter_rows()
        ]
        fraction = pl.col("optimal_fraction")
        group = ["strategy", *self.sample.axes.variant]
        if self.conventions.halting_round:
            halting_round = _fixed_round(self.conventions)
        else:
            mean_round = _nearest_round(fraction.mean().over(group))
            halting_round = pl.when(can_be_fitted).then(mean_round).otherwise("rounds")
        other_seeds_sum = fraction.sum().over(group) - fraction.sum().over(*group, "seed")
        other_seeds_count = fraction.count().over(group) - fraction.count().over(*group, "seed")
        other_seeds_mean = pl.when(other_seeds_count > 0).then(other_seeds_sum / other_seeds_count)
        return (
            self.sample.runs.with_columns(pl.Series("optimal_round", optimal_rounds, pl.Int64))
            .with_columns(optimal_fraction=pl.col("optimal_round") / pl.col("rounds"))
            .with_columns(
                spread_of_optimal_fraction=0.15,  # Optimal rounds heap at the first and the last.
                halting_round=halting_round,
                held_out_round=_nearest_round(other_seeds_mean),
                paid_round=_fixed_round(self.paying),
            )
        )

    @cached_property
    def distinct_runs(self) -> pl.DataFrame:
        """The table of finished runs, without those whose strategy duplicates another.

        Two strategies are duplicates if they train and aggregate alike. Only the one that the
        config lists first is kept, so that averages over strategies count it once.
        """
        return self.runs.filter(pl.col("twin_of").is_null())

    def _optimal_round(self, index: int) -> int:
        """Return the earliest halting round at which a run's shares are nearest its size shares.

        ``index`` is the run's position among the finished runs. A halting round is the last round
        whose values count towards the shares. A size share is a client's fraction of all the
        training examples.
        """
        run = self.sample.stored[index]
        conventions = self.conventions
        if not conventions.solver.by_round:  # One linear programme per round would take days.
            conventions = replace(conventions, concept="shapley")
        values = round_values(run.games, conventions).values
        running_totals = totals_by_halting_round(values, conventions.weights)
        size_shares = self.sample.size_shares[index, : run.clients]
        gaps = to_shares(running_totals, conventions.negatives) - size_shares
        distances = np.square(gaps).sum(axis=1)
        return int(np.argmax(distances <= distances.min() + ROUNDING)) + 1

    def totals_at(
        self, column: str, conventions: Conventions | None = None, runs: pl.DataFrame | None = None
    ) -> np.ndarray:
        """Return the clients' total values (runs × most clients) up to a round of each run.

        Args:
            column: The column that holds each run's last round to count. A null means all rounds.
            conventions: The conventions to solve by, if not the usual ones.
            runs: The runs to solve, if not all. The other runs' rows are zero.
        """
        if runs is None:
            runs = self.runs
        result = np.zeros_like(self.sample.size_shares)
        for index, last in zip(runs["index"], runs[column].fill_null(runs["rounds"]), strict=True):
            run = self.sample.stored[index]
            result[index, : run.clients] = totals(run.games, conventions or self.conventions, last)
        return result

    def shares_from_totals(self, totals: np.ndarray, negatives: str | None = None) -> np.ndarray:
        """Return totals (runs × most clients) as shares that sum to 1 in each run.

        ``negatives`` is "clip" or "raw", and by default follows the conventions.

        A client's total is the weighted sum of its values, such as Shapley values, over the rounds.
        With "clip" a negative total counts as zero, and with "raw" it stays negative.
        """
        shares = np.zeros_like(totals)
        clients = self.runs["clients"].to_numpy()
        for count in np.unique(clients):
            block = (clients == count, slice(count))
            shares[block] = to_shares(
                totals[block], negatives or self.conventions.negatives, self.sample.took_part[block]
            )
        return shares

    @cached_property
    def totals(self) -> np.ndarray:
        """The clients' total values in each run, up to its strategy's halting round.

        The shape is runs × most clients. A client's total is the weighted sum of its values, such
        as Shapley values, over the rounds. The halting round is the last that counts.
        """
        return self.totals_at("halting_round")

    @cached_property
    def shares(self) -> np.ndarray:
        """The clients' shares in each run, at its strategy's halting round as in the paper.

        The shares are fractions of the budget (runs × most clients). A halting round is the last
        round whose values count towards the shares. The paper is arXiv 2405.08044.
        """
        return self.shares_from_totals(self.totals)

    @cached_property
    def paid_totals(self) -> np.ndarray:
        """The clients' total values (runs × most clients), computed as a payout would.

        A client's total is the weighted sum of its values, such as Shapley values, over the rounds.
        A payout may use another metric, other weights or another last round than the report does.
        """
        same_rounds = self.runs["paid_round"].equals(self.runs["halting_round"])
        if same_rounds and self.paying == replace(self.conventions, negatives="clip"):
            return self.totals
        return self.totals_at("paid_round", self.paying)

    @cached_property
    def paid(self) -> np.ndarray:
        """The clients' fractions of the budget in each run (runs × most clients).

        Each row is what the command ``fedsweep payout`` would give for that run alone, so a
        negative value counts as zero. Rows of smaller federations are padded with zeros.
        """
        return self.shares_from_totals(self.paid_totals, "clip")

    @cached_property
    def by_other_rule(self) -> np.ndarray:
        """The shares (runs × most clients) by the rule that a recording stored beside its own.

        A row is NaN if its run has no other rule.
        """
        shares = np.full_like(self.sample.size_shares, np.nan)
        defaults = Conventions(self.sample.metric)
        for row, run, last in zip(shares, self.sample.stored, self.runs["paid_round"], strict=True):
            if run.other_games:
                row[:] = 0
                run_totals = totals(run.other_games, defaults, last)
                row[: run.clients] = to_shares(run_totals, "clip", run.took_part)
        return shares

    @cached_property
    def retrained_runs(self) -> dict[int, tuple[int, ...]]:
        """For each run whose clients were retrained, the runs that did so. Runs go by ``index``.

        They are those with the same clients and strategy or, failing those, with any strategy.
        """
        if not self.truth_is_retraining:
            return {}
        same_clients = [
            column
            for column in self.sample.axes.clients
            if not column.meta.output_name().startswith("valuation")
        ]
        result = {}
        # The second pass overwrites the first wherever the run's own strategy was retrained.
        for keys in (same_clients, [*same_clients, pl.col("strategy")]):
            groups = self.runs.group_by(keys).agg(
                "index", retrained=pl.col("index").filter(pl.col("valuation") == "retrain")
            )
            for indices, retrained in groups.select("index", "retrained").iter_rows():
                if retrained:
                    result.update(dict.fromkeys(indices, tuple(retrained)))
        return result

    @cached_property
    def retrained(self) -> np.ndarray:
        """Each client's Shapley share when a separate model is trained for each coalition.

        The array has a row for each run (runs × most clients), which is NaN if that run's clients
        were never retrained. The coalitions' scores are averaged over its ``retrained_runs``, or
        over the exact ones among them if there are any.
        """
        shares = np.full_like(self.sample.size_shares, np.nan)
        stored = self.sample.stored
        shapley = Conventions(utility=self.paying.utility)
        retrained_totals = self.totals_at("rounds", shapley, self.runs.filter(valuation="retrain"))
        for index, retrained in self.retrained_runs.items():
            used = [other for other in retrained if not stored[other].estimator] or list(retrained)
            clients = stored[index].clients
            shares[index] = 0
            shares[index, :clients] = to_shares(retrained_totals[used, :clients].mean(0), "clip")
        return shares

    @property
    def truth_is_retraining(self) -> bool:
        """Whether some runs trained a separate model for each coalition of clients.

        Their shares are then the ground truth, which is a better one than the clients' fractions of
        the training examples.
        """
        return "retrain" in self.runs["valuation"]

    @cached_property
    def truth(self) -> np.ndarray:
        """The ground-truth shares that each run is judged against (runs × most clients).

        If the sweep retrained a model for each coalition, they are the Shapley shares of those
        models' scores. Otherwise they are the clients' fractions of the examples, but only for
        uncorrupted clients whose data was partitioned at random. Other rows are NaN.
        """
        if self.truth_is_retraining:
            return self.retrained
        size_is_truth = self.runs.select(DIFFER_ONLY_IN_SIZE.fill_null(False)).to_numpy()
        return np.where(size_is_truth, self.sample.size_shares, np.nan)

    @cached_property
    def nearly_cancels(self) -> np.ndarray:
        """A boolean for each run: whether its clients' positive and negative values cancel.

        Shares are values divided by their sum, so they are unstable when that sum is near zero. A
        run is marked if its shares' absolute values add up to more than 5.
        """
        return np.abs(self.shares).sum(axis=1) > _CANCELLING

    def cancellation_warning(self) -> str | None:
        """Return a warning if some run's positive and negative totals nearly cancel, or None.

        A client's total is the weighted sum of its values, such as Shapley values, over the rounds.
        Shares are totals divided by their sum, so a sum near zero makes them meaningless.
        """
        count = int(self.nearly_cancels.sum())
        if not count:
            return None
        return (
            f"In {counted(count, 'run')} the positive and negative totals nearly cancel, so raw "
            f"shares reach {np.abs(self.shares).max():,.0%} and mean little, as does any average "
            "of them. “export contributions” marks those runs; “--negatives clip” avoids it."
        )

    def by_client(self) -> pl.DataFrame:
        """Return a table with a row for each client of each run, beside the run's settings.

        The added columns are ``client``, ``name``, ``total`` (its weighted sum of values over the
        rounds), ``share`` (of the budget), ``size_share`` (of the examples) and ``retrained_share``
        (by retraining each coalition, or null). ``equal_fallback`` marks runs with no positive
        total, and ``nearly_cancels`` those whose totals sum to nearly zero.
        """
        is_client = np.arange(self.shares.shape[1]) < self.runs[["clients"]].to_numpy()
        index, client = np.nonzero(is_client)
        names = [name for run in self.sample.stored for name in run.names]
        return self.runs[index].with_columns(
            client=client,
            name=pl.Series(names, dtype=pl.String),
            share=self.shares[index, client],
            size_share=self.sample.size_shares[index, client],
            total=self.totals[index, client],
            equal_fallback=(self.totals.max(axis=1) <= ROUNDING)[index],
            nearly_cancels=self.nearly_cancels[index],
            retrained_share=pl.Series(self.retrained[index, client], nan_to_null=True),
        )


def _fixed_round(conventions: Conventions) -> pl.Expr:
    """Return a polars expression for the last round of each run whose values count.

    That is ``conventions.halting_round``, or the run's last round if that is earlier or none is
    set.
    """
    return pl.min_horizontal("rounds", pl.lit(conventions.halting_round, pl.Int64))


def _nearest_round(fraction: pl.Expr) -> pl.Expr:
    """Return the round nearest to a fraction of a run's rounds, at least 1. A half rounds up."""
    nearest = (fraction * pl.col("rounds") + 0.5 + 1e-9).floor()
    return nearest.clip(lower_bound=1).cast(pl.Int64)
