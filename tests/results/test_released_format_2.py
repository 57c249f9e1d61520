"""Folders and statements that the release at 1a37857 wrote open and verify with its numbers.

``answers`` holds that release's exports, and its payouts of 10,000. For the folder of ``value``,
whose partner c has shuffled labels, the payout is the one that ``value`` gave.
"""

import json
import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fedsweep
from tests.support import cli_in_process, mlflow_runs, saved_text

pytestmark = pytest.mark.shared_ray

RELEASED = Path(__file__).with_name("1a37857")
CHOSEN = {
    "named": {"valuation": "own"},
    "absent": {"where": {"training.lr": 0.001}},
    "recorded": {"rounds": (1, 3)},
}
"""The options that ask for what that release paid by default."""
CELLS = re.compile("RECORD-|private note")


def copy(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / name)


def amounts(statement):
    return [client["amount"] for client in statement["clients"]]


@pytest.mark.parametrize("name", ["value", "named", "absent", "recorded", "vertical"])
def test_it_opens_with_the_same_numbers(name, tmp_path):
    folder, answers = copy(name, tmp_path), list((RELEASED / "answers" / name).iterdir())
    assert answers and not fedsweep.status(folder)["damaged"]
    for answer in answers:
        wanted = pl.read_parquet(answer)
        if answer.stem == "payout":
            paid = fedsweep.payout(folder, 10_000, **CHOSEN.get(name, {}))
            found = pl.DataFrame(paid["clients"]).select(wanted.columns)
            assert found["amount"].equals(wanted["amount"])
        else:
            found = fedsweep.export(folder, answer.stem).select(wanted.columns)
        if answer.stem == "methods":  # The method that is the ground truth is no longer ranked.
            ranked = ~pl.col("method").is_in(
                found.filter(pl.col("distance").is_null())["method"].to_list()
            )
            assert set(found["method"]) == set(wanted["method"]) and len(found.filter(~ranked)) == 1
            # Nor does an interval pass the largest possible distance any more.
            found, wanted = (each.filter(ranked).drop("distance_high") for each in (found, wanted))
        # The costs of methods no longer count models that a method did not need.
        found, wanted = (t.drop("models_scored", "seconds", strict=False) for t in (found, wanted))
        assert_frame_equal(found, wanted, rel_tol=1e-9, abs_tol=1e-12)


@pytest.mark.parametrize("name", ["named", "absent", "vertical", "value"])
def test_every_run_is_found_done(name, tmp_path):
    result = cli_in_process("rerun", folder := copy(name, tmp_path), "--no-report")
    assert result.returncode == 0 and "runs, 0 to do" in result.stderr, result.stderr
    assert json.loads((folder / "sweep.json").read_text())["format"] == 4
    assert not CELLS.search((folder / "sweep.json").read_text())


def test_the_partner_that_value_left_unpaid_stays_so(tmp_path):
    folder = copy("value", tmp_path)
    (by_value,) = (json.loads(path.read_text()) for path in folder.glob("payouts/*/statement.json"))
    by_payout = json.loads(next(RELEASED.glob("statements/unguarded/*/statement.json")).read_text())
    assert amounts(by_value)[2] == 0 < amounts(by_payout)[2]
    assert fedsweep.export(folder, "shares")["share"][2] == 0
    fedsweep.rerun(folder, report=False)
    shutil.rmtree(folder / "payouts")
    assert amounts(fedsweep.payout(folder, 10_000)) == amounts(by_value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["named", "vertical"])
def test_its_quoted_cells_reach_nothing_new(name, tmp_path):
    folder = copy(name, tmp_path)
    before = saved_text(folder)
    assert any(CELLS.search(text) for path, text in before.items() if path.suffix != ".csv")
    # A report of that release, which must not be passed on to MLflow.
    (folder / "report").mkdir()
    page = next(RELEASED.glob("value/payouts/*/statement.html"))
    shutil.copy(page, folder / "report" / "index.html")
    (folder / ".reported").write_text(json.dumps({"stamp": "", "summary": ""}))
    assert fedsweep.sync(folder) == len(mlflow_runs(folder, name)) > 0
    fedsweep.report(folder)
    if name == "named":
        notes = fedsweep.payout(folder, 1)["notes"]
        assert "a.csv: left out 'patient_id', which looks like an id […]" in notes
    new = {path: text for path, text in saved_text(folder).items() if path not in before}
    assert list(folder.glob("mlartifacts/*/artifacts/index.html"))
    assert [path for path, text in new.items() if CELLS.search(text)] == []
