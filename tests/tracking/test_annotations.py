"""What a user writes in MLflow outlasts the run that it was written on."""

import pytest
from mlflow import MlflowClient

import fedsweep
from tests.support import store

NOTE = "mlflow.note.content"


@pytest.fixture(params=["directly", "through the client"])
def client(request, tmp_path, monkeypatch):
    if request.param != "directly":
        monkeypatch.setattr("fedsweep.tracking.store.TESTED_SCHEMAS", set())
    store(
        tmp_path,
        [{"values": [[0.3, 0.1]]}, {"values": [[0.3, 0.1]], "seed": 1, "status": "failed"}],
    )
    fedsweep.report(tmp_path)
    fedsweep.sync(tmp_path)
    return MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")


def only_run(client, condition):
    (run,) = client.search_runs(["1"], condition)
    return run


def test_notes_on_the_report_are_kept_and_its_findings_are_replaced(client, tmp_path):
    def edit_and_report(edit, **options):
        run = only_run(client, "run_name = 'report'")
        client.set_tag(run.info.run_id, NOTE, edit(run.data.tags[NOTE]))
        client.set_tag(run.info.run_id, "status", "reviewed")
        fedsweep.report(tmp_path, **options)
        new = only_run(client, "run_name = 'report'")
        assert new.info.run_id != run.info.run_id and new.data.tags["status"] == "reviewed"
        return new.data.tags[NOTE]

    text = edit_and_report(lambda old: f"Above\n\n    code\n\n{old} and below", weights="uniform")
    assert text.startswith("Above\n\n    code") and "and below" in text
    assert text.count("This rests on") == 1
    assert edit_and_report(lambda old: old, empty="zero").count("and below") == 1
    text = edit_and_report(lambda old: old.replace("This rests", "NB: This rests"), empty="omit")
    assert "NB: This rests" in text and text.count("This rests on") == 2
    assert edit_and_report(lambda old: "Mine alone").startswith("Mine alone\n\nFindings")


def test_notes_on_an_earlier_releases_report_are_kept(client, tmp_path):
    run_id = only_run(client, "run_name = 'report'").info.run_id
    client.delete_tag(run_id, "fedsweep.findings")
    client.set_tag(run_id, NOTE, "    - An old finding,\n      wrapped.\n    \n    A table\n\nMine")
    fedsweep.report(tmp_path, weights="uniform")
    text = only_run(client, "run_name = 'report'").data.tags[NOTE]
    assert text.startswith("Mine\n\nFindings") and "old finding" not in text


def test_notes_on_a_failed_or_interrupted_run_pass_to_the_finished_one(client, tmp_path):
    for seed in "01":
        client.set_tag(only_run(client, f"params.seed = '{seed}'").info.run_id, NOTE, f"On {seed}")
    client.update_run(only_run(client, "params.seed = '0'").info.run_id, status="RUNNING")
    store(tmp_path, [{"values": [[0.3, 0.1]], "seed": seed} for seed in (0, 1)])
    fedsweep.sync(tmp_path)
    for seed in "01":
        run = only_run(client, f"params.seed = '{seed}'")
        assert run.info.status == "FINISHED" and run.data.tags[NOTE] == f"On {seed}"
        assert "error" not in run.data.tags
