"""The SIMD operations that the CPU kernels are written in. Only this module knows the CPU.

- A *vector* holds 16 floats on every CPU. LLVM makes one AVX-512 register of it, two of AVX2 or
  four of NEON. Vectors support arithmetic and comparisons, with each other and with numbers.
- A *tile* is a tuple of vectors that stays in registers.
- A *grid* is a constant that says at which offsets in memory a tile's vectors lie.
- A *pointer* can be indexed and added to, as in C.

The functions that are marked ``@_operation`` or ``@_returning`` run while a kernel is compiled, and
emit LLVM instructions through ``builder``. A kernel calls them without that first argument, as in
``load(pointer)``, and their docstrings say what they do in a kernel.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model, type_callable

from fedsweep.training.backends.cpu.compiler import INSTRUCTIONS, inlined
from fedsweep.training.backends.cpu.layout import LANES, ceil_divide

_REGISTER_FILES = {"AVX-512": (32, 16), "NEON": (32, 4)}
"""The number of vector registers, and of floats in each. Any other CPU is treated as AVX2."""
_REGISTER_COUNT, _FLOATS_PER_REGISTER = _REGISTER_FILES.get(INSTRUCTIONS, (16, 8))

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_ALLOW_FMA = ("contract",)
"""LLVM's flag that lets a product and a sum become one instruction. Nothing is reordered."""


class _Vector(types.Type):
    """Numba's type for a SIMD vector of floats, or of booleans if it is a ``mask``."""

    def __init__(self, width: int = LANES, mask: bool = False) -> None:
        """Make the Numba type of a SIMD vector of ``width`` floats, or booleans with ``mask``."""
        self.width = width
        self.llvm = ir.VectorType(ir.IntType(1) if mask else _FLOAT, width)
        super().__init__(f"{'mask' if mask else 'vector'}{width}")


class _Constant(types.Dummy):
    """A Numba type that carries values known at compile time: a grid's offsets or a matrix's rows.

    ``tile`` is the type of a tile with one vector for each of the values.
    """

    def __init__(self, values: list[Any], width: int = LANES) -> None:
        """Make a Numba type that carries ``values`` to the compiler as constants.

        They are memory offsets or a matrix's rows, for use with SIMD vectors of ``width`` floats.
        """
        self.values = values
        self.width = width
        self.tile = types.UniTuple(_Vector(width), len(values))
        super().__init__(f"{values} of {width}")


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
register_model(_Constant)(models.OpaqueModel)
_VECTOR = _Vector()
_MASK = _Vector(mask=True)


def room(width: int = LANES) -> int:
    """Return how many vectors of ``width`` floats fit in the CPU's registers."""
    return _REGISTER_COUNT // ceil_divide(width, _FLOATS_PER_REGISTER)


def grid_at(offsets: Any, width: int = LANES) -> Any:
    """Return memory ``offsets`` as a compile-time constant, for loading or storing vectors.

    A SIMD vector of ``width`` floats lies at each offset. ``load_tile`` and ``store_tile`` take the
    result.
    """
    return _Constant([int(offset) for offset in offsets], width)


def grid(
    rows: int, row_stride: int, columns: int = 1, column_stride: int = 0, width: int = LANES
) -> Any:
    """Return the memory offsets of rows × columns SIMD vectors, as a compile-time constant.

    The offsets are listed row by row, and each vector has ``width`` floats. The strides are the
    distances in memory between neighbouring vectors, counted in numbers.
    """
    offsets = [
        row * row_stride + column * column_stride
        for row in range(rows)
        for column in range(columns)
    ]
    return grid_at(offsets, width)


def constant_matrix(values: np.ndarray) -> Any:
    """Return a matrix as a compile-time constant, for use inside a compiled kernel.

    ``transform`` multiplies a tuple of SIMD vectors by it.
    """
    return _Constant(values.astype(np.float32).tolist())


def _operation(
    result_type: Callable[..., Any], *operators: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that lets kernels call a function that emits LLVM instructions.

    The decorated function is passed an LLVM builder and then the kernel's arguments, with tiles as
    lists and numbers as vectors.

    Args:
        result_type: Maps the Numba types of the arguments to the type of the result.
        operators: Binary operators, such as ``operator.add``, that the function implements for
            vectors. Without any, kernels call the function by its name.
    """

    def register(emit: Callable[..., Any]) -> Any:
        """Tell Numba how to type and to compile a call of ``emit``, and return ``emit``."""

        def infer_signature(_: Any, argument_types: Any, keywords: Any) -> Any:
            """Return the call's signature, or None for an operator that has no vector operand."""
            if operators and _VECTOR not in argument_types:
                return None
            unwrapped = (getattr(kind, "instance_type", kind) for kind in argument_types)
            return signature(result_type(*unwrapped), *argument_types)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            """Emit the instructions for one call, and return its result."""
            arguments = [
                _unwrap_argument(context, builder, kind, value)
                for kind, value in zip(call.args, values, strict=True)
            ]
            result = emit(builder, *arguments)
            return cgutils.pack_array(builder, result) if isinstance(result, list) else result

        argument_forms: list[tuple[Any, ...]]
        if operators:
            argument_forms = [(_Vector, types.Any), (types.Number, _Vector)]
        else:
            argument_forms = [(types.VarArg(types.Any),)]
        for callee in operators or [emit]:
            members = {"key": callee, "generic": infer_signature}
            infer_global(callee, types.Function(type("Typing", (AbstractTemplate,), members)))
            for form in argument_forms:
                lower_builtin(callee, *form)(lower)
        return emit

    return register


def _returning(result_type: Any, *operators: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that lets kernels call a function that emits LLVM instructions.

    It is ``_operation`` for a function whose result always has the Numba type ``result_type``.
    ``operators`` are any Python operators that the function implements for SIMD vectors.
    """
    return _operation(lambda *_: result_type, *operators)


def _unwrap_argument(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Convert a kernel's argument to the form that this module's LLVM emitters take.

    ``value`` is its LLVM value and ``kind`` its Numba type. A number becomes a SIMD vector, a tuple
    of vectors a list, and a compile-time constant its ``_Constant``. ``context`` and ``builder``
    are Numba's code generation context and LLVM's instruction builder.
    """
    if isinstance(kind, types.Number):
        return _emit_splat(builder, context.cast(builder, value, kind, types.float32))
    if isinstance(kind, types.UniTuple):
        return cgutils.unpack_tuple(builder, value)
    return getattr(kind, "instance_type", value)


def _emit_splat(builder: Any, number: Any, width: int = LANES) -> Any:
    """Emit LLVM code for a SIMD vector of ``width`` copies of ``number``, and return it."""
    first_lane = builder.insert_element(ir.VectorType(_FLOAT, width)(None), number, _INT(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT, width)(None))


def _emit_address(builder: Any, pointer: Any, offset: int, width: int) -> Any:
    """Emit ``pointer + offset`` as a pointer to a vector of ``width`` numbers, and return it."""
    vector = ir.VectorType(pointer.type.pointee, width)
    return builder.bitcast(builder.gep(pointer, [ir.IntType(64)(offset)]), vector.as_pointer())


def _emit_load(builder: Any, pointer: Any, offset: int = 0, width: int = LANES) -> Any:
    """Emit a load of the vector at ``pointer + offset``, and return it. Bytes become floats."""
    value = builder.load(_emit_address(builder, pointer, offset, width), align=1)
    floats = ir.VectorType(_FLOAT, width)
    return value if value.type == floats else builder.uitofp(value, floats)


def _emit_store(builder: Any, pointer: Any, value: Any, offset: int = 0) -> None:
    """Emit a store of a vector at ``pointer + offset``, as integers if the pointer is to those."""
    address = _emit_address(builder, pointer, offset, value.type.count)
    if address.type.pointee != value.type:
        value = builder.fptosi(value, address.type.pointee)
    builder.store(value, address, align=1)


def _emit_multiply_add(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Emit ``total + a * b``, which may become one fused instruction, and return it."""
    return builder.fadd(total, builder.fmul(a, b, flags=_ALLOW_FMA), flags=_ALLOW_FMA)


def _emit_intrinsic(name: str, builder: Any, x: Any) -> Any:
    """Emit a call of the LLVM intrinsic ``name``, such as ``sqrt``, and return its result.

    It applies to each of the 16 floats in the SIMD vector ``x``. ``builder`` is LLVM's instruction
    builder.
    """
    kind = ir.FunctionType(x.type, [x.type])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, [x])


# Pointer arithmetic, and Python's operators on vectors


@type_callable(operator.add)
def _type_pointer_addition(_: Any) -> Any:
    """Tell Numba that a pointer plus an offset is a pointer of the same type."""
    return lambda pointer, offset: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _emit_pointer_addition(context: Any, builder: Any, call: Any, values: Any) -> Any:
    """Emit ``pointer + offset``, with the offset counted in elements, and return it.

    This is a Numba lowering function. ``values`` holds the LLVM values of the pointer and the
    offset, and ``call`` is the signature with their Numba types.
    """
    offset = context.cast(builder, values[1], call.args[1], types.intp)
    return builder.gep(values[0], [offset], inbounds=True)


def _register_arithmetic(instruction: Callable[..., Any], *operators: Any) -> None:
    """Teach Numba to compile Python's arithmetic ``operators`` on SIMD vectors.

    They all become ``instruction``, a method of LLVM's builder. For example, ``operator.add`` and
    ``operator.iadd`` become ``IRBuilder.fadd``.
    """
    _returning(_VECTOR, *operators)(partial(instruction, flags=_ALLOW_FMA))


def _register_comparison(symbol: str, comparison: Any) -> None:
    """Make kernels compile the operator ``comparison`` on SIMD vectors, lane by lane.

    ``symbol`` is its spelling, such as ``<``. The comparison gives a vector of booleans, which is
    false where a lane is NaN.
    """
    _returning(_MASK, comparison)(lambda builder, a, b: builder.fcmp_ordered(symbol, a, b))


_register_arithmetic(ir.IRBuilder.fadd, operator.add, operator.iadd)
_register_arithmetic(ir.IRBuilder.fsub, operator.sub, operator.isub)
_register_arithmetic(ir.IRBuilder.fmul, operator.mul, operator.imul)
_register_arithmetic(ir.IRBuilder.fdiv, operator.truediv, operator.itruediv)
_register_comparison(">", operator.gt)
_register_comparison("<", operator.lt)
_register_comparison("==", operator.eq)


# Vectors


@_returning(_VECTOR)
def splat(builder: Any, number: Any) -> Any:
    """Return a vector that has the number in every lane.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    return number  # Every number that is passed to an operation has already become a vector.


@_returning(_VECTOR)
def load(builder: Any, pointer: Any) -> Any:
    """Return the 16 numbers at the pointer as a vector of floats.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    return _emit_load(builder, pointer)


@_returning(types.none)
def store(builder: Any, pointer: Any, x: Any) -> None:
    """Write the 16 lanes of a vector to memory at the pointer.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    _emit_store(builder, pointer, x)


@_returning(_VECTOR)
def where(builder: Any, mask: Any, x: Any, otherwise: Any) -> Any:
    """Return ``x`` in the lanes where the mask is true, and ``otherwise`` in the rest.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    return builder.select(mask, x, otherwise)


@_returning(_VECTOR)
def sqrt(builder: Any, x: Any) -> Any:
    """Return the square root of each lane.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    return _emit_intrinsic("sqrt", builder, x)


@_returning(_VECTOR)
def rounded(builder: Any, x: Any) -> Any:
    """Return each lane rounded to the nearest whole number.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    return _emit_intrinsic("rint", builder, x)


@_returning(_VECTOR)
def _power_of_two(builder: Any, exponent: Any) -> Any:
    """Return two to the power of each lane, which must hold a whole number.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    integers = ir.VectorType(_INT, LANES)
    # Adding 2²³ leaves a whole number in a float's low bits, and 127 is the exponent's bias. The
    # shift then moves that number to where a float keeps its exponent.
    bits = builder.bitcast(builder.fadd(exponent, exponent.type(2.0**23 + 127)), integers)
    return builder.bitcast(builder.shl(bits, integers(23)), exponent.type)


@_returning(types.float32)
def sum_lanes(builder: Any, x: Any) -> Any:
    """Return the sum of a vector's lanes as one number.

    This is a SIMD operation for compiled kernels, which call it without LLVM's ``builder``.
    """
    for half in (8, 4, 2, 1):
        order = ir.VectorType(_INT, LANES)([lane ^ half for lane in range(LANES)])
        x = builder.fadd(x, builder.shuffle_vector(x, x, order))
    return builder.extract_element(x, _INT(0))


@inlined
def at_least(x: Any, floor: Any) -> Any:
    """Return the larger of ``x`` and ``floor`` in each lane. A NaN in ``x`` is kept."""
    return where(x < floor, floor, x)


@inlined
def at_most(x: Any, ceiling: Any) -> Any:
    """Return the smaller of ``x`` and ``ceiling`` in each lane. A NaN in ``x`` is kept."""
    return where(x > ceiling, ceiling, x)


@inlined
def exp(x: Any) -> Any:
    """Return exp(x) in each lane, to the precision of float32. No lane may be positive."""
    # With x = whole × ln 2 + rest, the result is a power of two times a Taylor series in rest.
    x = at_least(x, -87.0)
    whole = rounded(x * 1.442695041)
    rest = x - whole * 0.693359375 + whole * 2.12194440e-4  # ln 2, in two parts for precision.
    series = splat(1.0)
    for term in range(7, 0, -1):
        series = series * (rest * (1 / term)) + 1.0
    return series * _power_of_two(whole)


# Tiles


@_operation(lambda offsets: offsets.tile)
def zeros(builder: Any, offsets: _Constant) -> Any:
    """Return a tuple of SIMD vectors of zeros, one for each of the constant ``offsets``.

    Compiled kernels call this without LLVM's ``builder``.
    """
    return [offsets.tile.dtype.llvm(None)] * len(offsets.values)


@_operation(lambda pointer, offsets: offsets.tile)
def load_tile(builder: Any, pointer: Any, offsets: _Constant) -> Any:
    """Load a SIMD vector from ``pointer + offset`` for each offset, and return the tuple.

    ``offsets`` is a constant from ``grid``. Compiled kernels call this without LLVM's ``builder``.
    """
    return [_emit_load(builder, pointer, offset, offsets.width) for offset in offsets.values]


@_returning(types.none)
def store_tile(builder: Any, pointer: Any, offsets: _Constant, tile: Any) -> None:
    """Write each SIMD vector of the tuple ``tile`` to ``pointer`` plus its own offset.

    ``offsets`` is a constant from ``grid``. Compiled kernels call this without LLVM's ``builder``.
    """
    for offset, vector in zip(offsets.values, tile, strict=True):
        _emit_store(builder, pointer, vector, offset)


@_operation(lambda sums, *_: sums)
def add_products(builder: Any, sums: Any, pointer: Any, offsets: _Constant, tile: Any) -> Any:
    """Return ``sums`` plus the outer product of some numbers in memory and some SIMD vectors.

    The numbers lie at the constant ``offsets`` from ``pointer``, and ``tile`` is the tuple of
    vectors. ``sums`` and the result are tuples with a vector for each pair: entry ``i * len(tile) +
    j`` gains number i times ``tile[j]``. Compiled kernels call this without LLVM's ``builder``.
    """
    # These are generators so that each number is loaded just before the products that use it.
    numbers = (builder.load(builder.gep(pointer, [_INT(offset)])) for offset in offsets.values)
    factors = (_emit_splat(builder, number, tile[0].type.count) for number in numbers)
    pairs = ((factor, vector) for factor in factors for vector in tile)
    return [
        _emit_multiply_add(builder, total, factor, vector)
        for total, (factor, vector) in zip(sums, pairs, strict=True)
    ]


@_returning(types.none)
def add_scaled_tile(builder: Any, pointer: Any, offsets: _Constant, factor: Any, tile: Any) -> None:
    """Add each SIMD vector of the tuple ``tile``, times one number, to a vector in memory.

    ``factor`` points to that number, and the vectors in memory lie at ``offsets`` from ``pointer``.
    Compiled kernels call this without LLVM's ``builder``.
    """
    factor = _emit_splat(builder, builder.load(factor), offsets.width)
    for offset, vector in zip(offsets.values, tile, strict=True):
        before = _emit_load(builder, pointer, offset, offsets.width)
        _emit_store(builder, pointer, _emit_multiply_add(builder, before, factor, vector), offset)


@_operation(lambda matrix, tile: types.UniTuple(tile.dtype, len(matrix.values)))
def transform(builder: Any, matrix: _Constant, tile: Any) -> Any:
    """Return ``matrix @ tile``, where ``tile`` is a tuple of SIMD vectors taken as rows.

    The result has a vector for each row of the constant matrix, whose zeros and ones cost no
    multiplication. Compiled kernels call this without LLVM's ``builder``.
    """

    def linear_combination(coefficients: list[float]) -> Any:
        """Emit the sum of the tile's vectors, each times its coefficient, and return it."""
        # Terms with a coefficient of 1 come first.
        terms = sorted(zip(coefficients, tile, strict=True), key=lambda term: term[0] != 1)
        products = [
            builder.fmul(vector, vector.type(coefficient), flags=_ALLOW_FMA)
            for coefficient, vector in terms
            if coefficient
        ]
        return reduce(partial(builder.fadd, flags=_ALLOW_FMA), products)

    return [linear_combination(row) for row in matrix.values]


@_operation(lambda tile: tile)
def transposed(builder: Any, tile: Any) -> Any:
    """Return the transpose of ``tile``, a tuple of 16 SIMD vectors seen as a 16×16 matrix.

    Compiled kernels call this without LLVM's ``builder``.
    """
    shuffle_order = ir.VectorType(_INT, LANES)
    lanes = range(LANES)
    # Each pass swaps the off-diagonal blocks of one size.
    for size in (8, 4, 2, 1):
        upper = shuffle_order([lane - size + LANES if lane & size else lane for lane in lanes])
        lower = shuffle_order([lane + LANES if lane & size else lane + size for lane in lanes])
        tile = [
            builder.shuffle_vector(tile[i & ~size], tile[i | size], lower if i & size else upper)
            for i in lanes
        ]
    return tile
