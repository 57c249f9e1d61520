"""This method values clients by training a federation for each coalition.

It solves the mean of the runs' games, and gives two uncertainties. Run-to-run variation is what
differs between replicates, and shrinks with more of them. The 95% confidence interval shows what
other test rows would change, and does not shrink. See docs/reference/partners.md.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedsweep.games.game import Game
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.metrics import METRICS, score_text, title
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import (
    AMOUNT,
    CONFIDENCE_INTERVAL,
    SHARE,
    StatementColumn,
    Valuation,
)
from fedsweep.sweep.valuation.runs import (
    BIT_MASK_NOTE,
    OVER_STRATEGIES,
    RANDOM_LABELS,
    Run,
    SolvedRuns,
)
from fedsweep.sweep.valuation.values import exact_utilities, totals
from fedsweep.sweep.valuation.variation import group_means, half_width, run_to_run_half_width

_SMALL_GAIN = 0.1
"""A gain is small under this fraction of the way from the base rate to a perfect score."""
_SMALL_LEAD = 0.05
"""The federation's lead over its best member is small up to this fraction of the gain."""
_NOTABLE_HARM = 0.01
"""A client harms the model if leaving it out adds more than this fraction of the gain."""
_WIDE_INTERVAL = 0.2
"""A share's confidence interval is wide if it spans more than this fraction of the budget."""
_NOTABLE_SPLITTING_GAIN = 0.02
"""A statement warns if splitting into two would earn a client this fraction of the budget."""
_MEDIAN_ERROR = 0.6745
"""The median of a normal error's size, in standard deviations."""
_WELL_ALONE = 2 / 3
"""A client does well alone if it gains this fraction of what the best client gains alone."""

_COLUMNS = [
    StatementColumn("alone", "Score alone", "score", "a model trained on this client's rows only"),
    StatementColumn("without", "Score without", "score", "a model trained by all the others"),
    SHARE,
    AMOUNT,
    StatementColumn(
        "luck",
        "Run-to-run variation",
        "±{:.2%}",
        "how far chance in training and in drawing the test rows may have moved the share, with "
        "95% confidence. More replicates shrink it",
    ),
    CONFIDENCE_INTERVAL,
    OVER_STRATEGIES,
]
_STEPS = [
    f"tables/utilities.csv holds the final score of each coalition's own federation in each run. "
    f"{BIT_MASK_NOTE} Coalition 0 knows only the base rate.",
    "tables/values.csv holds each run's solution of that game.",
    "A client's total is the solution of the runs' mean game, which for Shapley values is the mean "
    "of its values. Its share is that total, or zero if it is negative, over the sum of those.",
]
_UNPAID_STEP = (
    "A client that statement.json marks like_noise or one_class has a total of zero. That mark "
    "comes from the data, not the games."
)


def solve(evidence: Evidence) -> Valuation:
    """Return the clients' shares, from runs that trained a separate model for each coalition.

    The evidence is all that a payout is computed from: the scores of each run's coalitions, and
    facts about the clients and the runs. The result also has intervals, warnings and an
    explanation. Nobody is paid unless the joint model clearly beats a guess from how common each
    label is.
    """
    runs = Retrained(evidence)
    metric = runs.metric
    scores = {
        "base_rate": float(runs.key_scores.base_rate.mean()),
        "everyone": float(runs.key_scores.everyone.mean()),
    }
    base = score_text(metric, scores["base_rate"])
    everyone = score_text(metric, scores["everyone"])
    why = [
        f"Together they train a model whose {title(metric)} on test data is {everyone}; a guess "
        f"from how common each label is gives {base}. The shares divide that gain. We trained a "
        f"model for each group of clients, and a client is paid by {runs.paid_by}.{runs.scope}",
        "So a client is paid for how useful its rows are, and not for how many it has. Where any "
        "one client alone would do nearly as well as all, the shares are nearly equal.",
    ]
    steps = [*_STEPS, _UNPAID_STEP] if runs.unpaid.any() else list(_STEPS)
    explanation = runs.explanation(
        subject="Retraining", averaged="game", why=why, columns=_COLUMNS, steps=steps
    )
    gain = f"Test {title(metric)}: {everyone} with every partner, and {base} from the base rate."
    valuation = Valuation(
        values=runs.shares,
        explanation=replace(explanation, summary=[*explanation.summary, gain]),
        intervals=runs.intervals,
        figures={"scores": scores, "gain_interval": runs.gain_interval},
        party_figures={
            "alone": _mean_over_runs(runs.key_scores.alone),
            "without": _mean_over_runs(runs.key_scores.without),
            "luck": runs.luck,
            "share_as_two": runs.share_if_split,
        },
        warnings=list(runs.warnings()) if runs.pays else [],
    )
    valuation = runs.with_run_figures(valuation, runs.shares_of_runs)
    if runs.pays:
        return valuation
    return valuation.withheld(
        f"together the clients reach a test {title(metric)} of {everyone}, which cannot be "
        f"told from the {base} of a guess from how common each label is"
    )


class _KeyScores(NamedTuple):
    """Each run's scores of the smallest and the largest coalitions."""

    base_rate: np.ndarray
    """The empty coalition's score (runs,)."""
    everyone: np.ndarray
    """The score of all clients together (runs,)."""
    alone: np.ndarray
    """Each client's score by itself (runs × clients)."""
    without: np.ndarray
    """For each client, the score of all the others (runs × clients)."""


class Retrained(SolvedRuns):
    """The clients' shares and their uncertainty, from runs that trained a model per coalition.

    Attributes:
        unpaid: Whether each client gets nothing, because its labels look random or are all equal.
        earned: Each client's value in the runs' mean game, in units of the metric.
        values: ``earned``, but zero for the unpaid clients.
        gain: The sum of the positive ``values``.
        pays: Whether the gain is clear enough for anyone to be paid.
        shares: Each client's fraction of the budget.
    """

    def __init__(self, evidence: Evidence) -> None:
        """Value the clients by each coalition's mean score over the runs, and decide who is paid.

        The evidence is all that a payout is computed from: the scores of each run's coalitions, and
        facts about the clients and the runs.
        """
        super().__init__(evidence)
        self.metric = self.conventions.utility
        self.sign = self.games[0][0].scales[self.metric].sign
        self.seeds_and_replicates = [(run["seed"], run["replicate"]) for run in self.paying]
        parties = self.facts["parties"].values()
        self.one_class = np.array([party.get("one_class", False) for party in parties])
        self.unpaid = self._unpaid_for_random_labels() | self.one_class
        self.earned = self._solve_mean_game()
        self.values = self.earned * ~self.unpaid
        self.gain = float(self.values.clip(min=0).sum())
        self.pays = self.first_rules or min(self.gain, self.gain_interval[0]) > ROUNDING
        self.shares = self.shares_from_totals(self.earned)

    def _unpaid_for_random_labels(self) -> np.ndarray:
        """Return whether each client goes unpaid because its labels look random."""
        parties = self.facts["parties"].values()
        random_labels = np.array([party.get("like_noise", False) for party in parties])
        if not (random_labels.any() and self.first_rules):
            return random_labels
        # The first edition of the rules still pays such a client if it does well alone.
        scores = self.key_scores
        gains_alone = self.sign * _mean_over_runs(scores.alone - scores.base_rate[:, None])
        return random_labels & (gains_alone < _WELL_ALONE * np.nanmax(gains_alone))

    def _solve_mean_game(self) -> np.ndarray:
        """Return each client's value in the mean of the runs' games.

        The mean game gives each coalition the mean of its retrained models' scores. A value, such
        as the Shapley value, is in units of the metric.
        """
        # Games are averaged first and solved once, since clipping each replicate would be biased.
        if self.conventions.solver.linear:
            return self.totals.mean(axis=0)
        utilities = [exact_utilities(game, self.conventions)[0] for (game,) in self.games]
        return self.conventions.solve(np.mean(utilities, axis=0))

    @cached_property
    def gain_interval(self) -> list[float]:
        """The 95% confidence interval [low, high] of all clients' joint gain over the base rate.

        It has no width if the test rows were not resampled, as for a partitioned dataset.

        The base rate is the score of a guess from how common each label is.
        """
        scores = self.key_scores
        gain = self.sign * float((scores.everyone - scores.base_rate).mean())
        margin = 0.0
        if self.metric in self.games[0][0].resampled:
            errors = [_median_bootstrap_error(game, self.metric) for (game,) in self.games]
            repeats = len(set(self.seeds_and_replicates))
            seeds = len({seed for seed, _ in self.seeds_and_replicates})
            # Drawn test sets come to cover all rows, but each is also the others' training set,
            # which about doubles the variance of a gain that is only noise.
            variance_factor = min(1, 2 * self.facts["test_share"] + 1 / seeds)
            stderr = np.mean(errors) / _MEDIAN_ERROR * np.sqrt(variance_factor)
            margin = float(half_width(stderr, repeats + 2))
        return [gain - margin, gain + margin]

    def shares_from_totals(self, totals: np.ndarray) -> np.ndarray:
        """Return totals (..., clients) as shares, of which the unpaid clients get none.

        A total is a client's value, and counts as zero if negative. Unpaid clients are those whose
        labels look random or are all equal. All shares are zero if the federation made no clear
        gain.
        """
        return to_shares(totals * ~self.unpaid, "clip") * self.pays

    def shares_of_runs(self, runs: Sequence[Run]) -> np.ndarray:
        """Return the shares that the mean totals of some runs would give.

        Each run is a dict whose "totals" has each client's value. The shares are fractions of the
        budget, one for each client.
        """
        return self.shares_from_totals(np.mean([run["totals"] for run in runs], axis=0))

    def _run_to_run_half_width(self, values: np.ndarray) -> np.ndarray | None:
        """Return half the width of the 95% interval for the mean of ``values`` over runs.

        ``values`` has a row for each run. The result is None unless the runs have at least two
        seeds or replicates.
        """
        return run_to_run_half_width(self.seeds_and_replicates, values)

    def _bootstrap_half_width(self, changes: np.ndarray) -> np.ndarray | None:
        """Return the half width of each client's 95% bootstrap confidence interval.

        ``changes`` (runs × clients) is how far each client's figure moved when the run's test rows
        were resampled. Without at least two seeds or replicates, the result is None.
        """
        by_repeat = group_means(self.seeds_and_replicates, changes)
        if len(by_repeat) < 2:
            return None
        # Drawn test sets come to cover all rows, so the variance is scaled by their share.
        stderr = by_repeat.std(axis=0, ddof=1) * np.sqrt(self.facts["test_share"])
        return half_width(stderr, len(by_repeat))

    def _share_intervals(
        self, changes: np.ndarray, half_width_of: Callable[[np.ndarray], Any]
    ) -> np.ndarray | None:
        """Return each share's low and high end (clients × 2) to first order, or None if unknown.

        Args:
            changes: How the clients' totals vary (runs × clients).
            half_width_of: Turns such an array into half a 95% interval for each client, or None.
        """
        if not self.pays:
            return None
        total_margins = half_width_of(changes)
        if total_margins is None:
            return None
        if self.gain <= ROUNDING:
            return np.tile([0.0, 1.0], (len(self.names), 1))
        # A client whose total is safely negative gets nothing whatever happens.
        changes = changes * (self.values + total_margins > 0) * ~self.unpaid
        share_changes = (changes - self.shares * changes.sum(axis=1, keepdims=True)) / self.gain
        margins = half_width_of(share_changes)
        centres = self.values / self.gain
        # Adding zero turns an unpaid client's −0 into 0.
        return np.stack([centres - margins, centres + margins], axis=1).clip(0, 1) + 0.0

    @cached_property
    def luck(self) -> np.ndarray | None:
        """Half the width of each client's 95% interval for its share, over repeated runs.

        The shape is (clients,), in fractions of the budget. It is None if no run was repeated, or
        if nobody is paid.
        """
        ends = self._share_intervals(self.totals, self._run_to_run_half_width)
        if ends is None:
            return None
        return np.abs(ends - self.shares[:, None]).max(axis=1)

    @cached_property
    def intervals(self) -> np.ndarray | None:
        """The 95% confidence interval of each client's share of the budget (clients × 2).

        It comes from bootstrap samples of the test rows. It is None if those were not scored, if no
        run was repeated, or if nobody is paid.
        """
        if self.metric not in self.games[0][0].resampled:
            return None
        resampled_totals = [
            totals([replace(game, scores=game.resampled)], self.conventions)
            for (game,) in self.games
        ]
        return self._share_intervals(resampled_totals - self.totals, self._bootstrap_half_width)

    @cached_property
    def _scores_by_size(self) -> np.ndarray:
        """The mean score of the coalitions of each size that lack a client, and that include it.

        The shape is runs × (without, with) × sizes × clients. NaN means no such coalition.
        """
        clients = len(self.names)
        sums = np.zeros((len(self.games), 2, clients + 1, clients))
        counts = np.zeros_like(sums)
        for run, (game,) in enumerate(self.games):
            members = game.coalitions
            scores = game.scores[self.metric][0]
            has_size = members.sum(axis=1) == np.arange(clients + 1)[:, None]
            for side, selected in enumerate((~members, members)):
                sums[run, side] = (has_size * scores) @ selected
                counts[run, side] = has_size @ selected.astype(float)
        return sums / np.where(counts > 0, counts, np.nan)

    @cached_property
    def key_scores(self) -> _KeyScores:
        """Each run's test scores for the smallest and the largest coalitions of clients.

        These are the empty coalition, all clients together, each client alone, and all clients but
        one.
        """
        by_size = self._scores_by_size
        return _KeyScores(
            base_rate=by_size[:, 0, 0, 0],
            everyone=by_size[:, 1, -1, 0],
            alone=by_size[:, 1, 1],
            without=by_size[:, 0, -2],
        )

    @cached_property
    def share_if_split(self) -> np.ndarray:
        """Each client's estimated share of the budget if it joined as two, with half its data each.

        The shape is (clients,). Each half is taken to add, to any coalition, the part of the whole
        client's gain that it achieves alone, and the two halves together are the client as it is.
        The result is NaN unless models were trained on the halves, the shares are plain Shapley
        values and someone is paid.
        """
        clients = len(self.names)
        is_plain_shapley = (
            self.conventions.concept == "shapley" and self.conventions.empty != "omit"
        )
        halves_were_trained = "halves" in self.paying[0]
        if not (halves_were_trained and is_plain_shapley and self.pays) or self.gain <= ROUNDING:
            return np.full(clients, np.nan)
        without, joined = self.sign * _mean_over_runs(self._scores_by_size)
        marginals = joined[1:] - without[:-1]  # What a client adds to a coalition of each size.
        sizes = np.arange(clients)[:, None]
        half_scores = np.mean([run["halves"] for run in self.paying], axis=0)
        half_gains = self.sign * half_scores - without[0]
        whole_gains = np.where(marginals[0] > ROUNDING, marginals[0], np.nan)
        fraction = (half_gains / whole_gains).clip(0, 1)
        # The half that joins first adds that fraction, and the half that joins second the rest.
        joining_first = fraction * (clients - sizes)
        joining_second = (1 - fraction) * (sizes + 1)
        weights = 2 * (joining_first + joining_second) / (clients * (clients + 1))
        extra = (np.nan_to_num(marginals) * (weights - 1 / clients)).sum(axis=0)
        return ((self.values + extra) / self.gain).clip(0, 1) * ~self.unpaid

    def warnings(self) -> Iterator[str]:
        """Yield warnings for the user about shares that come from retraining each coalition.

        They say that the joint model barely beats guessing or its best member, that a client harms
        the model or goes unpaid for its labels, that the test set is too small, or that a client
        would gain by joining as two.
        """
        for client in range(len(self.names)):
            yield from self._warn_of_unpaid(client)
        base = self.key_scores.base_rate
        gains = self.key_scores.everyone - base
        gain = self.sign * float(gains.mean())
        perfect_score = 1.0 if self.metric in METRICS and self.sign > 0 else 0.0
        small_gain = _SMALL_GAIN * abs(perfect_score - base.mean())
        if gain <= max(small_gain, self._noise_margin(gains)):
            yield (
                f"The federation barely beats the base rate: its {self._joint_score_text}, and "
                "knowing only how common each label is gives "
                f"{score_text(self.metric, base.mean())}. So the shares say little."
            )
            return
        yield from self._warn_of_small_lead(gain)
        for client in range(len(self.names)):
            yield from self._warn_of_harm(client, gain)
        yield from self._warn_of_wide_intervals()
        yield from self._warn_of_splitting()

    @property
    def _joint_score_text(self) -> str:
        """A phrase such as "accuracy is 91.0%" for the model that all clients train together."""
        score = score_text(self.metric, self.key_scores.everyone.mean())
        return f"{title(self.metric)} is {score}"

    def _warn_of_small_lead(self, gain: float) -> Iterator[str]:
        """Yield a warning if one client's own model is nearly as good as all clients' joint one.

        ``gain`` is how far the joint model beats guessing, in units of the metric. The joint
        model's lead over that client is judged as a fraction of it.
        """
        scores = self.key_scores
        leads = self.sign * _mean_over_runs(scores.everyone[:, None] - scores.alone)
        if (leads <= _SMALL_LEAD * gain).any():
            best = int(np.nanargmin(leads))
            alone = score_text(self.metric, _mean_over_runs(scores.alone)[best])
            yield (
                "The federation barely beats its best member, if at all: its "
                f"{self._joint_score_text}, and {self.names[best]!r} alone reaches {alone}."
            )

    def _warn_of_harm(self, client: int, gain: float) -> Iterator[str]:
        """Yield a warning if a client worsens the joint model, or that of the average coalition.

        ``client`` is its number. ``gain`` is how far the joint model beats guessing, and harm to
        that model counts only above 1% of it and above the run-to-run variation.
        """
        name = self.names[client]
        without = self.key_scores.without[:, client]
        harm = self.sign * (without - self.key_scores.everyone)
        if harm.mean() > max(_NOTABLE_HARM * gain, self._noise_margin(harm)):
            yield (
                f"{name!r} harms the model: with everyone {self._joint_score_text}, and without it "
                f"{score_text(self.metric, without.mean())}."
            )
        elif self.earned[client] < 0:
            yield f"{name!r} harms the model in the average coalition, so it gets nothing."

    def _warn_of_unpaid(self, client: int) -> Iterator[str]:
        """Yield a warning if a client is paid nothing as its labels are all equal or look random.

        ``client`` is its position among the federation's clients.
        """
        name = self.names[client]
        if self.one_class[client]:
            yield f"All rows of {name!r} have one label, so they earn no share."
        elif self.unpaid[client]:
            warning = RANDOM_LABELS.format(name=name)
            forfeited = max(0, self.earned[client])
            if forfeited:
                share = forfeited / (forfeited + self.gain)
                warning += f" Chance alone would have earned it {share:.1%}."
            yield warning

    def _warn_of_wide_intervals(self) -> Iterator[str]:
        """Yield a warning that the test set is too small, if some client's share is uncertain.

        That is so if the share's 95% interval, from bootstrap samples of the test rows, is wider
        than ``_WIDE_INTERVAL``.
        """
        if self.intervals is None:
            return
        widest = np.ptp(self.intervals, axis=1).max()
        if widest > _WIDE_INTERVAL:
            yield (
                "The test set is too small to tell the clients apart: other test rows could move a "
                f"share within a range of {100 * widest:.0f} points."
            )

    def _warn_of_splitting(self) -> Iterator[str]:
        """Yield a warning if some client would be paid notably more by splitting into two."""
        extra = np.nan_to_num(self.share_if_split - self.shares)
        if extra.max() < _NOTABLE_SPLITTING_GAIN:
            return
        client = int(extra.argmax())
        warning = (
            f"{self.names[client]!r} would gain by splitting into two partners: in two halves it "
            f"would get about {self.share_if_split[client]:.0%} instead of "
            f"{self.shares[client]:.0%}."
        )
        others = int((extra >= _NOTABLE_SPLITTING_GAIN).sum()) - 1
        if others:
            warning += f" So would {others} more."
        yield warning + " Agree on who counts as one client before paying."

    def _noise_margin(self, values: np.ndarray) -> float:
        """Return half the width of the 95% interval for the mean of ``values`` over runs.

        ``values`` has one number for each run. The result is zero if no run was repeated.
        """
        margin = self._run_to_run_half_width(values)
        return 0.0 if margin is None else float(margin)


def _median_bootstrap_error(game: Game, metric: str) -> Any:
    """Return the test set's noise, as the median change in a coalition's gain on resampling.

    ``game`` holds each coalition's score in ``metric``, both on the test rows and on a bootstrap
    sample of them. A coalition's gain is its score less that of the empty coalition. The result is
    the median absolute change, in units of the metric.
    """
    # Every coalition's change measures the test set's noise, so even one run tells of it.
    changes = (game.resampled[metric] - game.scores[metric])[0]
    has_members = game.coalitions.any(axis=1)
    change_of_base_rate = changes[~has_members][0]
    return np.nanmedian(abs(changes - change_of_base_rate)[has_members])


def _mean_over_runs(by_run: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis, skipping NaN, which marks an unsampled coalition."""
    counts = np.isfinite(by_run).sum(axis=0)
    return np.nansum(by_run, axis=0) / np.where(counts > 0, counts, np.nan)
