"""The vertical study's config. docs/papers.md describes every key."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsweep.errors import InputError, unknown
from fedsweep.runner.study import Seeds, SweepConfig, check_axes
from fedsweep.vertical.config import LabelledReading, Method, Metric
from fedsweep.vertical.trials import STUDY_METRICS
from fedsweep.yamlfile import Name, Names, listed

MAX_PARTIES = 50
"""With the noise party and the clone, a coalition then fits a 64-bit mask."""

_Count = Annotated[int, Field(ge=1, le=MAX_PARTIES)]
_SYNTHETIC = {"rows": 10_000, "features": 20, "noise": 1.0}


class TableConfig(LabelledReading):
    """A table at ``path``, or without one the synthetic dataset."""

    path: str | None = Field(None, min_length=1)
    label: str | None = None
    ignore: Names = ()
    rows: int | None = Field(None, ge=50, le=1_000_000)
    features: int | None = Field(None, ge=4, le=200)
    noise: float | None = Field(None, ge=0, le=1000)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        for key, field in type(self).model_fields.items():
            if getattr(self, key) != field.default and (key in _SYNTHETIC) == bool(self.path):
                needs = "is for the synthetic dataset only" if self.path else "needs a path"
                raise InputError(f"{key} {needs}")
        return self

    @property
    def synthetic(self) -> dict[str, Any]:
        return _SYNTHETIC | self.model_dump(include=set(_SYNTHETIC), exclude_none=True)


def _dataset(given: Any) -> Any:
    return {"path": given} if isinstance(given, str) else given or {}


class VerticalConfig(SweepConfig, Method):
    datasets: dict[Name, Annotated[TableConfig, BeforeValidator(_dataset)]] = Field(min_length=1)
    parties: Annotated[list[_Count], BeforeValidator(listed)] = Field([3, 4, 5], min_length=1)
    seeds: Seeds
    metric: Metric = "f1"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.metric not in STUDY_METRICS:
            raise unknown("metric", self.metric, STUDY_METRICS)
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
        return Method(**self.model_dump(include=set(Method.model_fields)))
