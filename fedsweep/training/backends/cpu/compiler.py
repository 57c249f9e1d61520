"""Compile a kernel's Python source to machine code, once for each kind of CPU and each shape.

A kernel is a function of pointers. It is written inside a factory, whose arguments become
compile-time constants. Its annotations give the type and the least length of the array behind each
pointer, and every array is checked against them before it is passed.

Numba's own cache cannot tell such closures apart, has no checksum, and must load the whole compiler
to read an entry. So kernels are kept in fedsweep's cache instead, as plain object code.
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

# The types of a kernel's pointers. ``Annotated[Floats, n]`` points to at least n float32 numbers.
Floats: TypeAlias = Annotated[Any, np.float32]
Doubles: TypeAlias = Annotated[Any, np.float64]
Bytes: TypeAlias = Annotated[Any, np.int8]
Ints: TypeAlias = Annotated[Any, np.int32]
Longs: TypeAlias = Annotated[Any, np.int64]

_NUMBA_CONFIG: Any = numba.config
JIT_DISABLED = bool(_NUMBA_CONFIG.DISABLE_JIT)

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can name an older CPU than this one to compile for.
CPU: str = _NUMBA_CONFIG.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = _NUMBA_CONFIG.CPU_FEATURES
if FEATURES is None:
    FEATURES = numba.core.codegen.get_host_cpu_features()


def _instruction_set() -> str:
    """Return the name of the target's widest SIMD instructions, or the CPU's name if unknown."""
    for flag, name in {"+avx512vl": "AVX-512", "+avx2": "AVX2", "+neon": "NEON"}.items():
        if flag in FEATURES.split(","):
            return name
    return CPU


INSTRUCTIONS = _instruction_set()

_njit = partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
inlined: Callable[[Callable[..., Any]], Any] = _njit(forceinline=True)
"""A decorator for a function that kernels call. The function is compiled into each caller."""

_ENTRY_SYMBOL = "fedsweep_kernel"
"""The name of the kernel's function in its object code."""


def call_both(earlier: Any, later: Any) -> Any:
    """Return an inlined function of three arguments that passes them to two others in turn.

    The new function returns the result of ``later``.
    """

    @inlined
    def both(a: Any, b: Any, c: Any) -> Any:
        """Call ``earlier`` and then ``later``, and return the result of ``later``."""
        earlier(a, b, c)
        return later(a, b, c)

    return both


@dataclass(frozen=True)
class KernelCall:
    """A compiled kernel bound to its arrays, which runs each time that this object is called.

    Attributes:
        name: The kernel's name.
        addresses: The address of the kernel's machine code, and then that of each array.
        owners: The objects that own the arrays' memory, held so that it is not freed.
    """

    name: str
    addresses: list[int]
    owners: tuple[object, ...] = field(repr=False)

    def __call__(self) -> None:
        """Run the kernel on its arrays."""
        self._c_function()

    @cached_property
    def _c_function(self) -> Callable[[], int]:
        """The kernel as a ctypes function, with all its arguments bound."""
        code_address, *array_addresses = self.addresses
        # Numba expects two more pointers first, for a result and an error. Neither is read.
        argument_types = [ctypes.c_void_p] * (2 + len(array_addresses))
        function = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(code_address)
        unused = ctypes.byref(ctypes.c_void_p())
        return partial(function, unused, unused, *map(ctypes.c_void_p, array_addresses))


@dataclass(frozen=True)
class Kernel:
    """A function of pointers that has been compiled to machine code and loaded.

    Attributes:
        name: The module and name of the kernel's factory, such as ``dense.forward``.
        parameters: The dtype and the least length of each array, by the parameter's name.
        address: The address of the machine code.
        owner: The LLVM engine that holds the machine code in memory.
    """

    name: str
    parameters: dict[str, tuple[Any, int]]
    address: int
    owner: Any = field(repr=False)

    def on(self, *arrays: np.ndarray) -> KernelCall:
        """Return a call of this kernel on these arrays, without running it yet.

        Raises:
            ValueError: If an array has the wrong dtype, is too short or is not contiguous.
        """
        for array, (name, (dtype, size)) in zip(arrays, self.parameters.items(), strict=True):
            if array.dtype != dtype or array.size < size or not array.flags.c_contiguous:
                raise ValueError(
                    f"{self.name} needs {size:,} contiguous {np.dtype(dtype)} as {name}, "
                    f"not {array.dtype} {array.shape}"
                )
        array_addresses = [array.ctypes.data for array in arrays]
        return KernelCall(self.name, [self.address, *array_addresses], arrays)


def kernel(factory: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Decorate a factory of Python functions, so that it returns them as compiled kernels.

    Machine code is cached on disk by the ``repr`` of the factory's arguments, so that ``repr`` must
    describe the arguments completely.
    """

    @cache
    @wraps(factory)
    def specialised(*constants: Any) -> Kernel:
        """Return the kernel for these arguments of the factory, compiling it if not cached."""
        function = factory(*constants)
        parameters = {
            name: parameter.annotation.__metadata__
            for name, parameter in inspect.signature(function).parameters.items()
        }
        dtypes = [dtype for dtype, _ in parameters.values()]
        name = f"{factory.__module__.rpartition('.')[2]}.{factory.__name__}"
        cache_file = kernel_folder() / f"{name}.{digest(_build_digest(), repr(constants))[:32]}.o"
        engine = _load_object_code(cached(cache_file, partial(_compile, function, dtypes)))
        return Kernel(name, parameters, engine.get_function_address(_ENTRY_SYMBOL), engine)

    return specialised


@cache
def _build_digest() -> str:
    """Return a hash of the source, compiler and CPU, which decide every kernel's machine code."""
    versions = numba.__version__, llvm.llvm_version_info
    return digest(source_digest(), versions, llvm.get_process_triple(), CPU, FEATURES)


def _target_machine() -> Any:
    """Return LLVM's code generator for the CPU that the kernels are compiled for."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(CPU, FEATURES, opt=3, jit=True)


def _compile(function: Callable[..., None], dtypes: list[Any]) -> bytes:
    """Compile a function whose arguments point to these dtypes, and return its object code."""
    signature = tuple(numba.types.CPointer(numba.from_dtype(dtype)) for dtype in dtypes)
    dispatcher: Any = _njit(signature)(function)
    module = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
    module.get_function(dispatcher.overloads[signature].fndesc.mangled_name).name = _ENTRY_SYMBOL
    return bytes(_target_machine().emit_object(module))


def _load_object_code(code: bytes) -> Any:
    """Load object code into this process, and return the LLVM engine that holds it."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
