"""Run lists of kernel calls over many batches in one compiled loop, with no Python in between."""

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

_MAX_ARGUMENTS = 9
"""The most arguments that a kernel has. Every kernel is passed this many, and ignores the rest."""
_ENTRY_SIZE = 1 + _MAX_ARGUMENTS
"""An entry in a program's table holds the address of a kernel, and then those of its arguments."""

_CACHE_LINE_BYTES = 64


def allocate(size: int, dtype: Any = np.float32) -> np.ndarray:
    """Return an array of ``size`` zeros that starts at the beginning of a cache line."""
    byte_count = size * np.dtype(dtype).itemsize
    raw = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return raw[start : start + byte_count].view(dtype)


class Block:
    """The buffers that describe the (up to) 16 examples on which the kernels are working.

    Attributes:
        count: One number, which says how many of the 16 are real. The rest have a weight of zero.
        origin: The batch's augmentation key, and the position of the first example in the batch.
        rows: Each example's index in the dataset.
        labels: Each example's label, as a float.
        weights: Each example's weight in the loss.
    """

    def __init__(self) -> None:
        """Allocate the arrays that tell the CPU kernels which 16 examples they are working on.

        They hold how many of the 16 are real, the augmentation seed and position in the batch, and
        each example's dataset index, label and weight in the loss. A running ``Program`` fills
        them.
        """
        self.count = allocate(1, np.int32)
        self.origin = allocate(2, np.int64)
        self.rows = allocate(LANES, np.int32)
        self.labels = allocate(LANES)
        self.weights = allocate(LANES)


class Program:
    """Kernel calls to make before each batch, for each block of 16 of its examples, and after."""

    def __init__(
        self,
        block: Block,
        before_batch: Sequence[KernelCall],
        per_block: Sequence[KernelCall],
        after_batch: Sequence[KernelCall] = (),
    ) -> None:
        """Store the addresses of compiled kernel calls in a table that a compiled loop can run.

        ``before_batch`` and ``after_batch`` run once for each batch, and ``per_block`` for every 16
        of its examples. The calls find those examples' indices and labels in ``block``.
        """
        self.block = block
        self.calls = [*before_batch, *per_block, *after_batch]
        self._call_counts = [len(before_batch), len(per_block), len(after_batch)]
        self._table = np.zeros((len(self.calls), _ENTRY_SIZE), np.int64)
        for entry, call in zip(self._table, self.calls, strict=True):
            entry[: len(call.addresses)] = call.addresses

    def on(self, rows: np.ndarray, labels: np.ndarray, keys: np.ndarray) -> KernelCall:
        """Return one call that runs the program on all of these batches, without running it yet.

        Args:
            rows: The examples' indices in the dataset, (batches, batch size).
            labels: Their labels, in the same shape. A short batch ends in ``PADDING``.
            keys: Each batch's random key for augmentation, (batches,).
        """
        if rows.shape != labels.shape or rows.shape[:1] != keys.shape or rows.ndim != 2:
            raise ValueError(
                f"rows {rows.shape}, labels {labels.shape} and keys {keys.shape} differ"
            )
        sizes = np.array([*rows.shape, *self._call_counts], np.int64)
        call = _batch_loop().on(
            sizes,
            self._table,
            rows,
            labels,
            keys,
            self.block.count,
            self.block.origin,
            self.block.rows,
            self.block.labels,
            self.block.weights,
        )
        # The table holds only addresses, so the calls in it must be kept alive too.
        return replace(call, owners=(call.owners, self.calls))


@intrinsic
def _call_entry(_: Any, entry: Any) -> Any:
    """Emit code that calls a compiled kernel through a pointer, as a Numba intrinsic.

    ``entry`` points to int64 addresses: that of the kernel, and then those of its arguments.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        """Emit the LLVM instructions that load the entry's addresses and make the call."""
        int64 = ir.IntType(64)
        address, *arguments = (
            builder.load(builder.gep(values[0], [int64(i)])) for i in range(_ENTRY_SIZE)
        )
        # Numba expects two more pointers first, for a result and an error. Neither is read.
        with builder.goto_entry_block():
            unused = builder.ptrtoint(builder.alloca(int64), int64)
        function_type = ir.FunctionType(ir.IntType(32), [int64] * (2 + _MAX_ARGUMENTS)).as_pointer()
        builder.call(builder.inttoptr(address, function_type), [unused, unused, *arguments])

    return types.none(entry), emit


@inlined
def _call_entries(table: Any, first: int, count: int) -> None:
    """Call ``count`` compiled kernels in turn, starting with row ``first`` of ``table``.

    Each row holds the address of a kernel, and then those of its arguments.
    """
    for number in range(first, first + count):
        _call_entry(table + number * _ENTRY_SIZE)  # type: ignore[call-arg]


@kernel
def _batch_loop() -> Any:
    """Return the compiled loop that runs a table of kernel calls over a series of batches.

    It makes some calls before each batch, some for every 16 of its examples, and some after it.
    """

    def run(
        sizes: Annotated[Longs, 5],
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
        """Run the batches. The last five arguments are the buffers of the program's ``Block``."""
        # The numbers of batches, of slots in a batch, and of calls in each part of the table.
        steps, slots, before, per_block, after = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
        for step in range(steps):
            size = slots
            while size and batch_labels[step * slots + size - 1] == PADDING:
                size -= 1
            _call_entries(table, 0, before)
            for start in range(0, size, LANES):
                count[0], origin[0], origin[1] = min(LANES, size - start), keys[step], start
                for n in range(LANES):
                    # Spare lanes repeat the batch's last example, with a weight of zero.
                    slot = step * slots + min(start + n, size - 1)
                    rows[n], labels[n] = batch_rows[slot], batch_labels[slot]
                    weights[n] = 1 / size if start + n < size else 0.0
                _call_entries(table, before, per_block)
            _call_entries(table, before + per_block, after)

    return run
