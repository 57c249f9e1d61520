"""Make the dicts that fedsweep's public functions return show as tables in a notebook."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import yaml

T = TypeVar("T", bound=Mapping[str, Any])


class Result(dict[str, Any]):
    """A dict that a notebook shows as a table. Pickle and YAML treat it as an ordinary dict."""

    def _repr_html_(self) -> str:
        """Return an HTML table with a row for each key, which is how a notebook shows the dict."""
        from fedsweep.pages.notebook import mapping_as_html

        return mapping_as_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tell pickle to store an ordinary dict, which can be loaded without fedsweep."""
        return dict, (dict(self),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_multi_representer(Result, yaml.SafeDumper.represent_dict)


def with_notebook_display(result: T) -> T:
    """Return a copy of the dict that a notebook shows as a table. Its static type is kept."""
    return cast(T, Result(result))
