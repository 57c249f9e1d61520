"""One run's numbers: per-round values, their weighted totals (Eq. 2), and shares."""

from typing import Any, NamedTuple, cast

import numpy as np

from fedsweep.analysis.conventions import Conventions
from fedsweep.errors import unknown
from fedsweep.results.horizontal import StoredRun

ROUNDING = 1e-12
"""A total this small is rounding error, and must not be scaled up into a share."""


class Values(NamedTuple):
    """(rounds × clients). A client that sat a round out has value zero in it."""

    values: np.ndarray
    stderr: np.ndarray


def unsupported(run: StoredRun, conventions: Conventions) -> str | None:
    """Why the stored games cannot be solved under these conventions, if they cannot."""
    utility, name, concept = conventions.utility, conventions.concept, conventions.solver
    if utility not in run.scores:
        return f"{unknown('utility', utility, run.scores)}. A config's `metrics` stores more"
    if conflict := conventions.conflict(run.metric(utility).lower_is_better):
        return conflict
    if not np.isfinite(run.scores[utility]).all():
        return f"some coalitions have no finite {utility}"
    if conventions.empty == "chance" and run.chance(utility) is None:
        lacking = f"the base rate's {utility}" if run.classes else "the number of classes"
        return f"{lacking}, and so chance, is not recorded"
    if run.sparse is not None and not concept.by_round:
        return f"the {name} needs every coalition of the same clients in every round"
    if not concept.estimated and any(game.method != "exact" for game in run.sparse or ()):
        return f"a sampled game estimates Shapley values only, not {name}"
    if run.clients > (concept.most_clients or run.clients):
        return f"the {name} is limited to {concept.most_clients} clients"
    return None


def sign(run: StoredRun, conventions: Conventions) -> int:
    return -1 if run.metric(conventions.utility).lower_is_better else 1


def _empty_worth(run: StoredRun, conventions: Conventions) -> float | None:
    if conventions.empty != "chance":
        return 0.0 if conventions.empty == "zero" else None
    return sign(run, conventions) * (run.chance(conventions.utility) or 0.0)


def _games(run: StoredRun, conventions: Conventions) -> np.ndarray:
    """Those of a run that is not sparse, (rounds × coalitions)."""
    worths = sign(run, conventions) * run.scores[conventions.utility]
    games = worths.reshape(run.rounds, 2**run.clients)
    if (empty := _empty_worth(run, conventions)) is not None:
        games[:, 0] = empty
    return games


def _solve(games: np.ndarray, conventions: Conventions) -> np.ndarray:
    return conventions.solver.solve(games, omit_empty=conventions.empty == "omit")


def solution_key(conventions: Conventions) -> Any:
    return conventions.utility, conventions.empty, conventions.concept, conventions.rule


def round_values(run: StoredRun, conventions: Conventions) -> Values:
    key = solution_key(conventions)
    if key in run.solved:
        return cast(Values, run.solved[key])
    if run.sparse is None:
        values = _solve(_games(run, conventions), conventions)
        found = Values(values, np.broadcast_to(0.0, values.shape))
    else:
        found = _sparse_values(run, conventions)
    if run.sparse is not None or not conventions.solver.linear:
        run.solved[key] = found
    return found


def _sparse_values(run: StoredRun, conventions: Conventions) -> Values:
    column = list(run.scores).index(conventions.utility)
    values, stderr = np.zeros((2, run.rounds, run.clients))
    empty, omit = _empty_worth(run, conventions), conventions.empty == "omit"
    for number, game in enumerate(run.games()):
        if not (present := list(game.participants)):
            continue
        worths = sign(run, conventions) * game.utilities[:, column]
        if game.method == "exact":
            worths[0] = worths[0] if empty is None else empty
            values[number, present] = _solve(worths, conventions)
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
    if run.sparse is not None or conventions.solver.by_round > conventions.solver.linear:
        return weights @ round_values(run, conventions).values[first - 1 : last]
    return _solve(weights @ _games(run, conventions)[first - 1 : last], conventions)


def mean_game_totals(runs: list[StoredRun], conventions: Conventions) -> np.ndarray:
    """The solution of retrained runs' mean game."""
    if conventions.solver.linear:
        return np.mean([totals(run, conventions, 1, 1) for run in runs], axis=0)
    return _solve(np.mean([_games(run, conventions)[0] for run in runs], axis=0), conventions)


def totals_by_halting_round(values: np.ndarray, scheme: str) -> np.ndarray:
    """Eq. 2 for every R at once: row R − 1 holds the totals of the first R rounds."""
    summed = values.cumsum(axis=0)
    if scheme == "uniform":
        return summed
    return summed.cumsum(axis=0) / np.arange(1, len(values) + 1)[:, None]


def to_shares(raw: np.ndarray, negatives: str, among: Any = True) -> np.ndarray:
    """Totals (..., clients) as shares that sum to one, and are finite and never sign-flipped.

    With none positive, they are equal ``among`` the clients that took part.
    """
    kept = np.where(raw > ROUNDING, raw, 0.0)
    if negatives == "raw":
        positive = raw.sum(-1, keepdims=True) > ROUNDING + 1e-9 * np.abs(raw).sum(-1, keepdims=True)
        kept = np.where(positive, raw, kept)
    kept = kept + (kept.sum(-1, keepdims=True) == 0) * among
    return kept / kept.sum(-1, keepdims=True)
