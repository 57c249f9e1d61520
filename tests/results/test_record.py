import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.games.rounds import RoundGame
from fedsweep.results.federations import read_runs
from fedsweep.results.record import Record
from tests.support import additive, cli_in_process, shapley_by_orders, store

pytestmark = pytest.mark.shared_ray

FORMAT_1 = Path(__file__).with_name("format_1")


def test_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "old")
    assert fedsweep.status(folder)["runs"] == {"total": 4, "done": 4, "failed": 0, "pending": 0}
    first = fedsweep.export(folder, "runs")["run_id"][0]
    utilities = fedsweep.export(folder, "utilities")
    assert len(utilities) == 4 * 3 * 8
    game = utilities.filter(run_id=first, round=1)["accuracy"].to_numpy()
    values = fedsweep.export(folder, "shapley").filter(run_id=first, round=1)["value"]
    assert values.to_list() == pytest.approx(shapley_by_orders(game))
    assert [c["amount"] for c in fedsweep.payout(folder, 1000, run=first)["clients"]] == [
        940.3,
        1.89,
        57.81,
    ]
    result = cli_in_process("rerun", folder, "--no-report")
    assert result.returncode == 0 and "4 runs, 0 to do" in result.stderr


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "new")
    manifest = json.loads((folder / "sweep.json").read_text()) | {"format": 5}
    (folder / "sweep.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"format version 5.*upgrade"):
        fedsweep.rerun(folder)
    assert json.loads((folder / "sweep.json").read_text()) == manifest


def test_more_than_64_clients_of_whom_some_take_part(tmp_path):
    (game,) = additive([[0.3, 0.1]])
    games = [RoundGame(present, *list(vars(game).values())[1:]) for present in ((0, 69), (5, 64))]
    record = Record.open(store(tmp_path, [{"games": games, "sizes": [1] * 70}]))
    (run,) = read_runs(record, record.scan().runs)
    present = [np.flatnonzero(g.coalitions.any(axis=0)).tolist() for g in run.games]
    assert present == [[0, 69], [5, 64]]
    for found, players in zip(run.games, present, strict=True):
        assert np.array_equal(found.coalitions[:, players], game.coalitions)
    masks = fedsweep.export(tmp_path, "utilities").filter(round=1)["coalition"]
    assert list(map(int, masks)) == [0, 1, 2**69, 2**69 + 1]
    values = fedsweep.export(tmp_path, "shapley").filter(pl.col("value") != 0)
    assert values["round", "client"].rows() == [(1, 0), (1, 69), (2, 5), (2, 64)]


def test_one_flipped_bit_is_found(tmp_path):
    (path,) = store(tmp_path, [{"values": [[0.3, 0.1]]}]).glob("shards/*")
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    state = fedsweep.status(tmp_path)
    assert state["damaged"] == [str(path)] and state["runs"]["pending"] == 1


def test_a_folder_that_is_no_sweep(tmp_path):
    with pytest.raises(InputError, match="not a sweep folder"):
        fedsweep.status(tmp_path)


def test_damage_after_a_first_look_is_found(tmp_path):
    record = Record.open(store(tmp_path, [{"values": [[0.3, 0.1]]}]))
    (path,) = tmp_path.glob("shards/*")
    assert not record.scan().damaged
    path.write_bytes(path.read_bytes()[:-1])
    assert record.scan().damaged == [path]
