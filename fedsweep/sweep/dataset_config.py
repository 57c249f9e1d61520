"""Parses the parts of a config that say who the clients are: datasets, splits and scenarios."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsweep.clients.config import ClientsConfig
from fedsweep.data.partition import Split
from fedsweep.data.scenarios import SCENARIOS, Scenario, scenario_kind
from fedsweep.errors import InputError, unknown_name_error
from fedsweep.sweep.usercode import UserFunction
from fedsweep.yamlfile import Section


class DatasetConfig(ClientsConfig):
    """A dataset of a sweep: its clients, how much of it is used, and how long they train on it.

    Where a ``loader`` turns out to name clients, a number of ``clients`` is how many to draw.
    """

    loader: str | dict[str, Any] | None = None
    """Your own function that returns the data, as MODULE:FUNCTION, in place of a path."""
    standardize: bool | None = None
    """Whether to standardise each channel or feature. Default: true."""
    rounds: int | None = Field(default=None, ge=1)
    """The number of rounds. Give this or total_epochs."""
    total_epochs: int | None = Field(default=None, ge=1)
    """The rounds times the local epochs."""
    train_size: int | None = Field(default=None, ge=1)
    """The size of a fixed random sample of the training set. Default: all."""
    test_size: int | None = Field(default=None, ge=1)
    """The size of a fixed random sample of the test set. Default: all."""
    augment: bool | None = None
    """Whether to augment training images. Default: only for cifar10 and cifar100."""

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
    """What differs between the clients."""
    per_client: int | None = Field(default=None, ge=1)
    """For the kind classes, the number of classes that each client holds."""
    sizes: list[Annotated[float, Field(gt=0)]] | None = None
    """The clients' relative sizes, in place of a kind."""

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
    _ScenarioName = Literal[*SCENARIOS] | str


class ScenarioConfig(Section):
    """One entry of ``scenarios``, which says which clients are corrupted, and how.

    If ``kind`` is a user's function, all keys but ``client`` and ``clients`` are its arguments.
    """

    kind: _ScenarioName
    """clean, label_noise, feature_noise, free_rider, replay, duplicate or MODULE:FUNCTION."""
    client: _Client | None = None
    """The corrupted client's number or name. Default: client 0."""
    clients: Annotated[list[_Client], Field(min_length=1)] | None = None
    """Several corrupted clients, in place of client."""
    rate: float | None = Field(default=None, gt=0, le=1)
    """For label_noise, the part of the labels that is wrong."""
    scale: float | None = Field(default=None, gt=0, le=1000)
    """For feature_noise, the noise in standard deviations."""
    of: _Client | None = None
    """For duplicate, the client whose data are copied."""
    args: dict[str, Any] | None = None
    """The arguments of your own function. They can also stand beside kind."""

    @model_validator(mode="before")
    @classmethod
    def _gather_arguments(cls, given: Any) -> Any:
        """Move the keys that are meant for a user's function into ``args``."""
        if not isinstance(given, dict) or ":" not in str(given.get("kind")):
            return given
        ours = {key: given[key] for key in ("kind", "client", "clients", "args") if key in given}
        theirs = {key: value for key, value in given.items() if key not in ours}
        return ours | {"args": theirs} if theirs else given

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        """Refuse a kind that is neither a built-in scenario nor an import path."""
        if ":" not in kind and kind not in SCENARIOS:
            raise unknown_name_error("scenario", kind, (*SCENARIOS, "my_module:function"))
        return kind

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        """Refuse a key that this kind of scenario does not take."""
        if self.client is not None and self.clients:
            raise InputError("give client or clients, not both")
        if ":" in self.kind:
            UserFunction.of({**(self.args or {}), "name": self.kind})
            return self
        for key in self.model_dump(exclude_none=True, exclude={"kind"}):
            if key not in SCENARIOS[self.kind].keys:
                raise InputError(f"{key} does not apply to {self.kind}")
        return self

    def scenario(self, names: Sequence[str]) -> Scenario:
        """Return the scenario for clients of these names, with numbers and defaults filled in.

        In the result, clients are given by their positions in ``names``.
        """
        kind = scenario_kind(self.kind)
        if kind.corrupt is None:
            return Scenario(self.kind)
        given = self.clients or [self.client or 0]
        numbers = sorted(self._client_number(client, names) for client in given)
        if len(set(numbers)) < len(numbers):
            raise InputError(f"{self.title!r} lists a client twice")
        original = None
        if kind.copies_client:
            first_other = min(set(range(len(numbers) + 1)) - set(numbers))
            original = self._client_number(first_other if self.of is None else self.of, names)
            if original in numbers:
                raise InputError(f"a client cannot be a {self.kind} of itself")
        return Scenario(
            kind=self.kind,
            client=numbers[0] if len(numbers) == 1 else tuple(numbers),
            rate=self.rate or kind.defaults.get("rate"),
            of=original,
            scale=self.scale or kind.defaults.get("scale"),
            args=self.args,
        )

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
        given = self.model_dump(exclude_none=True, exclude={"kind", "args"}) | (self.args or {})
        return " ".join([self.kind, *(f"{key}={_short_text(given[key])}" for key in given)])


def _short_text(value: Any) -> str:
    """Return a scenario's setting as it appears in the title, such as ``0.3`` or ``0,1``."""
    if isinstance(value, list):
        return ",".join(map(_short_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
