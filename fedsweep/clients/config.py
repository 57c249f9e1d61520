"""The settings that say who the clients are, and where their examples come from."""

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
from fedsweep.yamlfile import Name, Section, listed, option

MAX_CLIENTS = 200
ARRAY_KEYS = {"keep_duplicates", "keep_columns"}
"""The keys under ``table`` that also settle doubts about named clients' arrays and images."""


def by_stem(files: Sequence[Any]) -> dict[str, str]:
    """Clients named after their files; or, where those have one name, after their folders."""
    paths = [Path(os.path.abspath(str(file))) for file in files]  # noqa: PTH100
    names = [
        path.stem if path.suffix.lower() in (*SUFFIXES, ".npz") else path.name for path in paths
    ]
    if len(set(names)) == 1:
        names = [path.parent.name for path in paths]
    for name in (name for name in names if names.count(name) > 1):
        both = [str(file) for file, own in zip(files, names, strict=True) if own == name]
        twice = f"{both[0]} is given twice" if both[0] == both[1] else None
        raise InputError(twice or f"{both[0]} and {both[1]} would give two clients one name")
    return {
        unicodedata.normalize("NFC", n): str(file) for n, file in zip(names, files, strict=True)
    }


_FILES = TypeAdapter(dict[Name, Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]])
_BY = {"by", "draw"}
_COUNT = TypeAdapter(Annotated[int, Field(ge=2)])


class TableOptions(TableFormat, TableUse):
    """A dataset's ``table`` key: the file's format, and how its rows are used."""

    test_share: float = option(TEST_SHARE, "F", "The share of rows to test on.", gt=0, lt=1)


class ClientsConfig(Section):
    """Who the clients are, and how their examples are read.

    ``clients`` is a number to partition the examples among, a file for each, or ``{by: COLUMN}``.
    Beside ``by``, ``draw`` is how many of that column's clients each seed takes.
    """

    clients: int | dict[str, str]
    path: str | None = Field(default=None, min_length=1)
    test: str | None = Field(default=None, min_length=1)
    label: Name | None = None
    positive: Classes | None = None
    ignore: Annotated[list[Name], BeforeValidator(listed)] | None = None
    table: TableOptions | None = None
    image_size: int | None = Field(default=None, ge=4, le=1024)
    within: bool | None = None
    random_labels: list[str] | None = None
    """The clients whose labels ``fedsweep value`` found to look random."""

    @field_validator("clients", mode="before")
    @classmethod
    def _count_or_files(cls, given: Any) -> Any:
        """A union's own errors would name both of its sides."""
        if isinstance(given, dict) and given.keys() == {"by", "draw"}:
            _COUNT.validate_python(given["draw"])
        if isinstance(given, dict | list):
            return _FILES.validate_python(by_stem(given) if isinstance(given, list) else given)
        _COUNT.validate_python(given)
        return given

    @property
    def named(self) -> bool:
        return isinstance(self.clients, dict)

    @property
    def by(self) -> str | None:
        given = self.clients
        return given.get("by") if isinstance(given, dict) and given.keys() <= _BY else None

    @property
    def draw(self) -> int | None:
        given = self.clients if isinstance(self.clients, dict) and self.by else {}
        return int(float(given["draw"])) if "draw" in given else None

    @property
    def files(self) -> dict[str, str]:
        return self.clients if isinstance(self.clients, dict) and not self.by else {}

    @property
    def names(self) -> list[str]:
        """The clients', unless a column holds them."""
        return list(map(str, range(self.clients)) if isinstance(self.clients, int) else self.files)

    @property
    def positives(self) -> tuple[str | bool, ...]:
        return self.positive or ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        count = self.clients if isinstance(self.clients, int) else self.draw or len(self.files)
        if count > MAX_CLIENTS:
            raise InputError(f"clients is {count:,}; the limit is {MAX_CLIENTS}")
        self._check_source()
        if self.within and not self.named:
            raise InputError("within is for named clients, whose test rows are their own")
        if self.test and not self.named:
            raise InputError("test is for named clients; a dealt dataset has its own test set")
        read = self.path or self.files
        given = self.table.model_dump(exclude_defaults=True) if self.table else {}
        of_tables = given.keys() - ARRAY_KEYS if self.named else self.table
        if (self.label or self.ignore or of_tables) and not (read and self.label):
            raise InputError("a table needs both its path and its label column")
        if self.image_size and (self.label or not read):
            raise InputError("image_size applies only to a folder of image files")
        return self

    def _has_one_source(self) -> bool:
        """Return whether all clients' examples come from one place."""
        return bool(self.path)

    def _check_source(self) -> None:
        """Check that named clients have either a file each, or one source and a column."""
        if self.named and not self.by and len(self.files) < 2:
            raise InputError("clients needs two or more files, or {by: COLUMN} beside a path")
        if self.named and bool(self.by) != self._has_one_source():
            raise InputError("give a file for each of the clients, or a path with {by: COLUMN}")

    def target(self, regression: bool | None) -> Target:
        """Return what to predict in a table. With ``regression`` None, the labels decide that."""
        return Target(str(self.label), regression, self.positives, self.ignore or ())
