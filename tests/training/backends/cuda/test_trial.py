"""The trial of a card, and whole federations through the executor, on the emulator."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from fedsweep.runner.configs import read_study
from fedsweep.runner.worker import Note, ShardResult, run_shard
from fedsweep.sweep import executor
from fedsweep.training.backends import choice
from fedsweep.training.backends.cuda import verdict
from fedsweep.training.backends.cuda.card import Card
from fedsweep.training.backends.cuda.trial import Verdict, Workload
from fedsweep.training.backends.tracing import Unsupported
from tests.support import CPU, engine, write_config
from tests.training.backends.cuda.test_kernels import emulated
from tests.training.backends.cuda.test_sanitizers import changed
from tests.training.reference import GPU
from tests.training.test_training import CUDA
from workflows.benchmarks.gpu import working_sanitizer
from workflows.emulator.card import Emulator

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Faulty(Emulator):
    """Each load adds a line to the file ``log``, and then has the ``fault``."""

    fault: str = ""
    log: str = ""

    def load(self, source):
        with open(self.log, "a") as log:  # noqa: PTH123
            log.write("loaded\n")
        if self.fault == "crashed":
            os.abort()
        if self.fault == "hung":
            time.sleep(600)
        if self.fault == "unsupported":
            raise Unsupported("a layer does not fit in shared memory")
        if self.fault == "out of memory":
            raise torch.OutOfMemoryError
        if self.fault == "no context":
            raise RuntimeError("CUDA error: out of memory")
        if self.fault == "exclusive":
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "crashed once":
            if Path(self.log).read_text().count("loaded") == 1:
                os.abort()
            return super().load(source)
        launch = super().load(source)

        def racing(name, blocks, *arguments):
            launch(name, blocks, *arguments)
            if name == "train":
                arguments[8][-1, 0] += 1e-6

        return racing


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Runs a small sweep as one shard, and returns its note on the back end and its rows."""

    def run(card, backend="kernels", **changes):
        monkeypatch.setattr(Card, "of", lambda device: card)
        tiny = {
            "datasets": {"digits": {"clients": 3, "rounds": 2, "train_size": 150, "test_size": 70}}
        }
        study = read_study(write_config(tmp_path, **tiny | {"seeds": 1} | changes))
        runs = study.identified()
        data = study.data_for(runs[0].group)
        *events, outcome = run_shard(type(study), runs, data, None, 0, 600, backend=backend)
        assert isinstance(outcome, ShardResult) and not outcome.errors, outcome
        return next(event.text for event in events if isinstance(event, Note)), outcome.rows

    return run


def games(rows, metric):
    return np.array(rows[f"coalition_{metric}"].to_list())


def made_by(rows):
    (provenance,) = map(json.loads, set(rows["provenance"]))
    return provenance["backend"], provenance.get("cuda_trial")


@emulated
def test_a_card_that_passes_gives_the_cpus_games(shard):
    note, found = shard(Emulator(), metrics=["accuracy", "loss", "auc"])
    assert "fused CUDA kernels, since they passed their trial" in note
    assert made_by(found) == ("cuda", "passed")
    wanted = shard(None, metrics=["accuracy", "loss", "auc"])[1]
    assert made_by(wanted) == ("kernels", None)
    for metric in ("accuracy", "loss", "auc"):
        np.testing.assert_allclose(games(found, metric), games(wanted, metric), rtol=1e-4)


@emulated
@pytest.mark.parametrize("images", ["digits", "cifar10"])
def test_lenet_on_real_images_gives_the_cpus_games(shard, monkeypatch, request, images):
    monkeypatch.setattr(choice, "verdict_on", lambda trial: Verdict("passed", "left out, for time"))
    dataset = {"clients": 2, "rounds": 2, "train_size": 70, "test_size": 35}
    if images == "cifar10":
        path = request.getfixturevalue("shared") / "data" / "vision" / "cifar10.npz"
        dataset |= {"path": str(path), "augment": True}
    config = {
        "datasets": {images: dataset},
        "strategies": [{"name": "FedProx", "proximal_mu": 0.1}],
    }
    config["training"] = {"model": "lenet", "optimizer": "sgd", "lr": 0.1, "batch_size": 32}
    found, wanted = (shard(card, **config)[1] for card in (Emulator(), None))
    assert made_by(found)[0] == "cuda"
    assert np.array_equal(games(found, "accuracy"), games(wanted, "accuracy"))
    losses = games(wanted, "loss")
    assert np.abs(games(found, "loss") - losses).max() < 1e-3 * np.ptp(losses)


@emulated
@pytest.mark.parametrize("fault", ["wrong", "racing", "slower", "crashed", "hung", "unsupported"])
def test_a_card_that_fails_gets_the_operators(shard, tmp_path, monkeypatch, fault):
    card = Faulty(fault=fault, log=str(tmp_path / "log"))
    if fault == "wrong":
        slight = "algorithm.momentum * state.first", "0.99f * algorithm.momentum * state.first"
        card = Emulator(folder=changed(tmp_path / "source", "optimiser.cu", *slight))
    elif fault == "slower":
        card = Emulator()
    elif fault == "hung":
        monkeypatch.setattr(verdict, "TIME_LIMIT", 1)
    note, found = shard(card, "auto")
    outcome = "wrong" if fault == "racing" else fault
    assert "plain PyTorch operators, since the CUDA kernels" in note
    assert made_by(found) == ("plain", outcome)
    assert np.array_equal(games(found, "loss"), games(shard(card, "plain")[1], "loss"))


@emulated
@pytest.mark.parametrize(
    ("fault", "outcome", "trials"),
    [
        ("unsupported", "unsupported", 2),
        ("crashed", "crashed", 4),
        ("out of memory", "busy", 6),
        ("no context", "busy", 6),
        ("exclusive", "busy", 6),
        ("killed", "interrupted", 6),
    ],
)
def test_only_a_verdict_that_would_repeat_is_kept_for_like_shards(
    tmp_path, monkeypatch, fault, outcome, trials
):
    card = Faulty(fault=fault, log=str(tmp_path / "log"))
    monkeypatch.setattr(Card, "of", lambda device: card)
    for jobs in (700, 768, 12):
        assert engine(workload=Workload(jobs, 5000, 32)).backend.verdict == outcome
    assert (tmp_path / "log").read_text().count("loaded") == trials


@emulated
def test_one_crash_does_not_condemn_a_card(tmp_path, monkeypatch):
    card = Faulty(fault="crashed once", log=str(tmp_path / "log"))
    monkeypatch.setattr(Card, "of", lambda device: card)
    assert engine().backend.verdict == "passed"


@emulated
def test_the_trial_is_over_before_the_worker_takes_the_card(tmp_path, monkeypatch):
    card = Faulty(fault="exclusive", log=str(tmp_path / "log"))
    loads_at_claim = []

    def claim(fraction):
        loads_at_claim.append(Path(card.log).read_text())
        return CPU

    monkeypatch.setattr(Card, "of", lambda device: card)
    monkeypatch.setattr(executor, "claim_hardware", claim)
    monkeypatch.setattr(verdict, "_settled", {})
    study = read_study(write_config(tmp_path))
    runs = study.identified()
    specs, data = [run.spec for run in runs], study.data_for(runs[0].group)
    for shard_specs in specs, specs[:1]:
        assert executor.FederationExecutor(shard_specs, data, 0.25).backend.verdict == "busy"
    assert loads_at_claim == [Path(card.log).read_text()] * 2


@pytest.mark.parametrize(("script", "works"), [("exit 0", True), ("exit 255", False)])
def test_the_benchmark_leaves_out_a_sanitizer_that_cannot_run(tmp_path, monkeypatch, script, works):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(f"#!/bin/sh\n{script}\n")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert working_sanitizer() == (str(sanitizer) if works else None)


def test_missing_bindings_mean_the_operators(monkeypatch):
    monkeypatch.setattr(Card, "of", lambda device: Card("a card", 90, 132, 228 * 1024))
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    backend = engine().backend
    assert (backend.name, backend.verdict) == ("plain", "unavailable")
    assert "cuda.bindings" in backend.reason


@emulated
def test_a_users_model_has_its_trial_too(monkeypatch):
    monkeypatch.setattr(Card, "of", lambda device: Emulator())
    backend = engine("tests.training.backends.test_backends:Net").backend
    assert (backend.name, backend.verdict) == ("cuda", "passed")


@GPU
def test_a_real_card_passes():
    backend = engine("lenet", (32, 32, 3), True, CUDA, workload=Workload(768, 50_000, 32)).backend
    assert backend.verdict == "passed", backend.reason
