"""This module tries an estimator of Shapley values on stored exact games, with no training.

The estimator draws its coalitions as it would in a run, and looks up their stored scores.
"""

from dataclasses import replace

import numpy as np

from fedsweep.games.estimators import least_budget, sample
from fedsweep.games.game import Game
from fedsweep.metrics import is_fraction
from fedsweep.results.federations import StoredRun
from fedsweep.seeds import derive


def replayed(run: StoredRun, estimator: str, budget: int, metric: str) -> StoredRun | None:
    """Return an exactly valued run as it would be had ``estimator`` sampled its coalitions.

    ``budget`` is the most coalitions for a round, and ``metric`` is the one that is paid on. The
    result is None if the budget is too small for the estimator, or covers every coalition.
    """
    players = max(int(game.coalitions.any(axis=0).sum()) for game in run.games)
    if not least_budget(estimator, players) <= budget < 2**players:
        return None
    # GTG's tolerance suits a score from 0 to 1.
    guide = metric if is_fraction(metric) else run.metrics[0]
    rounds = [game.select([number]) for game in run.games for number in range(game.rounds)]
    games = [
        _sampled(game, estimator, budget, guide, derive("replay", run.run_id, budget, number))
        for number, game in enumerate(rounds)
    ]
    return replace(run, games=games, budget=budget)


def _sampled(game: Game, estimator: str, budget: int, guide: str, seed: int) -> Game:
    """Return the part of one round's exact game that an estimator draws."""
    players = int(game.coalitions.any(axis=0).sum())
    if 2**players <= budget:
        return game
    bits = 1 << np.arange(players)
    (utilities,) = game.scores[guide]
    drawn, _, method = sample(
        lambda coalitions: utilities[coalitions @ bits], players, budget, seed, estimator
    )
    return replace(game.select(coalitions=drawn @ bits), method=method)
