"""This module reads Parquet files, and refuses those that would expand beyond the size limits."""

import io

import polars as pl
import pyarrow
import pyarrow.parquet

from fedsweep.errors import InputError
from fedsweep.limits import check_expansion
from fedsweep.overrides import environment
from fedsweep.tables.body import check_size


def read_parquet(content: bytes) -> pl.DataFrame:
    """Return the table in a Parquet file's bytes, or refuse one that is unreadable or too big.

    Its size is checked before it is read, and again before any text is copied out of it.
    """
    try:
        metadata = pyarrow.parquet.read_metadata(io.BytesIO(content))
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        check_size(metadata.num_rows, metadata.num_columns)
        check_size(sum(chunk.num_values for chunk in chunks), 1)
        check_expansion(
            sum(column_chunk.total_uncompressed_size for column_chunk in chunks), len(content)
        )
        # polars knows zones by name, and would panic at an offset such as +05:30.
        with environment({"POLARS_IGNORE_TIMEZONE_PARSE_ERROR": "1"}):
            frame = pl.read_parquet(content)
            frame = frame.with_columns(_in_a_known_zone(column) for column in frame)
    except (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        pyarrow.ArrowException,
        OSError,
    ) as error:
        raise InputError(f"not a readable Parquet file ({error})") from error
    check_expansion(sum(map(_text_bytes, frame)), len(content))
    return frame


def _in_a_known_zone(column: pl.Series) -> pl.Series:
    """Convert a column to UTC if it holds timestamps whose time zone is a bare offset."""
    zone = getattr(column.dtype, "time_zone", None) or ""
    return column.dt.convert_time_zone("UTC") if zone.startswith(("+", "-")) else column


def _text_bytes(column: pl.Series) -> int:
    """Return the number of bytes that a column's text takes once every cell has its own copy.

    Parquet's dictionary encoding stores a repeated text once, and cells share it until they are
    worked on. A column that holds neither text nor bytes gives 0.
    """
    if column.dtype == pl.Binary:
        return int(column.bin.size().cast(pl.Int64).sum())
    if column.dtype in (pl.Categorical, pl.Enum):
        texts, counts = column.rename("").value_counts()
        return int((texts.cast(pl.String).str.len_bytes().cast(pl.Int64) * counts).sum())
    return int(column.str.len_bytes().cast(pl.Int64).sum()) if column.dtype == pl.String else 0
