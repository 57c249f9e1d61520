"""All that can be learnt about the CUDA kernels on this machine.

    python -m workflows.benchmarks.gpu [--architectures 70 90] [--no-bytes]

With a card, it runs the kernels' tests, one of them under compute-sanitizer, and engine.py.
Without one, it reports what the compiler makes of the kernels, and counts the bytes that they move.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fedsweep.cache import cached, source_digest
from fedsweep.data.resident import ResidentData
from fedsweep.folders import kernel_folder
from fedsweep.runner.exclusive_cards import has_exclusive_card
from fedsweep.seeds import digest
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.cuda.card import compile_for
from fedsweep.training.backends.cuda.source import (
    BLOCKS_PER_MULTIPROCESSOR,
    THREADS,
    generate_source,
)
from fedsweep.training.backends.tracing import trace
from fedsweep.training.models import build_network
from fedsweep.training.network import Network
from workflows.benchmarks.engine import PAPER, PAPER_ALGORITHM, synthetic
from workflows.benchmarks.traffic import fused_bytes, step_traffic

ROOT = Path(__file__).parents[2]
SHAPES = {name: ("lenet", *PAPER[name][:2]) for name in PAPER} | {"digits": ("mlp", (1, 8, 8), 10)}
MULTIPROCESSORS = {
    70: (96, 2048),
    75: (64, 1024),
    80: (164, 2048),
    86: (100, 1536),
    90: (228, 2048),
}
"""By architecture: kilobytes of shared memory, and the most threads. All have 65,536 registers."""
# The bindings ask the driver for functions that it may lack, which is no error of ours.
_STRICT = "--report-api-errors", "no", "--error-exitcode", "1"


@dataclass(frozen=True)
class Resources:
    """What one kernel takes. ``occupancy`` is its part of a multiprocessor's threads."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    blocks: int
    occupancy: float


def model_and_data(name: str) -> tuple[Network, ResidentData]:
    model, shape, classes = SHAPES[name]
    dataset = synthetic(shape, classes, PAPER_ALGORITHM.batch_size, 8)
    data = ResidentData(dataset, torch.device("cpu"), augment=name.startswith("cifar"))
    return build_network(model, shape, classes), data


def _report(architecture: int, text: str) -> str:
    """The compiler's report, which is kept like a kernel since it takes seconds."""
    from cuda.bindings import nvrtc

    key = digest(source_digest(), nvrtc.nvrtcVersion()[1:], text)
    entry = kernel_folder() / f"cuda.sm_{architecture}.{key[:32]}.txt"
    return cached(entry, lambda: compile_for(architecture, text)[1].encode()).decode()


def resources(name: str, architecture: int) -> dict[str, Resources]:
    """By kernel, from the compiler's report."""
    (network, data), (shared, threads) = model_and_data(name), MULTIPROCESSORS[architecture]
    source = generate_source(network, trace(network.module(), network.shape), data, 1024 * shared)
    pattern = r"properties for (\w+)\n.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    found = {}
    for kernel, stack, used in re.findall(pattern, _report(architecture, source.text), re.S):
        blocks = min(65_536 // (THREADS * int(used)), BLOCKS_PER_MULTIPROCESSOR)
        occupancy = blocks * THREADS / threads
        found[kernel] = Resources(int(used), int(stack), source.shared_bytes, blocks, occupancy)
    return found


def without_a_card(options: argparse.Namespace) -> None:
    for name in options.shapes:
        for architecture in options.architectures:
            for kernel, used in resources(name, architecture).items():
                print(
                    f"{name:<9} sm_{architecture} {kernel}: {used.registers} registers, "
                    f"{used.spilled_bytes} bytes spilled, {used.shared_bytes // 1024} KB shared, "
                    f"{used.blocks} blocks a multiprocessor, {used.occupancy:.0%} occupancy",
                    flush=True,
                )
        network, data = model_and_data(name)
        for algorithm in (PAPER_ALGORITHM, Algorithm()) if options.bytes else ():
            given = network, data.dataset, data.augment, algorithm
            plain = step_traffic(*given)
            print(
                f"{name:<9} {algorithm.optimizer}, batch {algorithm.batch_size}: "
                f"{fused_bytes(*given) / 1e3:.1f} KB an image, where the operators move "
                f"{plain.bytes_per_example / 1e3:,.0f} KB in {plain.kernels_per_step} launches",
                flush=True,
            )


def working_sanitizer() -> str | None:
    """Return the path of compute-sanitizer if it can watch PyTorch alone, or else say why not.

    It can be installed and yet not run, as on a virtual GPU or with a driver of another version.
    """
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        print("compute-sanitizer is not on the PATH, so it is left out.")
        return None
    sound = "import torch; torch.ones(1, device='cuda').add(1).item()"
    command = [sanitizer, *_STRICT, sys.executable, "-c", sound]
    try:
        subprocess.run(command, check=True, timeout=180)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"compute-sanitizer cannot run here, so it is left out: {error}")
        return None
    return sanitizer


def with_a_card() -> None:
    began, pytest = time.monotonic(), [sys.executable, "-m", "pytest", "-q", "--noconftest"]
    tests = [*pytest, "tests/training/backends/cuda/test_kernels.py", "-m", "not emulated", "-k"]
    checks = {"random models": [*tests, "random"], "built-in models": [*tests, "not random"]}
    if sanitizer := working_sanitizer():
        ours = "--kernel-name", "kne=train", "--kernel-name", "kne=infer"
        for tool in ("memcheck", "racecheck", "synccheck"):
            checks[tool] = [sanitizer, "--tool", tool, *ours, *_STRICT, *tests, "test_every_pass"]
    # An overrun would go unseen within the large blocks of PyTorch's allocator.
    exact = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # The checks share the card if they can. The benchmark has it alone, and only if they pass.
    with ThreadPoolExecutor(1 if has_exclusive_card() else len(checks)) as pool:
        statuses = pool.map(partial(subprocess.call, cwd=ROOT, env=exact), checks.values())
    if failed := [name for name, status in zip(checks, statuses, strict=True) if status]:
        sys.exit(f"Failed: {', '.join(failed)}.")
    status = subprocess.run([sys.executable, "-m", "workflows.benchmarks.engine"], cwd=ROOT)
    print(f"Passed: {', '.join(checks)}. All took {time.monotonic() - began:.0f} s.")
    sys.exit(status.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--architectures", nargs="+", type=int, default=[75, 90], choices=list(MULTIPROCESSORS)
    )
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--no-bytes", dest="bytes", action="store_false", help="needs no g++")
    options = parser.parse_args()
    if torch.cuda.is_available():
        with_a_card()
    else:
        without_a_card(options)


if __name__ == "__main__":
    main()
