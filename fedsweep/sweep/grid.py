"""Expands a config's ``grid``, which makes any setting a further axis of the sweep."""

import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import polars as pl

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.results.axes import as_text
from fedsweep.runner.study import Run
from fedsweep.sweep.config import HorizontalConfig
from fedsweep.yamlfile import set_key, validated


@dataclass(frozen=True)
class Point:
    """One combination of the grid's values, with the ``config`` in which they are set.

    ``values`` has them by key, in the form that the plan stores.
    """

    values: dict[str, Any]
    config: HorizontalConfig

    def title(self, strategy: str) -> str:
        """Return a strategy's label, followed by those of its own settings that the grid varies.

        The grid is the config's section that lists values to try for further settings. An example
        is "FedAdam eta=0.1".
        """
        prefix = f"strategies.{strategy}."
        varied = [
            f"{key.removeprefix(prefix)}={as_text(value)}"
            for key, value in self.values.items()
            if key.startswith(prefix)
        ]
        return " ".join([strategy, *varied])


def column(values: list[Any]) -> pl.Series:
    """Return the values of one varied setting as a column for the table of planned runs.

    The column holds numbers or booleans if all of the values are such, and otherwise text.
    """
    kinds = set(map(type, values))
    if kinds in ({bool}, {int}, {float}, {int, float}):
        return pl.Series(values, strict=False)
    return pl.Series([as_text(value) for value in values])


def points(config: HorizontalConfig) -> list[Point]:
    """Return a validated config for each combination of the grid's values.

    A config without a grid has one point.

    The grid is the config's section that maps further settings to lists of values to try.
    """
    if not config.grid:
        return [Point({}, config)]
    base = config.model_dump(mode="json", exclude_none=True, exclude={"grid"})
    titles = [entry.title for entry in config.strategies]
    # While values are being set, strategies are keyed by title, as the grid's keys name them.
    base["strategies"] = dict(zip(titles, base["strategies"], strict=True))
    paths = [_key_path(key, base) for key in config.grid]
    axes = [list(zip(values, column(values), strict=True)) for values in config.grid.values()]
    grid_points = []
    for chosen in product(*axes):
        content = copy.deepcopy(base)
        for path, (value, _) in zip(paths, chosen, strict=True):
            set_key(content, path, value)
        content["strategies"] = list(content["strategies"].values())
        values = {key: shown for key, (_, shown) in zip(config.grid, chosen, strict=True)}
        where = ", ".join(f"{key} = {as_text(value)}" for key, value in values.items())
        grid_points.append(Point(values, validated(HorizontalConfig, content, f"grid, at {where}")))
    return grid_points


def _key_path(key: str, content: dict[str, Any]) -> list[str]:
    """Split a dotted key of the grid into the path of keys that leads to it in ``content``."""
    section, _, rest = key.partition(".")
    if section not in ("datasets", "strategies"):
        return key.split(".")
    # A dataset's name or a strategy's label may itself hold dots.
    names = [name for name in content[section] if rest.startswith(f"{name}.")]
    if not names:
        raise unknown_name_error(
            f"name in grid.{section}", rest.rpartition(".")[0] or rest, content[section]
        )
    name = max(names, key=len)
    path = rest[len(name) + 1 :].split(".")
    if section == "strategies" and path[0] in ("name", "label"):
        raise InputError(f"grid.{key}: list each strategy under strategies")
    return [section, name, *path]


def distinct(runs: list[tuple[Any, Run]], keys: list[str]) -> list[Run]:
    """Return the runs without duplicates, given pairs of an identity and a run.

    Runs with equal identities would compute the same, so only the first is kept. ``keys`` are the
    settings that the config's ``grid`` varies. If duplicates differ on one, it makes no difference
    to them, and the run that is kept has None for it. A key that changes no run at all is refused.
    """
    kept: dict[Any, Run] = {}
    for identity, run in runs:
        first = kept.setdefault(identity, run)
        irrelevant = {key: None for key in keys if first.axes[key] != run.axes[key]}
        if irrelevant:
            kept[identity] = replace(first, axes=first.axes | irrelevant)
    for key in keys:
        if all(run.axes[key] is None for run in kept.values()):
            raise InputError(f"grid.{key} changes no run, since all of its values come to the same")
    return list(kept.values())
