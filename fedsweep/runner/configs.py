"""Reading a config, from a file or a dict, into the ``Study`` class that its ``kind`` names."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.kinds import DEFAULT_KIND, part_of
from fedsweep.runner.study import Study
from fedsweep.yamlfile import read_yaml, set_key, validated


def parse_study(
    content: dict[str, Any],
    folder: Path,
    source: object,
    overrides: Mapping[str, Any] | None = None,
) -> Study:
    """Validate a config's keys and values, and return the study that they describe.

    A study holds the parsed config, and has the methods that list its runs and supply their data.

    Args:
        content: The config. The ``overrides`` are applied to it in place.
        folder: The folder that the config's relative paths start from.
        source: Where the config came from, for error messages.
        overrides: Values that replace the config's, by dotted key such as "training.lr".
    """
    for key, value in (overrides or {}).items():
        set_key(content, key.split("."), value)
    kind = str(content.get("kind", DEFAULT_KIND)).lower()
    study_type: type[Study] = part_of(kind, "study")
    settings = {key: value for key, value in content.items() if key != "kind"}
    return study_type(validated(study_type.config_type, settings, source), folder)


def read_study(
    config: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Study:
    """Read and validate a sweep's config, which is a YAML file's path or a dict.

    The result is a ``Study``, which holds the parsed config and can list its runs and load their
    data. ``overrides`` replace the config's values by dotted key, as in ``{"training.lr": 0.01}``.

    The study's name defaults to the file's, or to "sweep" for a dict. Relative paths start from the
    file's folder, or from the current folder for a dict.
    """
    if isinstance(config, Mapping):
        content = {"name": "sweep", **_plain_copy(config)}
        return parse_study(content, Path.cwd(), "the config", overrides)
    path = Path(config).expanduser()
    content = {"name": path.stem, **read_yaml(path)}
    return parse_study(content, path.absolute().parent, str(config), overrides)


def _plain_copy(config: Mapping[str, Any]) -> Any:
    """Return a deep copy of a config that holds only the types which a YAML file would give."""
    try:
        return json.loads(json.dumps(config, default=_to_json_type))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the config cannot be stored: {error}") from error


def _to_json_type(value: Any) -> Any:
    """Convert a mapping, a range, a path or a NumPy value into a type that JSON can hold."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r:.80} is not a number, text, a path, a list or a dict")
