"""Serving MLflow's web interface for a sweep, to this machine only."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from fedsweep.errors import InputError
from fedsweep.seeds import digest
from fedsweep.tracking.entry import entries
from fedsweep.tracking.experiment import Experiment
from fedsweep.tracking.store import Store
from fedsweep.tracking.view import BROWSER_VIEW_VARIABLE, VIEW_KEY, VIEW_TAG, save_view

_HOST = "127.0.0.1"
_DEFAULT_PORT = 5000
_ANY_FREE_PORT = 0


@contextlib.contextmanager
def serving(store: Store, port: int | None) -> Iterator[str]:
    """Yield the URL of the sweep's runs in MLflow's web interface, valid inside the block.

    ``store`` is the MLflow server or database that the sweep is logged to. For a database, a local
    MLflow server is run on ``port`` until the block ends. Without a ``port``, it takes 5000, or any
    free port if that is in use.
    """
    experiment = store.experiment()
    view = _saved_view(store, experiment)
    # Without workflowType the page opens in MLflow's GenAI mode, which hides the runs.
    page = f"/#/experiments/{experiment.id}/runs?workflowType=machine_learning"
    if view:
        page += f"&viewStateShareKey={VIEW_KEY}"
    if store.served:
        yield store.uri + page
        return
    port = _free_port(port)
    for_browser = {"experiment": experiment.id, "view": view or "{}", "sweep": digest(store.uri)}
    with _running_server(store.uri, port, {BROWSER_VIEW_VARIABLE: json.dumps(for_browser)}):
        yield f"http://{_HOST}:{port}{page}"


def _saved_view(store: Store, experiment: Experiment) -> str | None:
    """Return the experiment's saved view, a layout of columns and charts, as JSON.

    It is made anew from the first finished run, unless a server has one already.
    """
    if not (store.served and experiment.tag(VIEW_TAG)):
        record = store.record
        first_finished = record.scan().runs.filter(status="done").head(1)
        for frame in record.read(first_finished):
            save_view(experiment, record, next(entries(record, frame)))
    return experiment.tag(VIEW_TAG)


@contextlib.contextmanager
def _running_server(store_uri: str, port: int, variables: dict[str, str]) -> Iterator[None]:
    """Start an MLflow server on a database, enter the block once it answers, and kill it after."""
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store_uri]
    command += ["--host", _HOST, "--port", str(port), "--workers", "1", "--app-name", "fedsweep"]
    # Python imports from the folder that it starts in, so that is an empty one.
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as empty_folder:
        server = subprocess.Popen(
            command,
            cwd=empty_folder,
            env=os.environ | variables | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    log.seek(0)
                    output = log.read().decode(errors="replace")[-2000:]
                    raise OSError(f"the MLflow server stopped:\n{output}")
                time.sleep(0.2)
            yield
        finally:
            # On SIGTERM it would wait for a browser's open connections and for its own children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _free_port(wanted: int | None) -> int:
    """Return a free TCP port on 127.0.0.1 for a server to listen on.

    It is ``wanted``, and an ``InputError`` is raised if that port cannot be used. If ``wanted`` is
    None, it is 5000, or any free port if 5000 is taken.
    """
    candidates = [_DEFAULT_PORT, _ANY_FREE_PORT] if wanted is None else [wanted]
    for port in candidates:
        with (
            contextlib.suppress(OSError, OverflowError),
            socket.create_server((_HOST, port)) as listener,
        ):
            return int(listener.getsockname()[1])
    raise InputError(f"port {wanted} is in use or not allowed; choose another with --port")


def _is_healthy(port: int) -> bool:
    """Return whether a server on this local port answers MLflow's health check."""
    connection = http.client.HTTPConnection(_HOST, port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
