"""A shard as a Ray task: where it runs, what it prints, and what is left of it if it dies."""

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

from fedsweep.runner.worker import Crash, run_shard

MOST_PRINTED = 2**16
"""Bytes sent on at a time. Of more, the last are kept."""


@dataclass(frozen=True)
class Started:
    """``log`` is the file on that node which takes what the worker prints."""

    node: str
    log: str


@dataclass(frozen=True)
class Printed:
    text: bytes


def shard_task(*args: Any, **options: Any) -> Iterator[Any]:
    """The events of ``run_shard``, after a ``Started`` and between what was ``Printed``."""
    hide_cards_not_given()
    with printing_to_file() as log:
        yield Started(ray.get_runtime_context().get_node_id(), str(log))
        for event in run_shard(*args, **options):
            if text := take_printed(log):
                yield Printed(text)
            yield event
            if isinstance(event, Crash):  # Until the scheduler ends this process.
                time.sleep(600)
                os._exit(1)


def hide_cards_not_given() -> None:
    """Ray lets a task without a GPU see all cards, and PyTorch's Adam then starts CUDA on one."""
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def node_folder() -> Path:
    """Ray's own folder on this node, which lasts as long as the cluster."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def last_output(log: str, delay: float) -> bytes:
    """What a dead worker printed last. If this returns, its node has outlived it by ``delay``."""
    time.sleep(delay)
    with contextlib.suppress(FileNotFoundError):
        return take_printed(Path(log))
    return b""


def take_printed(log: Path) -> bytes:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with log.open("r+b") as file:
        cut = file.seek(max(0, log.stat().st_size - MOST_PRINTED))
        text = file.read()
        file.truncate(0)
    return (f"[{cut:,} bytes left out]\n".encode() if cut else b"") + text


@contextlib.contextmanager
def printing_to_file() -> Iterator[Path]:
    """Capture output by file descriptor, which includes compiled code and crash reports."""
    log = node_folder() / "logs" / f"fedsweep-{secrets.token_hex(8)}.txt"
    log.parent.mkdir(parents=True, exist_ok=True)
    before = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file:
        for descriptor in before:
            os.dup2(file.fileno(), descriptor)
    try:
        yield log
    finally:
        for descriptor, saved in before.items():
            os.dup2(saved, descriptor)
            os.close(saved)
        log.unlink()
