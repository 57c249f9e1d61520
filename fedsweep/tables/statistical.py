"""This module reads the data files of Stata, SPSS and SAS."""

import io

import polars as pl
import pyreadstat

from fedsweep.errors import InputError
from fedsweep.limits import check_expansion, most_expanded
from fedsweep.tables.body import check_size
from fedsweep.tables.cells import UNKNOWN

ValueLabels = dict[str, dict[object, str]]
"""By column, the label of each code."""


def read_statistical(content: bytes, reader: str) -> tuple[pl.DataFrame, ValueLabels]:
    """Return the table in a Stata, SPSS or SAS file's bytes, and the meanings of its codes.

    The second result maps a column's name to the text for each code, as in {"sex": {1: "male"}}.
    ``reader`` names the function of pyreadstat to use, such as "read_dta". What the file declares
    as missing is null.
    """
    read = getattr(pyreadstat, reader)
    try:
        _, metadata = read(io.BytesIO(content), metadataonly=True, output_format="polars")
        check_size(metadata.number_rows or 0, metadata.number_columns)
        row_bytes = sum(max(8, size or 0) for size in metadata.variable_storage_width.values()) or 8
        check_expansion((metadata.number_rows or 0) * row_bytes, len(content))
        # Some files do not say how many rows they have.
        max_rows = most_expanded(len(content)) // row_bytes
        frame, metadata = read(io.BytesIO(content), output_format="polars", row_limit=max_rows + 1)
        check_expansion(len(frame) * row_bytes, len(content))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"not a readable Stata, SPSS or SAS file ({error})") from error
    return frame, metadata.variable_value_labels


def with_labels(frame: pl.DataFrame, value_labels: ValueLabels) -> pl.DataFrame:
    """Return a Stata, SPSS or SAS table with its numeric codes replaced by their meanings.

    ``value_labels`` maps a column's name to the text for each code, as in {"sex": {1: "male"}}. A
    column in which some code has no text keeps its numbers.
    """
    return frame.with_columns(
        _apply_labels(frame[name], labels) for name, labels in value_labels.items()
    )


def _apply_labels(column: pl.Series, labels: dict[object, str]) -> pl.Series:
    """Replace a column's codes by their labels, provided that every code in it has one.

    Otherwise, as in a scale that is labelled only in places, the numbers stay, and those whose
    label means "unknown" become null.
    """
    values = column.drop_nulls().unique().to_list()
    if all(value in labels for value in values):
        return column.replace_strict(values, [labels[v] for v in values], return_dtype=pl.String)
    unknown = [value for value in values if labels.get(value, "?!").strip().lower() in UNKNOWN]
    return column.set(column.is_in(unknown).fill_null(False), None)
