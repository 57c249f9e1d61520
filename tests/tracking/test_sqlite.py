"""The folder's own store is written directly. MLflow is the judge of what was written."""

import math
import os
import pty
import signal
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from mlflow import MlflowClient

import fedsweep
from fedsweep.api.mirroring import _describe_failure
from fedsweep.results.record import Record
from fedsweep.tracking import sqlite
from fedsweep.tracking.database import bring_up_to_date, transaction
from fedsweep.tracking.entry import MlflowRun
from fedsweep.tracking.experiment import ClientExperiment
from fedsweep.tracking.store import Store
from tests.support import FRESH_FEDSWEEP, free_port, mlflow_runs, store, wait_until
from tests.tracking.test_sync import mlflow_server

RUNS = [{"values": [[0.3, 0.1], [0.1, 0.0]], "seed": seed} for seed in range(3)]
ENTRIES = [
    MlflowRun(
        "a", "α 'run'", {"lr": "0.1", "odd[key]": "é"}, {"x": "y"}, [("m", 1.5, 1), ("m", -2.0, 2)]
    ),
    MlflowRun("b", "b" * 300, {}, {}, [("n", math.nan, 0), ("i", -math.inf, 0)], "FAILED", 2.5),
]


def rows(database):
    """Every table's rows, without ids, folders and times."""
    found = {}
    with transaction(database) as connection:
        names = dict(connection.execute("SELECT run_uuid, name FROM runs"))
        for (table,) in connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table'"
        ).fetchall():
            cursor = connection.execute(f"SELECT * FROM {table}")
            timed = ["time" in column[0] for column in cursor.description]
            own = [
                repr([bool(v) if t else v for v, t in zip(row, timed, strict=True)])
                for row in cursor
            ]
            for old, new in (*names.items(), (str(database.parent), "")):
                own = [row.replace(old, new) for row in own]
            found[table] = sorted(own)
    return found


def test_the_rows_are_those_that_mlflows_client_writes(tmp_path, monkeypatch):
    assert bring_up_to_date(tmp_path / "new.db") in sqlite.TESTED_SCHEMAS

    def written(name, kind):
        (folder := store(tmp_path / name, RUNS)).joinpath("a.txt").write_text("a")
        experiment = Store(Record.open(folder)).experiment()
        assert isinstance(experiment, kind)
        experiment.add(ENTRIES)
        files = {"a.txt": folder / "a.txt"}
        experiment.add([MlflowRun("", "files", {}, {"fedsweep.x": "true"}, files=files)])
        (marked,) = experiment.runs("fedsweep.x")
        client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
        assert [each.path for each in client.list_artifacts(marked.mlflow_id)] == ["a.txt"]
        client.delete_experiment(experiment.id)
        experiment = Store(Record.open(folder)).experiment()
        experiment.delete(marked.mlflow_id)
        for value in "12":
            experiment.set_tag("view", value)
        assert experiment.tag("view") == "2" and len(experiment.runs()) == 2
        return rows(folder / "mlflow.db")

    ours = written("direct", sqlite.SqliteExperiment)
    monkeypatch.setattr("fedsweep.tracking.store.TESTED_SCHEMAS", set())
    assert ours == written("client", ClientExperiment)


def test_an_earlier_schema_is_upgraded_with_what_the_user_added(tmp_path):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    fedsweep.sync(store(old := tmp_path / "old", RUNS))
    client = MlflowClient(uri := f"sqlite:///{old}/mlflow.db")
    client.set_tag(mlflow_runs(old)[0].info.run_id, "note", "mine")
    client.create_run(client.create_experiment("my own"))
    command.downgrade(_get_alembic_config(uri), "-2")
    folder = old.rename(tmp_path / "upgraded")  # MLflow keeps a store open by its address.
    with fedsweep.ui(folder, free_port()) as link:
        assert urllib.request.urlopen(link.partition("/#")[0] + "/health").status == 200
    assert sorted(run.data.tags.get("note", "") for run in mlflow_runs(folder)) == ["", "", "mine"]
    assert MlflowClient(f"sqlite:///{folder}/mlflow.db").get_experiment_by_name("my own")

    with transaction(folder / "mlflow.db") as connection:
        connection.execute("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(OSError, match="which a later MLflow may have written"):
        fedsweep.sync(folder)
    assert sqlite3.connect(folder / "mlflow.db").execute(
        "SELECT count(*) FROM runs"
    ).fetchone() == (4,)


@pytest.mark.slow
def test_a_server_gets_calls_in_parallel_and_its_rate_limit_is_honoured(tmp_path):
    port, lock, seen = free_port(), threading.Lock(), {"open": 0, "most": 0, "refused": []}

    class Limiter(BaseHTTPRequestHandler):
        """It refuses the creation of seed 0's run four times, more than MLflow's client tries."""

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("runs/create") and b"seed=0" in body:
                seen["refused"].append(time.monotonic())
                if len(seen["refused"]) < 5:
                    return self.answer(429, b"", "1")
            with lock:
                seen["open"] += 1
                seen["most"] = max(seen["most"], seen["open"])
            time.sleep(0.1)
            target = f"http://127.0.0.1:{port}{self.path}"
            headers = {"Content-Type": "application/json"}
            try:
                reply = urllib.request.urlopen(
                    urllib.request.Request(target, body or None, headers)
                )
            except urllib.error.HTTPError as error:
                reply = error
            with lock:
                seen["open"] -= 1
            self.answer(reply.status, reply.read(), "0")

        def answer(self, status, content, wait):
            self.send_response(status)
            self.send_header("Retry-After", wait)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = relay

    with mlflow_server(tmp_path, port), ThreadingHTTPServer(("127.0.0.1", 0), Limiter) as limiter:
        threading.Thread(target=limiter.serve_forever, daemon=True).start()
        uri = f"http://127.0.0.1:{limiter.server_port}"
        assert fedsweep.sync(store(tmp_path / "sweep", RUNS), tracking_uri=uri) == 3
        limiter.shutdown()
        assert [run.info.status for run in mlflow_runs(uri=f"http://127.0.0.1:{port}")] == [
            "FINISHED"
        ] * 3
    times = seen["refused"]
    assert seen["most"] > 1 and len(times) == 5
    assert all(later - earlier >= 1 for earlier, later in pairwise(times))


@pytest.mark.slow
def test_one_ctrl_c_ends_the_ui_while_a_browser_is_connected(tmp_path):
    terminal, own = pty.openpty()
    command = [
        "setsid",
        "--ctty",
        *FRESH_FEDSWEEP,
        "ui",
        store(tmp_path, RUNS),
        "--port",
        str(free_port()),
    ]
    with subprocess.Popen(command, stdin=own, stdout=subprocess.PIPE, stderr=own) as process:
        try:
            address = "127.0.0.1", urlsplit(process.stdout.readline().decode()).port
            with socket.create_connection(address) as browser:
                browser.sendall(
                    b"POST /graphql HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
                )
                os.write(terminal, b"\x03")
                assert process.wait(60) == 0
            wait_until(lambda: socket.socket().connect_ex(address) != 0, 60)
        finally:
            process.send_signal(signal.SIGTERM)


def test_the_statistics_of_the_query_planner_keep_up_with_the_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsweep.tracking.database._FEW_RUNS", 2)
    counted = []
    for seeds in (4, 5, 8):
        store(tmp_path, [{"values": [[0.3, 0.1]], "seed": seed} for seed in range(seeds)])
        fedsweep.sync(tmp_path)
        with transaction(tmp_path / "mlflow.db") as database:
            query = "SELECT max(CAST(stat AS INTEGER)) FROM sqlite_stat1 WHERE tbl = 'runs'"
            counted += database.execute(query).fetchone()
    assert counted == [4, 4, 8]


def test_a_busy_database_is_not_called_damaged(tmp_path):
    folder = Store(Record.open(store(tmp_path, RUNS)))
    busy = _describe_failure(folder, sqlite3.OperationalError("database is locked"))
    damaged = _describe_failure(folder, sqlite3.DatabaseError("database disk image is malformed"))
    assert "keep it" in busy and "damaged" not in busy and "is damaged" in damaged
