"""The direction rule in simulated rounds, against plain PyTorch modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedsweep.data.scenarios import Scenario
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import ValuationSettings
from fedsweep.games.direction import AFTER, BEFORE, FIRST_LEFT_OUT, HALF_STEP, WHOLE_STEP
from tests.federation.test_engine import BASE, EIGHT, same
from tests.games.test_direction import steps_by_definition
from tests.support import engine
from tests.training.test_training import PATHS

DIRECTION = ValuationSettings(rule="direction")


def with_batch_norm():
    layers = [nn.Linear(64, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4)]
    return nn.Sequential(nn.Flatten(), *layers)


def expected_losses(stack, federation):
    """The losses of the next round's steps, from the clients' models by the definition."""
    (updates,) = stack._train(stack._cohorts(federation))
    count, clients = stack.network.trainable, updates.clients.cpu().double().numpy()
    start = federation.model.cpu().double().numpy()[:count]
    buffers = np.average(clients[:, count:], axis=0, weights=updates.sizes)
    steps = steps_by_definition(clients[:, :count] - start, updates.sizes)
    models = torch.tensor(np.array([[*(start + step), *buffers] for step in steps])).float()
    return stack.backend.score(models.to(federation.model.device))[:, 1].tolist()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", ["mlp", f"{__name__}:with_batch_norm"])
def test_each_round_scores_the_steps_of_the_definition(path, model):
    stack = engine(model, **path)
    spec = replace(BASE, strategy=builtin("FedYogi"), valuation=DIRECTION, participation=3)
    federation = stack.start(spec)
    while not federation.finished:
        before, expected = federation.scores, expected_losses(stack, federation)
        (federation,) = stack.advance([federation])
        game = federation.games[-1]
        assert len(game.participants) == 3 and len(game.utilities) == 3 + 4
        assert game.utilities[WHOLE_STEP:, 1] == pytest.approx(expected, rel=1e-4)
        assert tuple(game.utilities[BEFORE]) == before
        assert tuple(game.utilities[AFTER]) == federation.scores


def test_it_changes_neither_training_nor_the_games_beside_it():
    alone = engine().run(EIGHT)
    both = engine().run([*EIGHT, *(replace(spec, valuation=DIRECTION) for spec in EIGHT)])
    for plain, own, direction in zip(alone, both[:8], both[8:], strict=True):
        assert same(plain, own) and torch.equal(plain.model, direction.model)
        assert {game.method for game in direction.games} == {"direction"}


@pytest.mark.parametrize("kind", ["free_rider", "replay"])
def test_a_client_that_does_not_train_has_no_effect_under_any_strategy(kind):
    scenario = Scenario(kind, 1)
    specs = [replace(spec, valuation=DIRECTION, scenario=scenario) for spec in EIGHT]
    for federation in engine().run(specs):
        for game in federation.games:
            effects = game.utilities[FIRST_LEFT_OUT:, 1] - game.utilities[HALF_STEP, 1]
            assert (effects != 0).tolist() == [True, False, True, True]


def test_the_replaying_client_sends_the_last_global_update():
    stack = engine()
    first = stack.start(replace(BASE, scenario=Scenario("replay", 0)))
    (second,) = stack.advance([first])
    assert torch.equal(stack._train(stack._cohorts(first))[0].clients[0], first.model)
    sent = stack._train(stack._cohorts(second))[0].clients[0]
    torch.testing.assert_close(sent - second.model, second.model - first.model)


def test_retraining_replays_as_a_run_by_rounds_does():
    spec = replace(BASE, scenario=Scenario("replay", 0))
    retraining = replace(spec, valuation=ValuationSettings(rule="retrain"))
    (by_rounds,), (retrained,) = engine().run([spec]), engine().run([retraining])
    assert retrained.scores[0] == pytest.approx(by_rounds.scores)
