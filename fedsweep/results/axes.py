"""The axes of a horizontal sweep, which are the columns of its plan.

An axis is a setting that can differ between runs, such as the dataset or the seed. Each is declared
here once, and the config's checks, the analysis, MLflow's parameters and payouts all read it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl


@dataclass(frozen=True)
class Axis:
    """A setting that can differ between a sweep's runs, and so is a column of its plan.

    Attributes:
        name: The column's name.
        dtype: The column's polars type.
        role: How the analysis treats runs that differ in this axis.
            ``cell``: they get separate cells in tables.
            ``variant``: they get separate cells too, and the meaning of a share differs.
            ``seed``: they are averaged.
            ``within``: they have the same clients, so their shares are compared.
            ``fact``: the value merely follows from the other axes.
        key: The config key that lists the axis's values.
        usual: The default value, which titles and descriptions leave out.
        short: The axis's abbreviation in a run's title.
    """

    name: str
    dtype: Any
    role: Literal["cell", "variant", "seed", "within", "fact"]
    key: str | None = None
    usual: str | None = None
    short: str | None = None


AXES = (
    Axis("dataset", pl.String, "cell", "datasets"),
    Axis("alpha", pl.Float64, "cell", "alphas", short="α"),
    Axis("seed", pl.Int64, "seed", "seeds", short="seed"),
    Axis("local_epochs", pl.Int64, "cell", "local_epochs", short="e"),
    Axis("strategy", pl.String, "within", "strategies"),
    Axis("replicate", pl.Int64, "within", "replicates", short="rep"),
    Axis("rounds", pl.Int64, "fact"),
    Axis("split", pl.String, "variant", "splits", usual="size"),
    Axis("scenario", pl.String, "variant", "scenarios", usual="clean"),
    Axis("valuation", pl.String, "variant", "valuation.rule", usual="own"),
    Axis("clients", pl.Int64, "fact"),
    Axis("algorithm", pl.String, "fact"),
    Axis("planted", pl.List(pl.Int64), "fact"),
    Axis("copy_of", pl.Int64, "fact"),
    Axis("origin", pl.String, "fact"),
)
"""The standard axes, in the order of the plan's columns.

``strategy`` is the user's label for a strategy, and ``algorithm`` names the algorithm behind it.
``planted`` lists the clients that a scenario corrupts, and ``copy_of`` is a duplicate's original.
``origin`` says where the clients come from: ``dealt`` if one dataset is partitioned among them,
``named`` if each has its own examples, ``drawn`` if the seed draws them from many named clients,
and ``recorded`` if they took part in a Flower app.
"""

PARTITIONED = pl.col("origin") == "dealt"
"""Selects the runs whose clients are a partition of one dataset."""
CLIENTS_DEPEND_ON_SEED = pl.col("origin").is_in(["dealt", "drawn"])
"""Selects the runs whose seed decides who their clients are."""

PLAN_SCHEMA = {axis.name: axis.dtype for axis in AXES}
AXIS_DEFAULTS = {axis.name: axis.usual for axis in AXES if axis.usual}
"""The default value of each axis that has one."""
UNCORRUPTED = pl.col("scenario") == AXIS_DEFAULTS["scenario"]
"""Selects the runs in which no scenario has corrupted a client."""
DIFFER_ONLY_IN_SIZE = PARTITIONED & pl.col("split").str.starts_with("size") & UNCORRUPTED
"""Selects the runs whose clients differ in nothing but size."""
GRID_KEYS = ("paired", "participation", "vary_model")
"""The top-level config keys that a config's ``grid`` may vary."""
GRID_SECTIONS = ("training", "valuation", "datasets", "strategies")
"""The config sections whose keys a config's ``grid`` may vary."""

_NOT_IN_TITLE = ("run_id", "shard", "strategy", "dataset", "status", "file", "error", "metric")
"""The columns that a run's title never shows as ``name=value``."""


def is_grid_key(key: str) -> bool:
    """Return whether a config's ``grid`` may vary this dotted key, such as "training.lr"."""
    return key in GRID_KEYS or ("." in key and key.partition(".")[0] in GRID_SECTIONS)


def grid_columns(frame: pl.DataFrame) -> list[str]:
    """Return the names of a table of runs' columns that come from the config's ``grid`` section.

    That section lists further settings to vary between runs. Their columns are named by the config
    key, such as "training.lr" or "participation".
    """
    return [column for column in frame.columns if is_grid_key(column)]


def _grid_axis(key: str, dtype: Any) -> Axis:
    """Describe a setting that the config's ``grid`` varies as a column of the table of runs.

    ``key`` is the setting's dotted name, such as "training.lr", and ``dtype`` the column's polars
    type. Runs that differ in a strategy's setting are compared on the same clients. Runs that
    differ in any other setting are reported separately.
    """
    # Varying a strategy's own setting makes further strategies, to compare on the same clients.
    return Axis(key, dtype, "within" if key.startswith("strategies.") else "variant")


class Axes:
    """The axes of one sweep's plan, with the lists of columns by which its runs are grouped.

    Attributes:
        grid: The names of the settings that the config's ``grid`` varies.
        all: The standard axes, followed by an axis for each setting in ``grid``.
        cell: The names of the axes whose role is ``cell``.
        variant: The names of the axes whose role is ``variant``.
        trial: Runs that are equal in these columns have the same clients and initial model.
        clients: Runs that are equal in these expressions have the same clients.
        selectors: The names of the axes that together identify a run.
        table_row: The columns that together identify a row of a summary table.
    """

    def __init__(self, plan: pl.DataFrame) -> None:
        """Sort the columns of ``plan``, a sweep's table of runs, by their role in the analysis."""
        self.grid = grid_columns(plan)
        self.all = [*AXES, *(_grid_axis(name, plan[name].dtype) for name in self.grid)]
        self.cell = self._names_with_role("cell")
        self.variant = self._names_with_role("variant")
        self.trial = [*self.cell, *self.variant, *self._names_with_role("seed")]
        # The seed is null here for runs whose clients do not depend on it.
        seed = pl.when(CLIENTS_DEPEND_ON_SEED).then("seed")
        self.clients = [seed if name == "seed" else pl.col(name) for name in self.trial]
        self.selectors = [*self.trial, *self._names_with_role("within")]
        self.table_row = [*self.cell, "strategy", *AXIS_DEFAULTS, *self.grid]

    def _names_with_role(self, role: str) -> list[str]:
        """Return the names of the settings (axes) that the analysis treats in the way ``role``.

        For example, runs that differ in an axis with the role "seed" are averaged. ``Axis`` lists
        the roles.
        """
        return [axis.name for axis in self.all if axis.role == role]


def has_recordings(plan: pl.DataFrame) -> bool:
    """Return whether a table of runs lists any that were recorded from a real Flower app.

    ``plan`` has a row per run, and may come from any kind of study. Other runs are simulated.
    """
    return "origin" in plan.columns and "recorded" in plan["origin"]


def paid_metric(plan: pl.DataFrame) -> str:
    """Return the name of the metric by which a sweep's clients are valued and paid by default.

    It is the first metric in the sweep's config. ``plan`` is the sweep's table of runs, which holds
    that name in its ``metric`` column. Without such a column, the result is "accuracy".
    """
    return str(plan["metric"][0]) if "metric" in plan.columns else "accuracy"


def with_paid_metric(plan: pl.DataFrame, metric: str) -> pl.DataFrame:
    """Return a table of runs with a ``metric`` column that names the metric used for payouts.

    Accuracy is the default and needs no column, so for it ``plan`` is returned unchanged.
    """
    return plan if metric == "accuracy" else plan.with_columns(metric=pl.lit(metric))


def describe_axes(axes: Mapping[str, object]) -> str:
    """Return a run's settings and their values as text, such as "dataset mnist, alpha 1".

    ``axes`` gives each setting's value by its name. One is left out if its value is None or its
    default.
    """
    return ", ".join(
        f"{axis} {as_text(value)}"
        for axis, value in axes.items()
        if value not in (None, AXIS_DEFAULTS.get(axis))
    )


def run_title(run: Mapping[str, Any]) -> str:
    """Return a short title for a run, such as ``Krum mnist α=1 seed=0 e=2 rep=0``.

    ``run`` is its row in the table of planned runs, of any kind of study.
    """
    words = [run.get("strategy"), run.get("dataset")]
    for column, label in _title_labels(run).items():
        if run.get(column) is not None:
            words.append(f"{label}={as_text(run[column])}")
    for axis, default in AXIS_DEFAULTS.items():
        if run.get(axis, default) != default:
            words.append(run[axis])
    for key, value in run.items():
        if is_grid_key(key) and not key.startswith("strategies.") and value is not None:
            words.append(f"{key}={as_text(value)}")
    return " ".join(word for word in words if word)


def _title_labels(run: Mapping[str, Any]) -> dict[str, str]:
    """Choose the settings that a run's title shows, and map each to its label in the title.

    ``run`` maps column names to one run's values. For a simulated horizontal run the result is like
    ``{"alpha": "α", "seed": "seed", ...}``, which gives "α=1 seed=0". A run recorded from Flower
    shows only a replicate number other than 0. Vertical and tuning runs use their columns' own
    names as labels.
    """
    if "origin" not in run:  # The run belongs to a vertical study or a tuning search.
        return {column: column for column in run if column not in _NOT_IN_TITLE}
    if run["origin"] == "recorded":
        return {"replicate": "rep"} if run["replicate"] else {}
    return {axis.name: axis.short for axis in AXES if axis.short}


def as_text(value: object) -> str:
    """Return a setting's value as a user would write it: "true" for True, and "1" for 1.0."""
    if isinstance(value, bool | None):
        return str(value).lower()
    if isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)
