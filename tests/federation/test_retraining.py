from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsweep.federation import settings
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import RunSpec, Training, ValuationSettings
from fedsweep.games import shapley
from fedsweep.games.estimators import from_sample
from fedsweep.training.jobs import Job
from tests.support import engine
from workflows.benchmarks.plain_training import train_plainly

TRAINING = Training("mlp", lr=0.003, batch_size=16)
BASE = RunSpec("toy", 3, 3, 5.0, 0, 1, builtin("FedAvg"), training=TRAINING)
RETRAIN = replace(BASE, valuation=ValuationSettings(rule="retrain"))


def game_of(stack, spec):
    (state,) = stack.run([spec])
    return state.game(stack.data.dataset)[0][0]


def by_hand(stack, spec, members, momentum=0.0):
    """The loss of a federation of these clients alone, by PyTorch's own module and optimiser."""
    clients, data = stack.clients(spec), stack.data
    model, velocity = stack.network.initial(spec.model_seed), 0
    sizes = torch.tensor([float(len(clients[k].rows)) for k in members])
    for number in range(1, spec.rounds + 1):
        jobs = [Job(model, clients[k], 1, spec.batch_seed(number, k)) for k in members]
        trained = train_plainly(stack.network, data, jobs, spec.algorithm)
        velocity = momentum * velocity + (sizes / sizes.sum()) @ trained - model
        model = model + velocity
    stack.network.load(module := stack.network.module(), model)
    return torch.nn.functional.cross_entropy(module(data.x_test), data.y_test).item()


@pytest.mark.parametrize("backend", ["auto", "plain"])
@pytest.mark.parametrize("momentum", [0.0, 0.7])
def test_each_coalition_is_a_federation_of_its_own(backend, momentum):
    stack = engine(backend=backend)
    spec = replace(RETRAIN, strategy=builtin("FedAvgM", server_momentum=momentum))
    found = game_of(stack, spec).utilities
    wanted = [
        by_hand(stack, spec, [k for k in range(3) if mask >> k & 1], momentum)
        for mask in range(1, 8)
    ]
    np.testing.assert_allclose(found[1:, 1], wanted, rtol=2e-3)
    dataset = stack.data.dataset
    rates = np.bincount(dataset.y_train) / len(dataset.y_train)
    guess = (dataset.y_test == rates.argmax()).mean(), -np.log(rates[dataset.y_test]).mean()
    np.testing.assert_allclose(found[0], guess)


def test_work_is_shared_between_coalitions_strategies_and_valuations():
    stack, trained = engine(), []
    train = stack.backend.train
    stack.backend.train = lambda jobs, *rest: trained.append(len(jobs)) or train(jobs, *rest)
    median = replace(RETRAIN, strategy=builtin("FedMedian"))
    own, ours, theirs = stack.run([BASE, RETRAIN, median])
    # Round 1 is the same for all. Later, both strategies share each client alone.
    assert trained == [3, 3 + 2 * 9, 3 + 2 * 9]
    assert ours.curve == tuple(game.outcome for game in own.games)
    assert theirs.scores == engine().run([median])[0].scores


def test_the_lots_decide_nothing(monkeypatch):
    whole = game_of(engine(), RETRAIN)
    monkeypatch.setattr(settings, "_RETRAINED_CLIENTS", 6)
    stack = engine()
    (state,) = stack.run([RETRAIN])
    assert state.steps_done == RETRAIN.steps == 3 * 4
    assert np.array_equal(state.game(stack.data.dataset)[0][0].utilities, whole.utilities)


@pytest.mark.parametrize("method", ["regression", "permutation"])
def test_a_sampled_game_has_the_exact_ones_scores_and_covers_its_values(method):
    spec = replace(RETRAIN, clients=7, rounds=2)
    exact = game_of(engine(), spec).utilities[:, 1]
    sampled = game_of(engine(), replace(spec, valuation=ValuationSettings(method, 70, "retrain")))
    masks = sampled.coalitions @ 2 ** np.arange(7)
    assert len(set(masks)) <= 70 and np.array_equal(sampled.utilities[:, 1], exact[masks])
    estimate = from_sample(sampled.method, sampled.coalitions, sampled.utilities[:, 1])
    assert (np.abs(estimate.values - shapley(exact)) <= 3 * estimate.stderr).all()


def test_a_coalition_that_diverges_loses_the_run():
    (state,) = engine().run([replace(RETRAIN, training=Training("mlp", "sgd", 1e30, 16))])
    assert state.diverged and state.game(engine().data.dataset) == ([], {})


def test_a_replicate_can_have_its_own_initial_model():
    stack = engine()
    first, same, other = (stack.start(replace(BASE, replicate=1, initial=n)) for n in (None, 0, 1))
    assert torch.equal(first.model, same.model) and not torch.equal(first.model, other.model)
    assert first.sizes == other.sizes


def test_only_those_who_take_part_train_and_play():
    stack, spec = engine(), replace(BASE, clients=12, rounds=4, participation=3)
    (federation,), (yogi,) = (
        stack.run([spec]),
        stack.run([replace(spec, strategy=builtin("FedYogi"))]),
    )
    players = [game.participants for game in federation.games]
    assert len(set(players)) > 1 and players == [game.participants for game in yogi.games]
    assert all(
        game.coalitions.shape == (8, 3) and game.method == "exact" for game in federation.games
    )
    first = by_hand(stack, replace(spec, rounds=1), players[0])
    assert federation.games[0].outcome[1] == pytest.approx(first, rel=2e-3)
    assert federation.games[0].utilities[1, 1] == pytest.approx(
        by_hand(stack, replace(spec, rounds=1), players[0][:1]), rel=2e-3
    )


def test_cosine_is_that_of_each_update_with_the_mean():
    stack, spec = (
        engine(),
        replace(BASE, rounds=1, valuation=ValuationSettings(measures=(("cosine", ""),))),
    )
    start, (federation,) = stack.start(spec).model, stack.run([spec])
    jobs = [Job(start, c, 1, spec.batch_seed(1, k)) for k, c in enumerate(stack.clients(spec))]
    updates = stack.backend.train(jobs, spec.algorithm) - start
    wanted = torch.cosine_similarity(updates, (federation.model - start)[None])
    np.testing.assert_allclose(federation.measured[0][0], wanted, atol=1e-4)
    assert torch.equal(federation.model, engine().run([replace(BASE, rounds=1)])[0].model)
