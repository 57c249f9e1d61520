"""The options that say how a table is read, for every command that reads one."""

from typing import Annotated, Any

import typer

_PANEL = "Reading tables"


def option(metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, rich_help_panel=panel)


def _switch(flags: str, help: str) -> Any:
    return typer.Option(flags, help=help, rich_help_panel=_PANEL)


Categorical = Annotated[
    list[str] | None, option("COLS", "Columns whose numbers are codes for categories.", _PANEL)
]
Group = Annotated[
    str | None, option("COL", "Keep rows with one value of it on one side of each split.", _PANEL)
]
KeepColumns = Annotated[
    list[str] | None, option("COLS", "Columns to use although they look like ids.", _PANEL)
]
KeepSpelling = Annotated[bool, _switch("--keep-spelling", "Keep apart values such as Aa and AA.")]
KeepDuplicates = Annotated[
    bool, _switch("--keep-duplicates", "Keep rows that repeat an earlier row.")
]
Delimiter = Annotated[str | None, option("CHAR", "One character, tab or space.", _PANEL)]
Decimal = Annotated[str | None, option("CHAR", "The decimal mark: . or ,", _PANEL)]
DateOrder = Annotated[
    str | None, option("ORDER", "dmy, mdy or ymd, for dates that do not show it.", _PANEL)
]
Sheet = Annotated[str | None, option("NAME", "A workbook's sheet.", _PANEL)]
Header = Annotated[bool | None, _switch("--header/--no-header", "Whether the first row has names.")]
SkipRows = Annotated[int | None, option("N", "Lines above the table.", _PANEL)]
Encoding = Annotated[str | None, option("NAME", "Such as cp1252. Default: UTF-8.", _PANEL)]
Missing = Annotated[
    list[str] | None, option("VALUE", "Another marker for a missing value. Repeatable.", _PANEL)
]
