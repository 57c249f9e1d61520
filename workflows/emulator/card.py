"""A card that is a CPU: it builds the kernels' source with emulator.cpp, and runs that."""

import ctypes
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest
from fedsweep.training.backends.cuda.card import Argument, Card, Launch, as_c
from fedsweep.training.backends.cuda.source import FOLDER, KernelSource

COMPILER = shutil.which("g++")
_FLAGS = {
    "nothing": ["-O1"],
    "races": ["-O1", "-g1", "-fsanitize=thread"],
    "addresses": ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "bytes": [
        *("-O1", "-DCOUNT_BYTES", "-fsanitize=kernel-address"),
        "--param=asan-instrumentation-with-call-threshold=0",
    ],
}


@dataclass(frozen=True)
class Emulator(Card):
    """One multiprocessor of an H100, ``watching`` nothing, races, addresses or bytes.

    ``folder`` holds the kernels' source. ``printed`` collects each launch's standard error.
    """

    name: str = "the emulator"
    architecture: int = 90
    multiprocessors: int = 1
    shared_bytes: int = 228 * 1024
    watching: str = "nothing"
    folder: Path = FOLDER
    printed: list[str] = field(default_factory=list, repr=False)

    def software(self) -> tuple[Any, ...]:
        return (_compiler_version(),)

    def load(self, source: KernelSource) -> Launch:
        paths = [*self.folder.glob("*.cu"), *Path(__file__).parent.glob("*.cpp")]
        files = {path.name: path.read_text("utf-8") for path in paths} | {"kernels.cu": source.text}
        flags = ["-std=c++20", "-fno-strict-aliasing", *_FLAGS[self.watching]]
        program = kernel_folder() / f"emulator.{digest(files, flags, self.software())[:32]}"
        with FileLock(f"{program}.lock"), tempfile.TemporaryDirectory(dir=program.parent) as folder:
            if not program.exists():
                for name, text in files.items():
                    Path(folder, name).write_text(text, "utf-8")
                _run([COMPILER, *flags, "emulator.cpp"], cwd=folder)
                Path(folder, "a.out").rename(program)
        return partial(self._launch, program)

    def _launch(self, program: Path, name: str, blocks: int, *arguments: Argument) -> None:
        contents = [_content(argument) for argument in arguments]
        given = b"".join(bytes(ctypes.c_uint64(len(each))) + each for each in contents)
        halt = {"TSAN_OPTIONS": "halt_on_error=1"}
        result, start = _run([program, name, str(blocks)], input=given, env=halt), 0
        self.printed.append(result.stderr.decode())
        for argument, before in zip(arguments, contents, strict=True):
            after = result.stdout[start : (start := start + len(before))]
            if isinstance(argument, Tensor) and after != before:
                argument.numpy().ravel().view(np.uint8)[:] = np.frombuffer(after, np.uint8)


def _content(argument: Argument) -> bytes:
    if not isinstance(argument, Tensor):
        return b"" if argument is None else bytes(as_c(argument))
    if not argument.is_contiguous():
        raise ValueError("a kernel was given a tensor that is not contiguous")
    return argument.numpy().tobytes()


@cache
def _compiler_version() -> str:
    return _run([COMPILER, "--version"]).stdout.decode()


def _run(command: list[Any], **options: Any) -> subprocess.CompletedProcess[bytes]:
    result = subprocess.run(command, capture_output=True, **options)
    if result.returncode:
        raise RuntimeError(f"status {result.returncode}: {result.stderr.decode()[:6000]}")
    return result
