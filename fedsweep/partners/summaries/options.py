"""The options of ``fedsweep dictionary`` and ``fedsweep summary``."""

from typing import Annotated

from pydantic import BeforeValidator

from fedsweep.metrics import implies_regression, metric_name
from fedsweep.tables.options import TableFormat, TableUse
from fedsweep.tables.selection import Classes
from fedsweep.yamlfile import Names, Section, option


class SummaryReading(TableFormat, TableUse):
    """How a table is written, and how its rows are used."""


class Predicting(Section):
    """What to predict, and from what."""

    label: str = option(..., "COL", "The column to predict.")
    time: str | None = option(None, "COL", "The time to the event that the label marks.")
    positive: Classes = option((), "VALUES", "Classes to set against the rest.")
    person: Names = option(
        (), "COL|row", "The column that identifies people. Default: one named like that.", True
    )
    ignore: Names = option((), "COLS", "Columns to leave out.", True)
    metric: Annotated[str, BeforeValidator(metric_name)] | None = option(
        None, "M", "r2 for a numeric label, or auc for classes. Default: as it looks."
    )

    @property
    def regression(self) -> bool | None:
        """Whether the metric says that the label is numeric. It is None if the labels decide."""
        return implies_regression(self.metric)


class DraftOptions(Predicting, SummaryReading):
    """All the options of ``fedsweep dictionary``."""
