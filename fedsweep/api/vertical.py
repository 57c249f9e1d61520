"""Paying the parties of a vertical federation."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from fedsweep.results.files import writable
from fedsweep.vertical.payouts import Settings, Statement, assess


def vertical_payout(
    file: str | Path,
    *,
    out: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Unpack[Settings],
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
    statement, games = assess(file, dict(settings), progress)
    if parent is None:
        return statement
    from fedsweep.reports.form import save
    from fedsweep.reports.vertical.statement import form

    content = {
        "format": 2,
        "kind": "vertical",
        **statement.as_json(),
        "test_ratio": games.test_ratio,
    }
    del content["statement"]
    return replace(statement, statement=str(save(parent, content, form(content, games))))
