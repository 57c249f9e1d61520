"""The Ray task that computes a shard, reports where it runs, and captures what it prints."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from fedsweep.runner.exclusive_cards import has_exclusive_card
from fedsweep.runner.worker import Crash, run_shard

MOST_PRINTED = 2**16
"""The most bytes of output that are sent to the driver at a time. Of more, the last are kept."""


@dataclass(frozen=True)
class Started:
    """A task's first event, with its node's id and the file on that node that takes its output."""

    node: str
    log: str


@dataclass(frozen=True)
class Printed:
    """An event that carries what a worker has printed since its previous event."""

    text: bytes


@dataclass(frozen=True)
class NeedsWholeCard:
    """A task's only event, if it was given part of a GPU that cannot be shared."""


def shard_task(*args: Any, **options: Any) -> Iterator[Any]:
    """Compute a shard (a batch of runs) in a Ray worker, and yield events for the scheduler.

    The arguments go to ``run_shard``, whose events report the progress and at last the result. A
    ``Started`` event with the node's id comes first, and whatever the worker prints is sent as
    ``Printed`` events in between.
    """
    hide_unassigned_gpus()
    # The driver has asked the nodes that were running when it began, but others may join later.
    assigned_gpus = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
    if 0 < assigned_gpus < 1 and has_exclusive_card():
        yield NeedsWholeCard()
        return
    with printing_to_file() as log:
        yield Started(ray.get_runtime_context().get_node_id(), str(log))
        for event in run_shard(*args, **options):
            if text := take_printed(log):
                yield Printed(text)
            yield event
            if isinstance(event, Crash):
                # This process must not be reused, so it waits for the scheduler to kill it.
                time.sleep(600)
                os._exit(1)


def hide_unassigned_gpus() -> None:
    """Hide every GPU from this process if Ray assigned none to its task."""
    # Ray lets a task without a GPU see all of them, and PyTorch's Adam then starts CUDA on one.
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def node_folder() -> Path:
    """Return Ray's temporary folder on this node, which lasts as long as the cluster."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def last_output(log: str, delay: float) -> bytes:
    """Wait ``delay`` seconds, and return the last output of a Ray worker that has died.

    This runs as a Ray task on the dead worker's node. ``log`` is the path of the file that the
    worker printed to, and the result is empty if that is missing. The call also tests the node: if
    it returns, the node has outlived the worker by ``delay``.
    """
    time.sleep(delay)
    with contextlib.suppress(FileNotFoundError):
        return take_printed(Path(log))
    return b""


def take_printed(log: Path) -> bytes:
    """Return the last ``MOST_PRINTED`` bytes of a log file, and empty the file.

    If the file held more, the result starts with a line that says how many bytes were left out.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with log.open("r+b") as file:
        skipped = file.seek(max(0, log.stat().st_size - MOST_PRINTED))
        text = file.read()
        file.truncate(0)
    if skipped:
        return f"[{skipped:,} bytes left out]\n".encode() + text
    return text


@contextlib.contextmanager
def printing_to_file() -> Iterator[Path]:
    """Send standard output and standard error to a new file inside the block, and yield its path.

    The file is deleted after the block, so it is left behind only if the process dies.
    """
    log = node_folder() / "logs" / f"fedsweep-{secrets.token_hex(8)}.txt"
    log.parent.mkdir(parents=True, exist_ok=True)
    # Redirecting the file descriptors also captures compiled code's output and crash reports.
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
    try:
        yield log
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        log.unlink()
