"""Solves a vertical sweep's bankruptcy problems, and builds the tables that are exported."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.games.bankruptcy import random_arrival
from fedsweep.games.division import Division, divide
from fedsweep.games.semivalues import shapley
from fedsweep.results.record import Record, Scan
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.copies import COPY_CORRELATION
from fedsweep.vertical.study.experiment import axiom_members, party_names
from fedsweep.vertical.study.stored import VerticalRun, stored_runs
from fedsweep.vertical.trials import STUDY_METRICS

TABLES = ("runs", "parties", "axioms", "scores")
_RUN_KEYS = {"run_id": pl.String, "dataset": pl.String, "parties": pl.Int64, "seed": pl.Int64}


@dataclass(frozen=True)
class Solution:
    """The joint gain of some of a run's parties, divided by the Talmud rule and by Shapley's."""

    members: list[int]
    """The indices of the passive parties that take part."""
    names: list[str]
    gains: Gains
    division: Division
    """The awards under the Talmud rule, which gives the nucleolus."""
    shapley: np.ndarray

    @property
    def claims(self) -> np.ndarray:
        """For each passive party, how much its columns alone raise the label holder's test score.

        This is the mean over train/test splits, and a negative one counts as zero.
        """
        return np.maximum(self.division.claims, 0)

    @property
    def budget_moved(self) -> float | None:
        """The fraction of a budget that would move if Shapley values replaced the Talmud rule.

        It is None if the parties together give no gain.
        """
        estate = self.division.estate
        moved = float(np.abs(self.division.awards - self.shapley).sum())
        return moved / 2 / estate if estate > 0 else None


def solve(run: VerticalRun, metric: str, axiom: str = "efficiency") -> Solution:
    """Divide a run's gain in a metric among its parties, by the Talmud rule and the Shapley value.

    ``axiom`` chooses who takes part: the real parties for "efficiency", and with them a party of
    noise for "null player", or a clone of the last party for "symmetry".
    """
    members = axiom_members(run.parties)[axiom]
    gains = run.trials.gains(metric, members)
    return Solution(
        members=members,
        names=[party_names(run.parties)[member] for member in members],
        gains=gains,
        division=divide(gains.estate, gains.mean_claims),
        shapley=random_arrival(gains.estate, gains.mean_claims),
    )


def _choose_metric(scan: Scan, options: dict[str, Any]) -> str:
    """Return the metric by which a sweep's parties are valued: "f1", "accuracy" or "auc".

    It is ``options["utility"]`` if that is given, or else the one in the sweep's config, which
    ``scan``, the list of its runs, records. Any other option or metric raises an ``InputError``.
    """
    given = {key: value for key, value in options.items() if value is not None}
    metric = str(given.pop("utility", scan.runs["metric"][0])).lower()
    if given:
        raise InputError(f"a vertical study has no option {next(iter(given))!r}, only 'utility'")
    if metric not in STUDY_METRICS:
        raise unknown_name_error("utility", metric, STUDY_METRICS)
    return metric


def _float_columns(*names: str) -> dict[str, Any]:
    """Return the part of a polars schema that gives these columns the type Float64."""
    return dict.fromkeys(names, pl.Float64)


class Outcomes:
    """A vertical sweep's ``finished`` runs in plan order, and the tables computed from them."""

    def __init__(self, record: Record, scan: Scan, options: dict[str, Any]) -> None:
        """Read a sweep's finished runs from its folder, ``record``, whose runs ``scan`` lists.

        ``options`` may override the config's metric, under the key ``utility``.
        """
        self.scan = scan
        self.metric = _choose_metric(scan, options)
        stored = {run.run_id: run for part in record.read(scan.runs) for run in stored_runs(part)}
        self.finished = [stored[run_id] for run_id in scan.runs["run_id"] if run_id in stored]

    @cached_property
    def runs(self) -> pl.DataFrame:
        """A table of results with a row for each planned run of a sweep of vertical federations.

        Beside "run_id", "dataset", "parties", "seed", "status" and "metric", it has "active_score"
        (of the label holder alone), "federated_score" (with all passive parties), "estate" (their
        difference), "claims" (the sum of the gains that the parties give alone), "surplus" (the
        part of the estate beyond the claims) and "budget_moved" (the fraction of a budget that
        Shapley values would pay differently from the Talmud rule). These are null for an unfinished
        run.
        """
        schema = {
            "run_id": pl.String,
            **_float_columns("active_score", "federated_score", "estate"),
            **_float_columns("claims", "surplus", "budget_moved"),
        }
        solved = pl.DataFrame([self._run_row(run) for run in self.finished], schema, orient="row")
        planned = self.scan.runs.select(*_RUN_KEYS, "status", metric=pl.lit(self.metric))
        return planned.join(solved, on="run_id", how="left", maintain_order="left")

    @cached_property
    def parties(self) -> pl.DataFrame:
        """A table of payouts with a row for each finished run and each of its passive parties.

        Beside the run's id and settings and the "party", it has "estate" (all parties' joint gain
        in score), "raw_claim" (the party's gain alone, with a 95% interval from "claim_low" to
        "claim_high"), "claim" (that, but at least zero), "award" and "share" (its part of the
        estate by the Talmud rule, in score and as a fraction), "shapley" and "retrained_shapley"
        (its Shapley value from the claims and from training every coalition), the flags
        "like_noise" and "like_copy", and the names of its "columns".
        """
        return self._party_table(["efficiency"]).drop("axiom")

    @cached_property
    def axioms(self) -> pl.DataFrame:
        """A table that tests the payout's fairness, with a row for each run, test and party.

        The column "axiom" names the test: "efficiency" has the real parties, "null player" adds one
        that holds noise, and "symmetry" adds a clone. The other columns are those of the
        ``parties`` table without "retrained_shapley". They include "claim" (the party's gain in
        score by itself), "award" (its part of the joint gain), "share" and "shapley".
        """
        return self._party_table(list(axiom_members(1))).drop("retrained_shapley")

    @cached_property
    def scores(self) -> pl.DataFrame:
        """A table of the test scores of every model that a sweep's finished runs have trained.

        Its columns are "run_id", "split" (the number of the train/test split), "coalition" (a bit
        mask of the passive parties that joined the label holder), "f1", "accuracy" and "auc".
        """
        schema = {"run_id": pl.String, "split": pl.Int64, "coalition": pl.Int64}
        frames = [pl.DataFrame(schema=schema | _float_columns(*STUDY_METRICS))]
        for run in self.finished:
            splits, positions = np.indices(run.trials.scores["f1"].shape).reshape(2, -1)
            columns = {"split": splits, "coalition": np.array(run.trials.coalitions)[positions]}
            columns |= {metric: scores.ravel() for metric, scores in run.trials.scores.items()}
            frames.append(
                pl.DataFrame(columns).select(pl.lit(run.run_id).alias("run_id"), pl.all())
            )
        return pl.concat(frames)

    def _run_row(self, run: VerticalRun) -> tuple[Any, ...]:
        """Return a tuple of seven results of one finished vertical federation, as a table's row.

        They are the run's id, the label holder's score alone, the score with all passive parties,
        the difference (the joint gain), the sum of the gains that the parties give alone, any joint
        gain beyond that sum, and the fraction of a budget that Shapley values would pay differently
        from the Talmud rule.
        """
        solution = solve(run, self.metric)
        active_score = run.trials.scores[self.metric][:, 0].mean()
        estate = solution.division.estate
        return (
            run.run_id,
            active_score,
            active_score + estate,
            estate,
            solution.claims.sum(),
            solution.division.surplus,
            solution.budget_moved,
        )

    def _party_table(self, axioms: list[str]) -> pl.DataFrame:
        """Return a table of payouts, with a row for each finished run, fairness test and party.

        ``axioms`` lists the tests: "efficiency" has the real parties, "null player" adds one that
        holds noise, and "symmetry" adds a clone. The main columns are "run_id", "axiom", "party",
        "estate" (the joint gain in score), "claim" (the party's gain alone), "award" and "share"
        (its part of the estate by the Talmud rule) and "shapley".
        """
        schema = {
            **_RUN_KEYS,
            "axiom": pl.String,
            "party": pl.String,
            **_float_columns("estate", "claim", "raw_claim", "claim_low", "claim_high"),
            **_float_columns("award", "share", "shapley", "retrained_shapley"),
            "like_noise": pl.Boolean,
            "like_copy": pl.Boolean,
            "columns": pl.String,
        }
        rows: list[tuple[Any, ...]] = []
        for run in self.finished:
            for axiom in axioms:
                rows.extend(self._party_rows(run, axiom))
        return pl.DataFrame(rows, schema, orient="row").fill_nan(None)

    def _party_rows(self, run: VerticalRun, axiom: str) -> Iterator[tuple[Any, ...]]:
        """Yield a tuple of payout figures for each passive party of a run, as a table's rows.

        ``axiom`` chooses the parties: "efficiency" is the real ones, "null player" adds one that
        holds noise, and "symmetry" adds a clone.

        A tuple has the run's id, dataset, number of parties and seed; the axiom and party; the
        joint gain in score; the party's own gain (at least zero, raw, and its interval's ends); its
        award and share by the Talmud rule; its Shapley value from those gains and from retraining;
        whether it looks like noise or a copy; and its columns' names.
        """
        solution = solve(run, self.metric, axiom)
        gains = solution.gains
        division = solution.division
        members = solution.members
        intervals = gains.interval(gains.claims)
        like_noise = gains.like_noise
        likeness = np.where(np.eye(len(members)), 0, run.trials.likeness[np.ix_(members, members)])
        is_copy = likeness >= COPY_CORRELATION
        retrained = self._retrained_shapley(run) if axiom == "efficiency" else None
        for i, member in enumerate(members):
            claim_low, claim_high = intervals[i]
            yield (
                run.run_id,
                run.dataset,
                run.parties,
                run.seed,
                axiom,
                solution.names[i],
                division.estate,
                solution.claims[i],
                division.claims[i],
                claim_low,
                claim_high,
                division.awards[i],
                division.shares[i],
                solution.shapley[i],
                np.nan if retrained is None else retrained[i],
                bool(like_noise[i]) if len(gains.estates) > 1 else None,
                bool(is_copy[:, i].any()),
                ", ".join(run.columns[member + 1]),
            )

    def _retrained_shapley(self, run: VerticalRun) -> np.ndarray | None:
        """Return each passive party's Shapley value, from the mean test scores of a run's models.

        The added parties of noise and of cloned columns are left out. The result is None unless a
        model was trained for every coalition.
        """
        coalitions = 2**run.parties
        if sum(mask < coalitions for mask in run.trials.coalitions) != coalitions:
            return None
        return shapley(run.trials.scores[self.metric][:, :coalitions].mean(axis=0))


def export(
    record: Record, scan: Scan, table: str, options: dict[str, Any]
) -> Iterator[pl.DataFrame]:
    """Yield one of a vertical sweep's tables of results, as a single data frame.

    ``table`` is "runs", "parties", "axioms" or "scores". ``record`` is the sweep's folder, and
    ``scan`` lists its runs. ``options`` may override the config's metric, under the key
    ``utility``.
    """
    yield getattr(Outcomes(record, scan, options), table)
