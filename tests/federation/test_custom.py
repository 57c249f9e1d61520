from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedsweep import InputError
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.single import train_singly
from tests.federation.test_engine import BASE, same
from tests.federation.test_training import ragged_jobs
from tests.support import engine


def dense(shape, classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(int(np.prod(shape)), 9), nn.Tanh(), nn.Linear(9, classes)
    )


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.GroupNorm(1, 3), nn.Flatten(), nn.LazyLinear(4))


def normalised():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, momentum=None), nn.Linear(64, 4))


def dropping():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64, 4))


def too_wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def no_module():
    return "model"


def custom(name):
    return engine(f"{__name__}:{name}")


@pytest.mark.parametrize("name", ["dense", "convolutional"])
def test_stacked_like_one_at_a_time(name):
    stack = custom(name)
    jobs, training = ragged_jobs(stack), replace(BASE.training, optimizer="sgd", momentum=0.9)
    assert stack.network.stackable
    wanted = train_singly(stack.network, stack.data, jobs, training, 0.3, torch.float32)
    torch.testing.assert_close(stack.train(jobs, training, 0.3, torch.float32), wanted)


@pytest.mark.parametrize("name", ["dense", "convolutional", "normalised", "dropping"])
def test_learns_and_repeats_in_any_company(name):
    spec = replace(BASE, training=replace(BASE.training, lr=0.01))
    stack = custom(name)
    assert stack.network.stackable == (name in ("dense", "convolutional"))
    (alone,) = stack.run([spec])
    assert same(alone, custom(name).run([replace(spec, seed=3), spec])[1])
    assert alone.scores[0] > 0.7


def test_batch_norm_statistics_are_averaged_under_a_server_optimiser():
    stack = custom("normalised")
    specs = [replace(BASE, rounds=1, strategy=builtin(name)) for name in ("FedAvg", "FedAdam")]
    averaged, stepped = (federation.model for federation in stack.run(specs))
    count = stack.network.trainable
    assert stack.network.size - count == 2 * 64 + 1
    assert torch.equal(averaged[count:], stepped[count:])
    assert not torch.allclose(averaged[:count], stepped[:count])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("too_wide", r"logits \(2, 4\), not \(2, 10\)"),
        ("no_module", "returned str"),
        ("nil", "nil"),
    ],
)
def test_unusable_models(name, cause):
    with pytest.raises(InputError, match=cause):
        custom(name)
