"""Defines the config of a vertical study. docs/reference/config.md describes every key."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.runner.study import Seeds, SweepConfig, check_axes
from fedsweep.vertical.config import LabelledReading, Method, Metric
from fedsweep.vertical.trials import STUDY_METRICS
from fedsweep.yamlfile import Name, Names, as_list

MAX_PARTIES = 50
"""With the noise party and the clone, a coalition then fits a 64-bit mask."""

_Count = Annotated[int, Field(ge=1, le=MAX_PARTIES)]
_SYNTHETIC_DEFAULTS = {"rows": 10_000, "features": 20, "noise": 1.0}


class TableConfig(LabelledReading):
    """One dataset of a vertical study: the table at ``path``, or without a path synthetic data."""

    path: str | None = Field(None, min_length=1)
    """The table's file. A dataset whose name starts with synthetic needs none."""
    label: str | None = None
    """The column to predict, which must hold classes. Default: the last."""
    ignore: Names = ()
    """Columns to leave out."""
    rows: int | None = Field(None, ge=50, le=1_000_000)
    """The rows of synthetic data. Default: 10,000."""
    features: int | None = Field(None, ge=4, le=200)
    """The columns of synthetic data. Default: 20."""
    noise: float | None = Field(None, ge=0, le=1000)
    """The standard deviation of the noise in synthetic data. Default: 1."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        """Refuse keys for synthetic data beside a path, and keys for a table without one."""
        for key, field in type(self).model_fields.items():
            if getattr(self, key) == field.default:
                continue
            if self.path and key in _SYNTHETIC_DEFAULTS:
                raise InputError(f"{key} is for the synthetic dataset only")
            if not self.path and key not in _SYNTHETIC_DEFAULTS:
                raise InputError(f"{key} needs a path")
        return self

    @property
    def synthetic(self) -> dict[str, Any]:
        """The synthetic dataset's ``rows``, ``features`` and ``noise``, with defaults filled in."""
        given = self.model_dump(include=set(_SYNTHETIC_DEFAULTS), exclude_none=True)
        return _SYNTHETIC_DEFAULTS | given


def _expand_dataset(given: Any) -> Any:
    """Accept a bare path as short for ``{path: ...}``, and an empty entry as the defaults."""
    return {"path": given} if isinstance(given, str) else given or {}


class VerticalConfig(SweepConfig, Method):
    """The config of a sweep over datasets, numbers of passive parties, and seeds."""

    datasets: dict[Name, Annotated[TableConfig, BeforeValidator(_expand_dataset)]] = Field(
        min_length=1
    )
    """The datasets, by name."""
    parties: Annotated[list[_Count], BeforeValidator(as_list)] = Field([3, 4, 5], min_length=1)
    """The numbers of passive parties."""
    seeds: Seeds
    """A count, or a list. A seed decides the partition of the columns, and the splits."""
    metric: Metric = "f1"
    """The score to pay on: f1, accuracy or auc. All three are stored."""

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        """Refuse a metric that runs do not store, a dataset without data, and an invalid grid.

        The grid is the lists of datasets, numbers of parties and seeds, whose combinations are the
        runs.
        """
        if self.metric not in STUDY_METRICS:
            raise unknown_name_error("metric", self.metric, STUDY_METRICS)
        check_axes({"datasets": list(self.datasets), "parties": self.parties, "seeds": self.seeds})
        for name, dataset in self.datasets.items():
            if dataset.path is None and not name.startswith("synthetic"):
                raise InputError(
                    f"datasets.{name} needs a path; only 'synthetic', or a name that starts so, is "
                    "built in"
                )
        self.check_parties(max(self.parties))
        return self

    @property
    def method(self) -> Method:
        """The part of the config that says how models are trained and tested."""
        return Method(**self.model_dump(include=set(Method.model_fields)))
