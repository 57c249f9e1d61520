"""Opening a folder runs none of its code, contacts nobody and writes nowhere else."""

import contextlib
import http.server
import json
import shutil
import sqlite3
import subprocess
import threading
from pathlib import Path

import pytest
from mlflow import MlflowClient

import fedsweep
from fedsweep import InputError
from tests.support import (
    FRESH_FEDSWEEP,
    cli,
    contents,
    free_port,
    mlflow_runs,
    reported_sweep,
    unshared,
    write_config,
)
from tests.tracking.test_sync import mlflow_server

RUNS = [{"values": [[0.3, 0.1]], "seed": seed} for seed in range(2)]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    return reported_sweep(tmp_path_factory.mktemp("original"), RUNS)


@pytest.fixture
def copy(reported, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return shutil.copytree(reported, tmp_path / "copy é")


def name_address(folder, uri):
    manifest = json.loads((folder / "sweep.json").read_text())
    (folder / "sweep.json").write_text(json.dumps(manifest | {"tracking": {"uri": uri}}))


def attached(uri):
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("sweep").experiment_id
    (run,) = client.search_runs([experiment], "attributes.run_name = 'report'")
    assert "index.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    return run.info.artifact_uri


def ui_link(command, **options):
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True, **options) as ui:
        link = ui.stdout.readline()
        ui.terminate()
        said = ui.communicate()[1]
    assert ui.returncode == 0, said
    return link, said


@contextlib.contextmanager
def listener():
    """A server that notes each request's login."""
    logins = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers.get("Authorization"))
            self.send_error(401)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", logins
        server.shutdown()


@pytest.mark.slow
def test_python_files_in_it_are_not_run(copy, tmp_path):
    for module in ("mlflow", "uvicorn", "polars", "typer"):
        (copy / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    link, _ = ui_link([*FRESH_FEDSWEEP, "ui", "."], cwd=copy)
    assert link.startswith("http://127.0.0.1:") and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_address_in_it_is_not_called(copy, capsys):
    (copy / "mlflow.db").unlink()
    with listener() as (uri, logins):
        name_address(copy, uri)
        fedsweep.report(copy)
        assert f"--tracking-uri {uri}" in capsys.readouterr().err
        with fedsweep.ui(copy, free_port()) as link:
            assert not link.startswith(uri)
    assert logins == [] and len(mlflow_runs(copy)) == 2
    assert attached(f"sqlite:///{copy}/mlflow.db").startswith(copy.as_uri())


@pytest.mark.parametrize("login", ["variables", "token", "file", "netrc"])
def test_sync_logs_in_only_where_the_user_has_chosen(copy, tmp_path, monkeypatch, login):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    if login == "variables":
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "secret")
    elif login == "token":
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "secret")
    elif login == "file":
        (tmp_path / ".mlflow").mkdir()
        text = "[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = secret"
        (tmp_path / ".mlflow" / "credentials").write_text(text)
    else:
        (tmp_path / ".netrc").write_text("default login me password secret")
    with listener() as (uri, logins):
        name_address(copy, uri)
        for given in (None, uri + "/", None):
            with pytest.raises(OSError, match="is behind"):
                fedsweep.sync(copy, tracking_uri=given)
    assert [bool(each) for each in logins] == [False, True, True]


@pytest.mark.slow
def test_a_server_that_was_not_chosen_gets_the_runs_but_no_say_in_local_paths(copy, tmp_path):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    name_address(copy, uri)
    with mlflow_server(tmp_path, port):
        assert fedsweep.sync(copy) == len(mlflow_runs(uri=uri)) == 2
        client = MlflowClient(uri)
        client.rename_experiment(client.get_experiment_by_name("sweep").experiment_id, "old")
        client.create_experiment("sweep", (tmp_path / "victim").as_uri())
        result = cli("sync", copy)
    assert result.returncode == 1 and "wants the report written to" in result.stderr
    assert not (tmp_path / "victim").exists()


def test_a_database_that_it_names_is_left_alone(copy, tmp_path):
    name_address(copy, f"sqlite:///{tmp_path}/elsewhere.db")
    result = cli("sync", copy)
    assert result.returncode == 0 and "--tracking-uri" in result.stderr
    assert not (tmp_path / "elsewhere.db").exists()


@pytest.mark.parametrize("location", [None, "http://127.0.0.1:9/artifacts"])
def test_a_copy_writes_only_into_itself(reported, copy, tmp_path, monkeypatch, location):
    if location:
        with contextlib.closing(sqlite3.connect(copy / "mlflow.db")) as database, database:
            database.execute("UPDATE experiments SET artifact_location = ?", [location])
    before = contents(reported)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    fedsweep.report(copy, weights="uniform")
    assert contents(reported) == before and not list(Path().iterdir())
    assert attached(f"sqlite:///{copy}/mlflow.db").startswith(copy.as_uri())


def test_a_moved_folder_keeps_its_report_and_the_users_notes(copy, tmp_path):
    fedsweep.sync(copy)
    noted = mlflow_runs(copy)[0].info.run_id
    MlflowClient(f"sqlite:///{copy}/mlflow.db").set_tag(noted, "mine", "keep")
    moved = copy.rename(tmp_path / "moved")
    fedsweep.sync(moved)
    assert attached(f"sqlite:///{moved}/mlflow.db").startswith(moved.as_uri())
    assert MlflowClient(f"sqlite:///{moved}/mlflow.db").get_run(noted).data.tags["mine"] == "keep"
    assert not copy.exists()


def test_a_moved_folder_that_logs_to_a_shared_database(copy, tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"
    fedsweep.sync(copy, tracking_uri=uri)
    moved = copy.rename(tmp_path / "moved")
    fedsweep.sync(moved, tracking_uri=uri)
    assert attached(uri).startswith(moved.as_uri()) and not copy.exists()


@pytest.mark.parametrize("link", ["report", "report/figures", "payouts", "mlartifacts"])
def test_a_link_is_not_written_through(copy, tmp_path, link):
    (victim := tmp_path / "victim" / "figures").mkdir(parents=True)
    (victim / "mine.png").write_text("mine")
    shutil.rmtree(copy / link, ignore_errors=True)
    (copy / link).symlink_to(victim.parent)
    before = contents(victim.parent)
    for command in (fedsweep.report, fedsweep.sync, lambda folder: fedsweep.payout(folder, 1)):
        with pytest.raises(InputError, match="leads out of"):
            command(copy)
    assert contents(victim.parent) == before


def test_a_report_elsewhere_deletes_nothing_and_leaves_the_folder_alone(copy, tmp_path):
    (figures := tmp_path / "paper" / "figures").mkdir(parents=True)
    (figures / "mine.png").write_text("mine")
    before = contents(copy)
    page = fedsweep.report(copy, out=figures.parent)["report"]
    statement = fedsweep.payout(copy, 100, seed=0, out=tmp_path / "pay")
    assert page == str(figures.parent / "index.html") and (figures / "mine.png").exists()
    assert Path(statement["statement"]).is_relative_to(tmp_path / "pay")
    assert [client["amount"] for client in statement["clients"]] == [75, 25]
    assert contents(copy) == before


@pytest.mark.slow
def test_a_read_only_folder(copy, tmp_path):
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    there = [*unshared("-m"), script, copy, *FRESH_FEDSWEEP]

    def command(*args):
        return subprocess.run([*there, *args], capture_output=True, text=True, timeout=300)

    assert len(command("export", copy, "runs").stdout.splitlines()) == 3
    for args in (["report", copy], ["payout", copy, "--budget", "100", "--seed", "0"]):
        refused = command(*args)
        assert refused.returncode == 2 and "read-only; choose another place" in refused.stderr
        assert command(*args, "--out", tmp_path / "out").returncode == 0
    link, said = ui_link([*there, "ui", copy])
    assert "/experiments/1/" in link and "read-only" in said and "behind" not in said


@pytest.mark.slow
@pytest.mark.parametrize("config_folder", ["project", "project/out/inputs"])
def test_rerun_finds_a_config_that_moved_with_the_sweep(tmp_path, config_folder):
    (home := tmp_path / config_folder).mkdir(parents=True)
    (home / "rows.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(60)))
    dataset = {"path": "rows.csv", "label": "y", "clients": 2, "rounds": 1}
    config = write_config(
        home, datasets={"rows": dataset}, seeds=1, tracking={"uri": "sqlite:///a"}
    )
    assert cli("run", config, "--out", tmp_path / "project/out", "--no-report").returncode == 0
    result = cli("sync", tmp_path / "project/out")
    assert (
        "have not chosen" not in result.stderr and len(mlflow_runs(uri=f"sqlite:///{home}/a")) == 2
    )
    (tmp_path / "project").rename(tmp_path / "moved")
    result = cli("rerun", tmp_path / "moved/out", "--no-report")
    assert result.returncode == 0 and "0 to do" in result.stderr, result.stderr
    assert not (tmp_path / "project").exists()
