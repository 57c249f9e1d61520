"""From a kernel's Python source to machine code, once for each machine and shape.

A kernel is a function of pointers, written inside a factory whose arguments become constants. Its
annotations say what each pointer must reach, and no array is passed without that check.

Numba's own cache cannot tell such closures apart, has no checksum, and must load the whole compiler
to read an entry. So entries are kept in our own, as plain object code.
"""

import ctypes
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial, wraps
from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from llvmlite import binding as llvm

from fedsweep.cache import cached, source_digest
from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest

Floats: TypeAlias = Annotated[Any, np.float32]
Doubles: TypeAlias = Annotated[Any, np.float64]
Bytes: TypeAlias = Annotated[Any, np.int8]
Ints: TypeAlias = Annotated[Any, np.int32]
Longs: TypeAlias = Annotated[Any, np.int64]
"""A pointer's type. ``Annotated[Floats, n]`` reaches at least n numbers."""

_CONFIG: Any = numba.config
SWITCHED_OFF = bool(_CONFIG.DISABLE_JIT)

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES lower the target.
CPU: str = _CONFIG.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = _CONFIG.CPU_FEATURES
if FEATURES is None:
    FEATURES = numba.core.codegen.get_host_cpu_features()
_NAMED = {"+avx512vl": "AVX-512", "+avx2": "AVX2", "+neon": "NEON"}
INSTRUCTIONS = next((name for flag, name in _NAMED.items() if flag in FEATURES.split(",")), CPU)

_compiled = partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
inlined: Callable[[Callable[..., Any]], Any] = _compiled(forceinline=True)
"""Compile a helper function that kernels call."""

_ENTRY = "fedsweep_kernel"


def in_turn(earlier: Any, later: Any) -> Any:
    """One helper that calls two on the same three arguments, and returns as the later does."""

    @inlined
    def both(a: Any, b: Any, c: Any) -> Any:
        earlier(a, b, c)
        return later(a, b, c)

    return both


@dataclass(frozen=True)
class KernelCall:
    """A kernel's address and then its arguments', and all that must live as long as they."""

    name: str
    addresses: list[int]
    owners: tuple[object, ...] = field(repr=False)

    def __call__(self) -> None:
        self._bound()

    @cached_property
    def _bound(self) -> Callable[[], int]:
        """Numba expects two pointers first, for a result and an error. Neither is read."""
        address, *arguments = self.addresses
        function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * (2 + len(arguments)))
        result = ctypes.byref(ctypes.c_void_p())
        return partial(function(address), result, result, *map(ctypes.c_void_p, arguments))


@dataclass(frozen=True)
class Kernel:
    name: str
    needs: dict[str, tuple[Any, int]]
    address: int
    owner: Any = field(repr=False)

    def on(self, *arrays: np.ndarray) -> KernelCall:
        """The call on these arrays, if they are what the kernel was compiled for."""
        for array, (name, (dtype, size)) in zip(arrays, self.needs.items(), strict=True):
            if array.dtype != dtype or array.size < size or not array.flags.c_contiguous:
                raise ValueError(
                    f"{self.name} needs {size:,} contiguous {np.dtype(dtype)} as {name}, "
                    f"not {array.dtype} {array.shape}"
                )
        return KernelCall(
            self.name, [self.address, *(array.ctypes.data for array in arrays)], arrays
        )


def kernel(factory: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Compile what the factory returns. Its arguments' ``repr`` must say all that they are."""

    @cache
    @wraps(factory)
    def specialised(*shape: Any) -> Kernel:
        function = factory(*shape)
        parameters = inspect.signature(function).parameters
        needs = {name: each.annotation.__metadata__ for name, each in parameters.items()}
        name = f"{factory.__module__.rpartition('.')[2]}.{factory.__name__}"
        entry = kernel_folder() / f"{name}.{digest(_identity(), repr(shape))[:32]}.o"
        code = cached(entry, partial(_compile, function, [dtype for dtype, _ in needs.values()]))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return Kernel(name, needs, engine.get_function_address(_ENTRY), engine)

    return specialised


@cache
def _identity() -> str:
    """All that decides the machine code, but for the shape."""
    versions = numba.__version__, llvm.llvm_version_info
    return digest(source_digest(), versions, llvm.get_process_triple(), CPU, FEATURES)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(CPU, FEATURES, opt=3, jit=True)


def _compile(function: Callable[..., None], dtypes: list[Any]) -> bytes:
    signature = tuple(numba.types.CPointer(numba.from_dtype(dtype)) for dtype in dtypes)
    dispatcher: Any = _compiled(signature)(function)
    module = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
    module.get_function(dispatcher.overloads[signature].fndesc.mangled_name).name = _ENTRY
    return bytes(_machine().emit_object(module))
