"""A config's ``grid``: any setting as a further axis."""

import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import polars as pl

from fedsweep.errors import InputError, unknown
from fedsweep.results.axes import as_text
from fedsweep.runner.study import Run
from fedsweep.sweep.config import HorizontalConfig
from fedsweep.yamlfile import set_key, validated


@dataclass(frozen=True)
class Point:
    """The ``config`` with one value for each key of the grid. ``values`` are as in the plan."""

    values: dict[str, Any]
    config: HorizontalConfig

    def title(self, strategy: str) -> str:
        """A strategy's label, with those of its own settings that vary."""
        own = f"strategies.{strategy}."
        varied = ((key, value) for key, value in self.values.items() if key.startswith(own))
        return " ".join([strategy, *(f"{k.removeprefix(own)}={as_text(v)}" for k, v in varied)])


def column(values: list[Any]) -> pl.Series:
    """An axis's values as the plan holds them: numbers or switches if all are, or else text."""
    kinds = set(map(type, values))
    if kinds in ({bool}, {int}, {float}, {int, float}):
        return pl.Series(values, strict=False)
    return pl.Series([as_text(value) for value in values])


def points(config: HorizontalConfig) -> list[Point]:
    if not config.grid:
        return [Point({}, config)]
    base = config.model_dump(mode="json", exclude_none=True, exclude={"grid"})
    titles = [entry.title for entry in config.strategies]
    base["strategies"] = dict(zip(titles, base["strategies"], strict=True))
    paths = [_path(key, base) for key in config.grid]
    axes = [list(zip(values, column(values), strict=True)) for values in config.grid.values()]
    found = []
    for chosen in product(*axes):
        content = copy.deepcopy(base)
        for path, (value, _) in zip(paths, chosen, strict=True):
            set_key(content, path, value)
        content["strategies"] = list(content["strategies"].values())
        values = {key: shown for key, (_, shown) in zip(config.grid, chosen, strict=True)}
        where = ", ".join(f"{key} = {as_text(value)}" for key, value in values.items())
        found.append(Point(values, validated(HorizontalConfig, content, f"grid, at {where}")))
    return found


def _path(key: str, content: dict[str, Any]) -> list[str]:
    """A dataset's name or a strategy's label may itself hold dots."""
    section, _, rest = key.partition(".")
    if section not in ("datasets", "strategies"):
        return key.split(".")
    if not (names := [name for name in content[section] if rest.startswith(f"{name}.")]):
        raise unknown(f"name in grid.{section}", rest.rpartition(".")[0] or rest, content[section])
    name = max(names, key=len)
    path = rest[len(name) + 1 :].split(".")
    if section == "strategies" and path[0] in ("name", "label"):
        raise InputError(f"grid.{key}: list each strategy under strategies")
    return [section, name, *path]


def distinct(runs: list[tuple[Any, Run]], keys: list[str]) -> list[Run]:
    """One run for each identity. Where an axis makes no difference to a run, it has no value."""
    found: dict[Any, Run] = {}
    for identity, run in runs:
        first = found.setdefault(identity, run)
        if moot := {key: None for key in keys if first.axes[key] != run.axes[key]}:
            found[identity] = replace(first, axes=first.axes | moot)
    for key in keys:
        if all(run.axes[key] is None for run in found.values()):
            raise InputError(f"grid.{key} changes no run, since all of its values come to the same")
    return list(found.values())
