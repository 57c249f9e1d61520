"""Which of a sweep's runs decide a payout, and which it is compared with."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import polars as pl

from fedsweep.errors import InputError, some, unknown
from fedsweep.results.axes import Axes, as_text, recorded


def choose(
    runs: pl.DataFrame, chosen: Mapping[str, Any], notes: list[str]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The finished runs on one set of clients, and the values of the axes that define that set.

    The column ``pays`` marks the chosen runs. Real clients are the same under every seed.
    """
    axes, matching = Axes(runs), runs
    for axis, value in chosen.items():
        if axis not in (*axes.selectors, "run_id"):
            raise unknown("axis", axis, axes.selectors)
        matching = matching.filter(_is(matching[axis], value))
    named = matching["origin"].is_in(["named", "drawn"]).all()
    if named and "valuation" not in chosen and "retrain" in matching["valuation"]:
        matching = matching.filter(valuation="retrain")
    sets = matching.select(axes.clients)
    if open_axes := [axis for axis in axes.trial if sets[axis].n_unique() > 1]:
        choices = "".join(f"\n  {_choices(axis, sets[axis], axes)}" for axis in open_axes)
        raise InputError(
            f"a payout is for one federation, and these runs are of {sets.n_unique():,}, each with "
            f"its own clients or valuation. Choose one with:{choices}"
        )
    federation = {axis: _without_folder(value) for axis, value in sets.row(0, named=True).items()}
    if named and "valuation" not in chosen and federation["valuation"] != "retrain":
        raise InputError(
            "these clients are valued only by rounds, where real clients' amounts are mostly luck "
            "with the initial model. Add retrain to the config's valuation.rule and run it again, "
            f"or to pay by rounds all the same, pass --valuation {federation['valuation']}"
        )
    same = [each.eq_missing(value) for each, value in zip(axes.clients, sets.row(0), strict=True)]
    matching = matching.filter(same)
    paying = matching.filter(status="done")["run_id"].to_list()
    unfinished = matching.filter(pl.col("status") != "done")["status"].value_counts().sort("status")
    missing = ", ".join(f"{count} {status}" for status, count in unfinished.iter_rows())
    if not paying:
        raise InputError(f"none of the chosen runs has finished: {missing}")
    if missing:
        notes.append(f"Chosen runs that are left out: {missing}.")
    done = runs.filter(*same, status="done").with_columns(pays=pl.col("run_id").is_in(paying))
    return _with_the_same_names(done) if recorded(done) else done, federation


def part(runs: pl.DataFrame, where: Mapping[str, Any]) -> pl.DataFrame:
    """The runs that have these values of their axes. A list allows any of its values."""
    selectors = Axes(runs).selectors
    for axis, given in where.items():
        if axis not in selectors:
            raise unknown("axis", axis, selectors)
        values = given if isinstance(given, list | tuple | set | range) else [given]
        if not values:
            raise InputError(f"no value is given for {axis}")
        runs = runs.filter(pl.any_horizontal(_is(runs[axis], value) for value in values))
    return runs


def _is(axis: pl.Series, value: Any) -> pl.Expr:
    """The condition that an axis has the value that a user means, in any letter case."""
    known = axis.unique(maintain_order=True).to_list()
    found = [k for k in known if k == value] or [
        k for k in known if as_text(k).lower() == as_text(value).lower()
    ]
    found = found or [k for k in known if _without_folder(k) == value]
    if len(found) > 1:
        raise InputError(f"several runs' {axis.name} is {as_text(value)}; give it in full")
    if not found:
        listed = some(map(as_text, known), 12)
        raise InputError(f"no run has {axis.name} {as_text(value)}; there is {listed}")
    return pl.col(axis.name).eq_missing(found[0])


def _without_folder(value: Any) -> Any:
    """A grid may vary a dataset's path, and a statement holds no absolute one."""
    return re.sub(r'(^|")/[^"]*/', r"\1", value) if isinstance(value, str) else value


def _choices(axis: str, values: pl.Series, axes: Axes) -> str:
    """An option and its values. Named clients have no α, which another option then settles."""
    known = values.unique(maintain_order=True)
    texts = [
        as_text(_without_folder(v)) for v in (known if axis in axes.grid else known.drop_nulls())
    ]
    if axis in axes.grid:
        return f"--where {some((shlex.quote(f'{axis}={text}') for text in texts), 12)}"
    return f"--{axis.replace('_', '-')} {some(map(shlex.quote, texts), 12)}"


def _with_the_same_names(runs: pl.DataFrame) -> pl.DataFrame:
    """Recordings are pooled by their clients' names."""
    first, *others = runs.filter("pays").iter_rows(named=True)
    if any(len(set(run["names"])) < len(run["names"]) for run in (first, *others)):
        raise InputError("two clients have come to share a name; delete names.json and rename anew")
    for other in others:
        if (ours := set(first["names"])) != (theirs := set(other["names"])):
            only = [
                f"only replicate {run['replicate']} ({run['strategy']}) has "
                + ", ".join(map(repr, sorted(names)[:10]))
                for run, names in ((first, ours - theirs), (other, theirs - ours))
                if names
            ]
            raise InputError(
                f"the recordings cannot be pooled, because their clients' names differ: "
                f"{', and '.join(only)}. Name them alike with `fedsweep rename DIR OLD=NEW`, or "
                "choose one with --replicate"
            )
    return runs.filter(pl.Series([set(n) == set(first["names"]) for n in runs["names"].to_list()]))


def period(
    rounds: tuple[int, int] | None, halting: int | None, count: int, retrained: bool
) -> tuple[int, int]:
    """The first and last round that count, in a run of ``count`` rounds."""
    if retrained and (rounds or halting):
        raise InputError("retraining values whole federations, so it has no rounds to choose")
    first, last = rounds or (1, count)
    if not 1 <= first <= last <= count:
        raise InputError(f"rounds {first}:{last} are not a period within the run's 1:{count}")
    if halting is not None and not first <= halting <= last:
        raise InputError(f"the halting round {halting} is not within rounds {first}:{last}")
    return first, halting or last
