"""This module compares named clients' rows with each other's and with the test table's."""

from collections.abc import Sequence

import numpy as np

from fedsweep.tables.copies import is_shared_design, rows_in_common
from fedsweep.tables.options import Option
from fedsweep.tables.stacking import TEST
from fedsweep.tables.table import Table


def refuse_shared_rows(
    table: Table,
    clients: Sequence[str],
    columns: Sequence[str],
    labels: np.ndarray,
    groups: np.ndarray | None,
) -> None:
    """Refuse a table in which two clients, or a client and the test set, share many equal rows.

    Rows are compared in the named ``columns``, and only those beyond chance count. If they are few,
    a note is logged instead. ``groups`` gives each row's person or group, if that is known. Equal
    rows of a design, such as the same plots and doses with other ``labels``, are no copies.
    """
    names = _display_names(clients)
    features = [table.raw[name] for name in columns]
    for client, other, rows, many in rows_in_common(features, table.owners, groups):
        if is_shared_design(features, labels, table.owners, (client, other)):
            continue
        what = "rows in common" if many else "few rows in common"
        remedy = Option("keep_duplicates")
        table.note(what, remedy, rows=rows, client=names[client], other=names[other])
        if many:
            # Stop at once, since the shared rows would make later checks fail for no real reason.
            table.log.stop_if_in_doubt()


def _display_names(clients: Sequence[str]) -> dict[int, str]:
    """Return each client's quoted name by its position in ``clients``, for use in messages.

    The dict also maps ``TEST``, the number that marks a test row, to "the test set".
    """
    return dict(enumerate(map(repr, clients))) | {TEST: "the test set"}
