"""Joining a Ray cluster or starting a private one."""

import contextlib
import importlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.folders import caches
from fedsweep.overrides import environment, replaced
from fedsweep.runner import allowance
from fedsweep.signals import ENDINGS, interruptible

START_SECONDS = 90
_LONGEST_SCRATCH = 20
"""A socket's path has at most 103 bytes, and Ray takes the rest."""


def private_environment(home: Path) -> dict[str, str]:
    """The variables that keep a Ray started on this machine to loopback.

    Ray asks cloud metadata services who it is unless its HOME holds a bootstrap config, and finds
    its own address by routing towards a public one unless told that it is no cluster.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(mode=0o700, exist_ok=True)
    token = home / ".ray" / "auth_token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # A head would still report that statistics are off.
        # What workers would otherwise look for under the real HOME.
        **caches(),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextlib.contextmanager
def connected(
    address: str | None, modules: Sequence[Path] = (), imports: Sequence[str] = ()
) -> Iterator[bool]:
    """Be connected to Ray inside the block, with the user's ``modules`` on every worker.

    Yields whether it was started for this block alone. A program that has called ``ray.init``
    itself keeps that connection. While a Ray starts here, this process makes these ``imports``.
    """
    import ray
    from ray._private import ray_constants, worker

    if ray.is_initialized():
        if modules:
            raise InputError("to send your modules to the workers, call ray.shutdown() first")
        yield False
        return
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if modules:
        options["runtime_env"] = {"py_modules": [str(module) for module in modules]}
    with interruptible(), contextlib.ExitStack() as stack:
        # Ray would take SIGTERM over, to print a stack trace and exit. Its listener would print
        # lost nodes among our results, and can then hold its shutdown up for minutes.
        with (
            replaced(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
            replaced(worker, listen_error_messages=lambda *args: None),
        ):
            if address is None:
                _start(stack, options, imports)
            else:
                _join(stack, address, options)
        yield address is None


def _initialise(
    stack: contextlib.ExitStack, init: Callable[[], object], imports: Sequence[str] = ()
) -> None:
    """Call ``init`` with a time limit, on a thread: no signal stops Ray's compiled code.

    The thread lasts as long as the ``stack``, since the processes that it starts die with it. They
    inherit its deafness to the signal that a batch queue sends to all, so the driver ends first.
    """
    outcome, over = futures.Future[object](), threading.Event()

    def hold() -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
        try:
            outcome.set_result(init())
        except BaseException as error:
            outcome.set_exception(error)
        over.wait()

    stack.callback(over.set)
    threading.Thread(target=hold, name="ray", daemon=True).start()
    try:
        for name in imports:
            importlib.import_module(name)
        if not futures.wait([outcome], START_SECONDS).done:
            raise TimeoutError(f"no answer within {START_SECONDS} s")
    except KeyboardInterrupt:  # Only a Ray that has finished starting can be ended in good order.
        futures.wait([outcome], 10)
        raise
    outcome.result()


def _start(stack: contextlib.ExitStack, options: dict[str, Any], imports: Sequence[str]) -> None:
    import psutil  # Ray's own copy.
    import ray
    from ray._private import ray_constants, utils
    from ray._private.node import Node
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    scratch = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    scratch = scratch if len(os.fsencode(scratch)) <= _LONGEST_SCRATCH else "/tmp"
    home = Path(
        stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", dir=scratch, ignore_cleanup_errors=True)
        )
    )
    # Ray reads the address switch on import, and the token once: both may have happened already.
    stack.enter_context(replaced(ray_constants, ENABLE_RAY_CLUSTER=False))
    if (address := ray.util.get_node_ip_address()) not in ("127.0.0.1", "::1"):
        raise OSError(f"Ray would listen on {address}, and fedsweep starts it only on loopback")
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    stack.callback(tokens.reset_cache)
    # It needs no autoscaler, dashboard or log monitor, and has no switch for their slow starts.
    unneeded: dict[str, Any] = {
        f"start_{name}": lambda *args, **kwargs: None
        for name in ("monitor", "api_server", "log_monitor")
    }
    options |= allowance.memory_options(psutil.virtual_memory().total)
    options["num_cpus"] = allowance.cores(int(utils.get_num_cpus(override_docker_cpu_warning=True)))
    options |= {"include_dashboard": False, "_temp_dir": str(home)}
    others = set(psutil.Process().children())

    def init() -> None:
        with (
            environment(private_environment(home)),
            replaced(Node, **unneeded),
            # Without the dashboard's libraries, its agent serves no HTTP. That has a fixed port,
            # for which a second Ray on the machine would wait four seconds.
            replaced(utils, get_dashboard_dependency_error=ImportError),
        ):
            ray.init("local", **options)

    try:
        _initialise(stack, init, imports)
    except Exception as error:  # Ray raises the plain class too.
        raise OSError(f"Ray did not start: {error!s:.300}{_complaints(home)}") from error
    finally:
        stack.enter_context(_ending(set(psutil.Process().children()) - others))
    stack.push(lambda kind, error, trace: _add_complaints(error, home))


def _add_complaints(error: BaseException | None, home: Path) -> None:
    if isinstance(error, TimeoutError):
        raise OSError(f"{error}{_complaints(home)}") from error


def _complaints(home: Path) -> str:
    """The last of Ray's error logs, which are deleted with it."""
    logs = sorted(home.glob("session_latest/logs/*.err"), key=lambda log: log.stat().st_mtime)
    said = "".join(log.read_text(errors="replace") for log in logs).strip()[-1000:]
    limits = "It needs loopback ports, 1 GB of memory and some 100 threads a core (ulimit -u)"
    return f". {limits}" + (f". Its logs end:\n{said}" if said else "")


@contextlib.contextmanager
def _ending(processes: set[Any]) -> Iterator[None]:
    """Ray's workers and agents take seconds to notice that it has gone, so they are killed."""
    import psutil
    import ray
    from ray._private.node import Node

    def kill(node: Any, **options: Any) -> None:
        kill_all(node, **options | {"allow_graceful": False})

    kill_all = Node.kill_all_processes
    try:
        yield
    finally:
        family = set(processes)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                family |= set(process.children(recursive=True))
        try:
            with replaced(Node, kill_all_processes=kill):
                if ray.is_initialized():
                    ray.shutdown()
        finally:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _join(stack: contextlib.ExitStack, address: str, options: dict[str, Any]) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdigit()):
        raise InputError(
            f"--address is the head's HOST:PORT, or auto, not {address!r}. From outside the "
            "cluster, submit the sweep as a Ray job"
        )
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _initialise(stack, partial(ray.init, address, **options))
    except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    stack.callback(ray.shutdown)
