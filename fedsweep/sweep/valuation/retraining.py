"""Valuing clients by retraining: a federation for each coalition, solved on the runs' mean game.

There are two uncertainties. Luck is what differs between replicates, and shrinks with more of them.
The data's range is what other test rows would change, and does not. See docs/partners.md.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.metrics import METRICS, score_text, title
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import AMOUNT, DATA_RANGE, SHARE, StatementColumn, Valuation
from fedsweep.sweep.valuation.runs import MASKS, OVER_STRATEGIES, Run, Runs
from fedsweep.sweep.valuation.values import exact_worths, totals
from fedsweep.sweep.valuation.variation import group_means, half_width, luck_half_width

_SMALL_GAIN = 0.1
"""A gain is small under this fraction of the way from the base rate to a perfect score."""
_SMALL_LEAD, _HARM = 0.05, 0.01
"""Fractions of the gain: the federation's lead over its best member, and a member's harm."""
_WIDE_RANGE, _WORTH_SPLITTING = 0.2, 0.02
"""Fractions of the budget: the width of a share's range, and the gain from entering as two."""
_MEDIAN_ERROR = 0.6745
"""The median of a normal error's size, in standard deviations."""
_WELL_ALONE = 2 / 3
"""A client does well alone if it gains this fraction of what the best client gains alone."""

_COLUMNS = [
    StatementColumn("alone", "Score alone", "score", "a model trained on this client's rows only"),
    StatementColumn("without", "Score without", "score", "a model trained by all the others"),
    *(SHARE, AMOUNT),
    StatementColumn(
        "luck",
        "Luck",
        "±{:.2%}",
        "how far chance in training and in drawing the test rows may have moved the share, with "
        "95% confidence. More replicates shrink it",
    ),
    *(DATA_RANGE, OVER_STRATEGIES),
]
_STEPS = [
    f"tables/utilities.csv holds the final score of each coalition's own federation in each run. "
    f"{MASKS} Coalition 0 knows only the base rate.",
    "tables/values.csv holds each run's solution of that game.",
    "A client's total is the solution of the runs' mean game, which for Shapley values is the mean "
    "of its values. Its share is that total, or zero if it is negative, over the sum of those.",
]
_UNPAID = (
    "A client that statement.json marks like_noise or one_class has a total of zero. That mark "
    "comes from the data, not the games."
)


def solve(evidence: Evidence) -> Valuation:
    runs = Retrained(evidence)
    ends, metric = runs.ends, runs.conventions.utility
    scores = {"base_rate": float(ends.base_rate.mean()), "everyone": float(ends.everyone.mean())}
    base, everyone = (score_text(metric, score) for score in scores.values())
    why = [
        f"Together they train a model whose {title(metric)} on test data is {everyone}; a guess "
        f"from how common each label is gives {base}. The shares divide that gain. We trained a "
        f"model for each group of clients, and a client is paid by {runs.paid_by}.{runs.scope}",
        "So a client is paid for how useful its rows are, and not for how many it has. Where any "
        "one client alone would do nearly as well as all, the shares are nearly equal.",
    ]
    steps = [*_STEPS, *[_UNPAID] * bool(runs.unpaid.any())]
    explanation = runs.explanation("Retraining", "game", why, _COLUMNS, steps)
    gain = f"Test {title(metric)}: {everyone} with every partner, and {base} from the base rate."
    valuation = Valuation(
        runs.shares,
        replace(explanation, summary=[*explanation.summary, gain]),
        intervals=runs.intervals,
        figures={"scores": scores, "gain_interval": runs.gain_interval},
        party_figures={
            "alone": _mean(ends.alone),
            "without": _mean(ends.without),
            "luck": runs.luck,
            "share_as_two": runs.share_as_two,
        },
        warnings=list(runs.warnings()) if runs.pays else [],
    )
    if runs.pays:
        return runs.completed(valuation, runs.shares_of)
    reason = f"together the clients reach a test {title(metric)} of {everyone}, which cannot be "
    reason += f"told from the {base} of a guess from how common each label is"
    return runs.completed(valuation, runs.shares_of).withheld(reason)


class _Ends(NamedTuple):
    """Each run's scores of the smallest and the largest coalitions."""

    base_rate: np.ndarray
    everyone: np.ndarray
    alone: np.ndarray
    """Runs × clients, like ``without``."""
    without: np.ndarray


class Retrained(Runs):
    """The games are averaged first and solved once, since clipping each replicate would be biased.

    A client whose labels look random or are all one is ``unpaid``. The first rules paid it if it
    did well alone.
    """

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self.metric, parties = self.conventions.utility, self.facts["parties"].values()
        self.sign = self.games[0][0].scales[self.metric].sign
        self.draws = [(run["seed"], run["replicate"]) for run in self.paying]
        self.unpaid = self.random_labels = np.array([p.get("like_noise", False) for p in parties])
        if self.random_labels.any() and self.first_rules:
            adds = self.sign * _mean(self.ends.alone - self.ends.base_rate[:, None])
            self.unpaid = self.random_labels & (adds < _WELL_ALONE * np.nanmax(adds))
        self.one_class = np.array([p.get("one_class", False) for p in parties])
        self.unpaid = self.unpaid | self.one_class
        self.earned = self.totals.mean(axis=0)
        if not self.conventions.solver.linear:
            worths = [exact_worths(game, self.conventions)[0] for (game,) in self.games]
            self.earned = self.conventions.solve(np.mean(worths, axis=0))
        self.values = self.earned * ~self.unpaid
        self.gain = float(self.values.clip(min=0).sum())
        self.pays = self.first_rules or min(self.gain, self.gain_interval[0]) > ROUNDING
        self.shares = self.shares_from(self.earned)

    @cached_property
    def gain_interval(self) -> list[float]:
        """The 95% interval of everyone's gain on other rows. Dealt clients' has no width.

        Drawn test sets come to cover all rows, but each is also the others' training set, which
        about doubles the variance of a gain that is only noise.
        """
        gain, half = self.sign * float((self.ends.everyone - self.ends.base_rate).mean()), 0.0
        if self.metric in self.games[0][0].resampled:
            changes = ((g.resampled[self.metric] - g.scores[self.metric])[0] for (g,) in self.games)
            # Every coalition's change measures the test set's noise, so even one run tells of it.
            errors = [
                np.nanmedian(abs(own - own[~g.coalitions.any(axis=1)][0])[g.coalitions.any(axis=1)])
                for own, (g,) in zip(changes, self.games, strict=True)
            ]
            count, seeds = len(set(self.draws)), len({seed for seed, _ in self.draws})
            share = min(1, 2 * self.facts["test_share"] + 1 / seeds)
            half = float(half_width(np.mean(errors) / _MEDIAN_ERROR * np.sqrt(share), count + 2))
        return [gain - half, gain + half]

    def shares_from(self, totals: np.ndarray) -> np.ndarray:
        """Totals (..., clients) as shares, of which the unpaid clients get none."""
        return to_shares(totals * ~self.unpaid, "clip") * self.pays

    def shares_of(self, runs: Sequence[Run]) -> np.ndarray:
        """The shares that some of the runs would give."""
        return self.shares_from(np.mean([run["totals"] for run in runs], axis=0))

    def _luck(self, values: np.ndarray) -> np.ndarray | None:
        return luck_half_width(self.draws, values)

    def _other_rows(self, changes: np.ndarray) -> np.ndarray | None:
        """Half a 95% interval from each run's bootstrap.

        Drawn test sets come to cover all rows, so the variance is scaled by their share.
        """
        if len(each := group_means(self.draws, changes)) < 2:
            return None
        return half_width(each.std(axis=0, ddof=1) * np.sqrt(self.facts["test_share"]), len(each))

    def _share_ends(
        self, changes: np.ndarray, spread: Callable[[np.ndarray], Any]
    ) -> np.ndarray | None:
        """Each share's low and high end, from changes in the totals, to first order.

        A client whose total is safely negative gets nothing whatever happens.
        """
        if not self.pays or (own := spread(changes)) is None:
            return None
        if self.gain <= ROUNDING:
            return np.tile([0.0, 1.0], (len(self.names), 1))
        changes = changes * (self.values + own > 0) * ~self.unpaid
        moved = (changes - self.shares * changes.sum(axis=1, keepdims=True)) / self.gain
        width, centre = spread(moved), self.values / self.gain
        return np.stack([centre - width, centre + width], axis=1).clip(0, 1)

    @cached_property
    def luck(self) -> np.ndarray | None:
        """Half the 95% interval of each share over replicates."""
        ends = self._share_ends(self.totals, self._luck)
        return None if ends is None else np.abs(ends - self.shares[:, None]).max(axis=1)

    @cached_property
    def intervals(self) -> np.ndarray | None:
        """Each share's interval, from how the games change on bootstrap samples of test rows."""
        if self.metric not in self.games[0][0].resampled:
            return None
        again = [totals([replace(g, scores=g.resampled)], self.conventions) for (g,) in self.games]
        return self._share_ends(again - self.totals, self._other_rows)

    @cached_property
    def _by_size(self) -> np.ndarray:
        """Mean scores (runs × 2 × sizes × clients) of coalitions without and with each client."""
        count = len(self.names)
        sums = np.zeros((2, len(self.games), 2, count + 1, count))
        for place, (game,) in enumerate(self.games):
            members, scores = game.coalitions, game.scores[self.metric][0]
            sizes = members.sum(axis=1) == np.arange(count + 1)[:, None]
            for side, among in enumerate((~members, members)):
                sums[:, place, side] = sizes * scores @ among, sizes @ among.astype(float)
        return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)

    @cached_property
    def ends(self) -> _Ends:
        found = self._by_size
        return _Ends(found[:, 0, 0, 0], found[:, 1, -1, 0], found[:, 1, 1], found[:, 0, -2])

    @cached_property
    def share_as_two(self) -> np.ndarray:
        """The share that a client would get by entering as two halves, or NaN.

        Each half is taken to add, to any coalition, the part of the whole's gain that it achieves
        alone. The two together are the client as it is.
        """
        count = len(self.names)
        usual = self.conventions.concept == "shapley" and self.conventions.empty != "omit"
        if "halves" not in self.paying[0] or not (usual and self.pays) or self.gain <= ROUNDING:
            return np.full(count, np.nan)
        without, joined = self.sign * _mean(self._by_size)
        adds, sizes = joined[1:] - without[:-1], np.arange(count)[:, None]
        halves = self.sign * np.mean([run["halves"] for run in self.paying], axis=0) - without[0]
        part = (halves / np.where(adds[0] > ROUNDING, adds[0], np.nan)).clip(0, 1)
        weights = 2 * (part * (count - sizes) + (1 - part) * (sizes + 1)) / (count * (count + 1))
        more = (np.nan_to_num(adds) * (weights - 1 / count)).sum(axis=0)
        return ((self.values + more) / self.gain).clip(0, 1) * ~self.unpaid

    def warnings(self) -> Iterator[str]:
        """Reasons why the shares may mean little."""
        base, everyone, alone, without = self.ends
        metric, gain = title(self.metric), self.sign * float((everyone - base).mean())
        shown = partial(score_text, self.metric)
        together = f"{metric} is {shown(everyone.mean())}"
        perfect = float(self.metric in METRICS and self.sign > 0)
        if gain <= max(_SMALL_GAIN * abs(perfect - base.mean()), self._doubt(everyone - base)):
            yield (
                f"The federation barely beats the base rate: its {together}, and knowing only how "
                f"common each label is gives {shown(base.mean())}. So the shares say little."
            )
            return
        leads = self.sign * _mean(everyone[:, None] - alone)
        if (leads <= _SMALL_LEAD * gain).any():
            best = int(np.nanargmin(leads))
            yield (
                f"The federation barely beats its best member, if at all: its {together}, and "
                f"{self.names[best]!r} alone reaches {shown(_mean(alone)[best])}."
            )
        for client, name in enumerate(self.names):
            lost = self.sign * (without[:, client] - everyone)
            if lost.mean() > max(_HARM * gain, self._doubt(lost)):
                yield (
                    f"{name!r} harms the model: with everyone {together}, and without it "
                    f"{shown(without[:, client].mean())}."
                )
            elif self.earned[client] < 0:
                yield f"{name!r} harms the model in the average coalition, so it gets nothing."
            if self.one_class[client]:
                yield f"All rows of {name!r} have one label, so they earn nothing."
            elif self.unpaid[client]:
                kept = max(0, self.earned[client])
                yield (
                    f"The labels of {name!r} look random: a model of everyone's rows predicts the "
                    "others' labels, and not these. So it gets nothing."
                    + f" Chance alone would have earned it {kept / (kept + self.gain):.1%}."
                    * bool(kept)
                )
        widest = 0 if self.intervals is None else np.ptp(self.intervals, axis=1).max()
        if widest > _WIDE_RANGE:
            yield (
                "The test set is too small to tell the clients apart: other test rows could move a "
                f"share within a range of {100 * widest:.0f} points."
            )
        more = np.nan_to_num(self.share_as_two - self.shares)
        if more.max() >= _WORTH_SPLITTING:
            most, others = int(more.argmax()), int((more >= _WORTH_SPLITTING).sum()) - 1
            yield (
                f"{self.names[most]!r} would gain by entering as two: in two halves it would get "
                f"about {self.share_as_two[most]:.0%} instead of {self.shares[most]:.0%}."
                + f" So would {others} more." * bool(others)
                + " Agree on who counts as one client before paying."
            )

    def _doubt(self, values: np.ndarray) -> float:
        """How far luck may have moved the mean of these, or zero for a single run."""
        spread = self._luck(values)
        return 0.0 if spread is None else float(spread)


def _mean(by_run: np.ndarray) -> np.ndarray:
    """The mean over the runs whose sample has the coalition, or NaN if none has."""
    counts = np.isfinite(by_run).sum(axis=0)
    return np.nansum(by_run, axis=0) / np.where(counts > 0, counts, np.nan)
