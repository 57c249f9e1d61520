"""This module finds columns that leak the label.

When the rows are sorted by such a column, neighbouring rows nearly always agree on the label.
"""

from collections.abc import Iterable

import numpy as np

from fedsweep.tables.agreement import Agreement, neighbours, one_row_per_unit
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels
from fedsweep.tables.table import Table

_FEWEST_ROWS = 30
_MOST_ROWS = 50_000
_LEAK_AGREEMENT = {1: 0.97, 2: 0.85}
"""The agreement that marks a leak, for regression (one output) and for two classes.

With two equally common classes, an agreement of 0.85 means predicting about 96% correctly.
"""
_MULTICLASS_LEAK_AGREEMENT = 0.93
"""The agreement that marks a leak where there are more than two classes."""


def check_leaks(held: Iterable[tuple[Table, Column]], labels: Labels, units: np.ndarray) -> None:
    """Log a failed data check for each column that predicts the label almost perfectly by itself.

    ``held`` pairs each column with its table. ``units`` has a number for each row. Rows with the
    same number, such as one person's, agree whatever the columns are, so only one of them is used.
    """
    agreement = Agreement(labels)
    rows = one_row_per_unit(units)[:_MOST_ROWS]
    if len(rows) < _FEWEST_ROWS or agreement.standard_error(len(rows)) > 0.4:
        return
    threshold = _LEAK_AGREEMENT.get(labels.outputs, _MULTICLASS_LEAK_AGREEMENT)
    for table, column in held:
        # A column that only tells the clients apart is no leak, however much their labels differ.
        baseline = _agreement_within_clients(agreement, table.owners, rows)
        if agreement(*neighbours(column, rows)) >= baseline + threshold * (1 - baseline):
            table.doubt("leak", column.name, label=labels.name)


def _agreement_within_clients(
    agreement: Agreement, owners: np.ndarray | None, rows: np.ndarray
) -> float:
    """Return the agreement of random pairs of one client's ``rows``, or 0 without clients."""
    if owners is None:
        return 0.0
    order = rows[np.argsort(owners[rows], kind="stable")]
    same_client = owners[order[:-1]] == owners[order[1:]]
    return max(0.0, agreement(order[:-1][same_client], order[1:][same_client]))
