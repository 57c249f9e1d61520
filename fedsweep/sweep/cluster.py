"""Joining a Ray cluster or starting a private one."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fedsweep.errors import InputError
from fedsweep.folders import cache_folder, kernel_folder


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
        # What workers would otherwise look for under the real HOME.
        "FEDSWEEP_DATA": str(cache_folder()),
        "FEDSWEEP_KERNELS": str(kernel_folder()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def connected(address: str | None, modules: Sequence[Path] = ()) -> Iterator[None]:
    """Be connected to Ray inside the block, with the user's ``modules`` on every worker.

    A program that has called ``ray.init`` itself keeps that connection.
    """
    import ray

    if ray.is_initialized():
        if modules:
            raise InputError("to send your modules to the workers, call ray.shutdown() first")
        yield
        return
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if modules:
        options["runtime_env"] = {"py_modules": [str(module) for module in modules]}
    with contextlib.ExitStack() as stack:
        if address is None:
            _start(stack, options)
        else:
            _join(address, options)
        stack.callback(ray.shutdown)
        yield


def _start(stack: contextlib.ExitStack, options: dict[str, Any]) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsweep-ray-")))
    # Ray reads the address switch on import, and the token once: both may have happened already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    stack.callback(tokens.reset_cache)
    # It needs no autoscaler, dashboard or log monitor, and has no switch for their slow starts.
    unneeded: dict[str, Any] = {
        f"start_{name}": lambda *args, **kwargs: None
        for name in ("monitor", "api_server", "log_monitor")
    }
    with environment(private_environment(home)), patch.multiple(Node, create=True, **unneeded):
        ray.init("local", include_dashboard=False, **options)


def _join(address: str, options: dict[str, Any]) -> None:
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
        ray.init(address, **options)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
