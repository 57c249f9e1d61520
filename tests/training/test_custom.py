from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedsweep import InputError
from fedsweep.federation.catalogue import builtin
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.hardware import Hardware
from tests.federation.test_engine import BASE, same
from tests.support import engine
from tests.training.test_training import ragged_jobs
from workflows.benchmarks.plain_training import train_plainly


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


class BackwardFailsUnderVmap(torch.autograd.Function):
    """As CUDA's attention does."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda *_: None)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * float(gradient.isfinite().all())


def attending():
    model = dense((1, 8, 8), 4)
    model[2].register_forward_hook(lambda layer, x, y: BackwardFailsUnderVmap.apply(y))
    return model


class Recurrent(nn.Module):
    """It refuses a gradient outside training mode, as cuDNN's RNNs do."""

    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.out = (
            nn.GRU(8, 6, batch_first=True),
            nn.BatchNorm1d(6),
            nn.Linear(6, 4),
        )

    def forward(self, x):
        state = self.rnn(x[:, 0])[1][0]
        if state.requires_grad and not self.rnn.training:
            state.register_hook(lambda _: pytest.fail("RNN backward needs training mode"))
        return self.out(self.norm(state))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.out = nn.Linear(8, 48), nn.Linear(128, 4)

    def forward(self, x):
        parts = self.heads(x[:, 0]).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(*parts).flatten(1))


def too_wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def no_module():
    return "model"


def custom(name):
    return engine(f"{__name__}:{name}")


@pytest.mark.parametrize("name", ["dense", "convolutional", "Attention"])
def test_stacked_like_one_at_a_time(name):
    # A CPU would not stack a convolution, so this one is given a memory budget, as a GPU has.
    stack = engine(f"{__name__}:{name}", hardware=Hardware(torch.device("cpu"), 2**30))
    jobs, training = ragged_jobs(stack), Algorithm("sgd", 0.001, 16, 0.9, proximal_mu=0.3)
    assert stack.backend.stacked
    wanted = train_plainly(stack.network, stack.data, jobs, training)
    torch.testing.assert_close(stack.backend.train(jobs, training), wanted)


@pytest.mark.parametrize("name", ["dense", "convolutional", "normalised", "dropping"])
def test_learns_and_repeats_in_any_company(name):
    spec = replace(BASE, training=replace(BASE.training, lr=0.01))
    stack = custom(name)
    assert stack.backend.stacked == (name == "dense")
    (alone,) = stack.run([spec])
    assert same(alone, custom(name).run([replace(spec, seed=3), spec])[1])
    assert alone.scores[0] > 0.7


def test_a_model_whose_backward_pass_cannot_be_stacked_trains_alone():
    backend, algorithm = custom("attending").backend, Algorithm("sgd", 0.01, 16)
    assert not backend.stacked
    jobs = ragged_jobs(backend)
    wanted = custom("dense").backend.train(jobs, algorithm)
    torch.testing.assert_close(backend.train(jobs, algorithm), wanted)


def test_a_batch_of_one_stops_only_the_batch_statistics():
    backend = custom("Recurrent").backend
    job = ragged_jobs(backend)[3]
    assert len(job.client.rows) == 1
    moved, count = backend.train([job], Algorithm())[0] != job.start, backend.network.trainable
    assert moved[:count].float().mean() > 0.9 and not moved[count:].any()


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
