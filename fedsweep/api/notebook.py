"""Results that show as tables in a notebook, and are plain dicts otherwise."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T", bound=Mapping[str, Any])


class Shown(dict[str, Any]):
    """``how`` names the function of ``reports.notebook`` that draws it."""

    how: str = "facts"

    def _repr_html_(self) -> str:
        from fedsweep.reports import notebook

        return cast(Callable[[Any], str], getattr(notebook, self.how))(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def shown(result: T, how: str = "facts") -> T:
    import yaml

    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_representer(Shown, yaml.SafeDumper.represent_dict)
    found = Shown(result)
    found.how = how
    return cast(T, found)
