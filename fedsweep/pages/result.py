"""The dicts that public functions return, which a notebook shows as tables."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import yaml

T = TypeVar("T", bound=Mapping[str, Any])


class Result(dict[str, Any]):
    def _repr_html_(self) -> str:
        from fedsweep.pages.notebook import facts

        return facts(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_multi_representer(Result, yaml.SafeDumper.represent_dict)


def shown(result: T) -> T:
    return cast(T, Result(result))
