"""Serving MLflow's interface on a sweep, on loopback."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from fedsweep.errors import InputError
from fedsweep.tracking.entry import entries
from fedsweep.tracking.store import Store
from fedsweep.tracking.view import KEY, TAG, save_view

_HOST = "127.0.0.1"


@contextlib.contextmanager
def serving(store: Store, port: int | None) -> Iterator[str]:
    """Yield the link to the sweep's runs table, running a server unless the store is one."""
    if (experiment := store.experiment()).tag(TAG) is None:
        for frame in store.record.read(store.record.scan().runs.filter(status="done").head(1)):
            save_view(experiment, store.record, next(entries(store.record, frame)))
    # Without the last part the page opens in MLflow's GenAI mode, which hides the runs.
    page = f"/#/experiments/{experiment.id}/runs?workflowType=machine_learning"
    page += f"&viewStateShareKey={KEY}" * bool(experiment.tag(TAG))
    if store.served:
        yield store.uri + page
        return
    port = _free_port(port)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store.uri]
    command += ["--host", _HOST, "--port", str(port), "--workers", "1"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    # Python imports from the folder that it starts in, so that is an empty one.
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as empty:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = subprocess.Popen(
            command, cwd=empty, env=os.environ | quiet, start_new_session=True, **streams
        )
        try:
            while not _answers(port):
                if server.poll() is not None:
                    log.seek(0)
                    said = log.read().decode(errors="replace")[-2000:]
                    raise OSError(f"the MLflow server stopped:\n{said}")
                time.sleep(0.2)
            yield f"http://{_HOST}:{port}{page}"
        finally:
            # Asked politely, it would wait for a browser's open connections and its own children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _free_port(wanted: int | None) -> int:
    for port in (5000, 0) if wanted is None else (wanted,):
        with contextlib.suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as s:
            return int(s.getsockname()[1])
    raise InputError(f"port {wanted} is in use or not allowed; choose another with --port")


def _answers(port: int) -> bool:
    connection = http.client.HTTPConnection(_HOST, port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
