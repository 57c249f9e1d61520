"""What a Flower strategy sends its clients is followed, or refused by name."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.common import FitIns
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

from fedsweep import InputError
from fedsweep.runner.configs import read_study
from fedsweep.sweep.executor import FederationExecutor
from tests.support import TINY

HERE = "tests.flower.test_instructions"
SGD = {"optimizer": "sgd", "lr": 0.03}


class Sends(FedAvg):
    def __init__(self, settings, first=1):
        super().__init__()
        self.settings, self.first = settings, first

    def configure_train(self, server_round, arrays, config, grid):
        config.update(self.settings if server_round >= self.first else {})
        return super().configure_train(server_round, arrays, config, grid)


class Decay(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["learning-rate"] = 0.03 * 0.5 ** (server_round - 1)
        return super().configure_train(server_round, arrays, config, grid)


class DecayInPlace(FedAvg):
    """As Flower's tutorial does it."""

    def configure_train(self, server_round, arrays, config, grid):
        if server_round > 1:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


class LegacyDecay(legacy.FedAvg):
    def __init__(self):
        super().__init__(on_fit_config_fn=lambda n: {"lr": str(0.03 * 0.5 ** (n - 1)), "round": n})


class OnlyOneLearns(legacy.FedAvg):
    def configure_fit(self, server_round, parameters, client_manager):
        sent = super().configure_fit(server_round, parameters, client_manager)
        return [(c, FitIns(parameters, {"lr": 0.03 * (c.cid == "2")})) for c, _ in sent]


class Perturbs(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        moved = ArrayRecord({name: Array(2 * array.numpy()) for name, array in arrays.items()})
        return super().configure_train(server_round, moved, ConfigRecord(), grid)


def study_of(strategy, **training):
    return read_study(TINY | {"seeds": 1, "strategies": [strategy], "training": SGD | training})


def trained(strategy, **training):
    (run,) = (study := study_of(strategy, **training)).identified()
    return FederationExecutor([run.spec], study.data_for(run.group), 0).engine.run([run.spec])[0]


@pytest.mark.parametrize("name", ["Decay", "DecayInPlace", "LegacyDecay"])
def test_a_rate_is_followed(name):
    found, wanted = trained(f"{HERE}:{name}"), {"kind": "exponential", "rate": 0.5}
    torch.testing.assert_close(found.model, trained("FedAvg", schedule=wanted).model)
    assert not torch.allclose(found.model, trained("FedAvg").model, atol=1e-3)
    assert found.spec.strategy.instructs  # So runs that ignored the rate are not reused.


@pytest.mark.parametrize(
    "settings", [{"batch-size": 20, "momentum": 0.5}, {"local_steps": 3, "weight_decay": 0.1}]
)
def test_other_settings_are_followed(settings):
    ours = {key.replace("-", "_"): value for key, value in settings.items()}
    found = trained({"name": f"{HERE}:Sends", "settings": settings})
    torch.testing.assert_close(found.model, trained("FedAvg", **ours).model)


def test_each_client_follows_its_own_settings():
    game = trained(f"{HERE}:OnlyOneLearns").games[0]
    alone = game.utilities[[1, 2, 4], 1] - game.utilities[0, 1]
    np.testing.assert_allclose(alone[[0, 2]], 0, atol=1e-6)
    assert alone[1] < -0.01


def test_flowers_own_strategies_keep_their_runs():
    prox = {"name": "flwr.serverapp.strategy:FedProx", "proximal_mu": 0.5}
    assert study_of(prox).identified()[0].spec.strategy.instructs is None


CLIPPING = {
    "name": "flwr.serverapp.strategy:DifferentialPrivacyClientSideFixedClipping",
    "strategy": {"name": "flwr.serverapp.strategy:FedAvg"},
    **{"noise_multiplier": 0.1, "clipping_norm": 1.0, "num_sampled_clients": 3},
}


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        ({"name": f"{HERE}:Sends", "settings": {"dropout": 0.1}, "first": 3}, "setting 'dropout'"),
        ({"name": f"{HERE}:Sends", "settings": {"epochs": 0.5}}, "epochs = 0.5, which is out of"),
        (f"{HERE}:Perturbs", "other arrays than the global model"),
        (CLIPPING, "setting 'clipping_norm'"),
    ],
)
def test_the_rest_is_refused_before_any_training(strategy, cause):
    with pytest.raises(InputError, match=cause):
        study_of(strategy).identified()


@pytest.mark.parametrize("api", ["serverapp", "server"])
def test_a_free_rider_adds_nothing_under_server_side_clipping(api):
    private = CLIPPING | {
        "name": f"flwr.{api}.strategy:DifferentialPrivacyServerSideFixedClipping",
        "strategy": {"name": f"flwr.{api}.strategy:FedAvg"},
        **{"noise_multiplier": 0.0, "clipping_norm": 100.0},
    }
    study = read_study(
        TINY | {"seeds": 1, "strategies": [private, "FedAvg"], "scenarios": "free_rider"}
    )
    specs = [run.spec for run in study.identified()]
    clipped, plain = FederationExecutor(specs, study.data_for(("digits", 0)), 0).engine.run(specs)
    np.testing.assert_allclose(clipped.games[0].utilities, plain.games[0].utilities, atol=1e-4)
