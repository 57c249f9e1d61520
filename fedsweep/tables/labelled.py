"""One file with a label, as a sweep reads it: every other column is a feature unless ignored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import ConfigDict

from fedsweep.tables.columns import Features, check_width
from fedsweep.tables.encoding import Column
from fedsweep.tables.groups import group_numbers, label_and_group
from fedsweep.tables.ids import id_kind
from fedsweep.tables.labels import Labels, read_amounts, read_classes
from fedsweep.tables.leaks import warn_of_leaks
from fedsweep.tables.rows import without_duplicates
from fedsweep.tables.table import Table
from fedsweep.yamlfile import Names, Section


class Use(Section):
    """How a table's rows and columns are used."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    categorical: Names = ()
    keep_columns: Names = ()
    """Those to use although they look like ids."""
    keep_duplicates: bool = False
    group: str | None = None
    """The column whose equal values stay on one side of a split."""


@dataclass(frozen=True)
class Labelled:
    labels: Labels
    columns: list[Column]
    groups: np.ndarray | None


def read_labelled(
    table: Table,
    label: str,
    ignore: Sequence[str],
    use: Use,
    amounts: bool = False,
    positive: Sequence[str | bool] = (),
) -> Labelled:
    label, group = label_and_group(table, label, use.group)
    unused = {label, group, *table.select(ignore, label)}
    names = [name for name in table.raw.columns if name not in unused]
    if not names:
        raise table.error("no column is left to learn from, besides the label and those ignored")
    keep: Sequence[str] = use.keep_columns
    if all(id_kind(table, name) for name in names):
        table.note("every column looks like an id, and is used for want of another.", warn=True)
        keep = names
    features = Features.of(table, names, use.categorical, keep)
    if not use.keep_duplicates:
        (table,) = without_duplicates([table])
    rows, labels = read_amounts(table, label) if amounts else read_classes(table, label, positive)
    table = table.keep(rows)
    columns = features.read(table)
    check_width(columns)
    groups = group_numbers(table, group) if group else None
    warn_of_leaks([table], [(table, columns)], labels, groups)
    return Labelled(labels, columns, groups)
