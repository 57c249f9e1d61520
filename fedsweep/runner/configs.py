"""Reading a config into a study of its kind."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.kinds import part_of
from fedsweep.runner.study import Study
from fedsweep.yamlfile import read_yaml, set_key, validated


def parse_study(
    content: dict[str, Any],
    folder: Path,
    source: object,
    overrides: Mapping[str, Any] | None = None,
) -> Study:
    for key, value in (overrides or {}).items():
        set_key(content, key.split("."), value)
    kind: type[Study] = part_of(str(content.get("kind", "horizontal")).lower(), "study")
    keys = {key: value for key, value in content.items() if key != "kind"}
    return kind(validated(kind.config_type, keys, source), folder)


def read_study(
    config: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Study:
    """A config with ``overrides`` by dotted key. Its name defaults to the file's."""
    if isinstance(config, Mapping):
        content, folder, source = {"name": "sweep", **_plain(config)}, Path.cwd(), "the config"
    else:
        path, source = Path(config).expanduser(), str(config)
        content, folder = {"name": path.stem, **read_yaml(path)}, path.absolute().parent
    return parse_study(content, folder, source, overrides)


def _plain(config: Mapping[str, Any]) -> Any:
    """A copy as YAML would give it."""

    def simpler(value: Any) -> Any:
        if isinstance(value, Mapping | range):
            return dict(value) if isinstance(value, Mapping) else list(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"{value!r:.80} is not a number, text, a path, a list or a dict")

    try:
        return json.loads(json.dumps(config, default=simpler))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the config cannot be stored: {error}") from error
