"""Finding the cores and memory that this process may use, since Ray would take the whole node's."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_OBJECT_STORE_FRACTION = 0.3
"""Ray's own default for its object store's part of the memory."""
_LEAST_OBJECT_STORE_BYTES = 80 * 2**20


def usable_cores(node_cores: int) -> int:
    """Return how many of the node's cores this process may run on, which is at least one."""
    # A batch queue grants cores by setting the process's CPU affinity.
    granted = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else node_cores
    return max(1, min(node_cores, granted))


def memory_options(node_bytes: int, root: Path = Path("/")) -> dict[str, int]:
    """Return the options for ``ray.init`` that keep Ray within this process's memory limit.

    The result is empty if there is no limit below ``node_bytes``, the node's whole memory.
    ``root`` is the folder that holds proc/ and sys/.
    """
    limit = min(_memory_limits(root), default=node_bytes)
    if limit >= node_bytes:
        return {}
    store = int(_OBJECT_STORE_FRACTION * limit)
    with contextlib.suppress(OSError):
        store = min(store, int(0.9 * shutil.disk_usage("/dev/shm").free))
    store = max(store, _LEAST_OBJECT_STORE_BYTES)
    return {"object_store_memory": store, "_memory": max(limit - store, store)}


def _memory_limits(root: Path) -> Iterator[int]:
    """Yield each memory limit, in bytes, that SLURM or a control group sets on this process."""
    megabytes = _integer_variable("SLURM_MEM_PER_NODE")
    if not megabytes:
        megabytes = _integer_variable("SLURM_MEM_PER_CPU") * _integer_variable("SLURM_CPUS_ON_NODE")
    if megabytes:
        yield megabytes * 2**20
    yield from _control_group_limits(root)


def _integer_variable(name: str) -> int:
    """Return an environment variable as an integer, or 0 if it is unset or empty."""
    return int(os.environ.get(name) or 0)


def _control_group_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's control group and those above it."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory":  # Control groups of version 1.
            limit_file = "memory.limit_in_bytes"
        elif controllers == "":  # Version 2.
            limit_file = "memory.max"
        else:
            continue
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, it holds "max".
                yield int((root / "sys/fs/cgroup" / controllers / group / limit_file).read_text())
