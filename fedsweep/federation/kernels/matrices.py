"""The matrix product that every layer is built on, and the move between lanes and rows."""

from itertools import product
from typing import Annotated, Any

from fedsweep.federation.kernels.compiler import Floats, inlined, kernel
from fedsweep.federation.kernels.layout import LANES
from fedsweep.federation.kernels.vectors import (
    add_products,
    grid,
    load_tile,
    room,
    store_tile,
    transposed,
    zeros,
)


def _tile_shape(rows: int, columns: int) -> tuple[int, int]:
    """The tile of a product that needs the fewest loads, of those that divide it and fit.

    A row of b's vectors must fit beside it, and one of a's numbers.
    """
    shapes = product(*([d for d in range(1, room()) if n % d == 0] for n in (rows, columns)))
    fitting = [(high, wide) for high, wide in shapes if (high + 1) * wide + 1 <= room()]
    return min(fitting, key=lambda shape: 2 / shape[0] + 1 / shape[1])


def multiplier(
    shape: tuple[int, int, int],
    a: tuple[int, int],
    b: tuple[int, int],
    c_down: int,
    add: bool = False,
) -> Any:
    """The function c = a × b, or c += a × b, where a holds numbers and b and c hold vectors.

    ``shape`` is (rows, depth, columns). ``a`` and ``b`` are each matrix's steps down and across.
    """
    (rows, depth, columns), (a_down, a_across), (b_down, b_across) = shape, a, b
    high, wide = _tile_shape(rows, columns)
    numbers, vectors = grid(high, a_down), grid(wide, b_across)
    tile = grid(high, c_down, wide, LANES)

    @inlined
    def multiply(a: Any, b: Any, c: Any) -> None:
        for row in range(0, rows, high):
            for column in range(0, columns, wide):
                target = c + row * c_down + column * LANES
                sums = load_tile(target, tile) if add else zeros(tile)
                for k in range(depth):
                    operands = load_tile(b + k * b_down + column * b_across, vectors)
                    sums = add_products(sums, a + row * a_down + k * a_across, numbers, operands)
                store_tile(target, tile, sums)

    return multiply


@kernel
def to_rows(size: int) -> Any:
    in_lanes, in_rows = grid(LANES, LANES), grid(LANES, size)

    def run(lanes: Annotated[Floats, size * LANES], rows: Annotated[Floats, LANES * size]) -> None:
        for i in range(0, size, LANES):
            store_tile(rows + i, in_rows, transposed(load_tile(lanes + i * LANES, in_lanes)))

    return run


@kernel
def to_lanes(size: int, dtype: Any) -> Any:
    in_lanes, in_rows = grid(LANES, LANES), grid(LANES, size)

    def run(
        rows: Annotated[Any, dtype, LANES * size], lanes: Annotated[Floats, size * LANES]
    ) -> None:
        for i in range(0, size, LANES):
            store_tile(lanes + i * LANES, in_lanes, transposed(load_tile(rows + i, in_rows)))

    return run
