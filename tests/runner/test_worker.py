"""A shard's own recovery, without Ray."""

import io
import os
import pickle
from dataclasses import replace
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
import torch

from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import Strategy
from fedsweep.runner.attempts import add_memory_advice
from fedsweep.runner.configs import read_study
from fedsweep.runner.worker import Crash, Note, Snapshot, run_shard
from fedsweep.sweep import executor
from fedsweep.training.backends.cpu.backend import CpuKernels
from fedsweep.training.hardware import Hardware
from tests.support import ROOT, write_config


@pytest.fixture
def shard(tmp_path):
    study = read_study(write_config(tmp_path, strategies=["FedAvg", "FedAdam", "Krum"]))
    return lambda checkpoint=None: [
        replace(event, rows=event.rows.drop("extra_seconds"))
        if getattr(event, "rows", None) is not None
        else event
        for event in run_shard(
            type(study), study.identified(), study.data_for(("digits", 0)), checkpoint, 0, 0
        )
        if not isinstance(event, Note | Snapshot)
    ]


def test_resuming_from_any_checkpoint_gives_the_same_bits(shard):
    *progress, outcome = shard()
    assert [event.steps for event in progress] == [0, 6, 12, 18]
    for number, event in enumerate(progress[1:], start=1):
        resumed = shard(event.checkpoint)
        assert len(resumed) == len(progress) + 1 - number
        assert resumed[-1].rows.equals(outcome.rows)
    assert shard(progress[1].checkpoint[:100])[-1].rows.equals(outcome.rows)


def test_retraining_and_measures_resume_too(tmp_path):
    valuation = {"rule": ["own", "retrain"], "measures": "cosine"}
    study = read_study(write_config(tmp_path, seeds=1, valuation=valuation))
    arguments = type(study), study.identified(), study.data_for(("digits", 0))

    def events(checkpoint):
        every = run_shard(*arguments, checkpoint, 0, 0)
        return [event for event in every if not isinstance(event, Note | Snapshot)]

    *_, last, _, outcome = events(None)
    *resumed, again = events(last.checkpoint)
    assert [event.steps for event in resumed] == [0, 12]
    assert again.rows.drop("extra_seconds").equals(outcome.rows.drop("extra_seconds"))


def count_rounds(updates, sizes, state):
    state["seen"] = np.append(state.get("seen", []), sizes[0])
    return sizes * len(state["seen"])


def count_rounds_in_a_function(updates, sizes, state):
    state["count"] = lambda before=state.get("count", int)(): before + 1  # noqa: B008
    return sizes * state["count"]()


@pytest.mark.parametrize(("measure", "steps"), [(count_rounds, 2), (count_rounds_in_a_function, 4)])
def test_a_measures_state_resumes_or_else_its_run_starts_afresh(tmp_path, measure, steps):
    valuation = {"measures": f"{__name__}:{measure.__name__}"}
    study = read_study(write_config(tmp_path, seeds=1, strategies="FedAvg", valuation=valuation))
    arguments = type(study), study.identified(), study.data_for(("digits", 0))

    def events(checkpoint):
        every = run_shard(*arguments, checkpoint, 0, 0)
        return [event for event in every if not isinstance(event, Note | Snapshot)]

    *_, last, _, outcome = events(None)
    *resumed, again = events(last.checkpoint)
    assert len(resumed) == steps
    assert again.rows.drop("extra_seconds").equals(outcome.rows.drop("extra_seconds"))


def test_start_up_is_charged_to_no_run(tmp_path, monkeypatch):
    study = read_study(write_config(tmp_path, seeds=1))
    train, clock = CpuKernels.train, [0.0]

    def slow_at_first(self, jobs, algorithm):
        clock[0] += 1000 if clock[0] == 0 else 1
        return train(self, jobs, algorithm)

    monkeypatch.setattr(CpuKernels, "train", slow_at_first)
    monkeypatch.setattr("fedsweep.federation.engine.time", Namespace(perf_counter=lambda: clock[0]))
    data = study.data_for(("digits", 0))
    *_, outcome = run_shard(type(study), study.identified(), data, None, 0, 600)
    assert outcome.rows["extra_seconds"].list.sum().to_list() == pytest.approx([1.5, 1.5])


def test_out_of_memory_splits_the_shard(shard, monkeypatch):
    wanted, advance, seen = shard()[-1].rows, Engine.advance_each, []

    def cramped(self, federations):
        seen.append((len(federations), self.backend.hardware.memory))
        if len(federations) > 2 or self.backend.hardware.memory > 2**28:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return advance(self, federations)

    monkeypatch.setattr(Engine, "advance_each", cramped)
    monkeypatch.setattr(executor, "claim_hardware", lambda _: Hardware(torch.device("cpu"), 2**32))
    outcome = shard()[-1]
    assert seen[:2] == [(6, 2**32), (3, 2**31)] and not outcome.errors
    assert outcome.rows["round_accuracy"].equals(wanted["round_accuracy"])


def test_one_bad_run_fails_alone(shard, monkeypatch):
    wanted, advance = shard()[-1].rows, Engine.advance_each

    def fragile(self, federations):
        if any((f.spec.strategy.name, f.spec.seed, f.round) == ("Krum", 0, 2) for f in federations):
            raise ValueError("planted")
        return advance(self, federations)

    monkeypatch.setattr(Engine, "advance_each", fragile)
    outcome = shard()[-1]
    assert list(outcome.errors) == [wanted["run_id"][2]]
    assert outcome.errors[wanted["run_id"][2]].startswith("ValueError: planted")
    assert outcome.rows.equals(wanted[[0, 1, 3, 4, 5]])


def test_a_checkpoint_runs_no_code(shard, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def saved(states):
        torch.save(states, buffer := io.BytesIO())
        return buffer.getvalue()

    _, first, *_, outcome = shard()
    states = torch.load(io.BytesIO(first.checkpoint), weights_only=False)
    flower = Strategy("flwr.serverapp.strategy:FedAvg")
    disguised = {
        run_id: replace(
            state, spec=replace(state.spec, strategy=flower), server=pickle.dumps(Trap())
        )
        for run_id, state in states.items()
    }
    for trap in (pickle.dumps(Trap()), saved(Trap())):
        assert shard(trap)[-1].rows.equals(outcome.rows)
    shard(saved(disguised))
    assert not (tmp_path / "ran").exists()


def test_a_vertical_shard_resumes():
    config = ROOT / "tests" / "results" / "cfb244e" / "vertical" / "sweep.yaml"
    study = read_study(config, {"seeds": 3, "parties": [2]})
    arguments = type(study), study.identified(), *study.pools.values()
    *progress, outcome = run_shard(*arguments, None, 0, 0)
    *resumed, again = run_shard(*arguments, progress[2].checkpoint, 0, 0)
    assert [event.steps for event in resumed] == [0, 3] and again.rows.equals(outcome.rows)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB"),
            "raise resources.gpus_per_task",
        ),
        (
            RuntimeError("DefaultCPUAllocator: can't allocate memory"),
            "raise resources.cpus_per_task",
        ),
        (MemoryError(), "raise resources.cpus_per_task"),
    ],
)
def test_running_out_of_memory_for_good_ends_with_advice(shard, monkeypatch, error, advice):
    def fail(*args):
        raise error

    monkeypatch.setattr(Engine, "advance_each", fail)
    causes = list(shard()[-1].errors.values())
    monkeypatch.setattr(executor, "build_engine", fail)
    crash = shard()[-1]
    assert len(causes) == 6 and isinstance(crash, Crash)
    assert all(
        advice in add_memory_advice(cause).splitlines()[0] for cause in [*causes, crash.cause]
    )
