"""The matrix product that every layer is built on, and kernels that change a memory layout."""

from typing import Annotated, Any

from fedsweep.training.backends.cpu.compiler import Floats, Longs, call_both, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES, ceil_divide
from fedsweep.training.backends.cpu.vectors import (
    add_products,
    grid,
    load_tile,
    room,
    store_tile,
    transposed,
    zeros,
)


def _best_tile_shape(rows: int, columns: int) -> tuple[int, int]:
    """Return the height and width of the piece of a matrix product to keep in registers at a time.

    The product has rows × columns vectors. The width divides ``columns``, and the shape is the one
    that needs the fewest loads.
    """
    shapes = []
    for width in range(1, room() // 2):
        if columns % width == 0:
            # The registers must also hold a row of b's vectors, and one of a's numbers.
            max_height = (room() - 1) // width - 1
            tiles_down = ceil_divide(rows, max_height)
            shapes.append((ceil_divide(rows, tiles_down), width))
    return min(shapes, key=lambda shape: 2 / shape[0] + 1 / shape[1])


def matrix_product(
    shape: tuple[int, int, int],
    a_strides: tuple[int, int],
    b_strides: tuple[int, int],
    c_row_stride: int,
    add: bool = False,
) -> Any:
    """Return a function ``multiply(a, b, c)`` of three pointers, which computes c = a × b.

    The entries of a are single numbers, and those of b and c are vectors of 16. Only kernels can
    call the function. Strides are counted in numbers.

    Args:
        shape: (rows, depth, columns), where a is rows × depth and b is depth × columns.
        a_strides: The distances in memory between a's rows, and between its columns.
        b_strides: The same distances for b.
        c_row_stride: The distance between c's rows. Its columns are adjacent.
        add: Whether to compute c += a × b instead.
    """
    rows, depth, columns = shape
    a_row_stride, a_column_stride = a_strides
    b_row_stride, b_column_stride = b_strides
    full_height, tile_width = _best_tile_shape(rows, columns)

    def product_of_rows(first: int, end: int, tile_height: int) -> Any:
        """Return a function that computes c's rows from ``first`` to just before ``end``."""
        a_grid = grid(tile_height, a_row_stride)
        b_grid = grid(tile_width, b_column_stride)
        c_grid = grid(tile_height, c_row_stride, tile_width, LANES)

        @inlined
        def multiply(a: Any, b: Any, c: Any) -> None:
            """Compute these rows of the product, one tile of sums at a time."""
            for row in range(first, end, tile_height):
                for column in range(0, columns, tile_width):
                    target, a_rows = c + row * c_row_stride + column * LANES, a + row * a_row_stride
                    sums = load_tile(target, c_grid) if add else zeros(c_grid)
                    for k in range(depth):
                        b_row = load_tile(b + k * b_row_stride + column * b_column_stride, b_grid)
                        sums = add_products(sums, a_rows + k * a_column_stride, a_grid, b_row)
                    store_tile(target, c_grid, sums)

        return multiply

    leftover_rows = rows % full_height
    full_tiles = product_of_rows(0, rows - leftover_rows, full_height)
    if not leftover_rows:
        return full_tiles
    return call_both(full_tiles, product_of_rows(rows - leftover_rows, rows, leftover_rows))


@kernel
def to_rows(size: int) -> Any:
    """Return a kernel that transposes 16 examples from shape (size, 16) to (16, size)."""
    in_lanes = grid(LANES, LANES)
    in_rows = grid(LANES, size)

    def run(lanes: Annotated[Floats, size * LANES], rows: Annotated[Floats, LANES * size]) -> None:
        """Fill ``rows`` with the transpose of ``lanes``."""
        for i in range(0, size, LANES):
            store_tile(rows + i, in_rows, transposed(load_tile(lanes + i * LANES, in_lanes)))

    return run


@kernel
def to_lanes(size: int, dtype: Any) -> Any:
    """Return a kernel that transposes 16 examples from (16, size) to (size, 16), as floats."""
    in_lanes = grid(LANES, LANES)
    in_rows = grid(LANES, size)

    def run(
        rows: Annotated[Any, dtype, LANES * size], lanes: Annotated[Floats, size * LANES]
    ) -> None:
        """Fill ``lanes`` with the transpose of ``rows``."""
        for i in range(0, size, LANES):
            store_tile(lanes + i * LANES, in_lanes, transposed(load_tile(rows + i, in_rows)))

    return run


@kernel
def scatter(count: int, size: int) -> Any:
    """Return a kernel that scatters ``count`` numbers into an array of ``size`` zeros.

    The kernel takes ``(numbers, offsets, target)``. It clears ``target``, and then sets
    ``target[offsets[i]] = numbers[i]``.
    """

    def run(
        numbers: Annotated[Floats, count],
        offsets: Annotated[Longs, count],
        target: Annotated[Floats, size],
    ) -> None:
        """Clear ``target``, and then write each number at its offset."""
        for i in range(size):
            target[i] = 0
        for i in range(count):
            target[offsets[i]] = numbers[i]

    return run
