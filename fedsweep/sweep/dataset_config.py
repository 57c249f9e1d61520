"""Parses the parts of a config that say who the clients are: datasets, splits and scenarios."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsweep.clients.config import ClientsConfig
from fedsweep.data.partition import SCENARIOS, Scenario, Split
from fedsweep.errors import InputError, unknown_name_error
from fedsweep.sweep.usercode import UserFunction
from fedsweep.yamlfile import Section


class DatasetConfig(ClientsConfig):
    """A dataset of a sweep: its clients, how much of it is used, and how long they train on it.

    Where a ``loader`` turns out to name clients, a number of ``clients`` is how many to draw.
    """

    loader: str | dict[str, Any] | None = None
    standardize: bool | None = None
    rounds: int | None = Field(default=None, ge=1)
    total_epochs: int | None = Field(default=None, ge=1)
    train_size: int | None = Field(default=None, ge=1)
    test_size: int | None = Field(default=None, ge=1)
    augment: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_loaders_clients(cls, given: Any) -> Any:
        """Take all of the clients that a loader names, if the entry has no ``clients`` key.

        ``given`` is a dataset's raw entry in the config, which is returned with that default added.
        A loader is a user's function that returns the data, and may name each example's client.
        """
        if isinstance(given, dict) and given.get("loader"):
            return {"clients": {"by": "client"}, **given}
        return given

    @field_validator("loader")
    @classmethod
    def _check_loader(cls, given: Any) -> Any:
        """Refuse a loader that is not a function's name with plain arguments."""
        if given is not None:
            UserFunction.of(given)
        return given

    def _has_one_source(self) -> bool:
        """Return whether all clients' examples come from one file or one loader."""
        return bool(self.path or self.loader)

    def _check_source(self) -> None:
        """Raise an error for a dataset's config keys that do not suit the source of its examples.

        For example, ``path`` and ``label`` describe files, so they are refused if a user's
        ``loader`` function supplies the data.
        """
        if self.loader:
            for key in ("path", "test", "label", "ignore", "table", "image_size", "within"):
                if getattr(self, key):
                    raise InputError(f"{key} is for files, and this dataset has a loader")
            if self.named and self.by != "client":
                raise InputError("with a loader, clients is a number, or is left out to take all")
        super()._check_source()

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        """Refuse ``standardize: false`` for a table, and require ``rounds`` or ``total_epochs``.

        Exactly one of those two must be given.
        """
        if self.standardize is False and self.label:
            raise InputError("a table's columns are always standardised as they are encoded")
        if (self.rounds is None) == (self.total_epochs is None):
            raise InputError("give either rounds or total_epochs, and not both")
        return self

    def rounds_at(self, local_epochs: int) -> int:
        """Return how many rounds to train, if clients train ``local_epochs`` in each.

        That is the config's ``rounds`` if set, and otherwise ``total_epochs // local_epochs``.
        """
        return self.rounds or (self.total_epochs or 0) // local_epochs


class SplitConfig(Section):
    """One entry of ``splits``, which says how a training set is partitioned among clients."""

    kind: Literal["size", "label", "classes", "explicit"] = "explicit"
    per_client: int | None = Field(default=None, ge=1)
    sizes: list[Annotated[float, Field(gt=0)]] | None = None

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        """Refuse a split that lacks the key that its kind needs, or has one too many."""
        needs_sizes = self.kind == "explicit"
        needs_per_client = self.kind == "classes"
        if bool(self.sizes) != needs_sizes or bool(self.per_client) != needs_per_client:
            raise InputError(
                "a split is `size`, `label`, {kind: classes, per_client: N} or "
                "{sizes: [one number per client]}"
            )
        return self

    def split(self) -> Split:
        """Return this entry as the ``Split`` that a run's settings hold."""
        return Split(self.kind, tuple(self.sizes or ()), self.per_client)

    @property
    def title(self) -> str:
        """The split's label in plans and reports, such as ``label`` or ``sizes 1:2:3``."""
        if self.per_client:
            return f"classes per_client={self.per_client}"
        if self.sizes:
            return "sizes " + ":".join(f"{size:g}" for size in self.sizes)
        return self.kind


_Client = Annotated[Annotated[int, Field(ge=0)] | str, Field(union_mode="left_to_right")]
"""A client, given by its number from 0 or by its name."""

# A type checker cannot read a Literal that is built from a table.
if TYPE_CHECKING:
    _ScenarioName = str
else:
    _ScenarioName = Literal[*SCENARIOS]


class ScenarioConfig(Section):
    """One entry of ``scenarios``, which says which client is corrupted, and how."""

    kind: _ScenarioName
    client: _Client | None = None
    rate: float | None = Field(default=None, gt=0, le=1)
    of: _Client | None = None

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        """Refuse a key that this kind of scenario does not take.

        A scenario corrupts one client on purpose, as by adding label noise or making it a copy of
        another.
        """
        for key in self.model_dump(exclude_none=True, exclude={"kind"}):
            if key not in SCENARIOS[self.kind].keys:
                raise InputError(f"{key} does not apply to {self.kind}")
        return self

    def scenario(self, names: Sequence[str]) -> Scenario:
        """Return the scenario for clients of these names, with numbers and defaults filled in.

        A scenario corrupts one client on purpose, as by adding label noise or making it a copy of
        another. In the result, clients are given by their positions in ``names``.
        """
        kind = SCENARIOS[self.kind]
        if kind.corrupt is None:
            return Scenario(self.kind)
        client = self._client_number(self.client or 0, names)
        original = None
        if kind.copies_client:
            first_other = 1 if client == 0 else 0
            original = self._client_number(first_other if self.of is None else self.of, names)
            if original == client:
                raise InputError(f"a client cannot be a {self.kind} of itself")
        return Scenario(self.kind, client, rate=self.rate or kind.default_rate, of=original)

    def _client_number(self, client: int | str, names: Sequence[str]) -> int:
        """Return the number of a client given by number or by name, or refuse an unknown client."""
        if isinstance(client, str):
            if client not in names:
                raise unknown_name_error("client", client, names)
            return names.index(client)
        if client >= len(names):
            raise InputError(f"its clients are 0 to {len(names) - 1}, but not so in {self.title!r}")
        return client

    @property
    def title(self) -> str:
        """The scenario's label in plans and reports, such as ``label_noise client=1 rate=0.3``."""
        given = self.model_dump(exclude_none=True, exclude={"kind"})
        shown = (f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in given.items())
        return " ".join([self.kind, *shown])
