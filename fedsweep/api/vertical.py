"""Paying the parties of a vertical federation."""

from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from fedsweep.api.types import VerticalSettings
from fedsweep.results.files import writable
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.vertical.config import payout_config
from fedsweep.vertical.parties import load_data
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
    parent = None if out is None else writable(Path(out).expanduser().absolute())
    config = payout_config(file, dict(settings))
    config.left_to_divide(len(config.parties))
    data = load_data(config)
    statement = Statement(measure(config, data, progress), config)
    statement["statement"] = parent and str(save(statement, parent))
    # Cells and line numbers are for the caller alone, so they are added after saving.
    labels = data.labels
    ends = (float(labels.values.min()), float(labels.values.max()))
    statement["label_range"] = ends if labels.regression else None
    for entry, dropped in zip(statement["dropped"], data.log.dropped, strict=True):
        entry["lines"] = dropped.lines
    statement.examples = {notice.text: notice.with_example for notice in data.log.notices}
    return statement
