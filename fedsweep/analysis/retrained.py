"""What retrained games of the same clients say together, and how far that can be trusted.

Luck is what differs between replicates, and shrinks with more of them. The data's own uncertainty
is what other test rows would change, and does not. See docs/partners.md.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedsweep.analysis.conventions import Conventions
from fedsweep.analysis.intervals import by_group, reach, reach_of_luck
from fedsweep.analysis.values import ROUNDING, mean_game_totals, sign, to_shares, totals
from fedsweep.metrics import METRICS, score_text, title
from fedsweep.results.horizontal import StoredRun

_LITTLE_OVER_BASE, _LITTLE_OVER_BEST, _HARM = 0.1, 0.05, 0.01
"""Of the way from the base rate to a perfect score; and, twice, of the federation's gain."""
_WIDE, _WORTH_SPLITTING = 0.1, 0.02
"""Of the budget."""
_WELL_ALONE = 2 / 3
"""Of what the best client gains alone."""


class Retrained:
    """Games are averaged first and solved once, since clipping each replicate would be biased.

    A client whose labels look ``like_noise`` is ``unpaid``, unless it does well alone all the same.
    """

    def __init__(
        self, runs: list[StoredRun], conventions: Conventions, like_noise: Sequence[bool] = ()
    ) -> None:
        self.runs, self.conventions, self.metric = runs, conventions, conventions.utility
        self.names, self.sign = runs[0].names, sign(runs[0], conventions)
        self.each = np.array([totals(run, conventions, 1, 1) for run in runs])
        self.totals, self.unpaid = (
            mean_game_totals(runs, conventions),
            np.zeros(len(self.names), bool),
        )
        if any(like_noise):
            base, _, alone, _ = self._ends()
            adds = self.sign * _mean(alone - base[:, None])
            self.unpaid = np.array(like_noise) & (adds < _WELL_ALONE * np.nanmax(adds))
        self.forfeited, self.totals = self.totals * self.unpaid, self.totals * ~self.unpaid
        self.shares = to_shares(self.totals, "clip")
        self.gain = float(self.totals.clip(min=0).sum())
        self._draws = [run.draw for run in runs]

    def _luck(self, values: np.ndarray) -> np.ndarray | None:
        return reach_of_luck(self._draws, values)

    def _other_rows(self, changes: np.ndarray) -> np.ndarray | None:
        """Half a 95% interval, from each run's bootstrap. Drawn test sets add up to all rows."""
        each, part = by_group(self._draws, changes), self.runs[0].extras["test_share"][0]
        return reach(each.std(axis=0, ddof=1) * np.sqrt(part), len(each)) if len(each) > 1 else None

    def _of_shares(
        self, changes: np.ndarray, spread: Callable[[np.ndarray], Any]
    ) -> np.ndarray | None:
        """Each share's low and high end, from changes in the totals, to first order.

        A client whose total is safely negative gets nothing whatever happens.
        """
        if (own := spread(changes)) is None:
            return None
        if self.gain <= ROUNDING:
            return np.tile([0.0, 1.0], (len(self.names), 1))
        changes = changes * (self.totals + own > 0) * ~self.unpaid
        moved = (changes - self.shares * changes.sum(axis=1, keepdims=True)) / self.gain
        width, centre = spread(moved), self.totals / self.gain
        return np.stack([centre - width, centre + width], axis=1).clip(0, 1)

    @cached_property
    def luck(self) -> np.ndarray | None:
        ends = self._of_shares(self.each, self._luck)
        return None if ends is None else np.abs(ends - self.shares[:, None]).max(axis=1)

    @cached_property
    def intervals(self) -> np.ndarray | None:
        """The data's own: from how each game changes on a bootstrap sample of its test rows."""
        if f"resampled_{self.metric}" not in self.runs[0].extras:
            return None
        again = [totals(self._resampled(run), self.conventions, 1, 1) for run in self.runs]
        return self._of_shares(again - self.each, self._other_rows)

    def _resampled(self, run: StoredRun) -> StoredRun:
        scores = run.extras[f"resampled_{self.metric}"]
        games = run.sparse and [replace(run.sparse[0], utilities=scores[:, None])]
        return replace(run, scores={self.metric: scores}, sparse=games, solved={})

    @cached_property
    def _by_size(self) -> np.ndarray:
        """Mean scores (runs × 2 × sizes × clients) of coalitions without and with each client."""
        count = len(self.names)
        sums = np.zeros((2, len(self.runs), 2, count + 1, count))
        for place, run in enumerate(self.runs):
            members, scores = run.games()[0].coalitions, run.scores[self.metric]
            sizes = members.sum(axis=1) == np.arange(count + 1)[:, None]
            for side, among in enumerate((~members, members)):
                sums[:, place, side] = sizes * scores @ among, sizes @ among.astype(float)
        return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)

    def _ends(self) -> tuple[np.ndarray, ...]:
        """By run: the base rate's score, everyone's, each client's alone, and that without it."""
        found = self._by_size
        return found[:, 0, 0, 0], found[:, 1, -1, 0], found[:, 1, 1], found[:, 0, -2]

    def scores(self) -> dict[str, float]:
        base, everyone, _, _ = self._ends()
        return {"base_rate": float(base.mean()), "everyone": float(everyone.mean())}

    @cached_property
    def as_two(self) -> np.ndarray:
        """The share that a client would get by entering as two halves, or NaN.

        Each half is taken to add, to any coalition, the part of the whole's gain that it achieves
        alone. The two together are the client as it is.
        """
        key, count = f"halves_{self.metric}", len(self.names)
        usual = self.conventions.concept == "shapley" and self.conventions.empty != "omit"
        if key not in self.runs[0].extras or not usual or self.gain <= ROUNDING:
            return np.full(count, np.nan)
        without, joined = self.sign * _mean(self._by_size)
        adds, sizes = joined[1:] - without[:-1], np.arange(count)[:, None]
        halves = self.sign * np.mean([run.extras[key] for run in self.runs], axis=0) - without[0]
        part = (halves / np.where(adds[0] > ROUNDING, adds[0], np.nan)).clip(0, 1)
        weights = 2 * (part * (count - sizes) + (1 - part) * (sizes + 1)) / (count * (count + 1))
        more = (np.nan_to_num(adds) * (weights - 1 / count)).sum(axis=0)
        return ((self.totals + more) / self.gain).clip(0, 1) * ~self.unpaid

    def by_client(self) -> dict[str, list[Any] | None]:
        _, _, alone, without = self._ends()
        numbers = {"alone": _mean(alone), "without": _mean(without), "share_as_two": self.as_two}
        return {
            **{key: [None if np.isnan(x) else x for x in v.tolist()] for key, v in numbers.items()},
            "luck": None if self.luck is None else self.luck.tolist(),
            "share_interval": None if self.intervals is None else self.intervals.tolist(),
        }

    def cautions(self) -> Iterator[str]:
        """Where a payout means little."""
        base, everyone, alone, without = self._ends()
        metric, gain = title(self.metric), self.sign * float((everyone - base).mean())
        shown = partial(score_text, self.metric)
        together = f"{metric} is {shown(everyone.mean())}"
        perfect = float(self.metric in METRICS and self.sign > 0)
        if gain <= max(
            _LITTLE_OVER_BASE * abs(perfect - base.mean()), self._doubt(everyone - base)
        ):
            yield (
                f"The federation barely beats the base rate: its {together}, and knowing only how "
                f"common each label is gives {shown(base.mean())}. So the shares say little."
                + " No client's value is positive, so they are equal."
                * (self.gain <= ROUNDING)
            )
            return
        leads = self.sign * _mean(everyone[:, None] - alone)
        if (leads <= _LITTLE_OVER_BEST * gain).any():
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
            elif self.totals[client] + self.forfeited[client] < 0:
                yield f"{name!r} harms the model in the average coalition, so it gets nothing."
            if self.unpaid[client]:
                kept = max(0, self.forfeited[client])
                yield (
                    f"The labels of {name!r} look random: no model predicts them, not even its "
                    "own, though the others' are predicted well. So it gets nothing."
                    + f" Chance alone would have earned it {kept / (kept + self.gain):.1%}."
                    * bool(kept)
                )
        if (
            self.intervals is not None
            and (widest := np.ptp(self.intervals, axis=1).max()) > 2 * _WIDE
        ):
            yield (
                "The test set is too small to tell the clients apart: other test rows could move a "
                f"share within a range of {100 * widest:.0f} points."
            )
        more = np.nan_to_num(self.as_two - self.shares)
        if more.max() >= _WORTH_SPLITTING:
            most, others = int(more.argmax()), int((more >= _WORTH_SPLITTING).sum()) - 1
            yield (
                f"{self.names[most]!r} would gain by entering as two: in two halves it would get "
                f"about {self.as_two[most]:.0%} instead of {self.shares[most]:.0%}."
                + f" So would {others} more." * bool(others)
                + " Agree on who counts as one client before paying."
            )

    def _doubt(self, values: np.ndarray) -> float:
        spread = self._luck(values)
        return 0.0 if spread is None else float(spread)


def _mean(by_run: np.ndarray) -> np.ndarray:
    """Over the runs whose sample has the coalition. NaN if none has."""
    counts = np.isfinite(by_run).sum(axis=0)
    return np.nansum(by_run, axis=0) / np.where(counts > 0, counts, np.nan)
