"""This module defines the options for reading a table, and how a message names one of them."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from pydantic import ConfigDict, field_validator

from fedsweep.errors import InputError
from fedsweep.yamlfile import Names, Section, option


class TableFormat(Section):
    """How a file is written. What is left unset is worked out from the file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    delimiter: str | None = option(None, "CHAR", "One character, tab or space.")
    decimal: Literal[".", ","] | None = option(None, "CHAR", "The decimal mark: . or ,")
    header: bool | None = option(None, None, "Whether the first row has the columns' names.")
    skip_rows: int | None = option(None, "N", "Lines above the table.", ge=0)
    encoding: str = option("utf-8-sig", "NAME", "Such as cp1252.")
    missing: Names = option(
        (), "[COL=]VALUE", "Another marker for a missing value, in any column or one.", True
    )
    detection_limits: bool = option(False, None, "Read <2.0 as half its limit, and >90 as 90.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = option(
        None, "ORDER", "dmy, mdy or ymd, for dates that do not show it."
    )
    keep_spelling: bool = option(False, None, "Keep apart values such as Aa and AA.")
    sheet: str | None = option(None, "NAME", "A workbook's sheet, by name or position from 1.")

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        """Return the delimiter as one character, accepting the words "tab" and "space"."""
        given = {"tab": "\t", "\\t": "\t", "space": " "}.get(given or "", given)
        if given is not None and (len(given) != 1 or given in '"\r\n'):
            raise InputError(f"must be one character, 'tab' or 'space', not {given!r}")
        return given


class TableUse(Section):
    """The user's options for categorical columns, columns to trust, duplicate rows and groups."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    categorical: Names = option((), "COLS", "Columns whose numbers are codes for categories.", True)
    keep_columns: Names = option(
        (), "COLS", "Columns to use as they are, even if a data check fails.", True
    )
    keep_duplicates: bool = option(False, None, "Keep equal rows that chance does not explain.")
    group: Names | None = option(
        None, "COLS", "Keep rows that share these on one side of each split.", True
    )


class Option(NamedTuple):
    """An option that a message advises. A switch has the value True or False."""

    key: str
    value: object = True


Spelling = Callable[[Option], str]
"""Writes an option as the user would give it: on the command line, or in a config."""


def as_flag(advised: Option) -> str:
    """Write an option as it is given on the command line, such as ``--skip-rows 2``."""
    flag = advised.key.replace("_", "-")
    if isinstance(advised.value, bool):
        return f"--{flag}" if advised.value else f"--no-{flag}"
    return f"--{flag} {advised.value}"


def as_config_key(format_prefix: str, other_prefix: str, **special: str) -> Spelling:
    """Return a function that writes an option as a config's key, such as ``table.skip_rows: 2``.

    Args:
        format_prefix: The text before a key that says how a file is written, such as "table."
            before ``skip_rows``. These keys are the fields of ``TableFormat``.
        other_prefix: The text before any other key.
        special: By key, a template to use in place of "prefix + key: value", with {} for the value.
    """

    def spell(advised: Option) -> str:
        """Write one option as a key and value in a config."""
        key, value = advised
        value = str(value).lower() if isinstance(value, bool) else value
        prefix = format_prefix if key in TableFormat.model_fields else other_prefix
        return special[key].format(value) if key in special else f"{prefix}{key}: {value}"

    return spell


def either(options: Iterable[Option]) -> list[str | Option]:
    """Return a list of the options with the text " or " between each two, for an error message.

    An option is a setting's name and value to suggest to the user. Joined up, the list reads like
    "--header or --no-header".
    """
    parts: list[str | Option] = []
    for choice in options:
        if parts:
            parts.append(" or ")
        parts.append(choice)
    return parts


def join_message(parts: tuple[str | Option, ...], spell: Spelling = as_flag) -> str:
    """Concatenate texts and suggested options into one message for the user.

    An option is a setting's name and value. ``spell`` turns it into text, by default as a
    command-line flag such as ``--skip-rows 2``.
    """
    return "".join(part if isinstance(part, str) else spell(part) for part in parts)


class TableError(InputError):
    """A problem with a table. Its message is in parts, so that its options can be spelt later."""

    def __init__(self, *parts: str | Option) -> None:
        """Create an error about a table, whose message joins texts and suggested options.

        Options are written as command-line flags, such as ``--skip-rows 2``. The ``parts`` are
        kept, so that a caller can reword the message with a config file's keys instead.
        """
        super().__init__(join_message(parts))
        self.parts = parts
