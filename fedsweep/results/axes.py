"""The axes of a horizontal sweep, for its config, plan, analysis, MLflow runs and payouts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl


@dataclass(frozen=True)
class Axis:
    """A column of the plan, whose values the config lists under ``key``.

    The ``role`` says how runs that differ in it are treated. A ``cell`` or a ``variant`` gets a
    cell of its own in tables, and a variant also changes what a share means. A ``seed`` is averaged
    over. Runs that differ ``within`` a trial have the same clients, so their shares are compared.
    A ``fact`` follows from the other axes. The ``usual`` value goes without saying, and ``short``
    names the axis in a run's title.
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
    Axis("planted", pl.Int64, "fact"),
    Axis("copy_of", pl.Int64, "fact"),
    Axis("origin", pl.String, "fact"),
)
"""``strategy`` is a label, and ``algorithm`` what is behind it. The clients' ``origin`` is
``dealt`` from one dataset, ``named`` with examples of their own, ``drawn`` by the seed from many
named ones, or ``recorded`` from a Flower app."""

DEALT = pl.col("origin") == "dealt"
SEEDED = pl.col("origin").is_in(["dealt", "drawn"])
"""Runs whose seed decides who their clients are."""
SIZE_IS_TRUTH = DEALT & pl.col("split").str.starts_with("size") & (pl.col("scenario") == "clean")
"""Runs whose clients differ in nothing but size."""

PLAN_SCHEMA = {axis.name: axis.dtype for axis in AXES}
USUAL = {axis.name: axis.usual for axis in AXES if axis.usual}
GRID_KEYS = ("paired", "participation", "vary_model")
GRID_SECTIONS = ("training", "valuation", "datasets", "strategies")


def is_setting(key: str) -> bool:
    """Whether a key of the config may be in its ``grid``."""
    return key in GRID_KEYS or ("." in key and key.partition(".")[0] in GRID_SECTIONS)


def grid_columns(frame: pl.DataFrame) -> list[str]:
    return list(filter(is_setting, frame.columns))


def _setting_axis(key: str, dtype: Any) -> Axis:
    """A key of the config's ``grid``. A strategy's own setting makes further strategies."""
    return Axis(key, dtype, "within" if key.startswith("strategies.") else "variant")


class Axes:
    """A plan's axes: the standard ones, and then the settings in its ``grid``."""

    def __init__(self, plan: pl.DataFrame) -> None:
        self.grid = grid_columns(plan)
        self.all = [*AXES, *(_setting_axis(name, plan[name].dtype) for name in self.grid)]
        self.cell, self.variant = self._names("cell"), self._names("variant")
        self.trial = [*self.cell, *self.variant, *self._names("seed")]
        """Runs that are equal in these have the same clients and initial model."""
        seed = pl.when(SEEDED).then("seed")
        self.clients = [seed if name == "seed" else pl.col(name) for name in self.trial]
        """Runs that are equal in these have the same clients."""
        self.selectors = [*self.trial, *self._names("within")]
        self.table_row = [*self.cell, "strategy", *USUAL, *self.grid]

    def _names(self, role: str) -> list[str]:
        return [axis.name for axis in self.all if axis.role == role]


def recorded(plan: pl.DataFrame) -> bool:
    """Whether a plan of any kind lists recordings of real Flower federations."""
    return "origin" in plan.columns and "recorded" in plan["origin"]


def paid_metric(plan: pl.DataFrame) -> str:
    """The first of the config's metrics, which the plan names unless it is accuracy."""
    return str(plan["metric"][0]) if "metric" in plan.columns else "accuracy"


def paying_on(plan: pl.DataFrame, metric: str) -> pl.DataFrame:
    return plan if metric == "accuracy" else plan.with_columns(metric=pl.lit(metric))


def described(axes: Mapping[str, object]) -> str:
    """Axes and their values in words, without those that go without saying."""
    given = ((axis, value) for axis, value in axes.items() if value not in (None, USUAL.get(axis)))
    return ", ".join(f"{axis} {as_text(value)}" for axis, value in given)


def run_title(run: Mapping[str, Any]) -> str:
    """A row of any kind of plan in a few words, such as ``Krum mnist α=1 seed=0 e=2 rep=0``."""
    short = {axis.name: axis.short for axis in AXES if axis.short}
    if run.get("origin") == "recorded":
        short = {"replicate": "rep"} if run["replicate"] else {}
    elif "origin" not in run:  # A vertical study's run, or a search's trial.
        skipped = ("run_id", "shard", "strategy", "dataset", "status", "file", "error", "metric")
        short = {name: name for name in run if name not in skipped}
    grid = {key: key for key in run if is_setting(key) and not key.startswith("strategies.")}
    words = [run.get("strategy"), run.get("dataset")]
    words += [f"{short[a]}={as_text(run[a])}" for a in short if run.get(a) is not None]
    words += [run[axis] for axis, usual in USUAL.items() if run.get(axis, usual) != usual]
    words += [f"{key}={as_text(run[key])}" for key in grid if run[key] is not None]
    return " ".join(filter(None, words))


def as_text(value: object) -> str:
    """An axis's value as a user would write it."""
    if isinstance(value, bool | None):
        return str(value).lower()
    if isinstance(value, dict | list):
        return json.dumps(value)
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
