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
        """Each party's mean gain by itself, with a negative one counted as zero."""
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
    """Return the metric to pay on: ``options["utility"]`` if given, or else the sweep's own.

    ``scan`` lists the sweep's runs, with the metric of its config. Any other option, or a metric
    that is not stored, raises an ``InputError``.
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
        """A table with a row for each planned run: its status, scores, estate and total claims.

        The estate is the passive parties' joint gain in score, and a claim is the gain from one
        alone.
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
        """A table with a row for each run and passive party: its claim, award and share.

        A claim is the gain in score from the party alone. Its award is its part of all parties'
        joint gain, and its share is that part as a fraction.
        """
        return self._party_table(["efficiency"]).drop("axiom")

    @cached_property
    def axioms(self) -> pl.DataFrame:
        """A table that tests the payout's fairness, with a row for each run, test and party.

        Each run is solved with its real parties, then with an added party that holds noise, and
        then with a clone of one party. A row has the party's claim, which is its gain in score by
        itself, and its award, which is its part of the joint gain.
        """
        return self._party_table(list(axiom_members(1))).drop("retrained_shapley")

    @cached_property
    def scores(self) -> pl.DataFrame:
        """A table with a row for each run, split and coalition, and a column for each metric."""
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
        """Return a finished run's id and figures, in the order of the columns of ``runs``."""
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
        """Return a row for each finished run, each of these axioms, and each party taking part.

        An axiom names a set of parties: "efficiency" is the real ones, "null player" adds one that
        holds noise, and "symmetry" adds a clone. A row has the party's own gain, its part of the
        joint gain, and its Shapley value.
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
        """Yield a table row for each party of a run, with its own gain, award and Shapley value.

        ``axiom`` chooses the parties: "efficiency" is the real ones, "null player" adds one that
        holds noise, and "symmetry" adds a clone. The rows have the columns of ``_party_table``.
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
        """Return the real parties' Shapley values, or None unless every coalition was trained."""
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
