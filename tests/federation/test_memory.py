"""Shards and batches of coalitions are sized to the model and to the memory that is free."""

import json
import re
import subprocess

import numpy as np
import pytest

from fedsweep.federation.memory import PROCESS_BYTES, MemoryPlan
from fedsweep.runner import capacity
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import shards
from fedsweep.runner.worker import Refusal, run_shard
from fedsweep.sweep import executor
from tests.support import FRESH_PYTHON, images, write_config

GB = 10**9


def resnet18(folder, clients=5, **changes):
    np.savez(folder / "own.npz", **images(train=40, test=8, shape=(32, 32, 3)))
    datasets = {"own": {"path": "own.npz", "clients": clients, "rounds": 2}}
    training = {"model": "resnet18", "batch_size": 8}
    return write_config(folder, datasets=datasets, training=training, alphas=100, **changes)


def test_a_large_model_has_small_shards_that_fit_in_four_gigabytes(tmp_path):
    study = read_study(resnet18(tmp_path, seeds=200))
    runs = study.identified()
    layout = shards(study, runs, on_gpu=False)
    assert max(len(shard.runs) for shard in layout) <= 3
    specs = [run.spec for run in layout[0].runs]
    plan = MemoryPlan.within(3 * GB - PROCESS_BYTES, specs)
    assert PROCESS_BYTES + plan.expected_bytes(specs) < 4 * GB
    assert [place for group in plan.groups(specs) for place in group] == list(range(len(specs)))


def test_a_run_that_cannot_fit_is_refused_with_the_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "memory_here", lambda: (2 * GB, 4 * GB))
    study = read_study(resnet18(tmp_path, clients=20, valuation={"rule": "direction"}))
    runs = study.identified()
    *_, refusal = run_shard(type(study), runs, study.data_for(runs[0].group), None, 0, 60)
    assert isinstance(refusal, Refusal)
    assert re.search(r"resnet18 with 20 clients a round needs about 4\.\d GB", refusal.cause)
    assert "has 4.0 GB" in refusal.cause


def test_little_memory_changes_no_result(tmp_path, monkeypatch):
    study = read_study(write_config(tmp_path, valuation={"rule": ["own", "direction"]}))

    def rows():
        *_, result = run_shard(
            type(study), study.identified(), study.data_for(("digits", 0)), None, 0, 60
        )
        return result.rows.drop("extra_seconds")

    wanted = rows()
    monkeypatch.setattr(executor, "memory_here", lambda: (0, 4 * GB))
    assert rows().equals(wanted)


def test_a_node_runs_no_more_workers_than_its_memory_holds(monkeypatch):
    node = {"CPU": 16, "memory": 20 * GB}
    monkeypatch.setattr(capacity, "_live_nodes", lambda: {"a": node})
    request = {"num_cpus": 1, "num_gpus": 0}
    assert capacity.memory_request(request, GB) == {}
    assert capacity.slots_on(node, request | capacity.memory_request(request, 3 * GB)) == 6
    assert capacity.slots_on(node, request | capacity.memory_request(request, 90 * GB)) == 1


MEASURE = """
import json, resource, sys
from fedsweep.runner.configs import read_study
from fedsweep.runner.worker import ShardWork

study = read_study(sys.argv[1])
runs = study.identified()
executor = study.executor()([run.spec for run in runs], study.data_for(runs[0].group), 0)
work = ShardWork(executor, runs, None)
*_, result = work.events(checkpoint_seconds=0, save_models=True)
assert not result.errors, result.errors
peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([peak, max(map(executor.expected_memory, work.batches()))]))
"""


@pytest.mark.slow
def test_resnet18_with_five_clients_takes_what_was_expected_and_under_four_gigabytes(tmp_path):
    config = resnet18(tmp_path, seeds=1, strategies="FedYogi")
    done = subprocess.run([FRESH_PYTHON, "-c", MEASURE, config], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak, expected = json.loads(done.stdout)
    assert peak < 4 * GB and 0.6 < peak / expected < 1.2
