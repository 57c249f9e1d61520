"""The kinds of study, and reading a config into one."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError, unknown
from fedsweep.results.record import Record
from fedsweep.sweep.study import Study, Views
from fedsweep.yamlfile import read_yaml, validated

_KINDS = {
    "horizontal": "fedsweep.sweep.horizontal:HorizontalStudy",
    "vertical": "fedsweep.sweep.vertical:VerticalStudy",
}
_RECORDS = _KINDS | {"tuning": "fedsweep.sweep.trials:Trials"}


def _resolve(kind: object, known: dict[str, str]) -> Any:
    if str(kind) not in known:
        raise unknown("kind of study", str(kind), known)
    return pkgutil.resolve_name(known[str(kind)])


def views_of(record: Record) -> type[Views]:
    found: type[Views] = _resolve(record.manifest["kind"], _RECORDS)
    return found


def parse_study(content: dict[str, Any], folder: Path, source: object) -> Study:
    kind: type[Study] = _resolve(content.get("kind", "horizontal"), _KINDS)
    keys = {key: value for key, value in content.items() if key != "kind"}
    return kind(validated(kind.config_type, keys, source), folder)


def read_study(config: str | Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """A config file, with ``overrides`` by dotted key. Its name defaults to the file's."""
    path = Path(config).expanduser()
    content = {"name": path.stem, **read_yaml(path)}
    for key, value in (overrides or {}).items():
        _override(content, key, value)
    return parse_study(content, path.absolute().parent, config)


def _override(content: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        inner = content.get(parent) or {}
        if not isinstance(inner, dict):
            raise InputError(f"cannot set {key}: {parent} holds no keys; set {parent} as a whole")
        # A copy, in case a YAML anchor shares it.
        content[parent] = dict(inner)
        content = content[parent]
    content[last] = value
