import contextlib
import os
import socket
import subprocess
import sys

from mlflow import MlflowClient

import fedsweep
from fedsweep.tracking import experiment
from tests.support import mlflow_runs, store, wait_until

VALUES = [[0.3, 0.1]]


@contextlib.contextmanager
def mlflow_server(folder, port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--workers", "1"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=env, stdout=-3, stderr=-3) as server:
        try:
            wait_until(listening)
            yield
        finally:
            server.terminate()
    wait_until(lambda: not listening())


def test_no_duplicates_past_one_page(tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "_PAGE", 10)
    monkeypatch.setattr("fedsweep.tracking.store.TESTED_SCHEMAS", set())
    store(tmp_path, [{"values": VALUES, "seed": seed} for seed in range(25)])
    assert fedsweep.sync(tmp_path) == 25
    before = {run.info.run_id for run in mlflow_runs(tmp_path)}
    fedsweep.sync(tmp_path)
    assert {run.info.run_id for run in mlflow_runs(tmp_path)} == before and len(before) == 25


def test_sync_mends_interrupted_doubled_and_deleted_runs(tmp_path):
    folder = tmp_path / "50% of it? #1"
    store(folder, [{"values": VALUES, "seed": seed} for seed in range(3)])
    fedsweep.sync(folder)
    plain = folder.rename(tmp_path / "plain")
    client = MlflowClient(f"sqlite:///{plain}/mlflow.db")
    interrupted, doubled, deleted = mlflow_runs(plain)
    client.update_run(interrupted.info.run_id, status="RUNNING")
    client.create_run(doubled.info.experiment_id, tags=doubled.data.tags)
    client.delete_run(deleted.info.run_id)
    fedsweep.sync(plain)
    after = [
        (r.data.params["seed"], r.info.status, r.data.metrics["share/client_0"])
        for r in mlflow_runs(plain)
    ]
    assert [row[:2] for row in sorted(after)] == [(seed, "FINISHED") for seed in "012"]
    assert all(abs(row[2] - 0.75) < 1e-9 for row in after)
