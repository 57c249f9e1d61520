"""The cores and memory that this process may use. Ray would take the whole node's."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_OBJECT_STORE = 0.3
"""Ray's own default for its object store's part of the memory."""
_LEAST_OBJECT_STORE = 80 * 2**20


def cores(of_the_node: int) -> int:
    """A batch queue grants cores by affinity."""
    granted = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else of_the_node
    return max(1, min(of_the_node, granted))


def memory_options(of_the_node: int, root: Path = Path("/")) -> dict[str, int]:
    """The options of ``ray.init`` that hold it to a job's memory, if the job has a limit."""
    if (limit := min(_limits(root), default=of_the_node)) >= of_the_node:
        return {}
    store = int(_OBJECT_STORE * limit)
    with contextlib.suppress(OSError):
        store = min(store, int(0.9 * shutil.disk_usage("/dev/shm").free))
    store = max(store, _LEAST_OBJECT_STORE)
    return {"object_store_memory": store, "_memory": max(limit - store, store)}


def _limits(root: Path) -> Iterator[int]:
    """SLURM's figure, and those of this process's control group and the groups above it."""
    given = os.environ.get
    megabytes = int(given("SLURM_MEM_PER_NODE") or 0)
    megabytes = megabytes or int(given("SLURM_MEM_PER_CPU") or 0) * int(
        given("SLURM_CPUS_ON_NODE") or 0
    )
    if megabytes:
        yield megabytes * 2**20
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name, own = (
                "memory.limit_in_bytes" if controllers else "memory.max",
                Path(path.lstrip("/")),
            )
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # Without a limit, it holds "max".
                    yield int((root / "sys/fs/cgroup" / controllers / group / name).read_text())
