"""Rounds that cannot be paid for as they stand, since their games do not show who did what."""

from collections.abc import Sequence

import numpy as np

from fedsweep.errors import InputError
from fedsweep.games.rounds import why_blind
from fedsweep.results.federations import StoredRun
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, round_weights

_NEGLIGIBLE = 0.02
"""A fraction of the budget."""


def refuse_blind_rounds(run: StoredRun, first: int) -> None:
    """``first`` is the number of the run's first round."""
    rounds = ((game, losses) for game in run.games for losses in game.scores.get("loss", ()))
    for number, (game, losses) in enumerate(rounds, first):
        if cause := why_blind(game.coalitions, losses):
            raise InputError(f"round {number} of run {run.run_id} cannot be paid for: {cause}")


def refuse_absences(runs: Sequence[StoredRun], conventions: Conventions) -> None:
    """The first rounds make most of the gain, so missing one costs a client most of its pay."""
    present = [_presence(run) for run in runs]
    missed = []
    for run, own in zip(runs, present, strict=True):
        gains = round_values(run.games, conventions).values.sum(axis=1).clip(min=0)
        gains *= round_weights(len(gains), conventions.weights)
        missed.append(gains @ ~own / (gains.sum() or 1))
    if np.mean(missed) < _NEGLIGIBLE:
        return
    client, longest = np.mean(missed, axis=0).argmax(), max(map(len, present))
    shared = [all(own[at].all() for own in present if at < len(own)) for at in range(longest)]
    edges = np.flatnonzero(np.diff([False, *shared, False])).reshape(-1, 2)
    advice = "No round had every client."
    if len(edges):
        start, end = edges[np.diff(edges).argmax()]
        advice = f"Every client took part in rounds {start + 1} to {end}, which --rounds "
        advice += f"{start + 1}:{end} pays for."
    raise InputError(
        f"{runs[0].names[client]!r} missed rounds that made {np.mean(missed, axis=0)[client]:.0%} "
        f"of the gain, so the amounts would follow attendance and not data. {advice} To pay for "
        f"all rounds as they were, pass --rounds 1:{longest}"
    )


def _presence(run: StoredRun) -> np.ndarray:
    """Rounds × clients."""
    return np.concatenate([np.tile(g.coalitions.any(axis=0), (g.rounds, 1)) for g in run.games])
