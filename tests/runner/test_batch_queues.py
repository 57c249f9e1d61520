"""A local sweep as a batch queue runs it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
import ray

import fedsweep
from fedsweep.runner.cluster import connected, private_environment
from tests.support import FRESH_FEDSWEEP, FRESH_PYTHON, ROOT, cli, store, wait_until, write_config

pytestmark = pytest.mark.slow

psutil = pytest.importorskip("psutil")  # Ray's own copy.
STUCK = """#!/bin/sh
echo $$ > pid
for flag; do case $flag in --stderr_filepath=*) echo no ports > "${flag#*=}";; esac; done
exec sleep 600
"""


def running(processes):
    left = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            left += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return left


@pytest.mark.parametrize(
    ("name", "everyone", "moment"),
    [
        ("SIGTERM", False, "training"),
        ("SIGTERM", True, "training"),
        ("SIGHUP", True, "training"),
        ("SIGTERM", False, "starting"),
    ],
)
def test_a_signal_ends_it_like_ctrl_c(tmp_path, name, everyone, moment):
    config = write_config(
        tmp_path,
        datasets={"digits": {"clients": 3, "rounds": 1000}},
        local_epochs=[100],
        seeds=1,
        strategies=["FedAvg"],
        resources={"checkpoint_s": 0, "gpus_per_task": 0},
    )
    (scratch := tmp_path / ("long" * 30)).mkdir()
    command = [*FRESH_FEDSWEEP, "run", config, "--out", tmp_path / "out"]
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "stderr": -1, "text": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, **options) as driver:
        try:
            process = psutil.Process(driver.pid)
            if moment == "training":
                wait_until(lambda: list(tmp_path.glob("out/checkpoints/*.pt")) or driver.poll())
            else:
                wait_until(
                    lambda: any(p.name() == "gcs_server" for p in running(process.children()))
                )
            family = process.children(recursive=True)
            for target in [process, *family * everyone]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    target.send_signal(getattr(signal, name))
            said = driver.communicate(timeout=120)[1]
        finally:
            driver.kill()
    assert driver.returncode == 130 and "To resume" in said and "Traceback" not in said, said
    wait_until(lambda: not running(family), seconds=3)
    assert bool(list(tmp_path.glob("out/checkpoints/*.pt"))) == (moment == "training")
    assert (
        not list(tmp_path.glob("out/*/*.partial"))
        and not fedsweep.status(tmp_path / "out")["failures"]
    )


def test_nohup_is_respected():
    script = (
        "import os, signal; from fedsweep.signals import interruptible\n"
        "with interruptible(): os.kill(os.getpid(), signal.SIGHUP); print('going on')"
    )
    result = subprocess.run(["nohup", FRESH_PYTHON, "-c", script], capture_output=True, cwd=ROOT)
    assert result.stdout == b"going on\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_follow_cpu_affinity():
    granted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(granted)])
    try:
        with connected(None):
            assert ray.cluster_resources()["CPU"] == 1
    finally:
        os.sched_setaffinity(0, granted)


def impatient_run(tmp_path, *args, before="", **variables):
    """In a process of its own, since a Ray that has timed out goes on trying."""
    script = (
        f"import ray, fedsweep.runner.cluster as cluster; cluster.START_SECONDS = 5; {before}\n"
        "from fedsweep.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "run", write_config(tmp_path), *args]
    options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run(command, timeout=120, **options)


def test_a_ray_that_does_not_start_times_out_with_a_cause(tmp_path):
    (stuck := tmp_path / "gcs_server").write_text(STUCK)
    stuck.chmod(0o700)
    swap = f"ray._private.services.GCS_SERVER_EXECUTABLE = {str(stuck)!r}"
    result = impatient_run(tmp_path, before=swap, RAY_gcs_server_port_wait_time_s="6")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert "Ray did not start" in result.stderr and "no ports" in result.stderr
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not running([psutil.Process(int((tmp_path / "pid").read_text()))])


def test_an_address_that_never_answers_times_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        result = impatient_run(tmp_path, "--address", address, **private_environment(tmp_path))
    assert result.returncode == 2 and "no answer within 5 s" in result.stderr, result.stderr


@pytest.mark.parametrize("table", ["runs", "utilities"])
def test_export_into_a_closed_pipe_is_quiet(tmp_path, table):
    store(tmp_path, [{"values": [[0.1] * 8] * 40}])
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*FRESH_FEDSWEEP, "export", tmp_path, table], stdout=writer, stderr=-1)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert cli("export", tmp_path, table).stdout.startswith("run_id,")
