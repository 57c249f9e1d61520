"""Joining a Ray cluster, or starting a private Ray that only this machine can reach."""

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
from fedsweep.folders import cache_variables
from fedsweep.overrides import environment, replaced
from fedsweep.runner import allowance
from fedsweep.signals import TERMINATION_SIGNALS, interruptible

START_SECONDS = 90
"""How long Ray may take to start, or to connect to a cluster."""
_LONGEST_SCRATCH_PATH = 20
"""The most bytes in the temporary folder's path. Ray needs the rest of a socket path's 103."""


def private_environment(home: Path) -> dict[str, str]:
    """Return the environment variables that confine a Ray started here to the loopback interface.

    ``home`` is an empty folder that becomes Ray's HOME. This writes a bootstrap config and a new
    authentication token into it.
    """
    # Ray asks cloud metadata services who it is, unless its HOME holds a bootstrap config.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(mode=0o700, exist_ok=True)
    token = home / ".ray" / "auth_token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        # Ray finds its own address by routing towards a public one, unless told it is no cluster.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # A head would still report that statistics are off.
        # Workers must still find the caches and packages that are under the real HOME.
        **cache_variables(),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextlib.contextmanager
def connected(
    address: str | None, modules: Sequence[Path] = (), imports: Sequence[str] = ()
) -> Iterator[bool]:
    """Be connected to Ray inside the block, and yield whether Ray was started just for the block.

    A program that has called ``ray.init`` itself keeps that connection.

    Args:
        address: The HOST:PORT of a cluster's head, or "auto", or None to start a private Ray.
        modules: The user's Python files and packages, which are sent to every worker.
        imports: Modules for this process to import while it waits for a private Ray to start.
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
            replaced(worker, listen_error_messages=_do_nothing),
        ):
            if address is None:
                _start_private_ray(stack, options, imports)
            else:
                _join_cluster(stack, address, options)
        yield address is None


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for a function of Ray's that must not run."""


def _initialise_on_thread(
    stack: contextlib.ExitStack, init: Callable[[], object], imports: Sequence[str] = ()
) -> None:
    """Start or join Ray by calling ``init`` on a new thread, and wait until that has returned.

    The modules named in ``imports`` are imported meanwhile, to save time. Any error from ``init``
    is raised here, and so is a ``TimeoutError`` after ``START_SECONDS`` of waiting.

    A thread is needed because no signal interrupts Ray's compiled code. It lives until ``stack``
    closes, since the processes that it starts die with it.
    """
    outcome: futures.Future[object] = futures.Future()
    stack_closed = threading.Event()

    def initialise_and_stay_alive() -> None:
        """Store the result or the error of ``init``, and then wait until the stack closes."""
        # Ray's processes inherit this mask. So when a batch queue signals every process of a job,
        # the driver ends first.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATION_SIGNALS)
        try:
            outcome.set_result(init())
        except BaseException as error:
            outcome.set_exception(error)
        stack_closed.wait()

    stack.callback(stack_closed.set)
    threading.Thread(target=initialise_and_stay_alive, name="ray", daemon=True).start()
    try:
        for name in imports:
            importlib.import_module(name)
        if not futures.wait([outcome], START_SECONDS).done:
            raise TimeoutError(f"no answer within {START_SECONDS} s")
    except KeyboardInterrupt:  # Only a Ray that has finished starting can be shut down cleanly.
        futures.wait([outcome], 10)
        raise
    outcome.result()


def _start_private_ray(
    stack: contextlib.ExitStack, options: dict[str, Any], imports: Sequence[str]
) -> None:
    """Start Ray on this machine's loopback interface, to be stopped when ``stack`` closes.

    ``options`` are keywords for ``ray.init``, to which this process's limits on cores and memory
    are added. ``imports`` names modules to import while Ray starts, to save time. An ``OSError`` is
    raised if Ray does not start.
    """
    import psutil  # Ray's own copy.
    from ray._private import utils

    home = _make_temporary_home(stack)
    _reset_ray_for_private_use(stack)
    node_cores = int(utils.get_num_cpus(override_docker_cpu_warning=True))
    options = {
        **options,
        **allowance.memory_options(psutil.virtual_memory().total),
        "num_cpus": allowance.usable_cores(node_cores),
        "include_dashboard": False,
        "_temp_dir": str(home),
    }
    earlier_children = set(psutil.Process().children())
    try:
        _initialise_on_thread(stack, _private_initialiser(home, options), imports)
    except Exception as error:  # Ray raises the plain class too.
        raise OSError(f"Ray did not start: {error!s:.300}{_diagnosis(home)}") from error
    finally:
        ray_processes = set(psutil.Process().children()) - earlier_children
        stack.enter_context(_killing_ray_afterwards(ray_processes))
    stack.push(lambda kind, error, trace: _add_diagnosis_to_timeout(error, home))


def _make_temporary_home(stack: contextlib.ExitStack) -> Path:
    """Create and return a temporary folder with a short path, for Ray's files.

    The folder is deleted when ``stack`` closes.
    """
    scratch = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(scratch)) > _LONGEST_SCRATCH_PATH:
        scratch = "/tmp"
    folder = tempfile.TemporaryDirectory(prefix="ray-", dir=scratch, ignore_cleanup_errors=True)
    return Path(stack.enter_context(folder))


def _reset_ray_for_private_use(stack: contextlib.ExitStack) -> None:
    """Prepare this process to start a Ray that only this machine can reach.

    Ray's cluster mode is turned off until ``stack`` closes, so that it uses the loopback address.
    Its cached authentication token is cleared, now and on closing, so that a new one is read. An
    ``OSError`` is raised if Ray would still listen on another address.
    """
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # Ray reads the address switch on import, and the token once: both may have happened already.
    stack.enter_context(replaced(ray_constants, ENABLE_RAY_CLUSTER=False))
    address = ray.util.get_node_ip_address()
    if address not in ("127.0.0.1", "::1"):
        raise OSError(f"Ray would listen on {address}, and fedsweep starts it only on loopback")
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    stack.callback(tokens.reset_cache)


def _private_initialiser(home: Path, options: dict[str, Any]) -> Callable[[], None]:
    """Return a function that calls ``ray.init`` with these options, and ``home`` as its HOME."""
    # These imports are made here, on the calling thread, before that thread imports anything else.
    import ray
    from ray._private import utils
    from ray._private.node import Node

    def init() -> None:
        """Start a local Ray without the services that fedsweep does not need."""
        with (
            environment(private_environment(home)),
            # Ray has no switch for the slow starts of its autoscaler, dashboard and log monitor.
            replaced(
                Node,
                start_monitor=_do_nothing,
                start_api_server=_do_nothing,
                start_log_monitor=_do_nothing,
            ),
            # Without the dashboard's libraries, its agent serves no HTTP. That has a fixed port,
            # for which a second Ray on the machine would wait four seconds.
            replaced(utils, get_dashboard_dependency_error=ImportError),
        ):
            ray.init("local", **options)

    return init


def _add_diagnosis_to_timeout(error: BaseException | None, home: Path) -> None:
    """If ``error`` is a ``TimeoutError``, raise an ``OSError`` that also quotes Ray's logs.

    ``home`` is Ray's temporary folder, which holds those logs. For any other ``error``, or None,
    nothing happens.
    """
    if isinstance(error, TimeoutError):
        raise OSError(f"{error}{_diagnosis(home)}") from error


def _diagnosis(home: Path) -> str:
    """Return text to append to the error when a local Ray fails to start or to run a worker.

    The text says what ports, memory and threads Ray needs. It then quotes the last 1,000 characters
    of Ray's error logs, which are under ``home``, Ray's temporary folder.
    """
    # The logs are quoted because they are deleted along with Ray's folder.
    logs = sorted(home.glob("session_latest/logs/*.err"), key=lambda log: log.stat().st_mtime)
    log_tail = "".join(log.read_text(errors="replace") for log in logs).strip()[-1000:]
    text = ". It needs loopback ports, 1 GB of memory and some 100 threads a core (ulimit -u)"
    if log_tail:
        text += f". Its logs end:\n{log_tail}"
    return text


@contextlib.contextmanager
def _killing_ray_afterwards(processes: set[Any]) -> Iterator[None]:
    """After the block, shut Ray down at once, and kill its ``processes`` and their descendants."""
    import psutil
    import ray
    from ray._private.node import Node

    kill_all_processes = Node.kill_all_processes

    def kill_without_waiting(node: Any, **options: Any) -> None:
        """Stop a node's processes as Ray does, but give them no time to exit by themselves."""
        options["allow_graceful"] = False
        kill_all_processes(node, **options)

    try:
        yield
    finally:
        # Ray's workers and agents would take seconds to notice that it has gone.
        with_descendants = set(processes)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                with_descendants |= set(process.children(recursive=True))
        try:
            with replaced(Node, kill_all_processes=kill_without_waiting):
                if ray.is_initialized():
                    ray.shutdown()
        finally:
            for process in with_descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _join_cluster(stack: contextlib.ExitStack, address: str, options: dict[str, Any]) -> None:
    """Connect to the Ray cluster at HOST:PORT or "auto", and disconnect when ``stack`` closes."""
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdigit()):
        raise InputError(
            f"--address is the head's HOST:PORT, or auto, not {address!r}. From outside the "
            "cluster, submit the sweep as a Ray job"
        )
    try:
        if address != "auto":  # Test the port first, since Ray would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _initialise_on_thread(stack, partial(ray.init, address, **options))
    except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    stack.callback(ray.shutdown)
