"""Class weights, amounts, weight decay and named metrics, on each of the three ways to train."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsweep.data.dataset import from_arrays
from fedsweep.data.partition import Client, Split, build_clients
from fedsweep.data.resident import ResidentData
from fedsweep.data.scenarios import Scenario, apply_scenario
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Scoring, Training
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.jobs import PADDING, Job
from fedsweep.training.models import build_network
from tests.support import CPU
from tests.training.reference import job_of, trained_by_torch

PATHS = pytest.mark.parametrize("path", ["kernels", "stacked", "single"])
SGD = Algorithm("sgd", lr=0.01, batch_size=23, momentum=0.9)


def engine(path, regression=False, hardware=CPU):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(160, 5))
    y = 5e4 + 1e4 * (x[:, 0] + 0.2 * rng.normal(size=160))
    y = y if regression else y > 5.8e4
    dataset = from_arrays(x[:100], y[:100], x[100:], y[100:], regression=regression)
    network = build_network("mlp", dataset.shape, dataset.classes)
    data = ResidentData(dataset, hardware.device)
    backend = choose_backend(network, data, hardware, "auto" if path == "kernels" else "plain")
    backend.stacked = path != "single"
    assert (backend.name == "kernels") == (path == "kernels")
    return Engine(backend)


def module_at(stack, weights):
    module = stack.network.module().double()
    vector_to_parameters(weights.double(), module.parameters())
    return module


def check(stack, training, optimizer, loss):
    """``loss`` is of outputs and row numbers."""
    dataset = stack.data.dataset
    client = Client(np.arange(100), np.arange(100) if dataset.regression else dataset.y_train)
    job = Job(stack.network.initial(0), client, 2, 0)
    module = module_at(stack, job.start)
    optimizer = optimizer(module.parameters())
    for rows, labels, _ in zip(*job.batches(training.batch_size), strict=True):
        real = torch.tensor(rows[labels != PADDING]).long()
        optimizer.zero_grad()
        loss(module(stack.data.batch(real[None], None)[0].double()), real).backward()
        optimizer.step()
    wanted = parameters_to_vector(module.parameters()).detach()
    found = stack.backend.train([job], training)[0]
    assert (found - wanted).norm() < 2e-3 * (wanted - job.start).norm()


def sgd(parameters, **more):
    return torch.optim.SGD(parameters, 0.01, 0.9, **more)


@PATHS
@pytest.mark.parametrize("given", ["balanced", (0.5, 7.0)])
def test_class_weights(path, given):
    stack = engine(path)
    y = stack.data.dataset.y_train
    weights = compute_class_weight(
        given if given == "balanced" else dict(enumerate(given)), classes=np.arange(2), y=y
    )

    def loss(outputs, rows):
        labels = torch.tensor(y)[rows]
        return functional.cross_entropy(
            outputs, labels, torch.tensor(weights), reduction="none"
        ).mean()

    check(stack, replace(SGD, class_weights=given), sgd, loss)


@PATHS
def test_amounts(path):
    stack = engine(path, regression=True)
    y = stack.data.dataset.y_train
    targets = torch.tensor((y - y.mean()) / y.std())
    check(stack, SGD, sgd, lambda outputs, rows: functional.mse_loss(outputs[:, 0], targets[rows]))


@PATHS
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("sgd", lambda p: sgd(p, weight_decay=0.5)),
        ("adam", lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.5)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.5)),
    ],
)
def test_weight_decay(path, name, optimizer):
    stack = engine(path)
    y = torch.tensor(stack.data.dataset.y_train)
    training = replace(SGD, optimizer=name, weight_decay=0.5)
    check(stack, training, optimizer, lambda out, rows: functional.cross_entropy(out, y[rows]))


@PATHS
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_correction_is_added_to_its_own_jobs_gradient(path, optimizer):
    backend, algorithm = engine(path).backend, replace(SGD, optimizer=optimizer)
    jobs = [job_of(backend, 0, 50, 2, corrected) for corrected in (True, False)]
    corrected, plain = backend.train(jobs, algorithm)
    for job, found in zip(jobs, (corrected, plain), strict=True):
        wanted = trained_by_torch(backend, job, algorithm)
        assert (found - wanted).norm() < 0.01 * (corrected - plain).norm()


def test_a_label_outside_the_table_never_reaches_a_kernel():
    stack = engine("kernels", regression=True)
    job = Job(stack.network.initial(0), Client(np.arange(3), np.array([0, 1, 100])), 1, 0)
    with pytest.raises(IndexError, match="outside the 100"):
        stack.backend.train([job], SGD)


@PATHS
@pytest.mark.parametrize("regression", [False, True])
def test_a_federation_stores_the_scores_of_its_models(path, regression):
    stack = engine(path, regression)
    names = ("loss", "r2", "rmse") if regression else ("accuracy", "loss", "auc", "f1")
    spec = RunSpec(
        "toy", 3, 3, 1.0, 0, 2, builtin("FedAvg"), training=Training("mlp", "sgd", 0.01, 23, 0.9)
    )
    (run,) = stack.run([replace(spec, scoring=Scoring(names, 1))])
    outputs = module_at(stack, run.model)(stack.data.x_test.double()).detach()
    train, y = stack.data.dataset.y_train, stack.data.dataset.y_test
    if regression:
        guess = train.mean() + train.std() * outputs[:, 0].numpy()
        error = sk.mean_squared_error(y, guess)
        wanted = error / train.var(), sk.r2_score(y, guess), error**0.5
        assert wanted[1] > 0.7
    else:
        p = outputs.softmax(1)[:, 1].numpy()
        wanted = sk.accuracy_score(y, p > 0.5), sk.log_loss(y, p), sk.roc_auc_score(y, p)
        wanted += (sk.f1_score(y, p > 0.5),)
        (plain,) = stack.run([spec])
        assert torch.equal(plain.model, run.model)
        assert run.games[-1].utilities[:, :2] == pytest.approx(plain.games[-1].utilities, 1e-5)
    assert run.games[-1].utilities[-1] == pytest.approx(wanted, 1e-4)
    assert tuple(run.games[-1].utilities[0]) == run.games[-2].outcome


def test_label_skew_and_noise_of_amounts():
    dataset, rng = engine("stacked", regression=True).data.dataset, np.random.default_rng(0)
    noisy = Scenario("label_noise", 0, 0.5)
    honest = build_clients(dataset, 2, 0.01, Split("label"), rng)
    first, second = apply_scenario(honest, noisy, dataset, rng)
    assert (first.labels != first.rows).mean() == 0.5 and (second.labels == second.rows).all()
    deciles = dataset.y_train.argsort().argsort() // 10
    assert len(set(deciles[first.rows]) & set(deciles[second.rows])) <= 1
