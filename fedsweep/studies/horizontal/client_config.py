"""The parts of a config that say who the clients are: datasets, splits and scenarios."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from fedsweep.data.partition import Scenario, Split
from fedsweep.errors import InputError, unknown
from fedsweep.runner.study import Name
from fedsweep.studies.horizontal.tables import TableOptions
from fedsweep.studies.horizontal.usercode import Call
from fedsweep.tables.loader import Target
from fedsweep.tables.reader import SUFFIXES
from fedsweep.tables.selection import Classes
from fedsweep.yamlfile import Section, listed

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


class DatasetConfig(Section):
    """``clients`` is a number to deal the examples to, a file for each, or ``{by: COLUMN}``.

    Beside ``by``, ``draw`` is how many of that column's clients each seed takes. A number means the
    same where a ``loader`` turns out to name clients.
    """

    clients: int | dict[str, str]
    loader: str | dict[str, Any] | None = None
    standardize: bool | None = None
    rounds: int | None = Field(default=None, ge=1)
    total_epochs: int | None = Field(default=None, ge=1)
    path: str | None = Field(default=None, min_length=1)
    test: str | None = Field(default=None, min_length=1)
    label: Name | None = None
    positive: Classes | None = None
    ignore: Annotated[list[Name], BeforeValidator(listed)] | None = None
    table: TableOptions | None = None
    image_size: int | None = Field(default=None, ge=4, le=1024)
    train_size: int | None = Field(default=None, ge=1)
    test_size: int | None = Field(default=None, ge=1)
    augment: bool | None = None
    within: bool | None = None
    random_labels: list[str] | None = None
    """The clients whose labels ``fedsweep value`` found to look random."""

    @model_validator(mode="before")
    @classmethod
    def _all_of_a_loaders_clients(cls, given: Any) -> Any:
        loads = isinstance(given, dict) and given.get("loader")
        return {"clients": {"by": "client"}, **given} if loads else given

    @field_validator("loader")
    @classmethod
    def _a_call(cls, given: Any) -> Any:
        if given is not None:
            Call.of(given)
        return given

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
        if self.loader:
            for key in ("path", "test", "label", "ignore", "table", "image_size", "within"):
                if getattr(self, key):
                    raise InputError(f"{key} is for files, and this dataset has a loader")
            if self.named and self.by != "client":
                raise InputError("with a loader, clients is a number, or is left out to take all")
        if self.standardize is False and self.label:
            raise InputError("a table's columns are always standardised as they are encoded")
        if self.named and not self.by and count < 2:
            raise InputError("clients needs two or more files, or {by: COLUMN} beside a path")
        if self.named and bool(self.by) != bool(self.path or self.loader):
            raise InputError("give a file for each of the clients, or a path with {by: COLUMN}")
        if self.within and not self.named:
            raise InputError("within is for named clients, whose test rows are their own")
        if self.test and not self.named:
            raise InputError("test is for named clients; a dealt dataset has its own test set")
        if (self.rounds is None) == (self.total_epochs is None):
            raise InputError("give either rounds or total_epochs, and not both")
        read = self.path or self.files
        given = self.table.model_dump(exclude_defaults=True) if self.table else {}
        of_tables = given.keys() - ARRAY_KEYS if self.named else self.table
        if (self.label or self.ignore or of_tables) and not (read and self.label):
            raise InputError("a table needs both its path and its label column")
        if self.image_size and (self.label or not read):
            raise InputError("image_size applies only to a folder of image files")
        return self

    def target(self, regression: bool | None) -> Target:
        return Target(str(self.label), regression, self.positives, self.ignore or ())

    def rounds_at(self, local_epochs: int) -> int:
        return self.rounds or (self.total_epochs or 0) // local_epochs


class SplitConfig(Section):
    kind: Literal["size", "label", "classes", "explicit"] = "explicit"
    per_client: int | None = Field(default=None, ge=1)
    sizes: list[Annotated[float, Field(gt=0)]] | None = None

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        given = bool(self.sizes), bool(self.per_client)
        if given != (self.kind == "explicit", self.kind == "classes"):
            raise InputError(
                "a split is `size`, `label`, {kind: classes, per_client: N} or "
                "{sizes: [one number per client]}"
            )
        return self

    def split(self) -> Split:
        return Split(self.kind, tuple(self.sizes or ()), self.per_client)

    @property
    def title(self) -> str:
        if self.per_client:
            return f"classes per_client={self.per_client}"
        return f"sizes {':'.join(f'{size:g}' for size in self.sizes)}" if self.sizes else self.kind


_Client = Annotated[Annotated[int, Field(ge=0)] | str, Field(union_mode="left_to_right")]
"""By number from 0, or by name."""


class ScenarioConfig(Section):
    kind: Literal["clean", "label_noise", "free_rider", "duplicate"]
    client: _Client | None = None
    rate: float | None = Field(default=None, gt=0, le=1)
    of: _Client | None = None

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for key, kinds in (
            ("client", ("label_noise", "free_rider", "duplicate")),
            ("rate", ("label_noise",)),
            ("of", ("duplicate",)),
        ):
            if getattr(self, key) is not None and self.kind not in kinds:
                raise InputError(f"{key} does not apply to {self.kind}")
        return self

    def scenario(self, names: Sequence[str]) -> Scenario:
        """Among clients of these names."""
        if self.kind == "clean":
            return Scenario()
        client = self._number(self.client or 0, names)
        rate = (self.rate or 0.5) if self.kind == "label_noise" else None
        of = self._number(int(client == 0) if self.of is None else self.of, names)
        if self.kind == "duplicate" and of == client:
            raise InputError("a client cannot be a duplicate of itself")
        return Scenario(self.kind, client, rate, of if self.kind == "duplicate" else None)

    def _number(self, client: int | str, names: Sequence[str]) -> int:
        if isinstance(client, str):
            if client not in names:
                raise unknown("client", client, names)
            return names.index(client)
        if client >= len(names):
            raise InputError(f"its clients are 0 to {len(names) - 1}, but not so in {self.title!r}")
        return client

    @property
    def title(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"kind"})
        shown = (f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in given.items())
        return " ".join([self.kind, *shown])
