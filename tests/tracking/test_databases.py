"""Several sweeps that log to one database."""

import itertools
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy
from mlflow import MlflowClient

import fedsweep
from fedsweep import InputError
from fedsweep.tracking.database import create_database
from fedsweep.tracking.view import VIEW_TAG
from tests.support import FEDSWEEP, cli, free_port, mlflow_runs, store, write_config

VALUES = [[0.3, 0.1]]


@pytest.fixture(scope="module")
def postgres():
    """The address of a real server, whose password is ``secret``."""
    found = [
        *filter(None, [shutil.which("initdb")]),
        *Path("/usr/lib").glob("postgresql/*/*/initdb"),
    ]
    if not found:
        pytest.skip("needs PostgreSQL's server programs")
    programs, port = Path(found[0]).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"check": True, "cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        Path(folder, "password").write_text("secret")
        login = ["-U", "me", "-A", "scram-sha-256", "--pwfile", "password"]
        subprocess.run([programs / "initdb", "-D", "data", "-E", "UTF8", *login], **options)
        control = [programs / "pg_ctl", "-D", "data", "-w"]
        subprocess.run([*control, "-o", f"-h 127.0.0.1 -p {port} -k ''", "start"], **options)
        try:
            yield f"postgresql+psycopg://me@127.0.0.1:{port}/postgres"
        finally:
            subprocess.run([*control, "-m", "immediate", "stop"], **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_four_processes_sync_into_one_new_database(tmp_path, request, monkeypatch, kind):
    monkeypatch.setenv("PGPASSWORD", "secret")
    uri = f"sqlite:///{tmp_path}/new/all.db" if kind == "sqlite" else request.getfixturevalue(kind)
    folders = [store(tmp_path / str(n), [{"values": VALUES, "seed": n}]) for n in range(4)]
    commands = [[*FEDSWEEP, "sync", folder, "--tracking-uri", uri] for folder in folders]
    processes = [subprocess.Popen(command, stderr=-1, text=True) for command in commands]
    said = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, "".join(said)
    assert sorted(run.data.params["seed"] for run in mlflow_runs(uri=uri)) == list("0123")


def overtaken(turn, ours, theirs):
    """Call ``ours``, and ``theirs`` within it, at the given turn. False if it has no such turn.

    Another process has a turn before each of MLflow's sessions, and before a session's first write.
    """
    turns = itertools.count()

    def before(connection, cursor, statement, *_):
        starts = statement.startswith(("PRAGMA foreign_keys", "INSERT", "UPDATE"))
        if starts and not cursor.connection.in_transaction and next(turns) == turn:
            theirs()

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", before)
    try:
        ours()
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", before)
    return next(turns) > turn


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["new", "deleted"])
def test_a_sync_outlasts_another_of_the_same_sweep_at_any_moment(tmp_path, experiment):
    ours = store(tmp_path / "ours", [{"values": VALUES}], name="both")
    fedsweep.report(ours)
    theirs = shutil.copytree(ours, tmp_path / "theirs")
    create_database(tmp_path / "all.db")
    client = MlflowClient(uri := f"sqlite:///{tmp_path}/all.db")
    syncs = [partial(fedsweep.sync, folder, tracking_uri=uri) for folder in (ours, theirs)]
    for turn in itertools.count():
        if experiment == "deleted":
            client.delete_experiment(client.create_experiment("both", str(tmp_path / "artifacts")))
        if not overtaken(turn, *syncs):
            break
        found = client.get_experiment_by_name("both")
        assert found.lifecycle_stage == "active" and VIEW_TAG in found.tags
        runs = client.search_runs([found.experiment_id])
        assert {run.info.status for run in runs} == {"FINISHED"}
        assert {"fedsweep.report" in run.data.tags for run in runs} == {True, False}
        client.rename_experiment(found.experiment_id, f"turn {turn}")
    assert turn > 10


@pytest.mark.slow
def test_the_advice_for_a_postgres_password_works(postgres, tmp_path):
    for uri in (postgres.replace("me@", "me:secret@"), postgres + "?password=secret"):
        with pytest.raises(InputError, match=r"set PGPASSWORD, or put it in ~/\.pgpass") as error:
            fedsweep.plan(write_config(tmp_path, tracking={"uri": uri}))
        assert "secret" not in str(error.value)
    folder = store(tmp_path / "out", [{"values": VALUES}], name="advice")
    fedsweep.report(folder)
    sync, env = ("sync", folder, "--tracking-uri", postgres), os.environ | {"HOME": str(tmp_path)}
    refused = cli(*sync, env=env)
    assert refused.returncode == 1 and "no password supplied" in refused.stderr
    assert cli(*sync, env=env | {"PGPASSWORD": "secret"}).returncode == 0
    (tmp_path / ".pgpass").touch(0o600)
    (tmp_path / ".pgpass").write_text("*:*:*:me:secret\n")
    assert cli(*sync, env=env).returncode == 0
    assert list(folder.glob("mlartifacts/*/artifacts/index.html"))


def test_sync_fails_if_the_report_cannot_be_attached(tmp_path):
    folder = store(tmp_path, [{"values": VALUES}])
    (folder / "mlartifacts").write_text("in the way")
    fedsweep.report(folder)
    result = cli("sync", folder)
    assert result.returncode == 1 and "is behind" in result.stderr
    (folder / "mlartifacts").unlink()
    assert fedsweep.sync(folder) == 1 and list(folder.glob("mlartifacts/*/artifacts/index.html"))
