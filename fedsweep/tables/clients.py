"""This module compares named clients' rows with each other's and with the test table's."""

from collections.abc import Sequence

import numpy as np

from fedsweep.tables.agreement import one_row_per_unit
from fedsweep.tables.copies import rows_in_common
from fedsweep.tables.differences import check_contrary_labels, check_units_and_codes
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels
from fedsweep.tables.options import Option
from fedsweep.tables.stacking import TEST
from fedsweep.tables.table import Table


def refuse_shared_rows(
    table: Table, clients: Sequence[str], columns: Sequence[str], groups: np.ndarray | None
) -> None:
    """Refuse a table in which two clients, or a client and the test set, share many equal rows.

    Rows are compared in the named ``columns``, and only those beyond chance count. If they are few,
    a note is logged instead. ``groups`` gives each row's person or group, if that is known.
    """
    names = _display_names(clients)
    features = [table.raw[name] for name in columns]
    for client, other, rows, many in rows_in_common(features, table.owners, groups):
        what = "rows in common" if many else "few rows in common"
        remedy = Option("keep_duplicates")
        table.note(what, remedy, rows=rows, client=names[client], other=names[other])
        if many:
            # Stop at once, since the shared rows would make later checks fail for no real reason.
            table.log.stop_if_in_doubt()


def compare_clients(
    table: Table,
    clients: Sequence[str],
    columns: Sequence[Column],
    labels: Labels,
    units: np.ndarray,
) -> None:
    """Log a failed data check where a client's units, codes or labels differ from the others'.

    ``units`` has a number for each row. Rows with the same number, such as one person's, are not
    independent, so only one of them counts when labels are compared.
    """
    check_units_and_codes(table, columns, labels, _display_names(clients))
    check_contrary_labels(table, columns, labels, _display_names(clients), one_row_per_unit(units))


def _display_names(clients: Sequence[str]) -> dict[int, str]:
    """Return each client's quoted name by its position in ``clients``, for use in messages.

    The dict also maps ``TEST``, the number that marks a test row, to "the test set".
    """
    return dict(enumerate(map(repr, clients))) | {TEST: "the test set"}
