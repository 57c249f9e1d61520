"""Solving evidence gives each party's value, how certain it is, and words that explain it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl


class StatementColumn(NamedTuple):
    """A column of a statement's table, which shows the figure that each party has under ``key``.

    The column is left out if that figure is null for every party. ``format`` is a format string, or
    "score" for a score in the statement's metric. ``meaning`` explains the column below the table.
    """

    key: str
    heading: str
    format: str
    meaning: str = ""


SHARE = StatementColumn("share", "Share", "{:.2%}")
AMOUNT = StatementColumn("amount", "Amount", "{:,.2f}")
CONFIDENCE_INTERVAL = StatementColumn(
    "share_interval",
    "95% interval",
    "{:.1%}",
    "where the share would lie, with 95% confidence, on other rows like these. Only more data "
    "narrows it",
)
"""The column of each share's 95% confidence interval."""


@dataclass(frozen=True)
class Explanation:
    """The text and the table's columns with which a method explains its statement."""

    subject: str
    """What the statement's title names."""
    summary: Sequence[str]
    """A few lines on what was measured, which the terminal shows above the table."""
    why: Sequence[str]
    """The paragraphs that follow who gets what, on the page."""
    columns: Sequence[StatementColumn]
    conventions: Sequence[str]
    """A line for each choice that was made in turning scores into shares."""
    steps: Sequence[str]
    """How to get from tables/utilities.csv to the shares by hand."""
    csv_keys: Sequence[str] = ("name", "share")
    """The columns of tables/amounts.csv that come before the amount."""
    party: str = "Party"
    """What the method calls a party, which heads the table's first column."""
    retained: str = "Retained"
    """The label of the table's row for money that no party gets."""


@dataclass(frozen=True)
class Valuation:
    """Each party's value by one payout method, with its uncertainty and its explanation.

    A budget is divided in proportion to the parties' ``values`` and the ``unclaimed`` rest.
    Together those sum to ``total``, so a party's share is its value over the total.
    """

    values: np.ndarray
    explanation: Explanation
    total: float = 1.0
    unclaimed: float = 0.0
    intervals: np.ndarray | None = None
    """Parties × (low, high): each share's 95% interval on other rows of data."""
    stderr: np.ndarray | None = None
    """Each share's standard error from sampling coalitions."""
    alternatives: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    """The shares that each single ``run``, ``replicate`` and ``strategy`` would give."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """The method's own keys of statement.json."""
    party_figures: Mapping[str, Any] = field(default_factory=dict)
    """The method's own keys of each party, as arrays with a row for each. NaN is saved as null."""
    headline: Sequence[str] = ()
    """Warnings that come before all else."""
    withheld_because: str | None = None
    """The reason why nobody is paid, or None if the budget is paid out."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """Tables of intermediate results, each of which is saved as tables/NAME.csv."""

    def withheld(self, reason: str) -> "Valuation":
        """Return a copy of the parties' values in which all are zero, so that nobody is paid.

        The whole budget is left unclaimed, and the shares' intervals and errors are dropped.
        ``reason`` is the text that tells the reader why, such as that the gain cannot be told from
        noise.
        """
        return replace(
            self,
            values=np.zeros(len(self.values)),
            total=1.0,
            unclaimed=1.0,
            intervals=None,
            stderr=None,
            alternatives={},
            headline=(),
            withheld_because=reason,
        )
