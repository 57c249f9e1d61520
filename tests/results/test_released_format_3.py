"""Dictionaries, summaries and statements that the release at f8c43a2 wrote still open.

Each folder of ``KINDS`` holds a drafted dictionary, three partners' summaries, and the folder of
``value``. In retrained-classes, ``value`` retrained on a table with three classes.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import fedsweep
from fedsweep import InputError
from tests.partners.summaries.support import tables_with

RELEASED = Path(__file__).with_name("f8c43a2")
KINDS = {
    "two-classes": "two classes",
    "classes": "classes",
    "numeric-nonlinear": "amounts",
    "time": "time",
}


@pytest.fixture(params=KINDS)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / request.param))
    return Path.cwd()


def amounts(statement):
    return [client["amount"] for client in statement["clients"]]


def test_its_statements_verify_and_its_summaries_pay_the_same(folder):
    summaries = sorted(folder.glob("*.json"))
    stated = json.loads(next(folder.glob("value/payouts/*/statement.json")).read_text())
    for given in [], summaries[:1], summaries:
        assert fedsweep.verify("value", summaries=given)["holds"]
    assert amounts(fedsweep.payout("value", 10_000)) == amounts(stated)
    # That release pooled the partners' rows whenever there were more than two classes.
    pooled = folder.name == "classes"
    again = fedsweep.value(summaries, budget=10_000, period="2026 Q3", pooled=pooled)
    assert amounts(again) == amounts(stated) and again["summaries"] == stated["summaries"]
    assert again["privacy"] is None and again["nonlinear"] == ("nonlinear" in folder.name)


def test_its_dictionary_is_told_what_it_needs_and_then_gets_the_default_privacy(folder):
    tables_with(KINDS[folder.name])[0]["a"].write_csv("a.csv")
    with pytest.raises(InputError, match=r"study\.yaml: add the line `person: COLUMN`") as refusal:
        fedsweep.summary("a.csv", "study.yaml", "a")
    assert ("remove `nonlinear`" in str(refusal.value)) == ("nonlinear" in folder.name)
    assert ("add `intervals`" in str(refusal.value)) == (folder.name == "time")

    content = yaml.safe_load(Path("study.yaml").read_text()) | {"person": "row", "nonlinear": 0}
    if folder.name == "time":
        content["outcome"]["intervals"] = [30, 90, 180, 365, 730]
    Path("study.yaml").write_text(yaml.safe_dump(content))
    assert fedsweep.summary("a.csv", "study.yaml", "a")["privacy"] == {"epsilon": 5, "delta": 1e-6}
    with pytest.raises(InputError, match=r"a\.json was made with another dictionary"):
        fedsweep.value(sorted(folder.glob("*.json")))


def test_its_pooled_retraining_on_three_classes_is_found_done_and_pays_the_same(tmp_path):
    folder = shutil.copytree(RELEASED / "retrained-classes", tmp_path / "study") / "value"
    stated = json.loads(next(folder.glob("payouts/*/statement.json")).read_text())
    shards = sorted(folder.glob("shards/*"))
    assert fedsweep.verify(folder)["holds"]
    for _ in range(2):  # The second time, the folder has the present format.
        assert amounts(fedsweep.payout(folder, 10_000)) == amounts(stated)
        assert fedsweep.rerun(folder, report=False)["runs"]["done"] == 3
        assert sorted(folder.glob("shards/*")) == shards
