"""This module chooses the runs and rounds that decide a payout, and the runs to compare it with.

An axis is a setting that a sweep can vary, such as the dataset, the seed or the strategy.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import polars as pl

from fedsweep.errors import InputError, join_at_most, unknown_name_error
from fedsweep.games.direction import DIRECTION
from fedsweep.results.axes import Axes, as_text, has_recordings
from fedsweep.results.recordings import under_default_rule, under_rule


def choose_runs(
    runs: pl.DataFrame, chosen: Mapping[str, Any], notes: list[str]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return the finished runs on one set of clients, and the settings that define that set.

    The added column ``pays`` marks the runs that match ``chosen``; the others are for comparison.
    Real clients are the same under every seed, so the runs of all their seeds form one set.

    Args:
        runs: A row for each of the sweep's runs.
        chosen: The value that the user asks for, by the name of an axis or by "run_id".
        notes: A list to which a note is appended if some chosen runs have not finished.
    """
    axes = Axes(runs)
    runs = matching = under_rule(runs, chosen.get("valuation"))
    for axis, value in chosen.items():
        if axis not in (*axes.selectors, "run_id"):
            raise unknown_name_error("axis", axis, axes.selectors)
        matching = matching.filter(_has_value(matching[axis], value))
    if (matching["valuation"] == "none").all():
        raise InputError(
            "these runs only trained, and valued no clients; add own or direction to the config's "
            "valuation.rule, and run it again"
        )
    if "valuation" not in chosen:
        matching = matching.filter(pl.col("valuation") != "none")
        matching = _with_default_rule(matching, notes)
        runs = under_rule(runs, matching["valuation"][0])
    clients_are_named = matching["origin"].is_in(["named", "drawn"]).all()
    needs_retraining = clients_are_named and "valuation" not in chosen
    if needs_retraining and "retrain" in matching["valuation"]:
        matching = matching.filter(valuation="retrain")

    settings = _only_federation(matching, axes)
    federation = {axis: _without_folder(value) for axis, value in settings.items()}
    if needs_retraining and federation["valuation"] != "retrain":
        raise InputError(
            "these clients are valued only by rounds, where real clients' amounts are mostly noise "
            "from the initial model. Add retrain to the config's valuation.rule and run it again, "
            f"or to pay by rounds all the same, pass --valuation {federation['valuation']}"
        )
    same_clients = [
        column.eq_missing(value)
        for column, value in zip(axes.clients, settings.values(), strict=True)
    ]
    paying_ids = _finished_run_ids(matching.filter(same_clients), notes)
    finished = runs.filter(*same_clients, status="done")
    finished = finished.with_columns(pays=pl.col("run_id").is_in(paying_ids))
    if has_recordings(finished):
        finished = _recordings_with_same_names(finished)
    return finished, federation


def _with_default_rule(runs: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Return the runs to pay by when the user names no valuation rule.

    Recordings are paid by the direction rule if they have it. A sweep's runs of that rule pay only
    if it has no others, and otherwise a note on them is appended to ``notes``.
    """
    if has_recordings(runs):
        return under_default_rule(runs)
    others = runs.filter(pl.col("valuation") != DIRECTION)
    if len(others) in (0, len(runs)):
        return runs
    notes.append("The sweep also has the direction rule, which --valuation direction pays by.")
    return others


def _only_federation(runs: pl.DataFrame, axes: Axes) -> dict[str, Any]:
    """Return the settings that define the runs' clients, and refuse runs that differ in them.

    ``axes`` says which columns of ``runs`` are such settings, like the dataset and the partition.
    The result maps each to the one value that all of the runs share.
    """
    federations = runs.select(axes.clients)
    undecided = [axis for axis in axes.trial if federations[axis].n_unique() > 1]
    if undecided:
        options = "".join(
            f"\n  {_option_with_values(axis, federations[axis], axes)}" for axis in undecided
        )
        raise InputError(
            f"a payout is for one federation, and these runs are of {federations.n_unique():,}, "
            f"each with its own clients or valuation. Choose one with:{options}"
        )
    return federations.row(0, named=True)


def _finished_run_ids(runs: pl.DataFrame, notes: list[str]) -> list[str]:
    """Return the ``run_id`` of each row of ``runs`` whose ``status`` is "done".

    If there are other rows, a sentence for the user that counts them by status is appended to
    ``notes``. An ``InputError`` is raised if no run has finished.
    """
    run_ids = runs.filter(status="done")["run_id"].to_list()
    counts = runs.filter(pl.col("status") != "done")["status"].value_counts().sort("status")
    unfinished = ", ".join(f"{count} {status}" for status, count in counts.iter_rows())
    if not run_ids:
        raise InputError(f"none of the chosen runs has finished: {unfinished}")
    if unfinished:
        notes.append(f"Chosen runs that are left out: {unfinished}.")
    return run_ids


def filter_runs(runs: pl.DataFrame, where: Mapping[str, Any]) -> pl.DataFrame:
    """Return the runs whose settings have the values in ``where``, or any value of a list there."""
    selectors = Axes(runs).selectors
    for axis, wanted in where.items():
        if axis not in selectors:
            raise unknown_name_error("axis", axis, selectors)
        values = wanted if isinstance(wanted, list | tuple | set | range) else [wanted]
        if not values:
            raise InputError(f"no value is given for {axis}")
        if axis == "valuation" and len(values) == 1:
            runs = under_rule(runs, *values)
        runs = runs.filter(pl.any_horizontal(_has_value(runs[axis], value) for value in values))
    return runs


def _has_value(axis: pl.Series, value: Any) -> pl.Expr:
    """Return a filter for the rows in which a column has the value that a user typed.

    Letter case may differ, and a path may lack its folder. A value that matches none of the
    column's values, or several, is refused.
    """
    candidates = axis.unique(maintain_order=True).to_list()
    matches = [candidate for candidate in candidates if candidate == value]
    if not matches:
        typed = as_text(value).lower()
        matches = [candidate for candidate in candidates if as_text(candidate).lower() == typed]
    if not matches:
        matches = [candidate for candidate in candidates if _without_folder(candidate) == value]
    if len(matches) > 1:
        raise InputError(f"several runs' {axis.name} is {as_text(value)}; give it in full")
    if not matches:
        listed = join_at_most(map(as_text, candidates), 12)
        raise InputError(f"no run has {axis.name} {as_text(value)}; there is {listed}")
    return pl.col(axis.name).eq_missing(matches[0])


def _without_folder(value: Any) -> Any:
    """Return a setting's value with each absolute path in it shortened to its file name."""
    # A grid may vary a dataset's path, and a statement must hold no absolute one.
    if not isinstance(value, str):
        return value
    return re.sub(r'(^|")/[^"]*/', r"\1", value)


def _option_with_values(axis: str, values: pl.Series, axes: Axes) -> str:
    """Return the command-line option that selects by an axis, followed by the values it takes.

    An axis is a setting that the sweep can vary, such as the seed or the strategy. ``axes`` tells
    which have an option of their own and which need ``--where``. The text is for an error message.
    """
    distinct = values.unique(maintain_order=True)
    if axis in axes.grid:
        settings = [f"{axis}={as_text(_without_folder(value))}" for value in distinct]
        return f"--where {join_at_most(map(shlex.quote, settings), 12)}"
    # Named clients have no α. Another option selects them, so a null is not offered.
    texts = [as_text(_without_folder(value)) for value in distinct.drop_nulls()]
    return f"--{axis.replace('_', '-')} {join_at_most(map(shlex.quote, texts), 12)}"


def _recordings_with_same_names(runs: pl.DataFrame) -> pl.DataFrame:
    """Return the recorded runs whose clients have the same names as those of the paying runs.

    Recordings are pooled by their clients' names, so paying runs whose names differ are refused.

    A recorded run comes from a real Flower federation. The paying runs are those that decide the
    payout, which the column ``pays`` marks.
    """
    first, *others = runs.filter("pays").iter_rows(named=True)
    first_names = set(first["names"])
    for other in others:
        if set(other["names"]) != first_names:
            raise InputError(
                f"the recordings cannot be pooled, because their clients' names differ: "
                f"{_unmatched_names(first, other)}. Name them alike with "
                "`fedsweep rename DIR OLD=NEW`, or choose one with --replicate"
            )
    return runs.filter(pl.Series([set(names) == first_names for names in runs["names"].to_list()]))


def _unmatched_names(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Return a phrase that lists up to ten client names that each of two runs alone has."""
    clauses = []
    for run, other in ((first, second), (second, first)):
        names = sorted(set(run["names"]) - set(other["names"]))
        if names:
            listed = ", ".join(repr(name) for name in names[:10])
            clauses.append(f"only replicate {run['replicate']} ({run['strategy']}) has {listed}")
    return ", and ".join(clauses)


def choose_rounds(
    rounds: tuple[int, int] | None, halting_round: int | None, round_count: int, retrained: bool
) -> tuple[int, int]:
    """Return the first and the last round to pay for, counting from 1.

    Args:
        rounds: The first and last round that the user asks for, or None for all.
        halting_round: A round after which no more are counted, or None.
        round_count: How many rounds the run has.
        retrained: Whether the run retrained every coalition, so that rounds cannot be chosen.
    """
    if retrained and (rounds or halting_round):
        raise InputError("retraining values whole federations, so it has no rounds to choose")
    first, last = rounds or (1, round_count)
    if not 1 <= first <= last <= round_count:
        raise InputError(f"rounds {first}:{last} are not a period within the run's 1:{round_count}")
    if halting_round is not None and not first <= halting_round <= last:
        raise InputError(f"the halting round {halting_round} is not within rounds {first}:{last}")
    return first, halting_round or last
