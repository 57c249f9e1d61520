"""Models that run as one ordinary module give the results of a plain PyTorch loop."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsweep.data.dataset import from_arrays
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import Training
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.operators import single
from fedsweep.training.backends.operators.backend import Operators
from fedsweep.training.builtin_models import MODELS
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network
from tests.federation.test_engine import BASE
from tests.support import CPU, images
from tests.training.reference import GPU
from tests.training.test_training import ragged_jobs
from workflows.benchmarks.plain_training import train_plainly

SGD = Algorithm("sgd", 0.002, 16, 0.9)


def operators(model, args=None, augment=False, hardware=CPU, precision="float32"):
    """Return an engine for a built-in model or one of a test's, on PyTorch's operators."""
    dataset = from_arrays(**images(shape=(12, 12, 3)))
    data = ResidentData(dataset, hardware.device, augment)
    network = build_network(model, dataset.shape, dataset.classes, args)
    return Engine(Operators(network, data, hardware, precision))


def plain_outputs(engine, model):
    module = engine.network.module()
    engine.network.load(module, model)
    with torch.no_grad():
        return module.eval()(engine.data.x_test.clone())


def assert_like_plain_loop(engine, algorithm=SGD):
    jobs = ragged_jobs(engine)
    wanted = train_plainly(engine.network, engine.data, jobs, algorithm)
    found = engine.backend.train(jobs, algorithm)
    count = engine.network.trainable
    learnt = (wanted - jobs[0].start)[:, :count].norm()
    assert (found - wanted)[:, :count].norm() < 0.01 * learnt
    torch.testing.assert_close(found[:, count:], wanted[:, count:], rtol=0.01, atol=0.01)
    for outputs, model in zip(engine.backend.outputs(wanted), wanted, strict=True):
        torch.testing.assert_close(outputs, plain_outputs(engine, model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "shape", "classes", "parameters"),
    [
        ("cnn", (1, 28, 28), 10, 1_663_370),  # As the FedAvg paper gives it.
        ("resnet8", (3, 32, 32), 10, 78_042),
        ("resnet20", (3, 32, 32), 10, 272_474),
        ("resnet18", (3, 224, 224), 1000, 11_689_512),  # As torchvision gives it.
    ],
)
def test_the_models_have_their_published_sizes(model, shape, classes, parameters):
    assert build_network(model, shape, classes).trainable == parameters


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 10), ((3, 40, 32), 100)])
def test_a_models_size_is_known_without_building_it(model, shape, classes):
    network = build_network(model, shape, classes)
    size = MODELS[model].size(shape, classes)
    assert size.weights == network.size
    assert 0.3 < size.activations / network.floats_per_example() < 1.5


@pytest.mark.parametrize(("norm", "kind"), [("batch", nn.BatchNorm2d), ("group", nn.GroupNorm)])
@pytest.mark.parametrize("model", ["cnn", "resnet8", "resnet18"])
def test_norm_chooses_the_normalisation_layers(model, norm, kind):
    layers = build_network(model, (1, 12, 12), 4, {"norm": norm}).module().modules()
    assert {type(layer) for layer in layers} & {nn.BatchNorm2d, nn.GroupNorm} == {kind}


@pytest.mark.parametrize(("norm", "folded"), [("batch", 9), ("group", 0)])
@pytest.mark.parametrize("augment", [False, True])
def test_a_resnet_trains_and_scores_like_a_plain_loop(norm, folded, augment):
    engine = operators("resnet8", {"norm": norm}, augment)
    assert_like_plain_loop(engine)
    assert engine.backend.runner.format.channels_last
    assert len(engine.backend.runner._folded) == folded


class Flattening(nn.Module):
    """It drops activations of an image and flattens by ``view``, as PyTorch's tutorials do."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(400, 4)
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        x = self.drop(functional.relu(self.norm(self.conv(x))))
        return self.out(x.view(x.size(0), -1))


class Branching(Flattening):
    """It cannot be traced."""

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Reusing(Flattening):
    """It uses the convolution's result twice, and adds to it in place."""

    def forward(self, x):
        raw = self.conv(x)
        normalised = self.norm(raw)
        normalised += raw
        return self.out((normalised + raw).flatten(1))


class Strided(Flattening):
    """Its result depends on the memory format."""

    def forward(self, x):
        x = self.conv(x)
        return self.out(self.norm(x.as_strided(x.shape, (400, 100, 10, 1))).flatten(1))


@pytest.mark.parametrize(
    ("name", "channels_last", "folded"),
    [("Flattening", True, 1), ("Branching", True, 0), ("Reusing", True, 0), ("Strided", False, 0)],
)
def test_a_users_model_is_rewritten_only_where_that_changes_nothing(name, channels_last, folded):
    engine = operators(f"{__name__}:{name}")
    assert_like_plain_loop(engine)
    assert engine.backend.runner.format.channels_last == channels_last
    assert len(engine.backend.runner._folded) == folded


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_a_replayed_step_trains_like_an_ordinary_one(optimizer, monkeypatch):
    algorithm = Algorithm(optimizer, 0.002, 8, 0.9, proximal_mu=0.1)
    engine = operators("resnet8", augment=True)
    jobs = ragged_jobs(engine)
    wanted = engine.backend.train(jobs, algorithm)
    captures = []

    def captured(step, reset):
        """Warm up as a capture on a GPU does, which changes the weights and the optimiser."""
        captures.append([(reset(), step()) for _ in range(3)])
        return step

    monkeypatch.setattr(single, "_replays_graphs", lambda device: True)
    monkeypatch.setattr(single, "captured", captured)
    assert engine.backend.train(jobs, algorithm).equal(wanted) and len(captures) == 1


def test_mixed_precision_learns():
    training = Training("resnet8", lr=0.01, batch_size=16, precision="bf16")
    (run,) = operators("resnet8", precision="bf16").run([replace(BASE, training=training)])
    assert run.scores[0] > 0.7


@GPU
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_resnet_on_a_real_card_agrees_with_the_cpu(norm):
    card = operators("resnet8", {"norm": norm}, hardware=Hardware(torch.device("cuda"), 2**31))
    cpu = operators("resnet8", {"norm": norm})
    algorithm = Algorithm("sgd", 0.002, 8, 0.9)
    wanted = cpu.backend.train(ragged_jobs(cpu), algorithm)
    found = card.backend.train(ragged_jobs(card), algorithm)
    assert (found.cpu() - wanted).norm() < 0.05 * (wanted - ragged_jobs(cpu)[0].start).norm()
    outputs = card.backend.outputs(wanted.cuda()).cpu()
    torch.testing.assert_close(outputs, cpu.backend.outputs(wanted), rtol=0.02, atol=0.02)
