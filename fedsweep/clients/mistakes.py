"""Stops a command only on evidence that a partner's table holds a mistake.

Each suspected mistake is corrected, and the model is fitted again. The command stops if the fit
then improves beyond chance, and enough of the budget moves.
"""

from collections import Counter
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedsweep.clients.by_rows import as_columns, linear_features, paid_shares
from fedsweep.clients.features import bounds_of
from fedsweep.clients.sites import Sites
from fedsweep.clients.sums import martingale_residuals
from fedsweep.clients.suspects import Suspect, find_suspects
from fedsweep.games.money import budget_moved_or_retained
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Option, Spelling
from fedsweep.tables.stacking import TEST

LEAST_MOVED = 0.02
"""A mistake that moves less of the budget than this stops nothing."""
_LEVELS = {True: 0.025, False: 0.05}
"""The chance allowed for a false improvement, among all visible suspects and among all others."""
_MOST_TRIED = 8
"""Of the suspects that nothing in the values points to, the most promising so many are tried."""
_MOST_CLIENTS = 200
_MOST_CELLS = 4_000_000
_MOST_FEATURES = 500
"""Larger data are checked on a sample of their clients and rows, and wider data not at all."""
_MOST_MENTIONED = 5


def check_for_mistakes(sites: Sites, label: str, log: Log, spell: Spelling) -> None:
    """Raise an error that names each mistake for which there is evidence.

    A large difference without such evidence gets a note in ``log``. ``label`` is the label's name,
    and ``spell`` writes an option as a command's flag or as a config's key.
    """
    if sites.images:
        return
    sites = _sample(replace(sites, examples=as_columns(sites), draw=None))
    if _width(sites) > _MOST_FEATURES:
        return
    names = dict(enumerate(map(repr, sites.clients))) | {TEST: "the test set"}
    columns = dict(enumerate(column.name for column in sites.examples)) | {None: label}
    suspects = list(find_suspects(sites))
    for mistake, moved in find_mistakes(sites, suspects).items():
        if columns[mistake.column] in log.vouched:
            log.add("overridden mistake", column=columns[mistake.column], moved=moved)
            continue
        effect = "makes the sites agree" if mistake.stark else "fits better"
        log.add(
            mistake.kind,
            example=mistake.example,
            column=columns[mistake.column],
            client=names[mistake.owners[0]],
            other=names.get(mistake.other),  # type: ignore[arg-type]
            evidence=f" Correcting it {effect}, and can move {moved:.0%} of the budget.",
            remedy=spell(Option("keep_columns", repr(columns[mistake.column]))),
        )
    log.stop_if_in_doubt()
    different = {
        each.column: each
        for each in suspects
        if each.other is not None and columns[each.column] not in log.vouched
    }
    for each in list(different.values())[:_MOST_MENTIONED]:
        log.add(
            "different",
            example=each.example,
            column=columns[each.column],
            client=names[each.owners[0]],
        )


def _width(sites: Sites) -> int:
    """Return the number of numeric columns in the sites' table, plus that of its categories."""
    return sum(max(1, column.categories) for column in sites.examples)


def _sample(sites: Sites) -> Sites:
    """Return the sites, or if they are large, a sample of the rows of their largest clients."""
    if len(sites.clients) > _MOST_CLIENTS:
        sites = sites.of_clients(np.sort(np.argsort(-sites.rows, kind="stable")[:_MOST_CLIENTS]))
    width = _width(sites)
    if width * len(sites.labels) <= _MOST_CELLS:
        return sites
    by_owner = [np.arange(span.start, span.stop) for span in sites.spans().values()]
    most_each = max(100, _MOST_CELLS // width // len(by_owner))
    kept = [rows[:: 1 + (len(rows) - 1) // most_each] for rows in by_owner]
    return sites.of_rows(np.sort(np.concatenate(kept)))


def find_mistakes(sites: Sites, suspects: list[Suspect]) -> dict[Suspect, float]:
    """Return the suspects that the evidence confirms, with the budget that each moves.

    There is at most one for a column.
    """
    if not suspects:
        return {}
    fit = _Fit(sites)
    counts = Counter(each.visible for each in suspects)
    unmarked = sorted((each for each in suspects if not each.visible), key=fit.agreement)
    tried = [each for each in suspects if each.visible] + unmarked[:_MOST_TRIED]
    gains = {each: fit.improvement(each) for each in tried}
    confirmed = [
        each for each in tried if gains[each].z_score > _least_z_score(each, counts[each.visible])
    ]
    # Of two partners that contradict each other, the smaller is named.
    confirmed.sort(
        key=lambda each: (-round(gains[each].fraction, 6), np.isin(sites.owners, each.owners).sum())
    )
    # Only the best correction of a column counts. A worse one might blame an honest partner.
    best_by_column = {each.column: each for each in reversed(confirmed)}
    for suspect in [each for each in confirmed if best_by_column[each.column] is each]:
        corrected = suspect.corrected(sites)
        moved = _budget_moved(sites, corrected)
        if moved >= LEAST_MOVED:
            # One mistake can make other columns look wrong, so the rest are judged without it.
            others = [each for each in tried if each.column != suspect.column]
            return {suspect: moved} | find_mistakes(corrected, _still_suspected(corrected, others))
    return {}


def _budget_moved(sites: Sites, corrected: Sites) -> float:
    """Return the part of the budget that a correction moves, counting what nobody gets.

    Non-linear features can make up for a mistake, but a federation that is trained on the same rows
    need not. So the result is the larger of the figures with and without them.
    """
    return max(
        budget_moved_or_retained(paid_shares(sites, linear), paid_shares(corrected, linear))
        for linear in (False, True)
    )


def _least_z_score(suspect: Suspect, suspects: int) -> float:
    """Return how many standard errors a correction must gain, as one of so many ``suspects``.

    A needless correction would be expected to lose as much as a needed one gains. So a gain of z
    lies 2z from what honest data give, which is enough where the values show the mistake too.
    Elsewhere the gain must be significant by itself, since real effects differ between sites.
    Where the values alone are beyond chance, as ages of 50,000 are, only a clear loss clears them.
    """
    if suspect.stark:
        return -2.0
    z_score = NormalDist().inv_cdf(1 - _LEVELS[suspect.visible] / suspects)
    return z_score / 2 if suspect.visible else z_score


def _still_suspected(sites: Sites, earlier: list[Suspect]) -> list[Suspect]:
    """Return the suspects in corrected data, in those columns that had one of the ``earlier``."""
    columns = {each.column for each in earlier}
    return [each for each in find_suspects(sites) if each.column in columns]


class _Improvement(NamedTuple):
    """How much a correction lowers a model's squared errors."""

    fraction: float
    z_score: float


class _Fit:
    """A linear model of what holds within partners, with each row's leave-one-out error."""

    def __init__(self, sites: Sites) -> None:
        """Fit the model to all rows, each centred on its partner's means."""
        self.sites = sites
        self.x, self.columns = linear_features(sites)
        self.y = _targets(sites)
        self.spans = sites.spans()
        for span in self.spans.values():
            self.x[span] -= self.x[span].mean(axis=0)
            self.y[span] -= self.y[span].mean(axis=0)
        width = self.x.shape[1]
        weighted = np.linalg.solve(self.x.T @ self.x + width * np.eye(width), self.x.T)
        self.coefficients = weighted @ self.y
        self.residuals = self.y - self.x @ self.coefficients
        leverages = np.einsum("ij,ji->i", self.x, weighted)
        self.errors = np.square(self.residuals).sum(axis=1) / np.square(1 - leverages)

    def agreement(self, suspect: Suspect) -> float:
        """Return a quick score that is most negative for the suspects that are worth trying.

        It is how well the suspect's effect agrees with the other partners', less how well it would
        once corrected.
        """
        span = self.spans[suspect.owners[0]]
        if suspect.column is None:
            x = self.x[span]
            own = x.T @ self.y[span]
            others = self.x.T @ self.y - own
            corrected = _targets(self.sites, span, suspect.correct(self.sites.labels[span]))
            return float(np.vdot(own - x.T @ corrected, others) / (np.linalg.norm(others) or 1))
        features = self.columns == suspect.column
        x = self.x[:, features]
        without_column = self.residuals + x @ self.coefficients[features]
        own = x[span].T @ without_column[span]
        others = x.T @ without_column - own
        return float(2 * np.vdot(own, others) / (np.linalg.norm(others) or 1))

    def improvement(self, suspect: Suspect) -> _Improvement:
        """Return how far a suspect's correction lowers the squared errors."""
        corrected = _Fit(suspect.corrected(self.sites))
        before, after = self.errors, corrected.errors
        if suspect.column is None:  # Labels that vary less must not seem to fit better.
            before, after = self._relative_errors(), corrected._relative_errors()
        changes = before - after
        if self.sites.groups is not None:  # One person's rows are one observation.
            changes = np.bincount(np.unique_inverse(self.sites.groups)[1], changes)
        spread = changes.std() * np.sqrt(len(changes))
        if spread < 1e-9:
            return _Improvement(0.0, 0.0)
        return _Improvement(changes.sum() / max(before.sum(), 1e-300), changes.sum() / spread)

    def _relative_errors(self) -> np.ndarray:
        """Return the errors over their partner's variance in the label, which have no unit."""
        relative = np.zeros_like(self.errors)
        for span in self.spans.values():
            variance = np.square(self.y[span]).mean()
            if len(self.y[span]) >= 10 and variance > 0:
                relative[span] = self.errors[span] / variance
        return relative


def _targets(
    sites: Sites, span: slice = slice(None), labels: np.ndarray | None = None
) -> np.ndarray:
    """Return some rows' targets as (rows, outputs), from their own or from other ``labels``."""
    labels = sites.labels[span] if labels is None else labels
    if sites.regression:
        low, high = bounds_of(sites.labels)
        return (labels.clip(low, high) / (sites.labels.clip(low, high).std() or 1))[:, None]
    if sites.times is None:
        return np.eye(len(sites.classes))[labels]
    owners, times = sites.owners[span], sites.times[span]
    residuals = np.zeros((len(labels), 1))
    for owner in np.unique(owners):
        own = owners == owner
        residuals[own, 0] = martingale_residuals(labels[own], times[own], np.ones(own.sum()))
    return residuals
