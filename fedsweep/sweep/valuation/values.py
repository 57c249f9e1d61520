"""From one run's games to its values by round, their weighted totals (Eq. 2), and shares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.errors import unknown
from fedsweep.games.game import Game
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.sweep.valuation.conventions import Conventions


class Values(NamedTuple):
    """Values and their errors, rounds × clients. A client that sat a round out has zero in it."""

    values: np.ndarray
    stderr: np.ndarray


def unsupported(games: Sequence[Game], conventions: Conventions) -> str | None:
    """The reason, if any, why a run's games cannot be solved under these conventions."""
    utility, name, concept = conventions.utility, conventions.concept, conventions.solver
    if (scale := games[0].scales.get(utility)) is None:
        return f"{unknown('utility', utility, games[0].scales)}. A config's `metrics` stores more"
    if conflict := conventions.conflict(scale.lower_is_better):
        return conflict
    if not all(np.isfinite(game.scores[utility]).all() for game in games):
        return f"some coalitions have no finite {utility}"
    if conventions.empty == "chance" and scale.chance is None:
        return "chance is unknown: the number of classes, or the base rate, is not recorded"
    if not concept.by_round and not _is_one_game(games):
        return f"the {name} needs every coalition of the same clients in every round"
    if not concept.estimated and any(game.method != "exact" for game in games):
        return f"a sampled game estimates Shapley values only, not {name}"
    if concept.most_clients and games[0].players > concept.most_clients:
        return f"the {name} is limited to {concept.most_clients} clients"
    return None


def _is_one_game(games: Sequence[Game]) -> bool:
    return len(games) == 1 and games[0].complete


def _empty_worth(game: Game, conventions: Conventions) -> float | None:
    """None where the empty coalition keeps the worth that was measured."""
    scale = game.scales[conventions.utility]
    return {"zero": 0.0, "chance": scale.sign * (scale.chance or 0.0)}.get(conventions.empty)


def exact_worths(game: Game, conventions: Conventions) -> np.ndarray:
    """An exact game's worths (rounds × coalitions), with the convention for the empty coalition."""
    worths = game.worths(conventions.utility)
    if (empty := _empty_worth(game, conventions)) is not None:
        worths[:, 0] = empty
    return worths


def _game_values(game: Game, conventions: Conventions) -> Values:
    if (key := conventions.solution_key) in game.solved:
        return Values(*game.solved[key])
    values, stderr = np.zeros((2, game.rounds, game.players))
    present = game.coalitions.any(axis=0)
    if game.method != "exact":
        from fedsweep.games.estimators import from_sample

        members, empty = game.coalitions[:, present], _empty_worth(game, conventions)
        for number, worths in enumerate(game.worths(conventions.utility)):
            estimate = from_sample(game.method, members, worths, conventions.empty == "omit")
            # The empty coalition's worth moves every Shapley value alike, so it needs no estimate.
            measured = worths[np.argmin(members.any(axis=1))]
            shift = 0.0 if empty is None else (measured - empty) / present.sum()
            values[number, present] = estimate.values + shift
            stderr[number, present] = estimate.stderr
    elif present.any():
        values[:, present] = conventions.solve(exact_worths(game, conventions))
    if not (game.complete and conventions.solver.linear):
        game.solved[key] = values, stderr
    return Values(values, stderr)


def _unit(found: Values, game: Game) -> Values:
    """Each round's values among its players, shifted if any is negative and scaled to sum to 1."""
    if not (present := game.coalitions.any(axis=0)).any():
        return found
    lowest = found.values[:, present].min(axis=1, keepdims=True)
    shifted = (found.values - lowest.clip(max=0)) * present
    sums = np.maximum(shifted.sum(axis=1, keepdims=True), ROUNDING)
    return Values(to_shares(shifted, "clip", present), found.stderr / sums)


def round_values(games: Sequence[Game], conventions: Conventions) -> Values:
    each = [_game_values(game, conventions) for game in games]
    if conventions.round_scale == "unit":
        each = [_unit(own, game) for own, game in zip(each, games, strict=True)]
    return Values(*map(np.concatenate, zip(*each, strict=True))) if len(each) > 1 else each[0]


def round_weights(rounds: int, scheme: str) -> np.ndarray:
    return np.arange(rounds, 0, -1) / rounds if scheme == "linear" else np.ones(rounds)


def totals(games: Sequence[Game], conventions: Conventions, last: int | None = None) -> np.ndarray:
    """Each client's weighted sum of values over all rounds, or over the first ``last`` of them."""
    concept = conventions.solver
    linear = concept.linear and conventions.round_scale == "none"
    if _is_one_game(games) and (linear or not concept.by_round):
        worths = exact_worths(games[0], conventions)[:last]
        return conventions.solve(round_weights(len(worths), conventions.weights) @ worths)
    values = round_values(games, conventions).values[:last]
    return round_weights(len(values), conventions.weights) @ values


def first_and_last(games: Sequence[Game], metric: str) -> tuple[float, float]:
    """The score of the model before the first round, and of everyone's in the last."""
    first, last = (game.coalitions.sum(axis=1) for game in (games[0], games[-1]))
    return games[0].scores[metric][0, first.argmin()], games[-1].scores[metric][-1, last.argmax()]


def gained(games: Sequence[Game], metric: str, totals: np.ndarray) -> bool:
    """Whether the model ended better than it began and than guessing, with credit to somebody."""
    scale, (before, after) = games[0].scales[metric], first_and_last(games, metric)
    bars = [before] if scale.chance is None else [before, scale.chance]
    return bool(min(totals.max(), *(scale.sign * (after - bar) for bar in bars)) > ROUNDING)


def total_stderr(
    games: Sequence[Game], conventions: Conventions, last: int | None = None
) -> np.ndarray:
    """The standard error of each total that comes from sampling coalitions."""
    stderr = round_values(games, conventions).stderr[:last]
    return np.sqrt(round_weights(len(stderr), conventions.weights) ** 2 @ stderr**2)


def totals_by_halting_round(values: np.ndarray, scheme: str) -> np.ndarray:
    """Eq. 2 for every R at once: row R − 1 holds the totals of the first R rounds."""
    summed = values.cumsum(axis=0)
    if scheme == "uniform":
        return summed
    return summed.cumsum(axis=0) / np.arange(1, len(values) + 1)[:, None]
