"""This module solves one run's games for each client's value in each round, and for its total.

A total is the weighted sum of a client's values over the rounds, which is Eq. 2 of arXiv
2405.08044. The direction rule has no conventions: it always values by the loss, and weights all
rounds alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsweep.errors import unknown_name_error
from fedsweep.games.direction import is_direction, solve_direction
from fedsweep.games.game import Game
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.sweep.valuation.conventions import Conventions


class RoundValues(NamedTuple):
    """Values and their standard errors (rounds × clients). A client that sat out has zero."""

    values: np.ndarray
    stderr: np.ndarray


def why_unsupported(games: Sequence[Game], conventions: Conventions) -> str | None:
    """Return why a run's games cannot be solved under the conventions, or None if they can.

    A game holds the scores of coalitions of clients, and solving it gives each client's value. The
    conventions are the choices that turn coalitions' scores into shares, such as the metric, the
    rounds' weights and the solution concept.
    """
    if games[0].method == "none":
        return "only trained, with valuation.rule none"
    utility = conventions.utility
    name = conventions.concept
    concept = conventions.solver
    scale = games[0].scales.get(utility)
    if scale is None:
        unknown = unknown_name_error("utility", utility, games[0].scales)
        return f"{unknown}. A config's `metrics` stores more"
    if is_direction(games):
        has_losses = all(np.isfinite(game.scores["loss"]).all() for game in games)
        return None if has_losses else "some of the direction rule's models have no finite loss"
    conflict = conventions.conflict(scale.lower_is_better)
    if conflict:
        return conflict
    if not all(np.isfinite(game.scores[utility]).all() for game in games):
        return f"some coalitions have no finite {utility}"
    if conventions.empty == "chance" and scale.chance is None:
        return "chance is unknown: the number of classes, or the base rate, is not recorded"
    if not concept.by_round and not _is_one_complete_game(games):
        return f"the {name} needs every coalition of the same clients in every round"
    if not concept.estimated and any(game.sampled for game in games):
        return f"a sampled game estimates Shapley values only, not {name}"
    if concept.most_clients and games[0].players > concept.most_clients:
        return f"the {name} is limited to {concept.most_clients} clients"
    return None


def _is_one_complete_game(games: Sequence[Game]) -> bool:
    """Return whether every round of a run scored every coalition of all the clients."""
    return len(games) == 1 and games[0].complete


def _empty_utility(game: Game, conventions: Conventions) -> float | None:
    """Return the utility to give the empty coalition, or None if it keeps the measured one.

    ``conventions.empty`` decides: "zero" gives 0, and "chance" gives the score of guessing in
    ``game``, signed so that higher is better.
    """
    if conventions.empty == "zero":
        return 0.0
    if conventions.empty == "chance":
        scale = game.scales[conventions.utility]
        return scale.sign * (scale.chance or 0.0)
    return None


def exact_utilities(game: Game, conventions: Conventions) -> np.ndarray:
    """Return every coalition's score in each round, signed so that higher is better.

    ``game`` must have scored all coalitions of its clients, and the result is rounds × coalitions.
    ``conventions.utility`` names the metric. ``conventions.empty`` decides whether the empty
    coalition, in column 0, keeps its measured score, or gets zero or the score of guessing.
    """
    utilities = game.worths(conventions.utility)
    empty = _empty_utility(game, conventions)
    if empty is not None:
        utilities[:, 0] = empty
    return utilities


def _solve_game(game: Game, conventions: Conventions) -> RoundValues:
    """Return each client's value and its standard error (rounds × clients) in one game.

    The game holds the coalitions' scores in some rounds. ``conventions`` names the metric and the
    solution concept, such as the Shapley value. A costly solution is cached in the game.
    """
    key = conventions.solution_key
    if key in game.solved:
        return RoundValues(*game.solved[key])
    values, stderr = np.zeros((2, game.rounds, game.players))
    present = game.coalitions.any(axis=0)
    if game.method != "exact":
        from fedsweep.games.estimators import from_sample

        members = game.coalitions[:, present]
        empty = _empty_utility(game, conventions)
        for index, utilities in enumerate(game.worths(conventions.utility)):
            estimate = from_sample(game.method, members, utilities, conventions.empty == "omit")
            # The empty coalition's utility moves all Shapley values alike, so it needs no estimate.
            measured_empty = utilities[np.argmin(members.any(axis=1))]
            shift = 0.0 if empty is None else (measured_empty - empty) / present.sum()
            values[index, present] = estimate.values + shift
            stderr[index, present] = estimate.stderr
    elif present.any():
        values[:, present] = conventions.solve(exact_utilities(game, conventions))
    if not (game.complete and conventions.solver.linear):
        game.solved[key] = values, stderr
    return RoundValues(values, stderr)


def _rescale_rounds(solution: RoundValues, game: Game) -> RoundValues:
    """Return each round's client values shifted so that none is negative, and summing to 1.

    ``solution`` and the result hold values and standard errors (rounds × clients). The errors are
    scaled with the values. Clients that are in none of the coalitions of ``game`` get zero.
    """
    present = game.coalitions.any(axis=0)
    if not present.any():
        return solution
    lowest = solution.values[:, present].min(axis=1, keepdims=True)
    shifted = (solution.values - lowest.clip(max=0)) * present
    sums = np.maximum(shifted.sum(axis=1, keepdims=True), ROUNDING)
    return RoundValues(to_shares(shifted, "clip", present), solution.stderr / sums)


def round_values(games: Sequence[Game], conventions: Conventions) -> RoundValues:
    """Return each client's value in each round of a run, and its standard error.

    Both are rounds × clients. ``games`` hold the coalitions' scores, and ``conventions`` names the
    metric and the solution concept, such as the Shapley value.
    """
    if is_direction(games):
        values = solve_direction(games).values
        return RoundValues(values, np.zeros_like(values))
    solutions = [_solve_game(game, conventions) for game in games]
    if conventions.round_scale == "unit":
        solutions = [
            _rescale_rounds(solution, game) for solution, game in zip(solutions, games, strict=True)
        ]
    if len(solutions) > 1:
        return RoundValues(
            values=np.concatenate([solution.values for solution in solutions]),
            stderr=np.concatenate([solution.stderr for solution in solutions]),
        )
    return solutions[0]


def round_weights(rounds: int, scheme: str) -> np.ndarray:
    """Return a weight for each round: falling from 1 to 1/rounds if "linear", and else all 1."""
    if scheme == "linear":
        return np.arange(rounds, 0, -1) / rounds
    return np.ones(rounds)


def totals(games: Sequence[Game], conventions: Conventions, last: int | None = None) -> np.ndarray:
    """Return each client's weighted sum of values over a run's rounds, up to round ``last``.

    The result has shape (clients,). Without ``last``, all rounds count.

    ``games`` hold the coalitions' scores in each round. ``conventions`` names the metric, the
    rounds' weights and the solution concept, such as the Shapley value.
    """
    if is_direction(games):
        return solve_direction(games).values[:last].sum(axis=0)
    concept = conventions.solver
    linear = concept.linear and conventions.round_scale == "none"
    if _is_one_complete_game(games) and (linear or not concept.by_round):
        # Solve the weighted sum of the rounds' games, which takes one solution and not many.
        utilities = exact_utilities(games[0], conventions)[:last]
        return conventions.solve(round_weights(len(utilities), conventions.weights) @ utilities)
    values = round_values(games, conventions).values[:last]
    return round_weights(len(values), conventions.weights) @ values


def first_and_last_scores(games: Sequence[Game], metric: str) -> tuple[float, float]:
    """Return the model's score before the first round, and that of all clients in the last."""
    smallest = games[0].coalitions.sum(axis=1).argmin()
    largest = games[-1].coalitions.sum(axis=1).argmax()
    return games[0].scores[metric][0, smallest], games[-1].scores[metric][-1, largest]


def model_improved(games: Sequence[Game], metric: str) -> bool:
    """Return whether a run's final model beats both its initial model and guessing in a metric."""
    scale = games[0].scales[metric]
    before, after = first_and_last_scores(games, metric)
    baselines = [before] if scale.chance is None else [before, scale.chance]
    gains = [scale.sign * (after - baseline) for baseline in baselines]
    return bool(min(gains) > ROUNDING)


def made_a_gain(games: Sequence[Game], metric: str, totals: np.ndarray) -> bool:
    """Return whether a run's model improved, so that there is something to pay for.

    By ``metric``, the final model must beat both the initial model and random guessing. Some entry
    of ``totals``, the clients' values summed over the rounds, must also be positive. ``games`` hold
    the scores in each round.
    """
    return model_improved(games, metric) and bool(totals.max() > ROUNDING)


def total_stderr(
    games: Sequence[Game], conventions: Conventions, last: int | None = None
) -> np.ndarray:
    """Return the standard error, from sampling coalitions, of each client's total to ``last``.

    A client's total is the weighted sum of its values, such as Shapley values, over the rounds.
    ``last`` is the last round that counts, or None for all. ``games`` hold the coalitions' scores,
    and ``conventions`` says how they become values.
    """
    stderr = round_values(games, conventions).stderr[:last]
    return np.sqrt(round_weights(len(stderr), conventions.weights) ** 2 @ stderr**2)


def totals_by_halting_round(values: np.ndarray, scheme: str) -> np.ndarray:
    """Return the clients' weighted totals for every round R at which counting could stop.

    ``values`` and the result are rounds × clients, and row R − 1 holds the totals of the first R
    rounds. ``scheme`` names the rounds' weights, "linear" or "uniform".
    """
    summed = values.cumsum(axis=0)
    if scheme == "uniform":
        return summed
    return summed.cumsum(axis=0) / np.arange(1, len(values) + 1)[:, None]
