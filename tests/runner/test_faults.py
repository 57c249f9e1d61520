"""After each fault the results equal an undisturbed sweep's, and MLflow holds each run once."""

import contextlib
import random
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from mlflow import MlflowClient

import fedsweep
from tests.support import (
    FEDSWEEP,
    FRESH_FEDSWEEP,
    cli,
    free_port,
    images,
    mlflow_runs,
    wait_until,
    write_config,
)
from tests.tracking.test_sync import mlflow_server

pytestmark = pytest.mark.slow

ON_A_GPU = "resources.gpus_per_task=0.25", "resources.accelerator=V100"


class Sweep:
    """Two shards of two runs on a user's data file, one in each under the troublesome strategy."""

    def __init__(self, loopback, inputs, out):
        self.loopback, self.inputs, self.out = loopback, inputs, out
        for name in ("orders", "rounds", "hanging", "dying", "cards"):
            (inputs / name).unlink(missing_ok=True)

    def command(self, *settings):
        flags = [f"--set={setting}" for setting in settings]
        where = ["--out", self.out, "--address", self.loopback.address, "--no-report"]
        return ["run", self.inputs / "sweep.yaml", *where, *flags]

    def run(self, *settings):
        return cli(*self.command(*settings), env=self.loopback.env)

    def rerun(self, *flags):
        where = ["--address", self.loopback.address, "--no-report"]
        return cli("rerun", self.out, *where, *flags, env=self.loopback.env)

    @contextlib.contextmanager
    def running(self, *settings, program=FEDSWEEP):
        command = [*program, *map(str, self.command(*settings))]
        options = {"env": self.loopback.env, "stdout": -1, "stderr": -1, "text": True}
        # A shell's background job would pass on an ignored SIGINT.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(command, **options) as driver:
            try:
                yield driver
            finally:
                driver.kill()

    def order(self, order):
        (self.inputs / "orders").write_text(order)

    def until_hanging(self):
        wait_until(lambda: (self.inputs / "hanging").exists())
        wait_until(lambda: list(self.out.glob("checkpoints/*.pt")))
        time.sleep(1)

    def times_begun(self):
        """How often round 1 was played; each play aggregates once per coalition."""
        return (self.inputs / "rounds").read_text().split().count("1") // 3

    def results(self):
        return fedsweep.export(self.out, "utilities").sort(pl.all())

    def check(self, undisturbed, uri=None):
        assert self.results().equals(undisturbed)
        logged = [(r.data.params["run_id"], r.info.status) for r in mlflow_runs(self.out, uri=uri)]
        assert sorted(logged) == [
            (run_id, "FINISHED") for run_id in undisturbed["run_id"].unique().sort()
        ]
        assert not list(self.out.glob("checkpoints/*")) and not list(self.out.glob("shards/.*"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copy(Path(__file__).with_name("trouble.py"), folder)
    np.savez(folder / "own.npz", **images(shape=(8, 8, 1)))
    write_config(
        folder,
        datasets={"own": {"path": "own.npz", "clients": 2, "rounds": 4}},
        strategies=["FedAdam", {"name": "trouble:Trouble", "folder": str(folder)}],
        resources={
            "runs_per_shard": 2,
            "checkpoint_s": 0,
            "gpus_per_task": 0,
        },
    )
    return folder


@pytest.fixture(scope="module")
def finished(loopback, inputs, tmp_path_factory):
    """The undisturbed sweep, in another shard layout."""
    sweep = Sweep(loopback, inputs, tmp_path_factory.mktemp("undisturbed"))
    result = sweep.run("resources.runs_per_shard=3")
    assert result.returncode == 0, result.stderr
    return sweep


@pytest.fixture(scope="module")
def undisturbed(finished):
    return finished.results()


@pytest.fixture
def sweep(loopback, inputs, undisturbed, tmp_path):
    return Sweep(loopback, inputs, tmp_path / "out")


def until_three_rounds_are_in_mlflow(sweep):
    """Return MLflow's open runs, once the dawdling strategy waits in its last round."""
    wait_until(lambda: (sweep.inputs / "hanging").exists())
    client = MlflowClient(f"sqlite:///{sweep.out}/mlflow.db")

    def open_runs():
        runs = [run for run in mlflow_runs(sweep.out) if "Trouble" in run.data.params["strategy"]]
        histories = [client.get_metric_history(run.info.run_id, "accuracy") for run in runs]
        return [run for run, history in zip(runs, histories, strict=True) if len(history) == 3]

    runs = wait_until(open_runs, seconds=60)
    for run in runs:
        assert run.info.status == "RUNNING"
        assert {"loss", "share/client_0", "shapley/client_1"} <= run.data.metrics.keys()
    return runs


def test_a_running_federation_is_in_mlflow_and_ends_as_the_same_run(sweep, undisturbed, finished):
    sweep.order("dawdle")
    with sweep.running() as driver:
        watched, *_ = until_three_rounds_are_in_mlflow(sweep)
        (sweep.inputs / "orders").unlink()
        assert driver.wait(120) == 0
    sweep.check(undisturbed)
    client = MlflowClient(f"sqlite:///{sweep.out}/mlflow.db")
    ended = client.get_run(watched.info.run_id)
    assert (ended.info.status, ended.info.lifecycle_stage) == ("FINISHED", "active")
    steps = [point.step for point in client.get_metric_history(ended.info.run_id, "loss")]
    assert steps == [1, 2, 3, 4]
    (unwatched,) = [r for r in mlflow_runs(finished.out) if r.data.params == ended.data.params]
    assert ended.data.metrics | {"seconds": 0} == unwatched.data.metrics | {"seconds": 0}
    assert ended.data.tags == unwatched.data.tags


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_nothing_running_in_mlflow(sweep, undisturbed, stop):
    sweep.order("dawdle")
    with sweep.running(program=FRESH_FEDSWEEP) as driver:
        until_three_rounds_are_in_mlflow(sweep)
        driver.send_signal(stop)
        driver.wait(120)
    if stop == signal.SIGKILL:  # It cannot tidy up, so the next command that opens MLflow does.
        fedsweep.sync(sweep.out)
    assert "RUNNING" not in {run.info.status for run in mlflow_runs(sweep.out)}
    (sweep.inputs / "orders").unlink()
    assert sweep.run().returncode == 0
    sweep.check(undisturbed)


def test_a_worker_killed(sweep, undisturbed):
    sweep.order("die once")
    result = sweep.run(*ON_A_GPU)
    assert result.returncode == 0 and "WorkerCrashedError" in result.stderr
    fell_back = "asked for a GPU, but PyTorch finds none" in result.stderr
    assert fell_back == (not torch.cuda.is_available())
    assert [log.read_text() for log in sweep.out.glob("logs/*")] == ["last words\n"]
    sweep.check(undisturbed)


def test_a_cuda_error_costs_its_process_and_no_other_run(sweep, undisturbed):
    sweep.order("poison once")
    result = sweep.run()  # On a CPU, where workers are reused.
    assert result.returncode == 0 and result.stderr.count("RuntimeError: CUDA error") == 1, (
        result.stderr
    )
    sweep.check(undisturbed)


def test_no_process_serves_two_gpu_tasks(sweep):
    assert sweep.run(*ON_A_GPU).returncode == 0
    seen = {tuple(line.split()) for line in (sweep.inputs / "cards").read_text().splitlines()}
    assert [card for _, card in seen] == ["0", "0"]


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_card_in_exclusive_mode_gets_one_shard_at_a_time(
    sweep, undisturbed, tmp_path, joins_late
):
    # A node that joins late is one whose card was not exclusive when the driver asked.
    asked = tmp_path / "asked"
    late = f"[ -e {asked} ] || {{ : > {asked}; echo Default; exit; }}" if joins_late else ""
    program = tmp_path / "nvidia-smi"
    program.write_text(
        f"#!/bin/sh\ncase $1 in *compute_mode)\n{late}\necho Exclusive_Process; esac\n"
    )
    program.chmod(0o755)
    variables = sweep.loopback.variables
    usual_path = variables["PATH"]
    variables["PATH"] = f"{tmp_path}:{usual_path}"
    try:
        sweep.loopback.replace_worker(cpus=2)
        result = sweep.run(*ON_A_GPU, "resources.retries=0", "resources.runs_per_shard=1")
    finally:
        variables["PATH"] = usual_path
        sweep.loopback.replace_worker()
    assert result.returncode == 0 and "each shard gets a whole GPU" in result.stderr
    lines = (sweep.inputs / "cards").read_text().splitlines()
    # Each of the two processes wrote all its lines before the other began.
    assert len(list(groupby(lines))) == 2
    sweep.check(undisturbed)


def test_a_shard_without_a_gpu_sees_no_card(sweep):
    assert sweep.run("resources.gpus_per_task=0").returncode == 0
    lines = (sweep.inputs / "cards").read_text().splitlines()
    assert {line.partition(" ")[2] for line in lines} == {""}


def test_a_worker_that_dies_just_before_its_node_costs_no_retry(sweep, undisturbed):
    sweep.order("die once")
    with sweep.running("resources.retries=0", "resources.runs_per_shard=1") as driver:
        wait_until((sweep.inputs / "dying").exists)
        time.sleep(2)
        sweep.loopback.replace_worker()
        _, said = driver.communicate(timeout=300)
    assert driver.returncode == 0 and "lost its node" in said and "Crashed" not in said, said
    sweep.check(undisturbed)


def test_a_shard_that_kills_its_node_is_given_up(sweep):
    sweep.order("hang")
    hanging, losses = sweep.inputs / "hanging", 0
    with sweep.running("seeds=1") as driver:
        while wait_until(lambda: hanging.exists() or driver.poll()) and driver.poll() is None:
            hanging.unlink()
            sweep.loopback.replace_worker()
            assert (losses := losses + 1) <= 7
        printed, _ = driver.communicate()
    assert driver.returncode == 1 and "takes its node down" in printed
    assert fedsweep.export(sweep.out, "runs")["status"].to_list() == ["done", "failed"]


def test_a_lost_node_costs_no_retry_and_no_finished_round(sweep, undisturbed):
    sweep.order("hang once")
    with sweep.running("resources.retries=0") as driver:
        sweep.until_hanging()
        assert fedsweep.status(sweep.out)["runs"]["pending"] >= 2
        sweep.loopback.replace_worker()
        _, said = driver.communicate(timeout=300)
    assert driver.returncode == 0 and "lost its node" in said, said
    assert sweep.times_begun() == 2
    sweep.check(undisturbed)


def test_a_hung_shard_times_out(sweep, undisturbed):
    sweep.order("hang once")
    result = sweep.run("resources.timeout_s=8")
    assert result.returncode == 0 and "timed out" in result.stderr
    sweep.check(undisturbed)


@pytest.mark.parametrize(("order", "cause"), [("raise", "as ordered"), ("die", "WorkerCrashed")])
def test_a_bad_run_fails_alone_and_is_rerun(sweep, undisturbed, order, cause):
    sweep.order(order)
    result = sweep.run("resources.retries=0")
    assert result.returncode == 1 and cause in result.stdout and "fedsweep rerun" in result.stdout
    state = fedsweep.status(sweep.out)
    assert state["runs"] == {"total": 4, "done": 2, "failed": 2, "pending": 0}
    failed = [run for run in mlflow_runs(sweep.out) if run.info.status == "FAILED"]
    assert [cause in run.data.tags["error"] for run in failed] == [True, True]

    (sweep.inputs / "orders").unlink()
    if order == "raise":
        one = sweep.rerun("--shard", state["failures"][0]["shard"])
        assert "1 to do" in one.stderr and fedsweep.status(sweep.out)["runs"]["failed"] == 1
    assert sweep.rerun().returncode == 0
    sweep.check(undisturbed)


def test_ctrl_c_says_how_to_resume(sweep, undisturbed):
    sweep.order("hang once")
    with sweep.running() as driver:
        sweep.until_hanging()
        driver.send_signal(signal.SIGINT)
        _, said = driver.communicate(timeout=120)
    assert (
        driver.returncode == 130 and "To resume: fedsweep run" in said and "Traceback" not in said
    )
    assert sweep.run().returncode == 0
    assert sweep.times_begun() == 2
    sweep.check(undisturbed)


def test_the_driver_killed_at_random_moments(sweep, undisturbed):
    """The strategy lets only so many aggregations through, so each kill finds work half done."""
    rng, rounds = random.Random(0), sweep.inputs / "rounds"

    def half_done(stored):
        names = [
            {p.name[:8] for p in sweep.out.glob(g)} for g in ("shards/[!.]*", "checkpoints/*.pt")
        ]
        return len(names[0]) == stored and names[1] - names[0]

    # A shard aggregates 12 times, so the second kill comes within the second shard.
    for least, most, stored in ((4, 6, 0), (16, 17, 1), (1, 2, 1)):
        rounds.unlink(missing_ok=True)
        sweep.order(f"allow {(allowed := rng.randint(least, most))}")
        with sweep.running() as driver:
            wait_until(lambda n=allowed: rounds.exists() and len(rounds.read_text().split()) >= n)
            wait_until(partial(half_done, stored))
            time.sleep(rng.uniform(0, 0.1))
        assert driver.returncode == -signal.SIGKILL and half_done(stored)
        assert fedsweep.status(sweep.out)["runs"]["pending"] == 4 - 2 * stored
    (sweep.inputs / "orders").unlink()
    # What a kill in the middle of a write leaves.
    (sweep.out / "shards" / ".0.0123456789abcdef.parquet.partial").write_bytes(b"PAR1")
    assert sweep.run().returncode == 0
    sweep.check(undisturbed)


def test_a_truncated_file_is_found_named_and_run_again(sweep, finished, undisturbed):
    shutil.copytree(finished.out, sweep.out)
    victim = sorted(sweep.out.glob("shards/*"))[0]
    victim.write_bytes(victim.read_bytes()[:500])
    assert victim.name in cli("status", sweep.out).stdout
    result = sweep.rerun()
    assert result.returncode == 0 and victim.name in result.stderr
    assert (sweep.out / "damaged" / victim.name).stat().st_size == 500
    sweep.check(undisturbed)


def test_a_full_disk(sweep, undisturbed):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    sweep.order("hang once")
    with sweep.running("resources.timeout_s=8", program=FRESH_FEDSWEEP) as driver:
        sweep.until_hanging()
        resource.prlimit(driver.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        _, said = driver.communicate(timeout=300)
    assert driver.returncode == 1 and "cannot write" in said and "To resume" in said, said
    assert not list(sweep.out.glob("*/*.partial"))
    assert sweep.run().returncode == 0
    sweep.check(undisturbed)


def test_mlflow_down_for_all_and_for_part_of_the_sweep(sweep, undisturbed, tmp_path):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    result = sweep.run(f"tracking.uri={uri}", "seeds=1")
    assert result.returncode == 0 and "fedsweep sync" in result.stderr
    assert cli("sync", sweep.out).returncode == 1

    sweep.order("hang once")
    with contextlib.ExitStack() as stack:
        with mlflow_server(tmp_path, port):
            driver = stack.enter_context(
                sweep.running(f"tracking.uri={uri}", "resources.timeout_s=15")
            )
            sweep.until_hanging()
            wait_until(lambda: len(mlflow_runs(uri=uri)) == 2)
        _, said = driver.communicate(timeout=300)
    assert driver.returncode == 0 and "is behind" in said
    with mlflow_server(tmp_path, port):
        assert cli("sync", sweep.out).returncode == 0
        sweep.check(undisturbed, uri)
