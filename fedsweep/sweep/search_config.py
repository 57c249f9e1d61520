"""Parses a config's ``tune`` section, which says what to search over."""

from typing import Any, Self

from pydantic import Field, model_validator

from fedsweep.builtin_strategies import STRATEGIES
from fedsweep.errors import InputError
from fedsweep.yamlfile import Section


class Domain(Section):
    """The values that a search may give one setting: a range, or a list of choices."""

    loguniform: tuple[float, float] | None = None
    uniform: tuple[float, float] | None = None
    choice: list[Any] | None = Field(default=None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _list_is_a_choice(cls, given: Any) -> Any:
        """Read a bare list as ``{choice: the list}``."""
        return {"choice": given} if isinstance(given, list) else given

    @model_validator(mode="after")
    def _check_one_valid_kind(self) -> Self:
        """Refuse a domain that is not exactly one list of choices or one valid range."""
        if len(self.model_dump(exclude_none=True)) != 1:
            raise InputError("give one of loguniform, uniform and choice")
        low, high = self.loguniform or self.uniform or (0, 1)
        if low >= high or (self.loguniform and low <= 0):
            raise InputError("a range is [low, high], and above 0 for loguniform")
        return self

    @property
    def extremes(self) -> list[Any]:
        """The two ends of a hyperparameter's search range, or all values if it lists choices."""
        return list(self.loguniform or self.uniform or self.choice or ())


class TuneConfig(Section):
    """The ``tune`` section: how many trials to run, when to stop them, and what they vary."""

    samples: int = Field(default=12, ge=1, le=1000)
    """The trials for each strategy."""
    validation: float = Field(default=0.2, gt=0, le=0.5)
    """The part of the training set on which trials are scored."""
    grace_rounds: int | None = Field(default=None, ge=1)
    """The rounds before a trial may be stopped. Default: a quarter of all."""
    reduction_factor: float = Field(default=3, gt=1)
    """One in this many trials goes on at each stage."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The random seed that draws the trials."""
    training: dict[str, Domain] = {"lr": Domain(loguniform=(1e-4, 1e-1))}
    """The ranges in which to search lr, momentum, weight_decay and batch_size."""
    strategies: dict[str, dict[str, Domain]] = {}
    """The ranges for each strategy's arguments. Default: eta, server_momentum or proximal_mu."""


def default_domains(strategy: str) -> dict[str, Domain]:
    """Return the default hyperparameter search space of a strategy, by its arguments' names.

    It applies where the config's ``tune.strategies`` leaves the strategy out. Each value is a range
    or a list of choices. A strategy that is not built in has none.
    """
    if strategy not in STRATEGIES:
        return {}
    arguments = STRATEGIES[strategy].arguments
    return {
        name: Domain.model_validate(argument.search)
        for name, argument in arguments.items()
        if argument.search
    }
