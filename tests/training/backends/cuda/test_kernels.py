"""The CUDA kernels against PyTorch in double precision: on the emulator, and on a card if any.

workflows/benchmarks/gpu.py runs this file on a bare PyTorch image, so it imports nothing more.
"""

from dataclasses import replace

import pytest
import torch

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.cuda.backend import CudaKernels
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.tracing import trace
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network
from tests.training.reference import (
    GPU,
    SEEDS,
    check_gradient,
    check_optimisers,
    check_scores,
    check_training,
    drawn,
    job_of,
    random_dataset,
)
from workflows.emulator.card import COMPILER, Emulator

pytestmark = pytest.mark.slow

EMULATED = [pytest.mark.emulated, pytest.mark.skipif(not COMPILER, reason="needs g++")]
CIFAR = ("lenet", (3, 32, 32), 10)


def emulated(test):
    return EMULATED[0](EMULATED[1](test))


@pytest.fixture(params=[pytest.param("emulator", marks=EMULATED), pytest.param("card", marks=GPU)])
def card(request):
    return Emulator() if request.param == "emulator" else Card.of(torch.device("cuda"))


def device_of(card):
    return torch.device("cpu" if isinstance(card, Emulator) else "cuda")


def kernels(card, network, data):
    layers = trace(network.module(), network.shape)
    return CudaKernels(network, data, Hardware(data.device), layers, card)


def built_in(card, model, shape, classes):
    """Colour images are augmented, and a model with one output is a regression."""
    network = build_network(model, shape, classes)
    dataset = random_dataset(network, 0, regression=classes == 1)
    return kernels(card, network, ResidentData(dataset, device_of(card), shape[0] == 3))


def every_pass(backend, examples=13):
    """Three jobs, so that on the emulator's two blocks one is taken from the queue."""
    check_gradient(backend, 0, (examples, 2, 1))
    start = backend.network.initial(0).to(backend.data.device)
    assert backend.outputs(start[None]).isfinite().all()


def test_every_pass(card):
    """compute-sanitizer watches this one."""
    every_pass(built_in(card, *CIFAR))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_models(card, seed):
    """On the emulator, odd seeds have a V100's shared memory."""
    if isinstance(card, Emulator) and seed % 2:
        card = replace(card, shared_bytes=96 * 1024)
    backend = kernels(card, *drawn(seed, device_of(card)))
    check_gradient(backend, seed)
    check_optimisers(backend, seed, examples=20 + 7 * (seed % 6))
    check_scores(backend, seed)


@pytest.mark.parametrize(
    "model",
    [CIFAR, ("lenet", (3, 32, 32), 100), ("lenet", (1, 28, 28), 10), ("mlp", (3, 9, 9), 10)],
)
def test_the_papers_shapes_and_the_mlp(card, model):
    backend = built_in(card, *model)
    check_gradient(backend, 1, (37,))
    check_training(backend, job_of(backend, 1, 37), Algorithm("sgd", 0.01, 32, 0.9))
    check_scores(backend, 1)


@pytest.mark.parametrize(
    ("classes", "algorithm"),
    [
        (3, Algorithm("sgd", 0.01, 23, 0.9, class_weights=(0.5, 7.0, 1.0))),
        (3, Algorithm("sgd", 0.01, 23, 0.9, weight_decay=0.5)),
        (3, Algorithm("adam", 0.01, 23, weight_decay=0.5)),
        (3, Algorithm("adamw", 0.01, 23, weight_decay=0.5)),
        (3, Algorithm("adam", 0.01, 8192)),
        (3, Algorithm("sgd", 0.01, 1)),
        (1, Algorithm("sgd", 0.01, 23, 0.9)),
    ],
)
def test_losses_and_weight_decay(card, classes, algorithm):
    backend = built_in(card, "mlp", (5,), classes)
    check_training(
        backend, job_of(backend, 0, 9 if algorithm.batch_size == 1 else 93, 2), algorithm
    )


def test_the_same_bits_in_any_company_and_any_memory(card):
    backend, algorithm = built_in(card, "mlp", (5,), 3), Algorithm(batch_size=16, proximal_mu=0.1)
    jobs = [job_of(backend, seed, count, 2) for seed, count in enumerate((32, 37, 5, 1, 35))]
    jobs.append(replace(jobs[0], start=jobs[1].start))
    alone = torch.cat([backend.train([job], algorithm) for job in jobs])
    scores = torch.cat([backend.outputs(model[None]) for model in alone])
    poisoned = replace(jobs[1], start=jobs[1].start * torch.nan)
    for memory in (2**31, 2**12):
        backend.hardware = replace(backend.hardware, memory=memory)
        together = backend.train([poisoned, *jobs], algorithm)
        assert together[0].isnan().all() and torch.equal(together[1:], alone)
        assert torch.equal(backend.outputs(together)[1:], scores)


def test_rows_labels_and_models_are_checked(card):
    backend = built_in(card, "mlp", (5,), 3)
    job = job_of(backend, 0, 4)
    for part, limit in (("rows", 93), ("labels", 3)):
        client = replace(job.client, **{part: getattr(job.client, part) + limit})
        with pytest.raises(IndexError, match=f"outside the {limit} "):
            backend.train([replace(job, client=client)], Algorithm())
    with pytest.raises(ValueError, match="has 579 weights"):
        backend.score(job.start[None, 1:])
