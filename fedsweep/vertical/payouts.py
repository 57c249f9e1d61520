"""From a user's table to a statement of claims, awards and money."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from fedsweep.games.division import Division, divide
from fedsweep.games.semivalues import solve
from fedsweep.metrics import METRICS
from fedsweep.tables.log import Dropped
from fedsweep.vertical import cautions
from fedsweep.vertical.claims import LEVEL, Gains
from fedsweep.vertical.config import PayoutConfig, payout_config
from fedsweep.vertical.parties import ColumnRead, VerticalData, load_data
from fedsweep.vertical.trials import Trials, needed_coalitions, run_trials

Interval = tuple[float, float] | None
"""None where there was only one split."""


@dataclass(frozen=True)
class PartyPayout:
    columns: list[str]
    claim: float
    """What the rule was given: ``raw_claim``, or zero if that is negative."""
    raw_claim: float
    claim_interval: Interval
    award: float
    award_interval: Interval
    share: float
    share_interval: Interval
    amount: Decimal | None
    amount_interval: Interval
    shapley: float
    """The Shapley value of the same bankruptcy game."""
    shapley_stderr: float | None
    """Its sampling error, where there are more than 20 claims."""
    retrained_shapley: float | None
    """The Shapley value from training every coalition, if that was asked for."""
    retrained_shapley_interval: Interval
    like_noise: bool | None
    copies: list[str]


@dataclass(frozen=True)
class Statement:
    label: str
    positive: list[str]
    """Empty, like ``negative``, unless two classes are told apart."""
    negative: list[str]
    rows: int
    positive_rows: int
    unmatched: dict[str, int]
    active: list[str]
    metric: str
    rule: str
    repeats: int
    test_size: float
    c: float
    seed: int
    trainings: int
    level: float
    active_score: float
    federated_score: float
    estate: float
    estate_interval: Interval
    surplus: float
    budget: Decimal | None
    retained: Decimal | None
    parties: dict[str, PartyPayout]
    notes: list[str]
    warnings: list[str]
    classes: dict[str, int] = field(default_factory=dict)
    """Each one's rows. Empty for amounts."""
    label_range: Interval = None
    """The least and the greatest amount."""
    groups: int | None = None
    columns: list[ColumnRead] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return asdict(
            self,
            dict_factory=lambda items: {
                key: float(value) if isinstance(value, Decimal) else value for key, value in items
            },
        )


class Settings(TypedDict, total=False):
    """The keys of ``PayoutConfig``, as they may be given."""

    label: str | None
    active: str | Sequence[str] | None
    parties: Mapping[str, Any] | None
    id: str | Sequence[str] | None
    join: str | None
    group: str | None
    budget: str | float | Decimal | None
    metric: str | None
    rule: str | None
    seed: int | None
    repeats: int | None
    test_size: float | None
    c: float | None
    retrain: bool | None
    positive: str | int | Sequence[str | int] | None
    categorical: str | Sequence[str] | None
    keep_columns: str | Sequence[str] | None
    keep_duplicates: bool | None
    format: Any


def vertical_payout(
    file: str | Path,
    *,
    progress: Callable[[int, int], None] | None = None,
    **settings: Unpack[Settings],
) -> Statement:
    """Pay the passive parties of a vertical federation for what their columns add.

    ``file`` is a table, or a YAML config. ``settings`` are the config's keys, and
    override it. ``progress`` is called with the trainings done and their total::

        vertical_payout(
            "customers.csv",
            label="churn",
            active=["age", "plan"],
            parties={"bank": ["balance", "loans"], "telco": ["calls_*"]},
            budget=10_000,
        )
    """
    config = payout_config(file, dict(settings))
    data = load_data(config)
    metric = config.metric or ("r2" if data.labels.amounts else "f1")
    metrics, names = (metric, cautions.yardstick(data)), list(data.parties)
    trials = run_trials(data, config, config.seed, None, progress, metrics)
    paid, steady = (_division(config, trials, name) for name in metrics)
    warnings = [*data.log.warnings]
    if (kept := data.with_duplicates) is not None:
        again = run_trials(kept, config, config.seed, needed_coalitions(len(names)), None, metrics)
        rows = len(kept.labels.values) - len(data.labels.values)
        warnings += cautions.duplicates_caution(names, rows, paid, _division(config, again, metric))
    warnings += cautions.threshold_caution(names, trials, metric, paid, steady)
    return _statement(config, data, trials, metric, paid, warnings)


def _worths(trials: Trials, metric: str) -> np.ndarray:
    return -trials.scores[metric] if METRICS[metric].lower_is_better else trials.scores[metric]


def _gains(config: PayoutConfig, trials: Trials, metric: str) -> Gains:
    parties = range(len(config.parties))
    return Gains.of(trials.coalitions, _worths(trials, metric), parties, trials.test_ratio)


def _division(config: PayoutConfig, trials: Trials, metric: str) -> Division:
    gains = _gains(config, trials, metric)
    return divide(gains.estate, gains.mean_claims, config.rule, config.budget)


def _interval(ends: np.ndarray, digits: int | None = None) -> Interval:
    if np.isnan(ends).any():
        return None
    low, high = ends if digits is None else ends.round(digits)
    return float(low), float(high)


def _around(intervals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Drawn intervals, widened to hold a point that lies at the rule's extreme."""
    return np.column_stack(
        [np.minimum(intervals[:, 0], points), np.maximum(intervals[:, 1], points)]
    )


def _statement(
    config: PayoutConfig,
    data: VerticalData,
    trials: Trials,
    metric: str,
    division: Division,
    warnings: list[str],
) -> Statement:
    names, scores = list(data.parties), trials.scores[metric]
    gains = _gains(config, trials, metric)
    shapley = divide(gains.estate, gains.mean_claims, "random-arrival")
    awards, shares = gains.award_intervals(config.rule)
    awards, shares = _around(awards, division.awards), _around(shares, division.shares)
    claims, noise = gains.interval(gains.claims), cautions.like_noise(gains)
    retrained = solve(_worths(trials, metric), "shapley") if config.retrain else None
    pairs = cautions.copies(trials.likeness)
    parties = {
        name: PartyPayout(
            columns=[column.name for column in data.parties[name]],
            claim=max(0.0, float(division.claims[i])),
            raw_claim=float(division.claims[i]),
            claim_interval=_interval(claims[i]),
            award=float(division.awards[i]),
            award_interval=_interval(awards[i]),
            share=float(division.shares[i]),
            share_interval=_interval(shares[i]),
            amount=division.amounts[i] if division.amounts else None,
            amount_interval=_interval(shares[i] * float(config.budget or np.nan), digits=2),
            shapley=float(shapley.awards[i]),
            shapley_stderr=None if shapley.stderr is None else float(shapley.stderr[i]),
            retrained_shapley=None if retrained is None else float(retrained[:, i].mean()),
            retrained_shapley_interval=(
                None if retrained is None else _interval(gains.interval(retrained[:, i]))
            ),
            like_noise=bool(noise[i]) if config.repeats > 1 else None,
            copies=[names[j] for pair in pairs if i in pair for j in pair if j != i],
        )
        for i, name in enumerate(names)
    }
    labels = data.labels
    return Statement(
        label=labels.name,
        positive=labels.positive,
        negative=labels.negative,
        rows=len(labels.values),
        positive_rows=int(labels.values.sum()) if labels.positive else 0,
        unmatched=data.unmatched,
        active=[column.name for column in data.active],
        metric=metric,
        rule=config.rule,
        repeats=config.repeats,
        test_size=config.test_size,
        c=config.c,
        seed=config.seed,
        trainings=scores.size,
        level=LEVEL,
        active_score=float(scores[:, 0].mean()),
        federated_score=float(scores[:, -1].mean()),
        estate=gains.estate,
        estate_interval=_interval(gains.interval(gains.estates)),
        surplus=division.surplus,
        budget=division.budget,
        retained=division.retained,
        parties=parties,
        notes=list(dict.fromkeys(data.log.notes + division.notes + shapley.notes)),
        warnings=[*warnings, *cautions.cautions(data, trials, gains)],
        classes=labels.classes,
        label_range=_interval(np.quantile(labels.values, [0, 1])) if labels.amounts else None,
        groups=None if data.groups is None else int(data.groups.max()) + 1,
        columns=data.columns,
        dropped=data.log.dropped,
    )
