"""No command replaces or deletes what fedsweep did not write."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient

import fedsweep
from fedsweep import InputError
from fedsweep.flower import record
from fedsweep.results import outputs
from fedsweep.results.outputs import write_outputs
from tests.flower.test_wrapper import evaluate, new
from tests.support import (
    cli_in_process,
    contents,
    free_port,
    mlflow_runs,
    partners,
    reported_sweep,
    store,
    write_config,
)

pytestmark = pytest.mark.shared_ray

RUNS = [{"values": [[0.3, 0.1]]}]


def mine(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.fixture(scope="module")
def own_database(tmp_path_factory):
    """A user's own MLflow store, with one run."""
    folder = tmp_path_factory.mktemp("own")
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    client.create_run(client.create_experiment("sweep", (folder / "mlruns").as_uri()))
    return folder / "mlflow.db"


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    return reported_sweep(tmp_path_factory.mktemp("reported"), RUNS)


@pytest.mark.parametrize(
    "name", ["report/figures/a.png", "mlflow.db", "plan.parquet", "tune/x", "tuned.yaml", ".lock"]
)
def test_no_study_starts_among_files_whose_names_it_needs(name, tmp_path):
    for partner, frame in partners("ab").items():
        frame.write_csv(tmp_path / f"{partner}.csv")
    config, out = write_config(tmp_path), tmp_path / "out"
    mine(out / name)
    for start in (
        lambda: fedsweep.value(sorted(tmp_path.glob("*.csv")), "ill", out=out),
        lambda: fedsweep.run(config, out),
        lambda: fedsweep.tune(config, out),
        lambda: record(new(), out, evaluate),
    ):
        with pytest.raises(InputError, match=f"already has a {name.partition('/')[0]} of its own"):
            start()
        assert contents(out) == {out / name: b"mine"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["index.html", "figures/client_shares.pdf", "tables/shares.csv"])
def test_a_report_is_refused_whole_if_one_name_is_taken(name, reported, tmp_path):
    mine(tmp_path / name)
    with pytest.raises(
        InputError, match=f"{name} would be replaced, but fedsweep did not write it"
    ):
        fedsweep.report(reported, out=tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_report_replaces_only_its_own_files(reported, tmp_path):
    folder = shutil.copytree(reported, tmp_path / "copy")
    theirs = [mine(folder / "report" / name) for name in ("figures/a.png", "tables/shares.pdf")]
    assert (stale := folder / "report" / "figures" / "values_by_round.png").exists()
    fedsweep.report(folder, concept="prenucleolus")
    assert not stale.exists() and [path.read_text() for path in theirs] == ["mine"] * 2
    assert not list(folder.glob("mlartifacts/**/a.png")) and list(
        folder.glob("mlartifacts/**/*.tex")
    )

    mine(folder / "report" / "index.html")
    before = contents(folder)
    result = cli_in_process("report", folder)
    assert result.returncode == 2 and "has been changed since" in result.stderr
    assert contents(folder) == before


def test_a_sweep_is_refused_before_it_trains_for_a_report_that_it_could_not_write(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("cfb244e") / "interrupted", tmp_path / "s")
    mine(folder / "report" / "index.html")
    before = contents(folder)
    with pytest.raises(InputError, match="would be replaced"):
        fedsweep.run(folder / "sweep.yaml", folder)
    assert contents(folder) == before


def test_an_earlier_releases_report_is_replaced_and_nothing_beside_it(reported, tmp_path):
    out = shutil.copytree(reported / "report", tmp_path / "out")
    (out / ".fedsweep-files.json").unlink()
    before, theirs = (out / "index.html").read_bytes(), mine(out / "figures" / "a.png")
    fedsweep.report(reported, out=out, empty="zero")
    assert (out / "index.html").read_bytes() != before and theirs.read_text() == "mine"


def test_a_statement_that_was_edited_is_not_written_over(tmp_path):
    page = Path(fedsweep.payout(store(tmp_path, RUNS), 10)["statement"])
    assert fedsweep.payout(tmp_path, 10)["statement"] == str(page)
    edited = mine(page.parent / "tables" / "amounts.csv")
    with pytest.raises(InputError, match=r"amounts\.csv would be replaced"):
        fedsweep.payout(tmp_path, 10)
    assert edited.read_text() == "mine"


def test_an_edited_config_of_winners_is_not_written_over(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("cfb244e") / "tuned", tmp_path / "search")
    tuned = Path(fedsweep.tune(folder / "sweep.yaml", folder)["config"])
    tuned.write_text(edited := tuned.read_text() + "replicates: 3\n")
    with pytest.raises(InputError, match=r"tuned\.yaml would be replaced"):
        fedsweep.tune(folder / "sweep.yaml", folder)
    assert tuned.read_text() == edited


@pytest.mark.parametrize("of_mlflow", [True, False])
def test_the_users_own_database_is_left_alone(of_mlflow, own_database, tmp_path):
    folder = store(tmp_path, RUNS)
    if of_mlflow:
        shutil.copy(own_database, folder)
    else:
        with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as database:
            database.execute("CREATE TABLE patients (name)")
    before = contents(folder)
    for command in (fedsweep.report, fedsweep.sync, lambda given: fedsweep.ui(given).__enter__()):
        with pytest.raises(InputError, match=r"mlflow\.db is not fedsweep's"):
            command(folder)
    assert contents(folder) == before


def test_what_the_user_logs_beside_our_runs_keeps_its_paths(reported, tmp_path, capsys):
    folder = shutil.copytree(reported, tmp_path / "moved")
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    experiment = client.create_experiment("mine", place := (tmp_path / "mlruns").as_uri())
    run = client.create_run(experiment).info
    fedsweep.sync(folder)
    with fedsweep.ui(folder, free_port()):  # A copy, since the folder might be someone else's.
        assert "what you change in MLflow is not kept" in capsys.readouterr().err
    assert client.get_experiment(experiment).artifact_location == place
    assert client.get_run(run.run_id).info.artifact_uri == run.artifact_uri
    assert mlflow_runs(folder)[0].info.artifact_uri.startswith(folder.as_uri())


def test_a_killed_writer_disowns_nothing(tmp_path, monkeypatch):
    write_outputs(tmp_path, {"a": b"1", "b": b"1", "old": b"1"})

    def killed_halfway(folder, files, remove):
        (folder / "a").write_bytes(files["a"])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "publish", killed_halfway)
        write_outputs(tmp_path, {"a": b"2", "b": b"2"})
    write_outputs(tmp_path, {"a": b"3", "b": b"3"})
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {"a": "3", "b": "3"}


def test_a_list_from_someone_else_cannot_delete_outside_its_folder(tmp_path):
    victim, digest = mine(tmp_path / "victim"), outputs._hash(b"mine")
    names = ["../victim", str(victim), "figures/../../victim"]
    (tmp_path / "out" / "figures").mkdir(parents=True)
    (tmp_path / "out" / ".fedsweep-files.json").write_text(json.dumps([[n, digest] for n in names]))
    write_outputs(tmp_path / "out", {"a": b"1"})
    assert victim.exists()
