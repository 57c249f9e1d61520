"""A local sweep from the command line, with an embedded Ray and SQLite MLflow."""

import io
import json
import re
import shutil
import signal
import subprocess
import urllib.request

import numpy as np
import polars as pl
import pytest
from mlflow import MlflowClient

import fedsweep
from fedsweep import InputError
from fedsweep.results import record as record_module
from fedsweep.results.record import Record
from fedsweep.runner import driver
from fedsweep.tracking.view import VIEW_TAG
from tests.support import (
    FEDSWEEP,
    FRESH_FEDSWEEP,
    cli,
    contents,
    free_port,
    mlflow_runs,
    shapley_by_orders,
    store,
    unshared,
    write_config,
)

WILD = {"name": "FedAvgM", "server_learning_rate": 1e30, "label": "<b>a&b_%'"}
CONFIG = {"strategies": ["FedAvg", "Krum", WILD], "seeds": 3, "training": {"lr": 0.01}}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a sweep é")
    result = cli("run", write_config(folder, **CONFIG), cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "sweeps" / "sweep", result


@pytest.fixture
def sweep(first, tmp_path):
    write_config(tmp_path, **CONFIG)
    return shutil.copytree(first[0], tmp_path / "out")


def table(folder, name):
    return pl.read_csv(io.StringIO(cli("export", folder, name).stdout))


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("shards/*")}


def test_it_ends_with_the_table_and_how_to_look(first):
    folder, result = first
    assert "Equal payout" in result.stdout and "fedsweep ui sweeps/sweep" in result.stdout
    assert "left out: 3 diverged" in " ".join(result.stdout.split())
    assert "Rounds 27/27" in result.stderr
    state = json.loads(cli("status", folder, "--json").stdout)
    assert state["runs"] == {"total": 9, "done": 9, "failed": 0, "pending": 0}
    assert state["diverged"] == 3


def test_exports_agree_with_each_other_and_with_mlflow(first):
    folder = first[0]
    runs, utilities, values = (table(folder, name) for name in ("runs", "utilities", "shapley"))
    assert runs.filter(strategy="FedAvg")["accuracy"].min() > 0.85
    assert table(folder, "clients").group_by("run_id").sum()["size"].to_list() == [1437] * 9
    logged = {run.data.params["run_id"]: run for run in mlflow_runs(folder)}
    assert len(mlflow_runs(folder)) == len(logged) == 9
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    for row in runs.iter_rows(named=True):
        run = logged[row["run_id"]]
        assert (run.data.params["strategy"], run.data.params["alpha"]) == (row["strategy"], "1")
        assert run.data.tags["status"] == row["status"]
        assert json.loads(run.data.tags["provenance"])["torch"]
        if row["status"] == "diverged":
            assert "share/client_0" not in run.data.metrics
            continue
        games = utilities.filter(run_id=row["run_id"])["accuracy"].to_numpy().reshape(3, 8)
        wanted = np.array([shapley_by_orders(game) for game in games])
        assert values.filter(run_id=row["run_id"])["value"].to_list() == pytest.approx(
            wanted.ravel()
        )
        history = client.get_metric_history(run.info.run_id, "shapley/client_2")
        assert {m.step: m.value for m in history} == pytest.approx(dict(enumerate(wanted[:, 2], 1)))
        assert run.data.metrics["accuracy"] == row["accuracy"]
        assert sum(run.data.metrics[f"share/client_{k}"] for k in range(3)) == pytest.approx(1)


def test_the_report_is_attached(first):
    client = MlflowClient(f"sqlite:///{first[0]}/mlflow.db")
    (run,) = client.search_runs(["1"], "attributes.run_name = 'report'")
    assert "index.html" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_running_again_does_nothing(sweep):
    before = files(sweep)
    result = cli("run", sweep.parent / "sweep.yaml", "--out", sweep)
    assert "9 runs, 0 to do" in result.stderr and "Equal payout" in result.stdout
    assert fedsweep.sync(sweep) == 9
    assert files(sweep) == before and len(mlflow_runs(sweep)) == 9


def test_widening_and_changing_settings(sweep):
    config, before = sweep.parent / "sweep.yaml", files(sweep)
    old = fedsweep.export(sweep, "utilities")
    fedsweep.run(config, sweep, overrides={"seeds": 5}, report=False)
    new = [sweep / "shards" / name for name in files(sweep).keys() - before]
    assert len(pl.read_parquet(new)) == 6 and len(mlflow_runs(sweep)) == 15

    state = fedsweep.run(config, sweep, overrides={"seeds": 1, "training.lr": 0.02}, report=False)
    assert (state["runs"]["done"], state["superseded"]) == (3, 15)
    assert not set(fedsweep.export(sweep, "contributions")["run_id"]) & set(old["run_id"])

    assert "0 to do" in cli("run", config, "--out", sweep, "--no-report").stderr
    assert fedsweep.export(sweep, "utilities").sort(pl.all()).equals(old.sort(pl.all()))
    assert before.items() <= files(sweep).items()


def test_a_new_label_retrains_nothing_and_replaces_the_mlflow_run(sweep):
    renamed = [{"name": "FedAvg", "label": "baseline"}, "Krum", WILD]
    before = files(sweep)
    fedsweep.run(
        sweep.parent / "sweep.yaml", sweep, overrides={"strategies": renamed}, report=False
    )
    labels = [run.data.params["strategy"] for run in mlflow_runs(sweep)]
    assert files(sweep) == before and (len(labels), labels.count("baseline")) == (9, 3)


def test_a_second_driver_is_refused(sweep):
    with Record(sweep).lock():
        result = cli("rerun", sweep)
        assert result.returncode == 2 and "already running" in result.stderr
        assert cli("status", sweep).returncode == 0


def test_a_request_that_no_node_can_meet(tmp_path):
    config = write_config(tmp_path, resources={"gpus_per_task": 0.25, "accelerator": "NoSuchCard"})
    result = cli("run", config, cwd=tmp_path)
    assert result.returncode == 2 and "(NoSuchCard), which no node has" in result.stderr


def test_an_address_where_nothing_listens(tmp_path):
    result = cli(
        "run", write_config(tmp_path), "--address", f"127.0.0.1:{free_port()}", cwd=tmp_path
    )
    assert result.returncode == 2 and "cannot join the Ray cluster" in result.stderr


def test_ui_serves_the_runs_and_stops(sweep):
    with subprocess.Popen(
        [*FEDSWEEP, "ui", sweep, "--port", str(port := free_port())], stdout=-1, text=True
    ) as ui:
        try:
            link = ui.stdout.readline().strip()
            query = {"experiment_ids": ["1"], "filter": "params.strategy = 'Krum'"}
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/search",
                json.dumps(query).encode(),
                {"Content-Type": "application/json"},
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            found = json.load(opener.open(request))
            first_page = opener.open(f"http://127.0.0.1:{port}/").read().decode()
        finally:
            ui.send_signal(signal.SIGTERM)
    page = "experiments/1/runs?workflowType=machine_learning&viewStateShareKey=fedsweep"
    assert link == f"http://127.0.0.1:{port}/#/{page}"
    assert len(found["runs"]) == 3 and ui.returncode == 0
    settings = json.loads(json.loads(re.search(r"JSON.parse\((.*)\);", first_page)[1]))
    assert json.loads(settings["view"])["columnOrder"][0] == "metrics.`share/client_0`"
    assert "static-files" in first_page


@pytest.mark.slow
def test_a_local_sweep_contacts_only_loopback(tmp_path):
    script = 'ip link set lo up && strace -f --seccomp-bpf -e connect,bind,sendto -o trace "$@"'
    command = [
        *unshared("-n", "strace", "ip"),
        script,
        "sh",
        *FRESH_FEDSWEEP,
        "run",
        write_config(tmp_path, seeds=1, strategies=["FedAvg"]),
        "--no-report",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_a_run_plans_once_and_checks_each_result_file_once(sweep, monkeypatch):
    next(sweep.glob("shards/*")).unlink()
    checksum, shards, hashed, planned = record_module._checksum, driver.shards, [], []
    monkeypatch.setattr(record_module, "_checksum", lambda c: hashed.append(c) or checksum(c))
    monkeypatch.setattr(driver, "shards", lambda *a, **k: planned.append(a) or shards(*a, **k))
    overrides = {"resources.gpus_per_task": 0}
    state = fedsweep.run(sweep.parent / "sweep.yaml", sweep, overrides=overrides)
    assert state["runs"]["done"] == 9 and len(planned) == 1
    assert len(hashed) == len(files(sweep)) + 1  # The new file is hashed for its name, too.


@pytest.mark.slow
def test_a_co_author_widens_a_folder_without_its_config(tmp_path):
    (tmp_path / "theirs").mkdir()
    fedsweep.run(
        write_config(tmp_path / "theirs", seeds=1), tmp_path / "theirs" / "out", report=False
    )
    folder = (tmp_path / "theirs" / "out").rename(tmp_path / "mine")
    shutil.rmtree(tmp_path / "theirs")
    before = contents(folder / "shards")
    for overrides, cause in (({"seedz": 2}, "did you mean 'seeds'"), ({"kind": "vertical"}, "key")):
        with pytest.raises(InputError, match=cause):
            fedsweep.rerun(folder, overrides=overrides)
    splits = "splits=[size, {kind: classes, per_client: 2}]"
    result = cli("rerun", folder, "--set", "seeds=2", "--set", splits, "--no-report")
    assert result.returncode == 0 and "8 runs, 6 to do" in result.stderr, result.stderr
    assert before.items() <= contents(folder / "shards").items()
    assert fedsweep.rerun(folder, report=False)["runs"]["done"] == 8


def test_a_failure_names_its_strategy_and_seed_and_mlflow_has_sizes(tmp_path):
    run = {"values": [[0.3, 0.1]], "sizes": [10, 10]}
    store(tmp_path, [run, run | {"strategy": "Krum"}, run | {"seed": 7, "status": "failed"}])
    assert "run: FedAvg toy α=1 seed=7 e=1 rep=0" in cli("status", tmp_path).stdout
    fedsweep.sync(tmp_path)
    logged = {each.info.run_name: each for each in mlflow_runs(tmp_path)}
    assert logged["failed FedAvg toy α=1 seed=7 e=1 rep=0"].info.status == "FAILED"
    done = logged["Krum toy α=1 seed=0 e=1 rep=0"]
    assert done.data.metrics["size/client_1"] == 10
    assert done.data.metrics["size_distance/squared_euclidean"] == pytest.approx(2 * 0.25**2)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    view = json.loads(client.get_experiment(done.info.experiment_id).tags[VIEW_TAG])
    shown = client.search_runs([done.info.experiment_id], view["searchFilter"])
    assert sorted(each.data.params["strategy"] for each in shown) == ["FedAvg", "Krum"]
