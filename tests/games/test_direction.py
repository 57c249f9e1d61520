"""The direction rule's arithmetic, against the vectors themselves and against worked examples."""

import numpy as np
import pytest

from fedsweep.games.direction import (
    angles_between,
    find_replays,
    has_direction_layout,
    scored_coalitions,
    solve_direction,
    step_weights,
)
from fedsweep.games.game import Game, Scale


def steps_by_definition(updates, sizes):
    """The whole step, the half step, and the half step without each client."""
    weights = np.asarray(sizes) / sum(sizes)
    parts = [w * u / (np.linalg.norm(u) or 1) for w, u in zip(weights, updates, strict=True)]
    scale = np.linalg.norm(weights @ updates) / np.linalg.norm(sum(parts))
    without = [sum(parts[:k] + parts[k + 1 :]) + 0 * parts[0] for k in range(len(parts))]
    return scale * np.array([2 * sum(parts), sum(parts), *without]) / 2


def game(before, whole, effects):
    """One round, whose half step has the loss 1."""
    losses = [before, whole, whole, 1, *(1 + effect for effect in effects)]
    coalitions = scored_coalitions(len(effects))
    return Game(coalitions, {"loss": np.array([losses])}, {"loss": Scale(True)}, "direction")


@pytest.mark.parametrize("clients", [1, 2, 7])
def test_the_weights_give_the_steps_of_the_definition(clients):
    rng = np.random.default_rng(clients)
    updates = rng.normal(size=(clients, 30)) * rng.uniform(0.1, 9, (clients, 1))
    sizes = rng.integers(1, 500, clients)
    weights = step_weights(updates @ updates.T, sizes, np.zeros(clients, bool))
    assert weights @ updates == pytest.approx(steps_by_definition(updates, sizes))


@pytest.mark.parametrize("updates", [np.zeros((2, 3)), np.array([[1.0, 0, 0], [-1, 0, 0]])])
def test_updates_that_cancel_or_are_nothing_give_no_step(updates):
    weights = step_weights(updates @ updates.T, np.array([5, 5]), np.zeros(2, bool))
    assert np.isfinite(weights).all() and not (weights[:2] @ updates).any()


def test_progress_is_divided_by_the_positive_effects():
    games = [game(2.0, 1.2, [0.3, 0.1, -0.2]), game(1.3, 1.0, [0.0, 0.06, 0.12])]
    values, overlap = solve_direction(games)
    # The second round gains 0.3, of which the first round's step had already reached 0.1.
    assert values == pytest.approx(np.array([[0.6, 0.2, 0], [0, 0.2 / 3, 0.4 / 3]]))
    assert overlap == pytest.approx(0.8 * (0.4 / 0.8) + 0.2 * (0.18 / 0.3))


def test_ground_that_a_strategy_loses_is_not_paid_for_twice():
    first = game(2.0, 1.0, [0.4, 0.2])
    regained = [game(9.0, 1.5, [0.0, 4.0]), game(1.5, 1.6, [3.0, 0.0])]
    alone, with_more = solve_direction([first]), solve_direction([first, *regained])
    assert with_more.values.sum(axis=0) == pytest.approx(alone.values.sum(axis=0))
    assert with_more.overlap == alone.overlap


@pytest.mark.parametrize(
    ("round_game", "adds_up"),
    [
        (game(2.0, 1.5, [0.2, 0.29]), True),
        (game(2.0, 1.5, [0.2, 0.31]), False),
        (game(2.0, 2.1, [0.1, 0.1]), False),
        (game(2.0, 1.9, [0.5]), True),
        (game(2.0, 1.9, [0.5, 0.0]), True),
    ],
)
def test_effects_add_up_unless_they_exceed_the_gain_of_several_clients(round_game, adds_up):
    assert solve_direction([round_game]).adds_up == adds_up


def test_a_replay_is_told_from_an_honest_update_that_hardly_turns():
    previous = {0: 0.9, 1: 0.01, 2: 0.0, 3: np.nan, 4: 0.9}
    clients, angles = [0, 1, 2, 3, 4, 5], np.array([0.1, 0.012, 0.0, 0.0, np.nan, 0.8])
    # Client 1 has nearly all the data, and the strategy had picked the update of client 2.
    assert find_replays(angles, clients, previous).tolist() == [1, 0, 0, 1, 0, 0]
    assert not find_replays(angles, clients, {}).any()
    found = angles_between(np.array([0.0, -2, 0]), np.array([1.0, 1, 0]), 4)
    assert found == pytest.approx([np.pi / 2, np.pi, np.nan], nan_ok=True)


def test_the_layout_survives_renumbering_but_not_editing():
    coalitions = np.pad(scored_coalitions(3), ((0, 0), (1, 0)))
    assert has_direction_layout(coalitions[:, [2, 0, 3, 1]])
    assert not has_direction_layout(coalitions[:-1])
    assert not has_direction_layout(coalitions[::-1])
