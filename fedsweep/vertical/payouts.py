"""From a user's table to a statement of claims, awards and money."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from fedsweep.games.division import Division
from fedsweep.tables.log import Dropped
from fedsweep.vertical import cautions
from fedsweep.vertical.claims import LEVEL
from fedsweep.vertical.config import PayoutConfig, payout_config
from fedsweep.vertical.parties import ColumnRead, VerticalData, load_data
from fedsweep.vertical.settlement import Games, Interval, interval, settle
from fedsweep.vertical.trials import Trials, needed_coalitions, run_trials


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
    statement: str | None = None
    """The folder that it was saved in, if it was."""

    def _repr_html_(self) -> str:
        """For a notebook."""
        return str(pkgutil.resolve_name("fedsweep.reports.notebook:vertical")(self.as_json()))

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
    """As ``fedsweep.vertical_payout``, which can also save the statement."""
    return assess(file, dict(settings), progress)[0]


def assess(
    file: str | Path, settings: dict[str, Any], progress: Callable[[int, int], None] | None
) -> tuple[Statement, Games]:
    config = payout_config(file, settings)
    data = load_data(config)
    metric = config.metric or ("r2" if data.labels.amounts else "f1")
    metrics, names = (metric, cautions.yardstick(data)), list(data.parties)

    def division(trials: Trials, metric: str) -> Division:
        return _games(trials, metric).division(config.rule, config.budget)

    trials = run_trials(data, config, config.seed, None, progress, metrics)
    paid, steady = (division(trials, name) for name in metrics)
    warnings = [*data.log.warnings]
    if (kept := data.with_duplicates) is not None:
        again = run_trials(kept, config, config.seed, needed_coalitions(len(names)), None, metrics)
        rows = len(kept.labels.values) - len(data.labels.values)
        warnings += cautions.duplicates_caution(names, rows, paid, division(again, metric))
    warnings += cautions.threshold_caution(names, trials, metric, paid, steady)
    games = _games(trials, metric)
    return _statement(config, data, trials, games, warnings), games


def _games(trials: Trials, metric: str) -> Games:
    return Games(trials.coalitions, trials.scores[metric], metric, trials.test_ratio)


def _statement(
    config: PayoutConfig, data: VerticalData, trials: Trials, games: Games, warnings: list[str]
) -> Statement:
    names, pairs = list(data.parties), cautions.copies(trials.likeness)
    whole, each, notes = settle(games, config.rule, config.budget, config.retrain)
    parties = {
        name: PartyPayout(
            columns=[column.name for column in data.parties[name]],
            copies=[names[j] for pair in pairs if i in pair for j in pair if j != i],
            **each[i],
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
        metric=games.metric,
        rule=config.rule,
        test_size=config.test_size,
        c=config.c,
        seed=config.seed,
        level=LEVEL,
        parties=parties,
        notes=list(dict.fromkeys(data.log.notes + notes)),
        warnings=[*warnings, *cautions.cautions(data, trials, games.gains)],
        classes=labels.classes,
        label_range=interval(np.quantile(labels.values, [0, 1])) if labels.amounts else None,
        groups=None if data.groups is None else int(data.groups.max()) + 1,
        columns=data.columns,
        dropped=data.log.dropped,
        **whole,
    )
