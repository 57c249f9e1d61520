"""Damage anywhere gives an error or the right answer, and never another answer."""

import json
import random
import shutil
from pathlib import Path

import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.results.record import Record
from fedsweep.runner.checkpoints import Checkpoints
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import Shard
from tests.support import store, write_config

pytestmark = pytest.mark.shared_ray

RELEASED = Path(__file__).with_name("cfb244e")


def flipped(content, place, bit=0):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


@pytest.mark.slow
def test_every_byte_of_the_plan_is_checked(tmp_path):
    path = store(tmp_path, [{"values": [[0.3, 0.1]], "seed": s} for s in range(3)]) / "plan.parquet"
    content, record = path.read_bytes(), Record.open(tmp_path)
    for place in range(len(content)):
        path.write_bytes(flipped(content, place, place % 8))
        with pytest.raises(InputError, match=r"plan\.parquet is missing or damaged"):
            record.plan()


def test_the_conventions_in_sweep_json_are_checked(tmp_path):
    record = Record.open(store(tmp_path, [{"values": [[0.3, 0.1], [0.0, 0.2]]}]))
    manifest = {"kind": "horizontal", "name": "a", "config": {"report": {"halting_round": 1}}}
    record.write_plan(manifest, record.plan())
    path, wanted = tmp_path / "sweep.json", fedsweep.export(tmp_path, "contributions")
    content = path.read_bytes()
    refused = []
    for place in range(len(content)):
        path.write_bytes(flipped(content, place))
        try:
            assert fedsweep.export(tmp_path, "contributions").equals(wanted)
        except InputError:
            refused.append(place)
    # Damage to the halting round is refused, while a label such as the folder's path may change.
    assert content.index(b'"halting_round": 1') + len(b'"halting_round": ') in refused
    assert len(refused) < len(content)


def test_rerun_does_not_take_a_damaged_label_from_sweep_json(tmp_path):
    folder = shutil.copytree(RELEASED / "interrupted", tmp_path / "sweep")
    manifest = json.loads((folder / "sweep.json").read_text())
    manifest["config"]["strategies"][0]["label"] = "other"
    (folder / "sweep.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="disagree"):
        fedsweep.rerun(folder)


@pytest.mark.parametrize("released", [False, True])
def test_a_damaged_checkpoint_is_not_used(tmp_path, released):
    (old,) = RELEASED.glob("interrupted/checkpoints/*.pt")
    record, said, rng = Record(tmp_path), [], random.Random(0)
    checkpoints, shard = Checkpoints(record, said.append), Shard("a", [])
    checkpoints.write(shard, states := old.read_bytes())
    path = record.checkpoint("a")
    content = states if released else path.read_bytes()
    path.write_bytes(content)
    assert checkpoints.read(shard) == states and not said
    for place in (rng.randrange(len(states) // 4, len(states) // 2) for _ in range(20)):
        zeroed = content[:place] + bytes(4096) + content[place + 4096 :]
        for damaged in (zeroed, content[:place], *[flipped(content, place)] * (not released)):
            path.write_bytes(damaged)
            assert checkpoints.read(shard) is None
    assert "starts afresh" in said[0]


def test_only_a_trusted_folder_resumes_a_pickled_strategy(tmp_path):
    from fedsweep.trust import trust

    config = write_config(tmp_path, strategies=["flwr.serverapp.strategy:FedAvg"])
    shard, said = Shard("a", read_study(config).identified()), []
    Checkpoints(Record(tmp_path), print).write(shard, b"states")
    later = Checkpoints(Record(tmp_path), said.append)
    assert later.read(shard) is None and "fedsweep rerun" in said[0]
    trust(tmp_path)
    assert later.read(shard) == b"states"
