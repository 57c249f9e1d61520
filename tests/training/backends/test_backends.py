"""Which models get the kernels, and what the user is told."""

import json
import os
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedsweep
from fedsweep import InputError
from fedsweep.results.record import Record
from fedsweep.runner.configs import read_study
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.hardware import Hardware
from tests.federation.test_engine import BASE
from tests.support import cli, engine, write_config
from tests.training.test_training import ragged_jobs
from workflows.benchmarks.plain_training import train_plainly


class Net(nn.Module):
    """As the tutorials spell it, with layers declared out of order."""

    def __init__(self, features=48, **convolution):
        super().__init__()
        self.out, self.pool = nn.Linear(features, 4), nn.MaxPool2d(2, 2)
        self.conv = nn.Conv2d(1, 3, **{"kernel_size": 3, "padding": "same"} | convolution)

    def forward(self, x):
        x = self.between(functional.relu(self.pool(self.conv(x)), inplace=True))
        return self.out(x.view(x.size(0), -1))

    def between(self, x):
        return x


def changed(between=None, after=None, **options):
    def factory():
        net = Net(**options)
        if between:
            net.between = lambda x: between(net, x)
        if after:
            after(net)
        return net

    return factory


def relu_in_training(layer, inputs, output):
    return output.relu() if layer.training else output


forked = changed(lambda net, x: [x.relu(), x.relu()][0])
residual = changed(lambda net, x: x + x.relu())
scaled = changed(lambda net, x: 2 * x)
detached = changed(lambda net, x: x.detach())
reordered = changed(lambda net, x: x.permute(0, 2, 3, 1).contiguous())
dropping = changed(lambda net, x: functional.dropout(x, training=net.training))
two_faced = changed(after=lambda net: net.out.register_forward_hook(relu_in_training))
averaged = changed(lambda net, x: functional.avg_pool2d(x, 2), features=12)
pooled_twice = changed(lambda net, x: net.pool(x), features=12)
padded_at_the_end = changed(lambda net, x: functional.pad(x, (0, 1, 0, 0)), features=60)
strided = changed(features=12, stride=2, padding=1)
dilated = changed(dilation=2)
reflecting = changed(padding_mode="reflect")
tall = changed(kernel_size=9)
frozen = changed(after=lambda net: net.conv.bias.requires_grad_(False))
spare = changed(after=lambda net: net.add_module("spare", nn.Linear(1, 1)))
hooked = changed(after=lambda net: net.out.register_forward_hook(lambda m, x, y: y.tanh()))
clipped = changed(after=lambda net: net.out.weight.register_hook(lambda g: g.clamp(-1, 1)))
normalised = changed(
    after=lambda net: net.add_module("pool", nn.Sequential(net.pool, nn.BatchNorm2d(3)))
)


def test_a_users_module_of_the_same_layers_gets_the_kernels():
    stack = engine(f"{__name__}:Net")
    assert stack.backend.name == "kernels"
    jobs, training = ragged_jobs(stack), Algorithm("sgd", 0.001, 16, 0.9, proximal_mu=0.3)
    wanted = train_plainly(stack.network, stack.data, jobs, training)
    torch.testing.assert_close(stack.backend.train(jobs, training), wanted)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("forked", "not one plain chain"),
        ("residual", "uses add"),
        ("scaled", "uses mul"),
        ("detached", "uses detach"),
        ("reordered", "uses permute"),
        ("dropping", "uses dropout"),
        ("two_faced", "other things in training"),
        ("averaged", "uses avg_pool2d"),
        ("pooled_twice", "pools other than"),
        ("padded_at_the_end", "pads something other"),
        ("strided", "strides"),
        ("dilated", "dilation"),
        ("reflecting", "other than with zeros"),
        ("tall", "over 7 high"),
        ("frozen", "frozen"),
        ("spare", "unused"),
        ("hooked", "uses tanh"),
        ("clipped", "hooked"),
        ("normalised", "batch normalisation"),
    ],
)
def test_any_other_model_runs_on_the_operators(name, cause):
    stack = engine(f"{__name__}:{name}")
    backend = stack.backend
    assert backend.name == "plain" and cause in backend.reason
    (federation,) = stack.run([replace(BASE, clients=2, rounds=1)])
    assert len(federation.games) == 1


def test_other_devices_and_bf16_use_the_operators():
    for options, reason in [
        ({"hardware": Hardware(torch.device("meta"), 2**31)}, "for CPUs and NVIDIA cards"),
        ({"precision": "bf16"}, "bf16"),
    ]:
        backend = engine(**options).backend
        assert backend.name == "plain" and reason in backend.reason


@pytest.mark.slow
def test_a_run_says_its_path_once_and_keeps_its_ids(tmp_path):
    (tmp_path / "image" / "numba").mkdir(parents=True)
    (tmp_path / "image" / "numba" / "__init__.py").write_text("raise ImportError('no numba here')")
    without = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "image")}}
    config, tables = write_config(tmp_path), {}
    for out, flags, options, backend, said in [
        ("auto", [], {}, "kernels", "fused kernels, since they cover all its layers"),
        ("plain", ["--set", "resources.backend=plain"], {}, "plain", "resources.backend is plain"),
        ("without", [], without, "plain", "need Numba: no numba here"),
    ]:
        result = cli(
            "run",
            config,
            "--out",
            tmp_path / out,
            "--no-report",
            *flags,
            **options,
            fresh="Numba" in said,
        )
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("The model mlp runs on") == 1 and said in result.stderr
        record = Record.open(tmp_path / out)
        made_by = [p for frame in record.read(record.scan().runs) for p in frame["provenance"]]
        assert [json.loads(each)["backend"] for each in made_by] == [backend] * 4
        tables[out] = fedsweep.export(tmp_path / out, "utilities")
    assert tables["plain"].equals(tables["without"])
    assert tables["auto"]["run_id"].equals(tables["plain"]["run_id"])
    assert 0 < (tables["auto"]["loss"] - tables["plain"]["loss"]).abs().max() < 1e-3


def test_an_unknown_back_end(tmp_path):
    with pytest.raises(InputError, match="'auto', 'kernels' or 'plain'"):
        read_study(write_config(tmp_path, resources={"backend": "fast"}))
