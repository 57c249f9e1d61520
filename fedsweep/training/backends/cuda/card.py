"""Compile kernels for an NVIDIA GPU with NVRTC, and launch them on torch's current stream.

Both go through the ``cuda.bindings`` package, which torch's CUDA wheels install.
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
"""A kernel's argument: a contiguous tensor (passed by address), an int32, a struct, or null."""
Launch = Callable[..., None]
"""A function ``launch(kernel name, number of blocks, *arguments)`` that queues a kernel."""

_TOO_LARGE = "a layer does not fit in shared memory"
"""The message of a ``static_assert`` in block.cu."""
_NVRTC_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--ftz=true",  # Denormals are flushed to zero, as on the CPU.
    # Division and square roots may be off in the last two bits.
    "--prec-div=false",
    "--prec-sqrt=false",
    "--diag-suppress=177",  # A model need not use every constant.
    "--ptxas-options=--verbose",
)


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU, for which kernels can be compiled and on which they can be launched.

    Attributes:
        name: The GPU's product name.
        architecture: Its compute capability as one number, such as 90 for sm_90.
        multiprocessors: Its number of streaming multiprocessors.
        shared_bytes: The size of one multiprocessor's shared memory.
    """

    name: str
    architecture: int
    multiprocessors: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Card | None":
        """Return the description of a torch device, or None if it is not an NVIDIA GPU."""
        if device.type != "cuda" or torch.version.hip:  # ROCm calls its GPUs "cuda" too.
            return None
        properties = torch.cuda.get_device_properties(device)
        return cls(
            name=properties.name,
            architecture=10 * properties.major + properties.minor,
            multiprocessors=properties.multi_processor_count,
            shared_bytes=properties.shared_memory_per_multiprocessor,
        )

    def software(self) -> tuple[Any, ...]:
        """Return the versions of the CUDA driver and of the NVRTC compiler."""
        from cuda.bindings import driver, nvrtc

        return _checked(driver.cuDriverGetVersion()), nvrtc.nvrtcVersion()[1:]

    def load(self, source: KernelSource) -> Launch:
        """Compile CUDA source for this GPU, and return a function that launches its kernels.

        The function is called as ``launch(kernel name, number of blocks, *arguments)``. The machine
        code is cached on disk.
        """
        key = digest(source_digest(), self.software(), self.architecture, source.text)
        cache_file = kernel_folder() / f"cuda.sm_{self.architecture}.{key[:32]}.cubin"
        code = cached(cache_file, lambda: compile_for(self.architecture, source.text)[0])
        return partial(_launch, code, source.shared_bytes)


def compile_for(architecture: int, text: str) -> tuple[bytes, str]:
    """Compile CUDA source for an architecture, such as 90 for sm_90. This needs no GPU.

    Returns the machine code, and the compiler's report of registers and spills.

    Raises:
        Unsupported: If one of the model's layers does not fit in shared memory.
    """
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], []))
    try:
        options = [
            f"--gpu-architecture=sm_{architecture}",
            f"--include-path={FOLDER}",
            *_NVRTC_OPTIONS,
        ]
        encoded_options = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), encoded_options)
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
def _load_kernel(code: bytes, name: str, shared_bytes: int) -> Any:
    """Load machine code into torch's CUDA context, and return the handle of the named kernel."""
    from cuda.bindings import driver

    torch.cuda.synchronize()  # This makes torch's context current on this thread.
    module = _checked(driver.cuModuleLoadData(code))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    attributes = driver.CUfunction_attribute
    for attribute, value in (
        (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
        (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
    ):
        _checked(driver.cuFuncSetAttribute(function, attribute, value))
    return function


def _launch(code: bytes, shared_bytes: int, name: str, blocks: int, *arguments: Argument) -> None:
    """Queue the CUDA kernel ``name`` with these ``arguments`` on torch's current stream.

    ``code`` is the compiled machine code that holds the kernel. It runs as ``blocks`` thread
    blocks, each with ``shared_bytes`` of shared memory.
    """
    from cuda.bindings import driver

    values = [as_c(argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = _load_kernel(code, name, shared_bytes)
    grid_and_block_shape = (blocks, 1, 1, THREADS, 1, 1)
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    _checked(
        driver.cuLaunchKernel(
            function, *grid_and_block_shape, shared_bytes, stream, ctypes.addressof(addresses), 0
        )
    )


def as_c(argument: Argument) -> Any:
    """Return a kernel's argument as a ctypes value. A tensor becomes a pointer, and None null."""
    if isinstance(argument, ctypes.Structure):
        return argument
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _checked(result: tuple[Any, ...]) -> Any:
    """Return the value, if any, of a CUDA call's (status, value). Raise if the call failed."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None
