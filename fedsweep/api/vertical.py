"""Pays the parties of a vertical federation, who hold different columns of the same rows."""

from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from fedsweep.api.types import VerticalSettings
from fedsweep.results.files import check_writable
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.vertical.config import payout_config
from fedsweep.vertical.parties import VerticalData, load_data
from fedsweep.vertical.valuation import measure


def vertical_payout(
    file: str | Path,
    *,
    out: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Unpack[VerticalSettings],
) -> Statement:
    """Pay the passive parties of a vertical federation for what their columns add.

    ``file`` is a table, or a YAML config. ``settings`` are the config's keys, and override it. With
    ``out``, the statement is saved in a folder of its own there. ``progress`` is called with the
    trainings done and their total::

        vertical_payout(
            "customers.csv",
            label="churn",
            active=["age", "plan"],
            parties={"bank": ["balance", "loans"], "telco": ["calls_*"]},
            budget=10_000,
        )
    """
    parent = None if out is None else check_writable(Path(out).expanduser().absolute())
    config = payout_config(file, dict(settings))
    config.left_to_divide(len(config.parties))  # This refuses base fees that exceed the budget.
    data = load_data(config)
    statement = Statement(measure(config, data, progress), config)
    statement["statement"] = None if parent is None else str(save(statement, parent))
    # Cells and line numbers are for the caller alone, so they are added after saving.
    _add_private_details(statement, data)
    return statement


def _add_private_details(statement: Statement, data: VerticalData) -> None:
    """Add details of the raw ``data`` to a payout statement in place, for the caller's eyes only.

    They are a numeric label's range, the line numbers of dropped rows, and example values for the
    notes about the table. They could reveal data, so this is called after the statement has been
    saved.
    """
    labels = data.labels
    label_range = (float(labels.values.min()), float(labels.values.max()))
    statement["label_range"] = label_range if labels.regression else None
    for entry, dropped in zip(statement["dropped"], data.log.dropped, strict=True):
        entry["lines"] = dropped.lines
    statement.examples = {notice.text: notice.with_example for notice in data.log.notices}
