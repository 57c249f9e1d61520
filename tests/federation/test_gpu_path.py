"""What can be shown of the GPU path without a card."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedsweep.federation import selftest
from fedsweep.federation.catalogue import DEFAULTS, builtin
from fedsweep.federation.settings import Training, ValuationSettings
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.operators.backend import Operators
from fedsweep.training.hardware import Hardware, arithmetic, driver_problem
from tests.federation.test_engine import BASE
from tests.support import CPU, ROOT, engine
from tests.training.reference import GPU

META = Hardware(torch.device("meta"), 2**31)


class LikeCuda(TorchDispatchMode):
    """The meta device, with CUDA's rule on mixing devices. What the host reads back is 1."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if tensors and tensors[0].is_meta:
            if name == "_local_scalar_dense":
                return 1
            if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        # CUDA takes a CPU's scalars, its indices in x[i], and copies either way.
        crosses = name == "copy_" or (name in ("index", "index_put_") and tensors[0].is_meta)
        if not crosses and len({t.device for t in tensors if t.is_meta or t.dim()}) > 1:
            raise RuntimeError(f"{name} got tensors on two devices")
        return func(*args, **kwargs)


def rounds_on_meta(specs, *args):
    with LikeCuda():
        stack = engine(*args, hardware=META, precision=specs[0].training.precision)
        return [len(federation.games) for federation in stack.run(specs)]


def test_a_misplaced_tensor_fails():
    with LikeCuda(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(3, device="meta").index_select(0, torch.arange(2))


def test_every_strategy_and_valuation_keeps_to_the_device():
    base = replace(BASE, rounds=2, local_epochs=1, training=Training("mlp"))
    specs = [replace(base, strategy=builtin(name)) for name in DEFAULTS]
    specs += [
        replace(base, strategy=builtin("FedProx", proximal_mu=0.1)),
        replace(base, strategy=builtin("FedAvgM", server_momentum=0.9)),
        replace(base, strategy=builtin("MultiKrum", num_nodes_to_select=2)),
        replace(base, strategy=builtin("Krum"), valuation=ValuationSettings(rule="neutral")),
        replace(base, clients=6, valuation=ValuationSettings("regression", 40)),
    ]
    assert rounds_on_meta(specs, "mlp") == [2] * len(specs)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_lenet_with_augmentation_keeps_to_the_device(optimizer, precision):
    training = Training("lenet", optimizer, precision=precision)
    spec = replace(BASE, rounds=1, local_epochs=1, training=training)
    assert rounds_on_meta([spec], "lenet", (32, 32, 3), True) == [1]


@pytest.mark.parametrize("name", ["dense", "dropping"])
def test_a_users_model_keeps_to_the_device(name, monkeypatch):
    autocast = torch.autocast  # It does not know the meta device.
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **more: autocast("cpu", *args, **more))
    model = f"tests.training.test_custom:{name}"
    spec = replace(BASE, rounds=1, local_epochs=1, training=Training(model))
    assert rounds_on_meta([spec], model) == [1]


def test_other_rounding_passes_the_check_of_a_card():
    found = selftest.differences(CPU, backend="auto")
    assert len(found) == 4 and 0 < max(found.values()) < selftest.TOLERANCE / 20


@pytest.mark.parametrize("fault", [0.7, float("nan")])
def test_a_card_that_computes_wrongly_fails_it(monkeypatch, fault):
    card, train = Hardware(torch.device("cpu"), 2**30), Operators.train

    def faulty(self, jobs, *args):
        models, start = train(self, jobs, *args), jobs[0].start
        return start + (models - start) * fault if self.hardware is card else models

    assert selftest.disagreement(card) is None
    monkeypatch.setattr(Operators, "train", faulty)
    assert "disagrees with the CPU" in selftest.disagreement(card)


@GPU
def test_a_real_card_passes_it():
    assert selftest.disagreement(Hardware(torch.device("cuda"), 2**31)) is None


@GPU
@pytest.mark.parametrize("name", ["Attention", "Recurrent"])
def test_attention_and_an_rnn_train_on_a_real_card_and_repeat(name):
    model = f"tests.training.test_custom:{name}"
    spec = replace(BASE, training=Training(model, "sgd", 0.01, 1 if name == "Recurrent" else 16))
    first, again = (
        engine(model, hardware=Hardware(torch.device("cuda"), 2**31)).run([spec])[0] for _ in "12"
    )
    assert len(first.games) == spec.rounds
    on_cpu = engine(model).run([spec])[0].model
    learnt = (on_cpu - engine(model).start(spec).model).norm()
    assert (first.model.cpu() - on_cpu).norm() < 0.05 * learnt
    # A GPU's attention kernels may add in another order each time, so they repeat only closely.
    tolerance = 1e-3 if name == "Attention" else 0
    assert (first.model - again.model).norm().cpu() <= tolerance * learnt


def test_cudnn_is_deterministic_while_fedsweep_computes(monkeypatch):
    monkeypatch.setattr(cudnn := torch.backends.cudnn, "benchmark", True)
    with arithmetic("tf32"):
        assert cudnn.deterministic and not cudnn.benchmark
    assert cudnn.benchmark and not cudnn.deterministic


def test_a_rocm_card_is_not_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert driver_problem((9, 4), ["gfx90a", "gfx942"]) is None
    assert Card.of(torch.device("cuda")) is None


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_the_users_own_precision_is_neither_refused_nor_used_nor_lost(setting):
    script = f"""
import torch
from tests.federation.test_engine import BASE
from tests.support import engine

def switches():
    b = torch.backends
    return [op.fp32_precision for op in (b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul)]

(wanted,) = engine(backend="plain").run([BASE])
{setting}
before = switches()
(found,) = engine(backend="plain").run([BASE])
assert torch.equal(found.model, wanted.model) and switches() == before
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
