"""A frozen backbone runs once, is not copied, and changes no result."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedsweep import InputError
from fedsweep.federation.catalogue import DEFAULTS, builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import Strategy, Training, ValuationSettings
from fedsweep.sweep.executor import _aggregation_rule
from fedsweep.training.backends.operators.backend import Operators
from fedsweep.training.custom import CustomNetwork
from tests.federation.test_engine import BASE
from tests.support import CPU
from tests.training.test_modules import assert_like_plain_loop, operators

TRAIN, TEST = 150, 40


class Convolved(TorchDispatchMode):
    """Counts the examples that pass through a convolution of colour images."""

    examples = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ == "convolution" and args[0].shape[1] == 3:
            self.examples += len(args[0])
        return func(*args, **kwargs or {})


def examples_convolved(engine, rounds):
    """Return how many examples reach the backbone in a run with all its coalitions."""
    assert engine.backend.runner
    with Convolved() as convolved:
        engine.run([spec_for(rounds=rounds, local_epochs=2)])
    return convolved.examples


class Tuned(nn.Module):
    """A head on a frozen backbone. The backbone is drawn from the run's seed."""

    def __init__(self, middle="none", keep_in_eval=False):
        super().__init__()
        layer = {"none": nn.Identity(), "dropout": nn.Dropout(0.3), "norm": nn.BatchNorm2d(6)}
        self.backbone = nn.Sequential(
            *(nn.Conv2d(3, 6, 3), layer[middle], nn.ReLU(), nn.Conv2d(6, 8, 3, 2), nn.Flatten())
        ).requires_grad_(False)
        self.head = nn.Linear(128, 4)
        self.keep_in_eval = keep_in_eval

    def train(self, mode=True):
        super().train(mode)
        self.backbone.train(mode and not self.keep_in_eval)
        return self

    def forward(self, x):
        return self.head(self.backbone(x))


class Opaque(nn.Module):
    """It cannot be traced, like many a library's backbone."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 9)

    def forward(self, x):
        if x.shape[1] != 3:
            raise ValueError
        return self.conv(x).flatten(1)


def with_opaque_backbone():
    return nn.Sequential(Opaque().requires_grad_(False), nn.Linear(128, 4))


class Adapted(Tuned):
    """A low-rank adapter reads the middle of the backbone, and is added to its end."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Sequential(nn.Flatten(), nn.Linear(600, 2), nn.Linear(2, 128))

    def forward(self, x):
        middle = self.backbone[0](x)
        end = self.backbone[4](self.backbone[3](middle))
        return self.head(end + self.adapter(middle))


class Centring(Tuned):
    """An example's features depend on the rest of its batch."""

    def forward(self, x):
        return self.head(self.backbone(x - x.mean(0)))


def tuned(name="Tuned", augment=False, **args):
    return operators(f"{__name__}:{name}", args, augment)


def spec_for(**changes):
    return replace(BASE, training=Training("tuned", lr=0.01, batch_size=16), **changes)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Tuned", {}),
        ("Tuned", {"middle": "dropout"}),
        ("Tuned", {"middle": "dropout", "keep_in_eval": True}),
        ("Tuned", {"middle": "norm"}),
        ("Tuned", {"middle": "norm", "keep_in_eval": True}),
        ("with_opaque_backbone", {}),
        ("Adapted", {}),
    ],
)
def test_the_backbone_runs_once_and_results_are_those_of_a_plain_loop(name, args):
    assert_like_plain_loop(tuned(name, **args))
    assert examples_convolved(tuned(name, **args), rounds=3) == TRAIN + TEST


def test_augmented_images_pass_through_the_backbone_and_test_images_only_once():
    assert_like_plain_loop(tuned(augment=True))
    assert examples_convolved(tuned(augment=True), rounds=3) == 3 * 2 * TRAIN + TEST


def test_a_workers_next_shard_reuses_the_features_of_the_same_backbone():
    data = tuned().data

    def shard(identity):
        network = tuned().network
        network.identity = identity
        return Engine(Operators(network, data, CPU))

    seen = [examples_convolved(shard(identity), rounds=1) for identity in "aab"]
    assert seen == [TRAIN + TEST, 0, TRAIN + TEST]


def test_features_that_depend_on_the_batch_are_not_kept():
    engine = tuned("Centring")
    assert_like_plain_loop(engine)
    assert engine.backend.runner.training_split is None


def test_frozen_weights_are_not_in_the_clients_models():
    head = 128 * 4 + 4
    assert tuned(middle="norm", keep_in_eval=True).network.lengths == [128 * 4, 4]
    # A BatchNorm that is left in training mode still updates its two statistics and its count.
    assert sum(tuned(middle="norm").network.lengths) == head + 6 + 6 + 1


@pytest.mark.parametrize(
    "strategy", [*map(builtin, DEFAULTS), Strategy("flwr.serverapp.strategy:FedAdam")], ids=str
)
def test_every_strategy_gives_the_games_of_a_model_that_holds_its_frozen_weights(
    strategy, monkeypatch
):
    def games():
        engine = tuned()
        engine.rules = lambda spec: _aggregation_rule(engine.network, spec)
        runs = engine.run(
            [
                spec_for(strategy=strategy, seed=seed, rounds=2, valuation=valuation)
                for seed in (0, 1)
                for valuation in (ValuationSettings(), ValuationSettings(rule="direction"))
            ]
        )
        return np.concatenate([game.utilities[:, 1] for run in runs for game in run.games])

    found = games()
    monkeypatch.setattr(CustomNetwork, "_find_fixed", lambda self, module: [])
    np.testing.assert_allclose(found, games(), rtol=2e-3)


class Drifting(Tuned):
    """It changes a frozen weight, but only on a full batch."""

    def forward(self, x):
        if len(x) > 8:
            self.backbone[3].bias.add_(1)
        return super().forward(x)


def test_a_model_that_changes_its_frozen_weights_is_refused():
    with pytest.raises(InputError, match="changed a frozen parameter"):
        tuned("Drifting", augment=True).run([spec_for()])
