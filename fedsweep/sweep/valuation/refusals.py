"""This module refuses to pay for rounds whose games do not show who contributed what."""

import math
from collections.abc import Sequence

import numpy as np

from fedsweep.errors import InputError, counted
from fedsweep.games.direction import MOST_OVERLAP, solve_direction
from fedsweep.games.rounds import why_clients_look_alike
from fedsweep.results.federations import StoredRun
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, round_weights

_NEGLIGIBLE_ABSENCE = 0.02
"""Absences are ignored if, on average, a client missed less than this fraction of the gain."""


def refuse_blind_rounds(run: StoredRun, first_round: int) -> None:
    """Refuse a run with a round whose scores cannot tell clients apart, as in secure aggregation.

    The error's message numbers the run's rounds from ``first_round``.
    """
    number = first_round
    for game in run.games:
        for losses in game.scores.get("loss", ()):
            cause = why_clients_look_alike(game.coalitions, losses, game.method)
            if cause:
                raise InputError(f"round {number} of run {run.run_id} cannot be paid for: {cause}")
            number += 1


def refuse_overlap(runs: Sequence[StoredRun], recorded: bool) -> None:
    """Refuse to pay by the direction rule if the clients' effects do not add up in some run.

    ``recorded`` says that the runs are of a Flower app, which decides the alternatives to name.
    """
    solved = [solve_direction(run.games) for run in runs]
    failing = [solution.overlap for solution in solved if not solution.adds_up]
    # A run that never lowered the loss has no values, and so a payout leaves it out. That is
    # sound for a few runs in a late period, and not for most of them.
    only_idle = not any(map(math.isfinite, failing))
    if not failing or (only_idle and len(failing) < len(runs) / 2):
        return
    where = f" in {len(failing)} of {counted(len(runs), 'run')}" if len(runs) > 1 else ""
    if math.isfinite(max(failing)):
        finding = (
            f"their overlap{where} reaches {max(failing):.2f}, and must be at most "
            f"{MOST_OVERLAP:g}. That happens when the clients hold very different data, such as "
            "different classes or wrong labels"
        )
    else:
        finding = (
            f"together their updates never lowered the loss{where}, so their overlap has no bound. "
            "That happens when the clients hold very different data, such as different classes, "
            "and in rounds in which the model overfits"
        )
    advice = _alternatives(recorded, has_shapley_games=all(run.other_games for run in runs))
    if len(failing) < len(runs):
        advice += ". Or choose other runs, with --strategy or --replicate"
    raise InputError(
        f"the direction rule cannot pay these clients, because their effects do not add up: "
        f"{finding}. The rule can then overpay a harmful client. {advice}"
    )


def _alternatives(recorded: bool, has_shapley_games: bool) -> str:
    """Return a sentence on the other ways to pay clients whom the direction rule cannot value."""
    if not recorded:
        return (
            "Pay by retraining with --valuation retrain, or by Shapley values with --valuation own "
            "or neutral, after adding that rule to the config's valuation.rule"
        )
    shapley = "Record again with valuation='own', and pay by Shapley values with --valuation own"
    if has_shapley_games:
        shapley = "Pay by Shapley values with --valuation own (or neutral, if so recorded)"
    return f"{shapley}; or, with the clients' data, retrain by `fedsweep value --method retrain`"


def refuse_absences(runs: Sequence[StoredRun], conventions: Conventions) -> None:
    """Refuse runs whose clients missed so much of the gain that pay would follow attendance.

    The first rounds make most of the gain, so missing one costs a client most of its pay.

    The gain is the model's improvement, and a client misses a round's gain by sitting it out. An
    ``InputError`` is raised if clients missed 2% or more of it on average. ``conventions`` gives
    the metric and the rounds' weights.
    """
    attendance = [_attendance(run) for run in runs]
    missed = []  # For each run, the fraction of the weighted gain that each client missed.
    for run, present in zip(runs, attendance, strict=True):
        gains = round_values(run.games, conventions).values.sum(axis=1).clip(min=0)
        gains *= round_weights(len(gains), conventions.weights)
        missed.append(gains @ ~present / (gains.sum() or 1))
    if np.mean(missed) < _NEGLIGIBLE_ABSENCE:
        return
    missed_by_client = np.mean(missed, axis=0)
    client = missed_by_client.argmax()
    round_count = max(len(present) for present in attendance)
    raise InputError(
        f"{runs[0].names[client]!r} missed rounds that made {missed_by_client[client]:.0%} "
        "of the gain, so the amounts would follow attendance and not data. "
        f"{_suggest_rounds(attendance, round_count)} To pay for "
        f"all rounds as they were, pass --rounds 1:{round_count}"
    )


def _suggest_rounds(attendance: Sequence[np.ndarray], round_count: int) -> str:
    """Return a sentence on the longest stretch of rounds that no client missed in any run.

    ``attendance`` has a boolean array (rounds × clients) for each run, and ``round_count`` is the
    longest run's number of rounds.
    """
    nobody_absent = [
        all(present[index].all() for present in attendance if index < len(present))
        for index in range(round_count)
    ]
    # Each row holds the start of a stretch and the index just after its end.
    stretches = np.flatnonzero(np.diff([False, *nobody_absent, False])).reshape(-1, 2)
    if len(stretches) == 0:
        return "No round had every client."
    start, end = stretches[np.diff(stretches).argmax()]
    return (
        f"Every client took part in rounds {start + 1} to {end}, which --rounds "
        f"{start + 1}:{end} pays for."
    )


def _attendance(run: StoredRun) -> np.ndarray:
    """Return whether each client took part in each round of a run (rounds × clients)."""
    return np.concatenate(
        [np.tile(game.coalitions.any(axis=0), (game.rounds, 1)) for game in run.games]
    )
