"""Kernel calls in a list, and the one loop that runs them over batches without any Python."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fedsweep.training.backends.cpu.compiler import Floats, Ints, KernelCall, Longs, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES
from fedsweep.training.jobs import PADDING

_ARGUMENTS = 9
"""The most that a kernel has. One with fewer is passed as many, and ignores the rest."""
_ENTRY = 1 + _ARGUMENTS


def allocate(size: int, dtype: Any = np.float32) -> np.ndarray:
    """Zeros that start on a cache line."""
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:length].view(dtype)


class Block:
    """The examples in the lanes. The first ``count`` are real, and the rest have no weight.

    ``origin`` holds their batch's key and their place in that batch.
    """

    def __init__(self) -> None:
        self.count, self.origin = allocate(1, np.int32), allocate(2, np.int64)
        self.rows = allocate(LANES, np.int32)
        self.labels, self.weights = allocate(LANES), allocate(LANES)


class Program:
    """Calls to make ``before`` each batch, for ``each`` block of it, and ``after`` it."""

    def __init__(
        self,
        block: Block,
        before: Sequence[KernelCall],
        each: Sequence[KernelCall],
        after: Sequence[KernelCall] = (),
    ) -> None:
        self.block, self.calls = block, [*before, *each, *after]
        self._counts = [len(before), len(each), len(after)]
        self._table = np.zeros((len(self.calls), _ENTRY), np.int64)
        for entry, call in zip(self._table, self.calls, strict=True):
            entry[: len(call.addresses)] = call.addresses

    def on(self, rows: np.ndarray, labels: np.ndarray, keys: np.ndarray) -> KernelCall:
        """The call that runs these batches, given as by ``Job.batches``."""
        if rows.shape != labels.shape or rows.shape[:1] != keys.shape or rows.ndim != 2:
            raise ValueError(
                f"rows {rows.shape}, labels {labels.shape} and keys {keys.shape} differ"
            )
        plan, block = np.array([*rows.shape, *self._counts], np.int64), self.block
        call = _loop().on(
            *(plan, self._table, rows, labels, keys),
            *(block.count, block.origin, block.rows, block.labels, block.weights),
        )
        return replace(call, owners=(call.owners, self.calls))


@intrinsic
def _call(_: Any, entry: Any) -> Any:
    """Make the ``KernelCall`` that is an entry of a program's table."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(64)
        address, *rest = (builder.load(builder.gep(values[0], [word(i)])) for i in range(_ENTRY))
        with builder.goto_entry_block():
            result = builder.ptrtoint(builder.alloca(word), word)
        function = ir.FunctionType(ir.IntType(32), [word] * (2 + _ARGUMENTS)).as_pointer()
        builder.call(builder.inttoptr(address, function), [result, result, *rest])

    return types.none(entry), emit


@inlined
def _call_all(table: Any, first: int, count: int) -> None:
    for number in range(first, first + count):
        _call(table + number * _ENTRY)  # type: ignore[call-arg]


@kernel
def _loop() -> Any:
    def run(
        plan: Annotated[Longs, 5],
        table: Annotated[Longs, 0],
        batch_rows: Annotated[Ints, 0],
        batch_labels: Annotated[Ints, 0],
        keys: Annotated[Longs, 0],
        count: Annotated[Ints, 1],
        origin: Annotated[Longs, 2],
        rows: Annotated[Ints, LANES],
        labels: Annotated[Floats, LANES],
        weights: Annotated[Floats, LANES],
    ) -> None:
        steps, slots, before, each, after = plan[0], plan[1], plan[2], plan[3], plan[4]
        for step in range(steps):
            size = slots
            while size and batch_labels[step * slots + size - 1] == PADDING:
                size -= 1
            _call_all(table, 0, before)
            for start in range(0, size, LANES):
                count[0], origin[0], origin[1] = min(LANES, size - start), keys[step], start
                for n in range(LANES):
                    slot = step * slots + min(start + n, size - 1)
                    rows[n], labels[n] = batch_rows[slot], batch_labels[slot]
                    weights[n] = 1 / size if start + n < size else 0.0
                _call_all(table, before, each)
            _call_all(table, before + each, after)

    return run
