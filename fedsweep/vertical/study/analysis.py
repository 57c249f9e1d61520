"""A vertical sweep's bankruptcy problems, solved, as the tables that ``export`` prints."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import InputError, unknown
from fedsweep.games.bankruptcy import random_arrival
from fedsweep.games.division import Division, divide
from fedsweep.games.semivalues import shapley
from fedsweep.results.record import Record, Scan
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.copies import COPY_CORRELATION
from fedsweep.vertical.study.experiment import federations, party_names
from fedsweep.vertical.study.stored import VerticalRun, stored_runs
from fedsweep.vertical.trials import STUDY_METRICS

TABLES = ("runs", "parties", "axioms", "scores")
_KEYS = {"run_id": pl.String, "dataset": pl.String, "parties": pl.Int64, "seed": pl.Int64}


@dataclass(frozen=True)
class Solution:
    """The problem among some of a run's parties, under the Talmud rule and the Shapley value."""

    members: list[int]
    names: list[str]
    gains: Gains
    division: Division
    shapley: np.ndarray

    @property
    def claims(self) -> np.ndarray:
        return np.maximum(self.division.claims, 0)

    @property
    def budget_moved(self) -> float | None:
        """The part of a budget that would change hands if the Shapley value were paid."""
        estate = self.division.estate
        moved = float(np.abs(self.division.awards - self.shapley).sum())
        return moved / 2 / estate if estate > 0 else None


def solve(run: VerticalRun, metric: str, federation: str = "efficiency") -> Solution:
    members = federations(run.parties)[federation]
    gains = run.trials.gains(metric, members)
    problem = gains.estate, gains.mean_claims
    names = [party_names(run.parties)[member] for member in members]
    return Solution(members, names, gains, divide(*problem), random_arrival(*problem))


def _metric(scan: Scan, options: dict[str, Any]) -> str:
    given = {key: value for key, value in options.items() if value is not None}
    metric = str(given.pop("utility", scan.runs["metric"][0])).lower()
    if given:
        raise InputError(f"a vertical study has no option {next(iter(given))!r}, only 'utility'")
    if metric not in STUDY_METRICS:
        raise unknown("utility", metric, STUDY_METRICS)
    return metric


def _floats(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, pl.Float64)


def _key(run: VerticalRun) -> tuple[str, str, int, int]:
    return run.run_id, run.dataset, run.parties, run.seed


class Outcomes:
    """The finished runs in plan order. ``options`` may name another metric as ``utility``."""

    def __init__(self, record: Record, scan: Scan, options: dict[str, Any]) -> None:
        self.scan, self.metric = scan, _metric(scan, options)
        found = {run.run_id: run for part in record.read(scan.runs) for run in stored_runs(part)}
        self.finished = [found[run_id] for run_id in scan.runs["run_id"] if run_id in found]

    @cached_property
    def runs(self) -> pl.DataFrame:
        """A row per planned run."""
        rows = []
        for run in self.finished:
            solution = solve(run, self.metric)
            alone, estate = run.trials.scores[self.metric][:, 0].mean(), solution.division.estate
            totals = solution.claims.sum(), solution.division.surplus, solution.budget_moved
            rows.append((run.run_id, alone, alone + estate, estate, *totals))
        figures = "active_score", "federated_score", "estate", "claims", "surplus", "budget_moved"
        solved = pl.DataFrame(rows, {"run_id": pl.String, **_floats(*figures)}, orient="row")
        planned = self.scan.runs.select(*_KEYS, "status", metric=pl.lit(self.metric))
        return planned.join(solved, on="run_id", how="left", maintain_order="left")

    @cached_property
    def parties(self) -> pl.DataFrame:
        """A row per run and passive party."""
        return self._party_rows(["efficiency"]).drop("axiom")

    @cached_property
    def axioms(self) -> pl.DataFrame:
        """As ``parties``, and again with the noise party and with the clone taking part."""
        return self._party_rows(list(federations(1))).drop("retrained_shapley")

    @cached_property
    def scores(self) -> pl.DataFrame:
        """A row per run, split and coalition."""
        schema = {"run_id": pl.String, "split": pl.Int64, "coalition": pl.Int64}
        frames = [pl.DataFrame(schema=schema | _floats(*STUDY_METRICS))]
        for run in self.finished:
            splits, positions = np.indices(run.trials.scores["f1"].shape).reshape(2, -1)
            columns = {"split": splits, "coalition": np.array(run.trials.coalitions)[positions]}
            columns |= {metric: scores.ravel() for metric, scores in run.trials.scores.items()}
            frames.append(
                pl.DataFrame(columns).select(pl.lit(run.run_id).alias("run_id"), pl.all())
            )
        return pl.concat(frames)

    def _party_rows(self, axioms: list[str]) -> pl.DataFrame:
        schema = {
            **_KEYS,
            "axiom": pl.String,
            "party": pl.String,
            **_floats("estate", "claim", "raw_claim", "claim_low", "claim_high"),
            **_floats("award", "share", "shapley", "retrained_shapley"),
            "like_noise": pl.Boolean,
            "like_copy": pl.Boolean,
            "columns": pl.String,
        }
        rows = [
            row for run in self.finished for axiom in axioms for row in self._parties_of(run, axiom)
        ]
        return pl.DataFrame(rows, schema, orient="row").fill_nan(None)

    def _parties_of(self, run: VerticalRun, axiom: str) -> list[tuple[Any, ...]]:
        solution = solve(run, self.metric, axiom)
        gains, division, members = solution.gains, solution.division, solution.members
        intervals, noise = gains.interval(gains.claims), gains.like_noise
        likeness = np.where(np.eye(len(members)), 0, run.trials.likeness[np.ix_(members, members)])
        alike = np.flatnonzero((likeness >= COPY_CORRELATION).any(axis=0)).tolist()
        retrained = np.full(len(members), np.nan)
        size = 2**run.parties
        if axiom == "efficiency" and sum(mask < size for mask in run.trials.coalitions) == size:
            retrained = shapley(run.trials.scores[self.metric][:, :size].mean(axis=0))
        return [
            (
                *(*_key(run), axiom, solution.names[i]),
                *(division.estate, solution.claims[i], division.claims[i], *intervals[i]),
                *(division.awards[i], division.shares[i], solution.shapley[i], retrained[i]),
                bool(noise[i]) if len(gains.estates) > 1 else None,
                i in alike,
                ", ".join(run.columns[member + 1]),
            )
            for i, member in enumerate(members)
        ]


def export(
    record: Record, scan: Scan, table: str, options: dict[str, Any]
) -> Iterator[pl.DataFrame]:
    yield getattr(Outcomes(record, scan, options), table)
