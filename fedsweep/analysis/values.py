"""One run's numbers: per-round values, their weighted totals (Eq. 2), and shares."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from fedsweep.analysis.conventions import MAX_PRENUCLEOLUS, Conventions
from fedsweep.games.semivalues import Semivalue, solve
from fedsweep.results.horizontal import StoredRun

ROUNDING = 1e-12
"""A total this small is rounding error, and must not be scaled up into a share."""


class Values(NamedTuple):
    """(rounds × clients). A client that sat a round out has value zero in it."""

    values: np.ndarray
    stderr: np.ndarray


def unsupported(run: StoredRun, conventions: Conventions) -> str | None:
    """Why the stored games cannot be solved under these conventions, if they cannot."""
    if conventions.empty == "chance" and run.classes is None:
        return "the number of classes, and so chance, is not recorded"
    if run.irregular is None or conventions.concept == "shapley":
        too_many = conventions.concept == "prenucleolus" and run.clients > MAX_PRENUCLEOLUS
        return f"the prenucleolus is limited to {MAX_PRENUCLEOLUS} clients" if too_many else None
    if conventions.concept == "prenucleolus":
        return "the prenucleolus needs every coalition of the same clients in every round"
    if any(game.method != "exact" for game in run.irregular):
        return f"a sampled game estimates Shapley values only, not {conventions.concept}"
    return None


def _empty_worth(run: StoredRun, conventions: Conventions) -> float | None:
    if conventions.empty != "chance":
        return 0.0 if conventions.empty == "zero" else None
    classes = run.classes or 1
    return 1 / classes if conventions.utility == "accuracy" else -math.log(classes)


def _games(run: StoredRun, conventions: Conventions) -> np.ndarray:
    """A regular run's games, (rounds × coalitions)."""
    worths = run.accuracy if conventions.utility == "accuracy" else -run.loss
    games = worths.reshape(run.rounds, 2**run.clients)
    if (empty := _empty_worth(run, conventions)) is not None:
        games = games.copy()
        games[:, 0] = empty
    return games


def round_values(run: StoredRun, conventions: Conventions) -> Values:
    concept = cast(Semivalue, conventions.concept)
    if run.irregular is None:
        values = solve(_games(run, conventions), concept, conventions.empty == "omit")
        return Values(values, np.zeros(values.shape))
    key: Any = (conventions.utility, conventions.empty, concept)
    if key not in run.solved:
        run.solved[key] = _irregular_values(run, conventions, concept)
    return cast(Values, run.solved[key])


def _irregular_values(run: StoredRun, conventions: Conventions, concept: Semivalue) -> Values:
    values, stderr = np.zeros((2, run.rounds, run.clients))
    empty, omit = _empty_worth(run, conventions), conventions.empty == "omit"
    for number, game in enumerate(run.games()):
        if not (present := list(game.participants)):
            continue
        accuracy, loss = game.utilities.T
        worths = accuracy.copy() if conventions.utility == "accuracy" else -loss
        if game.method == "exact":
            worths[0] = worths[0] if empty is None else empty
            values[number, present] = solve(worths, concept, omit)
            continue
        from fedsweep.games.estimators import from_sample

        estimate = from_sample(game.method, game.coalitions, worths, omit)
        # The empty coalition's worth moves every Shapley value alike, so it needs no estimate.
        stored = worths[np.argmin(game.coalitions.any(axis=1))]
        shift = 0.0 if empty is None else (stored - empty) / len(present)
        values[number, present], stderr[number, present] = estimate.values + shift, estimate.stderr
    return Values(values, stderr)


def round_weights(rounds: int, scheme: str) -> np.ndarray:
    return np.arange(rounds, 0, -1) / rounds if scheme == "linear" else np.ones(rounds)


def totals(run: StoredRun, conventions: Conventions, first: int, last: int) -> np.ndarray:
    """Each client's weighted sum over rounds ``first`` to ``last``, which count from 1."""
    weights = round_weights(last - first + 1, conventions.weights)
    if run.irregular is not None:
        return weights @ round_values(run, conventions).values[first - 1 : last]
    game = weights @ _games(run, conventions)[first - 1 : last]
    if conventions.concept == "prenucleolus":
        from fedsweep.games import prenucleolus

        return prenucleolus(game - game[0])
    return solve(game, cast(Semivalue, conventions.concept), conventions.empty == "omit")


def totals_by_halting_round(values: np.ndarray, scheme: str) -> np.ndarray:
    """Eq. 2 for every R at once: row R − 1 holds the totals of the first R rounds."""
    summed = values.cumsum(axis=0)
    if scheme == "uniform":
        return summed
    return summed.cumsum(axis=0) / np.arange(1, len(values) + 1)[:, None]


def to_shares(raw: np.ndarray, negatives: str) -> np.ndarray:
    """Totals (..., clients) as shares that sum to one, and are finite and never sign-flipped."""
    kept = np.where(raw > ROUNDING, raw, 0.0)
    if negatives == "raw":
        positive = raw.sum(-1, keepdims=True) > ROUNDING + 1e-9 * np.abs(raw).sum(-1, keepdims=True)
        kept = np.where(positive, raw, kept)
    kept = kept + (kept.sum(-1, keepdims=True) == 0)
    return kept / kept.sum(-1, keepdims=True)
