"""The data files of Stata, SPSS and SAS."""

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
    """Read a file's codes and their labels with this ``reader`` of pyreadstat's.

    What the file declares as missing is null.
    """
    read = getattr(pyreadstat, reader)
    try:
        _, about = read(io.BytesIO(content), metadataonly=True, output_format="polars")
        check_size(about.number_rows or 0, about.number_columns)
        width = sum(max(8, each or 0) for each in about.variable_storage_width.values()) or 8
        check_expansion((about.number_rows or 0) * width, len(content))
        most = (
            most_expanded(len(content)) // width
        )  # Some files do not say how many rows they have.
        frame, about = read(io.BytesIO(content), output_format="polars", row_limit=most + 1)
        check_expansion(len(frame) * width, len(content))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"not a readable Stata, SPSS or SAS file ({error})") from error
    return frame, about.variable_value_labels


def with_labels(frame: pl.DataFrame, value_labels: ValueLabels) -> pl.DataFrame:
    """Return the table with labels in place of the codes that they stand for."""
    return frame.with_columns(_labelled(frame[name], own) for name, own in value_labels.items())


def _labelled(column: pl.Series, labels: dict[object, str]) -> pl.Series:
    """Its labels, if every value has one. A scale that is labelled only in places stays numbers."""
    values = column.drop_nulls().unique().to_list()
    if all(value in labels for value in values):
        return column.replace_strict(values, [labels[v] for v in values], return_dtype=pl.String)
    unknown = [value for value in values if labels.get(value, "?!").strip().lower() in UNKNOWN]
    return column.set(column.is_in(unknown).fill_null(False), None)
