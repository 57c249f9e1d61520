"""Folders that the release at cfb244e wrote open with the numbers that it gave, and resume.

``answers`` holds that release's exports of each folder, its payouts of 10,000, and the utilities
with which it finished the interrupted sweep.
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fedsweep
from fedsweep.results.record import Record
from tests.support import cli_in_process

pytestmark = pytest.mark.shared_ray

RELEASED = Path(__file__).with_name("cfb244e")
ANSWERS = RELEASED / "answers"
CHOSEN = {"recorded": {"rounds": (1, 3)}}
"""The options that ask for what that release paid by default, where the first seed does not."""


def copy(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / name)


def results(folder):
    return {path.name: path.read_bytes() for path in folder.glob("shards/*")}


@pytest.mark.parametrize(
    "name", ["exact", "sampled", "vertical", "tuned", "recorded", "interrupted", "tables"]
)
def test_it_opens_with_the_same_numbers(name, tmp_path):
    folder, answers = copy(name, tmp_path), list((ANSWERS / name).iterdir())
    assert answers and not fedsweep.status(folder)["damaged"]
    for answer in answers:
        # Its bootstrap intervals were too narrow.
        wanted = pl.read_parquet(answer).drop(
            "^(squared_euclidean|chebyshev|accuracy|budget_moved)_(low|high)$"
        )
        if answer.stem == "payout":
            found = pl.DataFrame(
                fedsweep.payout(folder, 10_000, **CHOSEN.get(name, {"seed": 0}))["clients"]
            )
        else:
            found = fedsweep.export(folder, answer.stem)
        assert_frame_equal(found.select(wanted.columns), wanted, rel_tol=1e-9, abs_tol=1e-12)


@pytest.mark.parametrize("name", ["exact", "sampled", "vertical", "tuned"])
def test_its_config_finds_every_run_done(name, tmp_path):
    folder = copy(name, tmp_path)
    command = ["tune"] if name == "tuned" else ["run", "--no-report"]
    result = cli_in_process(*command, folder / "sweep.yaml", "--out", folder)
    assert result.returncode == 0, result.stderr
    assert ("0 of 1 strategies to do" if name == "tuned" else "runs, 0 to do") in result.stderr
    assert results(folder) == results(RELEASED / name)


def test_an_interrupted_sweep_resumes_from_its_checkpoint(tmp_path):
    folder = copy("interrupted", tmp_path)
    state = fedsweep.rerun(folder, report=False)
    assert state["runs"] == {"total": 2, "done": 2, "failed": 0, "pending": 0}
    assert results(folder).items() > results(RELEASED / "interrupted").items()
    found = fedsweep.export(folder, "utilities")
    wanted = pl.read_parquet(ANSWERS / "resumed" / "utilities.parquet")
    # The kernels round differently, so equal bits show that the three saved rounds were kept.
    saved = pl.col("round") <= 3
    assert found.filter(saved).equals(wanted.filter(saved))
    assert_frame_equal(found, wanted, abs_tol=0.02)
    record = Record.open(folder)
    made_by = [frame["provenance"][0] for frame in record.read(record.scan().runs)]
    assert [json.loads(each).get("backend") for each in made_by] == [None, "kernels"]


def test_a_table_that_was_misread_starts_afresh_and_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy("tables", tmp_path))
    with pytest.raises(fedsweep.InputError, match=r"counted starts afresh.*\n.*left out 'patient'"):
        fedsweep.rerun(folder)
    command = "run", folder / "sweep.yaml", "--out", folder, "--no-report"
    said = cli_in_process(*command).stderr
    assert "2 runs, 1 to do" in said and "clean starts" not in said
    assert "counted starts afresh, because this version of fedsweep reads it differently" in said
    assert results(folder).items() > results(RELEASED / "tables").items()
    as_before = "datasets.counted.table.keep_columns=patient"
    assert "2 runs, 0 to do" in cli_in_process(*command, "--set", as_before).stderr
