"""Defines the settings that say who the clients are, and where their examples come from."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from fedsweep.data.holdout import TEST_SHARE
from fedsweep.errors import InputError
from fedsweep.tables.loader import Target
from fedsweep.tables.options import TableFormat, TableUse
from fedsweep.tables.reader import SUFFIXES
from fedsweep.tables.selection import Classes
from fedsweep.yamlfile import Name, Section, as_list, option

MAX_CLIENTS = 200
ARRAY_KEYS = {"keep_duplicates", "keep_columns"}
"""The keys under ``table`` that also override failed data checks of clients' arrays and images."""

_FILES = TypeAdapter(dict[Name, Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]])
_COUNT = TypeAdapter(Annotated[int, Field(ge=2)])
_BY_COLUMN_KEYS = {"by", "draw"}


def name_clients_after_files(files: Sequence[Any]) -> dict[str, str]:
    """Map a client's name to each file. The name is the file's own, without its suffix.

    If all the files have the same name, the clients are named after the files' folders instead.
    Two files that would still give the same name are refused.
    """
    paths = [Path(os.path.abspath(str(file))) for file in files]  # noqa: PTH100
    names = [
        path.stem if path.suffix.lower() in (*SUFFIXES, ".npz") else path.name for path in paths
    ]
    if len(set(names)) == 1:
        names = [path.parent.name for path in paths]
    named_files = [(name, str(file)) for name, file in zip(names, files, strict=True)]
    for name in names:
        if names.count(name) > 1:
            first, second, *_ = [file for other, file in named_files if other == name]
            if first == second:
                raise InputError(f"{first} is given twice")
            raise InputError(f"{first} and {second} would give two clients one name")
    return {unicodedata.normalize("NFC", name): file for name, file in named_files}


class TableOptions(TableFormat, TableUse):
    """The settings under a dataset's ``table`` key: the file's format and how its rows are used."""

    test_share: float = option(TEST_SHARE, "F", "The share of rows to test on.", gt=0, lt=1)


class ClientsConfig(Section):
    """The settings that say who a dataset's clients are, and how their examples are read.

    ``clients`` is a number to partition the examples among, a file for each, or ``{by: COLUMN}``.
    Beside ``by``, ``draw`` is how many of that column's clients each seed takes.
    """

    clients: int | dict[str, str]
    """A number of clients, a file for each named client, or {by: COLUMN}."""
    path: str | None = Field(default=None, min_length=1)
    """The data's file or folder. Default: the built-in dataset of this name."""
    test: str | None = Field(default=None, min_length=1)
    """For named clients, a test set of its own."""
    label: Name | None = None
    """In a table, the column to predict."""
    positive: Classes | None = None
    """The positive class, or several to set against the rest."""
    ignore: Annotated[list[Name], BeforeValidator(as_list)] | None = None
    """In a table, the columns not to learn from."""
    table: TableOptions | None = None
    """How a table is read."""
    image_size: int | None = Field(default=None, ge=4, le=1024)
    """For image folders, the side in pixels to scale the images to."""
    within: bool | None = None
    """Whether to score models within each client's test rows, rather than on all rows pooled."""
    random_labels: list[str] | None = None
    """The clients whose labels ``fedsweep value`` found to look random."""

    @field_validator("clients", mode="before")
    @classmethod
    def _validate_count_or_files(cls, given: Any) -> Any:
        """Validate ``clients`` as a count or as a mapping. A list of files becomes a mapping."""
        # Each form is checked by itself, because a union's own errors would name both of its sides.
        if isinstance(given, list):
            return _FILES.validate_python(name_clients_after_files(given))
        if isinstance(given, dict):
            if given.keys() == _BY_COLUMN_KEYS:
                _COUNT.validate_python(given["draw"])
            return _FILES.validate_python(given)
        _COUNT.validate_python(given)
        return given

    @property
    def named(self) -> bool:
        """Whether the clients have names and data of their own, rather than parts of a dataset."""
        return isinstance(self.clients, dict)

    @property
    def by(self) -> str | None:
        """The name of the table's column that says which client each row belongs to.

        This is None if each client has its own file, or if one dataset is partitioned among them.
        """
        if isinstance(self.clients, dict) and self.clients.keys() <= _BY_COLUMN_KEYS:
            return self.clients.get("by")
        return None

    @property
    def draw(self) -> int | None:
        """The number of clients that each seed samples at random, or None to use all of them.

        It comes from a setting such as ``clients: {by: hospital, draw: 10}``, where a column of the
        data names each row's client.
        """
        if isinstance(self.clients, dict) and self.by and "draw" in self.clients:
            return int(float(self.clients["draw"]))
        return None

    @property
    def files(self) -> dict[str, str]:
        """Each client's file by its name. This is empty unless every client has its own file."""
        if isinstance(self.clients, dict) and not self.by:
            return self.clients
        return {}

    @property
    def names(self) -> list[str]:
        """The clients' names: those given to their files, or else "0", "1" and so on.

        This is empty if a column of the data holds the names, which are then not known until it is
        read.
        """
        if isinstance(self.clients, int):
            return [str(number) for number in range(self.clients)]
        return list(self.files)

    @property
    def positives(self) -> tuple[str | bool, ...]:
        """The classes that count as positive, or an empty tuple if none were named."""
        return self.positive or ()

    @model_validator(mode="after")
    def _check_client_settings(self) -> Self:
        """Refuse a config with over 200 clients, or with settings that do not fit together.

        Examples are a test file for clients that are only parts of one dataset, a table without a
        label column, and an image size for a table.
        """
        count = self.clients if isinstance(self.clients, int) else self.draw or len(self.files)
        if count > MAX_CLIENTS:
            raise InputError(f"clients is {count:,}; the limit is {MAX_CLIENTS}")
        self._check_source()
        if self.within and not self.named:
            raise InputError("within is for named clients, whose test rows are their own")
        if self.test and not self.named:
            raise InputError(
                "test is for named clients; a partitioned dataset has its own test set"
            )
        reads_files = self.path or self.files
        if self._has_table_settings() and not (reads_files and self.label):
            raise InputError("a table needs both its path and its label column")
        if self.image_size and (self.label or not reads_files):
            raise InputError("image_size applies only to a folder of image files")
        return self

    def _has_table_settings(self) -> bool:
        """Return whether the config has a setting that suits only tables, not arrays or images.

        Such settings are the ``label`` column, the columns to ``ignore``, and the reading options
        under ``table``. For named clients, ``keep_duplicates`` and ``keep_columns`` do not count.
        """
        if self.label or self.ignore:
            return True
        if not self.table:
            return False
        if not self.named:
            return True
        return bool(self.table.model_dump(exclude_defaults=True).keys() - ARRAY_KEYS)

    def _has_one_source(self) -> bool:
        """Return whether the config gives one ``path`` that holds all the clients' examples."""
        return bool(self.path)

    def _check_source(self) -> None:
        """Check that named clients have either a file each, or one dataset and a client column.

        The column is the one in ``{by: COLUMN}``, which names each row's client.
        """
        if self.named and not self.by and len(self.files) < 2:
            raise InputError("clients needs two or more files, or {by: COLUMN} beside a path")
        if self.named and bool(self.by) != self._has_one_source():
            raise InputError(
                "give either a file for each of the clients and no path, or a path and "
                "clients: {by: COLUMN}"
            )

    def target(self, regression: bool | None) -> Target:
        """Return what to predict in a table: its label, positive classes and ignored columns.

        ``regression`` says whether the label is numeric. With None, the labels decide that.
        """
        return Target(str(self.label), regression, self.positives, self.ignore or ())
