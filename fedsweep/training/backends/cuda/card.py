"""An NVIDIA card: compiling for it with NVRTC, and launching kernels on torch's stream.

Both go through ``cuda.bindings``, which torch's CUDA wheels install.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fedsweep.cache import cached, source_digest
from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest
from fedsweep.training.backends.cuda.source import FOLDER, THREADS, KernelSource
from fedsweep.training.backends.tracing import Unsupported

Argument = Tensor | int | ctypes.Structure | None
"""What a kernel takes: a contiguous tensor's address, a 32-bit integer, a struct, or null."""
Launch = Callable[..., None]
"""Queues the kernel of this name, with so many blocks, on the arguments that follow."""

_TOO_LARGE = "a layer does not fit in shared memory"
_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    # Denormals are flushed as on the CPU. Division and roots may be off in the last two bits.
    *("--ftz=true", "--prec-div=false", "--prec-sqrt=false"),
    "--diag-suppress=177",  # A model need not use every constant.
    "--ptxas-options=--verbose",
)


@dataclass(frozen=True)
class Card:
    """``shared_bytes`` is one multiprocessor's shared memory. ``architecture`` is 90 for sm_90."""

    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Card | None":
        """None unless the device is NVIDIA's. ROCm calls its cards ``cuda`` too."""
        if device.type != "cuda" or torch.version.hip:
            return None
        found = torch.cuda.get_device_properties(device)
        architecture = 10 * found.major + found.minor
        return cls(
            found.name,
            architecture,
            found.multi_processor_count,
            found.shared_memory_per_multiprocessor,
        )

    def software(self) -> tuple[Any, ...]:
        """The versions of the driver and the compiler."""
        from cuda.bindings import driver, nvrtc

        return _checked(driver.cuDriverGetVersion()), nvrtc.nvrtcVersion()[1:]

    def load(self, source: KernelSource) -> Launch:
        """The source's kernels, compiled unless they are in the cache."""
        key = digest(source_digest(), self.software(), self.architecture, source.text)
        entry = kernel_folder() / f"cuda.sm_{self.architecture}.{key[:32]}.cubin"
        code = cached(entry, lambda: compile_for(self.architecture, source.text)[0])
        return partial(_launch, code, source.shared_bytes)


def compile_for(architecture: int, text: str) -> tuple[bytes, str]:
    """The machine code, and the compiler's report of registers and spills. It needs no card."""
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], []))
    try:
        given = [f"--gpu-architecture=sm_{architecture}", f"--include-path={FOLDER}", *_OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(given), [o.encode() for o in given])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode(errors="replace").rstrip("\0")
        if _TOO_LARGE in report:
            raise Unsupported(_TOO_LARGE)
        if status:
            raise RuntimeError(f"NVRTC cannot compile for sm_{architecture}: {report}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _function(code: bytes, name: str, shared_bytes: int) -> Any:
    """A kernel in the CUDA context that torch has made current."""
    from cuda.bindings import driver

    torch.cuda.synchronize()  # It makes that context current on this thread.
    module = _checked(driver.cuModuleLoadData(code))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    attribute = driver.CUfunction_attribute
    for which, value in (
        (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
        (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
    ):
        _checked(driver.cuFuncSetAttribute(function, which, value))
    return function


def _launch(code: bytes, shared_bytes: int, name: str, blocks: int, *arguments: Argument) -> None:
    from cuda.bindings import driver

    values = [as_c(argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function, shape = _function(code, name, shared_bytes), (blocks, 1, 1, THREADS, 1, 1)
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    _checked(
        driver.cuLaunchKernel(
            function, *shape, shared_bytes, stream, ctypes.addressof(addresses), 0
        )
    )


def as_c(argument: Argument) -> Any:
    if isinstance(argument, ctypes.Structure):
        return argument
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any result."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None
