"""A scenario that changes examples trains as a dataset that held them from the start would."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsweep.data.dataset import Dataset
from fedsweep.data.resident import ResidentData
from fedsweep.data.scenarios import Scenario
from fedsweep.federation.clients import clients_of
from fedsweep.federation.settings import Scoring, ValuationSettings
from fedsweep.sweep.executor import build_engine
from tests.federation.test_engine import BASE
from tests.support import CPU, engine


def negate(x, y, rng):
    return -x, y[::-1]


@pytest.mark.parametrize("backend", ["kernels", "plain"])
@pytest.mark.parametrize("regression", [False, True])
def test_it_equals_training_on_a_changed_dataset(backend, regression):
    x = np.random.default_rng(0).normal(size=(160, 5)).astype(np.float32)
    y = x[:, 0].astype(float) if regression else (x[:, 0] > 0).astype(int)
    dataset = Dataset(
        x[:120], y[:120], x[120:], y[120:], 1 if regression else 2, regression=regression
    )
    clean = replace(BASE, scoring=Scoring(("r2",)) if regression else None)
    spec = replace(clean, scenario=Scenario(f"{__name__}:negate", (0, 2)))

    def final_models(specs, dataset):
        data = ResidentData(dataset, CPU.device, standardize=False)
        return [run.model for run in build_engine(specs, data, CPU, backend).run(specs)]

    changed = replace(dataset, x_train=x[:120].copy(), y_train=y[:120].copy())
    for client in np.array(clients_of(clean, dataset))[[0, 2]]:
        rows = client.rows
        changed.x_train[rows], changed.y_train[rows] = negate(x[rows], y[rows], None)
    _, found, beside = final_models([replace(spec, seed=1), spec, clean], dataset)
    torch.testing.assert_close(found, *final_models([clean], changed))
    assert torch.equal(beside, *final_models([clean], dataset))
    assert not torch.allclose(found, beside, atol=1e-4)


def history(updates, sizes, clients, layers, state):
    """A client's number in tens, and how many rounds it has taken part in."""
    assert sum(np.prod(shape) for _, shape in layers) == updates.shape[1]
    assert layers[0][0].endswith("weight") and layers[0][1][1] == 64
    for client in clients:
        state[client] = state.get(client, 0) + 1
    return [10 * client + state[client] for client in clients]


def test_a_measure_keeps_its_state_by_client_and_a_repeated_round_finds_it_unchanged():
    measures = ValuationSettings(measures=((f"{__name__}:history", ""),))
    stack = engine()
    state = stack.start(replace(BASE, participation=2, rounds=5, valuation=measures))
    while not state.finished:
        stack.advance([state])
        (state,) = stack.advance([state])
    present = np.array([np.isin(range(4), game.participants) for game in state.games])
    expected = present * (10 * np.arange(4) + present.cumsum(axis=0))
    assert np.array_equal(np.array(state.measured)[:, 0], expected)
