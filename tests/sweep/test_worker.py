"""A shard's own recovery, without Ray."""

import pytest
import torch

from fedsweep.federation.engine import Engine
from fedsweep.federation.hardware import Hardware
from fedsweep.sweep import executor
from fedsweep.sweep.kinds import read_study
from fedsweep.sweep.worker import Note, run_shard
from tests.support import write_config


@pytest.fixture
def shard(tmp_path):
    study = read_study(write_config(tmp_path, strategies=["FedAvg", "FedAdam", "Krum"]))
    return lambda checkpoint=None: [
        event
        for event in run_shard(type(study), study.identified(), None, checkpoint, 0, 0)
        if not isinstance(event, Note)
    ]


def test_resuming_from_any_checkpoint_gives_the_same_bits(shard):
    *progress, outcome = shard()
    assert [event.steps for event in progress] == [0, 6, 12, 18]
    for number, event in enumerate(progress[1:], start=1):
        resumed = shard(event.checkpoint)
        assert len(resumed) == len(progress) + 1 - number
        assert resumed[-1].rows.equals(outcome.rows)
    assert shard(progress[1].checkpoint[:100])[-1].rows.equals(outcome.rows)


def test_out_of_memory_splits_the_shard(shard, monkeypatch):
    wanted, advance, seen = shard()[-1].rows, Engine.advance, []

    def cramped(self, federations):
        seen.append((len(federations), self.hardware.memory))
        if len(federations) > 2 or self.hardware.memory > 2**28:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return advance(self, federations)

    monkeypatch.setattr(Engine, "advance", cramped)
    monkeypatch.setattr(executor, "claim_hardware", lambda _: Hardware(torch.device("cpu"), 2**32))
    outcome = shard()[-1]
    assert seen[:2] == [(6, 2**32), (3, 2**31)] and not outcome.errors
    assert outcome.rows["round_accuracy"].equals(wanted["round_accuracy"])


def test_one_bad_run_fails_alone(shard, monkeypatch):
    wanted, advance = shard()[-1].rows, Engine.advance

    def fragile(self, federations):
        if any((f.spec.strategy.name, f.spec.seed, f.round) == ("Krum", 0, 2) for f in federations):
            raise ValueError("planted")
        return advance(self, federations)

    monkeypatch.setattr(Engine, "advance", fragile)
    outcome = shard()[-1]
    assert list(outcome.errors) == [wanted["run_id"][2]]
    assert outcome.errors[wanted["run_id"][2]].startswith("ValueError: planted")
    assert outcome.rows.equals(wanted[[0, 1, 3, 4, 5]])
