"""This module lists every way of valuing clients that a sweep allows, with its shares and cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.concepts import CONCEPTS, Concept
from fedsweep.games.direction import DIRECTION
from fedsweep.games.estimators import ESTIMATORS
from fedsweep.results.axes import UNCORRUPTED
from fedsweep.results.federations import StoredRun
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.replay import replayed
from fedsweep.sweep.valuation.report_settings import ReportSettings
from fedsweep.sweep.valuation.values import round_weights, totals, why_unsupported

COSTS = ("federations", "models_scored", "seconds")
"""What valuing one run costs: federations trained, models scored, and time."""
_NAME_SUFFIXES = {"neutral": ", neutral", "retrain": ", retrained"}
"""What each valuation rule adds to the name of a solution concept."""


class Sampling(NamedTuple):
    """How a method estimates Shapley values from a sample of the coalitions."""

    estimator: str
    budget: int | None
    evaluations: np.ndarray
    """For each of the method's runs, the mean number of different coalitions in a round."""
    exact_totals: np.ndarray
    """For each of those runs, the clients' exact totals, or NaN if they are not stored."""


@dataclass(frozen=True)
class ValuationMethod:
    """One way of valuing clients, with the shares that it gives and what it costs.

    ``totals`` and ``shares`` have the shape (all of the sample's runs × most clients), and only the
    rows of ``runs`` count.
    """

    name: str
    runs: pl.DataFrame
    """The runs that the method values."""
    totals: np.ndarray
    """The clients' values over all rounds, which may be negative."""
    shares: np.ndarray
    costs: np.ndarray
    """A row of ``COSTS`` for each of ``runs``, or a single row of zeros."""
    is_truth: bool = False
    """Whether the method is the ground truth, which is not ranked against itself."""
    sampling: Sampling | None = None

    @property
    def is_free(self) -> bool:
        """Whether the method needs no training, as paying by size does."""
        return not self.costs.any()

    @property
    def has_exact_version(self) -> bool:
        """Whether the method only estimates the values of another that is listed too."""
        return self.sampling is not None and not np.isnan(self.sampling.exact_totals).any()


def list_methods(contributions: Contributions, settings: ReportSettings) -> list[ValuationMethod]:
    """Return every way of valuing clients that the sweep allows.

    First come solution concepts such as the Shapley value and their estimators, then contribution
    measures, and then baselines that need no training, such as paying by size.
    """
    methods = []
    runs_by_rule = contributions.distinct_runs.partition_by("valuation", as_dict=True)
    for (rule,), runs in runs_by_rule.items():
        if rule == DIRECTION:
            costs = np.array([_costs(run) for run in _stored(contributions, runs)])
            methods.append(_paid_method(contributions, DIRECTION, runs, costs))
            continue
        exact_runs = runs.filter(pl.col("estimator").is_null())
        if len(exact_runs):
            methods += _solution_concepts(contributions, settings, rule, exact_runs)
        methods += _sampled_runs(contributions, rule, runs)
    methods += _replayed_estimators(contributions, settings, methods)
    methods += _rules_stored_beside(contributions)
    valued_by_round = [runs for (rule,), runs in runs_by_rule.items() if rule != "retrain"]
    if valued_by_round:
        methods += _custom_measures(contributions, valued_by_round[0])
    methods += _baselines(contributions, next(iter(runs_by_rule.values())))
    _refuse_unused_concepts(contributions, settings, methods)
    return methods


def _stored(contributions: Contributions, runs: pl.DataFrame) -> list[StoredRun]:
    """Return the stored results of these runs, in their order."""
    return [contributions.sample.stored[index] for index in runs["index"]]


def _paid_method(
    contributions: Contributions, name: str, runs: pl.DataFrame, costs: np.ndarray
) -> ValuationMethod:
    """Return the method that values these runs as a payout does."""
    return ValuationMethod(name, runs, contributions.paid_totals, contributions.paid, costs)


def _solution_concepts(
    contributions: Contributions, settings: ReportSettings, rule: str, runs: pl.DataFrame
) -> Iterator[ValuationMethod]:
    """Yield a method for each solution concept that can solve one valuation rule's exact games.

    Besides those that were asked for, retrained runs get the Shapley value, and others get every
    linear concept.
    """
    paying = contributions.paying
    stored = _stored(contributions, runs)
    linear = ["shapley"] if rule == "retrain" else [n for n in CONCEPTS if CONCEPTS[n].linear]
    candidates = [*map(paying.with_concept, linear), *settings.concepts, paying]
    for concept, conventions in {each.concept: each for each in candidates}.items():
        if any(why_unsupported(run.games, conventions) for run in stored):
            continue
        values = contributions.paid_totals
        if concept != paying.concept:
            values = contributions.totals_at("paid_round", conventions, runs)
        yield ValuationMethod(
            name=concept + _NAME_SUFFIXES.get(rule, ""),
            runs=runs,
            totals=values,
            shares=contributions.shares_from_totals(values, "clip"),
            costs=np.array(
                [_costs(run, _models_needed(run, conventions.solver)) for run in stored]
            ),
            is_truth=rule == "retrain" and concept == "shapley",
        )


def _refuse_unused_concepts(
    contributions: Contributions, settings: ReportSettings, methods: list[ValuationMethod]
) -> None:
    """Raise an error if one of several concepts that were asked for can solve no rule's games."""
    names = {method.name.partition(", ")[0] for method in methods}
    for conventions in settings.concepts[1:]:
        if conventions.concept not in names:
            reasons = (why_unsupported(r.games, conventions) for r in contributions.sample.stored)
            reason = next(filter(None, reasons), "the direction rule has no games for it to solve")
            raise InputError(f"cannot compare the concept {conventions.concept}: {reason}")


def _sampled_runs(
    contributions: Contributions, rule: str, runs: pl.DataFrame
) -> Iterator[ValuationMethod]:
    """Yield a method for each estimator and budget by which one valuation rule's runs were valued.

    The name has the estimator and the budget, unless all of the rule's runs share them.
    """
    # An exact run that differs in nothing else was trained alike, so it has the exact values.
    same = [a for a in contributions.sample.axes.selectors if not a.startswith("valuation.")]
    exact_runs = runs.filter(pl.col("estimator").is_null()).unique(same, keep="first")
    with_exact = runs.drop_nulls("estimator").join(
        exact_runs.select(*same, exact="index"),
        on=same,
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    groups = with_exact.sort("estimator", "budget", maintain_order=True).partition_by(
        "estimator", "budget", as_dict=True
    )
    for (estimator, budget), group in groups.items():
        name = "shapley" + _NAME_SUFFIXES.get(rule, "")
        if len(group) < len(runs):
            name += f", {estimator} {budget}"
        stored = _stored(contributions, group)
        exact_totals = contributions.paid_totals[group["exact"].fill_null(0).to_numpy()]
        exact_totals[group["exact"].is_null().to_numpy()] = np.nan
        costs = np.array([_costs(run) for run in stored])
        yield replace(
            _paid_method(contributions, name, group.drop("exact"), costs),
            is_truth=rule == "retrain" and exact_runs.is_empty(),
            sampling=Sampling(estimator, budget, mean_evaluations(stored), exact_totals),
        )


def _replayed_estimators(
    contributions: Contributions, settings: ReportSettings, listed: list[ValuationMethod]
) -> list[ValuationMethod]:
    """Return a method for each estimator at each budget, tried on the main rule's exact games.

    One that is ``listed`` already, since the sweep really ran it, is not tried again.
    """
    rule = contributions.sample.valuation
    name = "shapley" + _NAME_SUFFIXES.get(rule, "")
    by_name = {method.name: method for method in listed}
    exact = by_name.get(name)
    if exact is None or exact.sampling:
        return []
    shapley = contributions.paying.with_concept("shapley")
    methods = []
    for estimator, budget in product(ESTIMATORS, settings.estimator_budgets):
        title = f"{name}, {estimator} {budget}"
        if title in by_name:
            continue
        values = np.zeros_like(exact.totals)
        samples = {}
        costs = []
        for index, last in exact.runs["index", "paid_round"].rows():
            run = contributions.sample.stored[index]
            sampled = replayed(run, estimator, budget, shapley.utility)
            if sampled:
                samples[index] = sampled
                values[index, : run.clients] = totals(sampled.games, shapley, last)
                costs.append(_costs(run, sampled.models_scored))
        if samples:
            evaluations = mean_evaluations(list(samples.values()))
            method = ValuationMethod(
                name=title,
                runs=exact.runs.filter(pl.col("index").is_in(list(samples))),
                totals=values,
                shares=contributions.shares_from_totals(values, "clip"),
                costs=np.array(costs),
                sampling=Sampling(estimator, budget, evaluations, exact.totals[list(samples)]),
            )
            methods.append(method)
    return methods


def mean_evaluations(stored: Sequence[StoredRun]) -> np.ndarray:
    """Return each run's mean number of different coalitions in a round, with the empty one."""
    return np.array([run.models_scored / run.rounds + 1 for run in stored])


def _rules_stored_beside(contributions: Contributions) -> Iterator[ValuationMethod]:
    """Yield a method for each rule that recordings stored beside the one that they are read by.

    Its seconds are those of scoring both rules, which a recording does not time separately.
    """
    if not contributions.sample.recorded:
        return
    recordings = contributions.distinct_runs.drop_nulls("other_valuation")
    shares = contributions.by_other_rule
    for (rule,), runs in recordings.partition_by("other_valuation", as_dict=True).items():
        stored = _stored(contributions, runs)
        costs = [_costs(replace(run, games=list(run.other_games))) for run in stored]
        name = rule if rule == DIRECTION else "shapley" + _NAME_SUFFIXES.get(rule, "")
        yield ValuationMethod(name, runs, shares, shares, np.array(costs))


def _baselines(contributions: Contributions, runs: pl.DataFrame) -> Iterator[ValuationMethod]:
    """Yield the methods that need no training, to be judged on these runs.

    "size" pays by number of examples, and "equal" pays all clients alike. Where available, "rows"
    pays what the command ``fedsweep value`` computes from the clients' tables of data.
    """
    sample = contributions.sample
    no_cost = np.zeros((1, len(COSTS)))
    # A scenario changes the clients' rows after these were valued.
    valued = runs.filter(pl.col("dataset").is_in(list(sample.by_rows)), UNCORRUPTED)
    if len(valued):
        by_rows = [np.array(sample.by_rows.get(name, [])) for name in sample.runs["dataset"]]
        shares = sample.padded(by_rows)
        yield ValuationMethod("rows", valued, shares, shares, no_cost)
    size_is_truth = not contributions.truth_is_retraining
    yield ValuationMethod(
        "size", runs, sample.size_shares, sample.size_shares, no_cost, size_is_truth
    )
    equal = sample.padded([np.full(run.clients, 1 / run.clients) for run in sample.stored])
    yield ValuationMethod("equal", runs, equal, equal, no_cost)


def _custom_measures(contributions: Contributions, runs: pl.DataFrame) -> Iterator[ValuationMethod]:
    """Yield a method for each contribution measure that these runs have stored.

    A measure, such as cosine similarity, scores each client in each round. Its scores are weighted
    over the rounds and clipped at zero, as Shapley values are.
    """
    sample = contributions.sample
    values: dict[str, np.ndarray] = {}
    costs: dict[str, dict[int, list[float]]] = {}
    for index, last in runs.select("index", "paid_round").iter_rows():
        run = sample.stored[index]
        for timer, (name, scores) in enumerate(run.measures.items(), start=2):
            if name not in values:
                values[name] = np.zeros_like(sample.size_shares)
                costs[name] = {}
            weights = round_weights(min(last, run.rounds), contributions.paying.weights)
            values[name][index, : run.clients] = weights @ scores[: len(weights)]
            seconds = np.nan if run.seconds is None else run.seconds[0] + run.seconds[timer]
            costs[name][index] = [1, np.nan, seconds]
    for name, costs_by_run in costs.items():
        shares = contributions.shares_from_totals(values[name], "clip")
        measured = runs.filter(pl.col("index").is_in(list(costs_by_run)))
        yield ValuationMethod(
            name, measured, values[name], shares, np.array(list(costs_by_run.values()))
        )


def _models_needed(run: StoredRun, concept: Concept) -> int:
    """Return how many of the models in a run's exact games a solution concept looks at."""
    if concept.models_needed is None:
        return run.models_scored
    return sum(
        game.rounds * concept.models_needed(int(game.coalitions.any(axis=0).sum()))
        for game in run.games
    )


def _costs(run: StoredRun, models: int | None = None) -> list[float]:
    """Return the federations trained, the models scored and the seconds that valuing a run takes.

    A method that needs only so many ``models`` of the run's games is charged that part of their
    time. The seconds include training.
    """
    scored = run.models_scored
    models = scored if models is None else models
    part = models / max(1, scored)
    training, scoring = (np.nan, np.nan) if run.seconds is None else run.seconds[:2]
    if run.retrained:
        return [models, models, part * (training + scoring)]
    return [1, models, training + part * scoring]
