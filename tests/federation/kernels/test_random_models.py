"""The kernels against autograd and torch.optim in double precision, on seeded random models."""

import ctypes
import math
import mmap
import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from llvmlite import binding as llvm
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Client
from fedsweep.data.resident import ResidentData
from fedsweep.federation.engine import Engine
from fedsweep.federation.kernels import model, program
from fedsweep.federation.network import Network
from fedsweep.federation.schedule import PADDING, Job
from fedsweep.federation.settings import Training
from tests.support import CPU, FRESH_PYTHON, ROOT

SEEDS = range(int(os.environ.get("RANDOM_MODELS", 6)))


class Drawn(Network):
    """Zero to two convolutions and one or two dense layers, of any size and with any options."""

    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        image = (int(rng.choice([1, 2, 3, 3])), *rng.integers(9, 24, 2).tolist())
        shape = image if seed % 6 else (int(rng.integers(1, 70)),)
        super().__init__(shape, int(rng.choice([2, 3, 10, 17, 100])))

    def module(self):
        rng, layers, x = np.random.default_rng([self.seed, 1]), [], torch.zeros(1, *self.shape)

        def add(chance, layer):
            nonlocal x
            if rng.random() < chance:
                layers.append(layer)
                x = layer(x)

        for _ in range(1 + self.seed % 2 if x.ndim == 4 else 0):
            add(0.3, nn.ZeroPad2d(rng.integers(0, 4, 4).tolist()))
            kernel = [int(rng.integers(1, min(side, 7) + 1)) for side in x.shape[2:]]
            options = {"padding": int(rng.integers(3)), "bias": rng.random() < 0.7}
            add(1, nn.Conv2d(x.shape[1], int(rng.integers(1, 19)), kernel, **options))
            add(0.8, nn.ReLU())
            add(0.6 * (min(x.shape[2:]) > 1), nn.MaxPool2d(2))
        add(1, nn.Flatten())
        add(0.7, nn.Linear(x.shape[1], int(rng.integers(2, 50)), rng.random() < 0.7))
        add(0.8 * isinstance(layers[-1], nn.Linear), nn.ReLU())
        add(1, nn.Linear(x.shape[1], self.classes))
        return nn.Sequential(*layers)

    def logits(self, weights, inputs):
        raise AssertionError("the kernels should have run")


def drawn(seed):
    network, rng = Drawn(seed), np.random.default_rng(seed)
    x, y = rng.random((130, *network.shape), np.float32), rng.integers(network.classes, size=130)
    if seed % 3 == 1:
        x = (256 * x).astype(np.uint8)
    dataset = Dataset(x[:93], y[:93], x[93:], y[93:], network.classes)
    data = ResidentData(dataset, CPU.device, augment=x.ndim == 4 and seed % 6 < 4)
    return Engine(data, network, CPU), Client(np.arange(93), y[:93])


def exactly(stack, weights):
    module = stack.network.module().double()
    vector_to_parameters(weights.double(), module.parameters())
    return module


def trained_by_torch(stack, job, training, mu):
    module = exactly(stack, job.start)
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam(module.parameters(), training.lr)
    else:
        optimizer = torch.optim.SGD(module.parameters(), training.lr, training.momentum)
    for batch in zip(*job.batches(training.batch_size), strict=True):
        rows, labels, key = (torch.tensor(part).long() for part in batch)
        real = labels != PADDING
        outputs = module(stack.data.batch(rows[real][None], key[None])[0].double())
        drift = parameters_to_vector(module.parameters()) - job.start
        optimizer.zero_grad()
        (functional.cross_entropy(outputs, labels[real]) + mu / 2 * drift.square().sum()).backward()
        optimizer.step()
    return parameters_to_vector(module.parameters()).detach()


def check_gradient(seed):
    """One step of SGD at rate 1 moves each tensor by its gradient."""
    stack, client = drawn(seed)
    start = stack.network.initial(seed)
    for count in (1, 16, 37):
        job = Job(start, Client(client.rows[:count], client.labels[:count]), 1, seed)
        training = Training(optimizer="sgd", lr=1.0, momentum=0.0, batch_size=40)
        found = start - stack.train([job], training, 0.0, torch.float32)[0]
        wanted = start - trained_by_torch(stack, job, training, 0.0)
        for ours, theirs in zip(*map(stack.network.split, (found, wanted)), strict=True):
            assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6


def check_optimisers(seed):
    stack, client = drawn(seed)
    job, batch = Job(stack.network.initial(seed), client, 2, seed), 11 + 7 * (seed % 6)
    sgd = Training(optimizer="sgd", lr=0.003, momentum=0.9, batch_size=batch)
    adam = replace(sgd, optimizer="adam", lr=0.0003)
    for training, mu in ((sgd, 0.0), (sgd, 3.0), (adam, 0.0), (adam, 3.0)):
        found = stack.train([job], training, mu, torch.float32)[0]
        wanted = trained_by_torch(stack, job, training, mu)
        # Adam magnifies the rounding of gradients that are nearly zero.
        assert (found - wanted).norm() < (2e-3 if training is sgd else 0.02) * (
            wanted - job.start
        ).norm()


@torch.no_grad()
def check_scores(seed):
    stack, _ = drawn(seed)
    models = torch.stack([stack.network.initial(seed) * factor for factor in (math.nan, 1, 9, 0)])
    outputs, scores = (f(models, torch.float32) for f in (stack.outputs, stack.score))
    assert scores[0, 1].isnan()
    for weights, found, (accuracy, loss) in zip(models[1:], outputs[1:], scores[1:], strict=True):
        wanted, labels = exactly(stack, weights)(stack.data.x_test.double()), stack.data.y_test
        assert (found - wanted).abs().max() <= 1e-4 * wanted.abs().max()
        assert accuracy == (wanted.argmax(1) == labels).double().mean()
        assert loss.item() == pytest.approx(functional.cross_entropy(wanted, labels).item(), 1e-4)


CHECKS = (check_gradient, check_optimisers, check_scores)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", CHECKS)
def test_like_pytorch(check, seed):
    check(seed)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="lowers an x86 target")
@pytest.mark.parametrize(
    ("cpu", "needs", "name"),
    [
        ("x86-64-v4", "avx512vl", "AVX-512"),
        ("x86-64-v3", "avx2", "AVX2"),
        ("x86-64", "sse2", "x86-64"),
    ],
)
def test_each_instruction_set(cpu, needs, name):
    """They share a cache, as CPUs with one home folder do. No kernel may leave its buffers."""
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this CPU lacks {name}")
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": f"+{needs}", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [FRESH_PYTHON, __file__, "3"], env=os.environ | target, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert f"({name})" in result.stdout


def fenced(size, dtype=np.float32, *, before):
    """Zeros beside a page that ends the process at any touch."""
    length, page = size * np.dtype(dtype).itemsize, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (length // page + 3) * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return (memory[page:][:length] if before else memory[:-page][-length:]).view(dtype)


if __name__ == "__main__":
    for before in (True, False):
        model.allocate = program.allocate = partial(fenced, before=before)
        for seed, each in product(map(int, sys.argv[1:]), CHECKS):
            each(seed)
    print(drawn(1)[0].backend(torch.float32))
