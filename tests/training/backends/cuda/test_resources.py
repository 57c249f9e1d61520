"""What the CUDA kernels take of a card: registers, shared memory, global memory and traffic."""

import numpy as np
import pytest
import torch

from fedsweep.data.partition import Client
from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.cuda.card import compile_for
from fedsweep.training.backends.cuda.source import generate_source
from fedsweep.training.backends.tracing import Unsupported, trace
from fedsweep.training.hardware import Hardware, usable_memory
from fedsweep.training.jobs import Job
from fedsweep.training.models import build_network
from tests.support import CPU
from tests.training.backends.cuda.test_kernels import emulated, kernels
from tests.training.reference import random_dataset
from workflows.benchmarks.gpu import SHAPES, model_and_data, resources
from workflows.benchmarks.traffic import fused_bytes
from workflows.emulator.card import Emulator

pytestmark = pytest.mark.slow

NVRTC = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, for NVRTC")


@NVRTC
@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("shape", SHAPES)
def test_two_blocks_fit_a_multiprocessor_with_no_spills(shape, architecture):
    found = resources(shape, architecture)
    assert set(found) == {"train", "infer"}
    assert all(each.spilled_bytes == 0 and each.blocks == 2 for each in found.values())


@NVRTC
@pytest.mark.parametrize(("side", "reason"), [(96, "does not fit"), (400, "too large")])
def test_a_model_that_does_not_fit_is_refused_with_the_reason(side, reason):
    network = build_network("lenet", (3, side, side), 2)
    data = ResidentData(random_dataset(network, 0), CPU.device)
    with pytest.raises(Unsupported, match=reason):
        layers = trace(network.module(), network.shape)
        compile_for(75, generate_source(network, layers, data, 64 * 1024).text)


class Recorder(Emulator):
    """A V100 that computes nothing, and notes each launch's blocks, jobs and bytes."""

    def load(self, source):
        def launch(name, blocks, *arguments):
            held = sum(each.nbytes for each in arguments if isinstance(each, torch.Tensor))
            self.printed.append((blocks, arguments[2][:, 1].tolist(), held))

        return launch


def test_a_shard_of_the_paper_stays_within_a_quarter_of_a_v100():
    card, (network, data) = Recorder(multiprocessors=80), model_and_data("cifar100")
    backend, memory = kernels(card, network, data), usable_memory(16 * 2**30, 0.25)
    backend.hardware, start = Hardware(CPU.device, memory), network.initial(0)
    sizes = np.random.default_rng(0).dirichlet([1] * 3, 32).ravel() * 50_000 + 1
    clients = [Client(*np.zeros((2, int(size)), int)) for size in sizes]
    jobs = [Job(start, client, 10, 0) for client in clients for _ in range(8)]
    backend.train(jobs, Algorithm(batch_size=32, proximal_mu=0.1))
    ((blocks, examples, held),) = card.printed
    assert blocks == 160 and examples == sorted(examples, reverse=True) and len(examples) == 768
    # These jobs are paired. Unpaired, each of the eight strategies has orders of its own.
    assert held + 7 * 4 * 10 * sizes.sum() < memory / 2


@pytest.mark.parametrize(("multiprocessors", "gigabytes"), [(80, 16), (132, 80)])
def test_a_quarter_of_a_cards_memory_fills_all_its_multiprocessors(multiprocessors, gigabytes):
    card, (network, data) = Recorder(multiprocessors=multiprocessors), model_and_data("cifar100")
    backend = kernels(card, network, data)
    backend.hardware = Hardware(CPU.device, usable_memory(gigabytes * 2**30, 0.25))
    job = Job(network.initial(0), Client(*np.zeros((2, 256), int)), 1, 0)
    backend.train([job] * 300, Algorithm(batch_size=256))
    assert card.printed[0][0] == 2 * multiprocessors


@emulated
def test_a_cifar_image_moves_under_125_kilobytes():
    network, data = model_and_data("cifar10")
    sgd = Algorithm("sgd", momentum=0.9, batch_size=32)
    weights_and_momentum = 6 * 4 * network.size / sgd.batch_size
    assert weights_and_momentum < fused_bytes(network, data.dataset, True, sgd) < 125_000
