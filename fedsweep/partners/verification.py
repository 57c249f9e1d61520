"""Checks a statement that pays by rows against the partners' summaries."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedsweep.partners.evidence import decimals_of
from fedsweep.partners.summaries.evidence import consortium_from, measure_summaries
from fedsweep.partners.summaries.summary import Summary, period_key
from fedsweep.statements.verify import (
    MALFORMED,
    Unverifiable,
    differing_figures,
    figure_name,
    read_statement,
)
from fedsweep.tables.notices import Log, quoted

_ROUNDED_KEYS = ("parties", "scores", "gain_interval", "p_value")
"""The parts of a statement that are computed, so that their last digit depends on the machine."""


def is_for_period(folder: Path, period: str | None) -> bool:
    """Return whether the payout saved in a folder was computed from summaries of this period.

    Summaries are the files of sums that partners send in place of their rows, and a period is a
    name such as "2026 Q3". The result is False if the folder's statement.json cannot be read.
    """
    try:
        stated = read_statement(folder)
        stated_period = period_key(stated.get("summaries_period"))
        return bool(stated.get("summaries")) and stated_period == period_key(period)
    except (OSError, *MALFORMED):
        return False  # Verifying it will say what is wrong with it.


def compare_with_summaries(
    summaries: list[Summary], folder: Path, notes: list[str], stated: dict[str, Any]
) -> Iterator[str]:
    """Yield a sentence for each way in which a statement disagrees with partners' summaries.

    Each summary must be one that the statement was made from. Given every partner's summary, the
    values are computed again too. ``stated`` is the content of statement.json in ``folder``.
    Remarks on what was and was not checked are appended to ``notes``.

    A statement is the saved report of who is paid what, and a summary is the file of sums that a
    partner sent in place of its rows.
    """
    if not summaries:
        if stated.get("method") == "rows":
            if stated["summaries"]:
                period = stated.get("summaries_period")
                needed = f"their summaries of {period!r}" if period else "their summaries"
            else:
                needed = "their files"
            notes.append(f"The partners' values are taken as stated. Checking them takes {needed}.")
        return

    checksums = stated.get("summaries")
    if not checksums:
        raise Unverifiable(f"{folder} was not made from summaries")
    for summary in summaries:
        if summary.name not in checksums:
            yield f"it was made without a summary of {summary.name!r}"
        elif period_key(summary.period) != period_key(stated.get("summaries_period")):
            yield f"the summary of {summary.name!r} is for another period than this statement"
        elif summary.checksum != checksums[summary.name]:
            yield f"the summary of {summary.name!r} is not the one that it was made from"
        else:
            notes.append(f"It was made from this summary of {summary.name!r}.")

    given = {summary.name for summary in summaries}
    lacking = [name for name in checksums if name not in given]
    if lacking:
        notes.append(f"To check its values too, add the summaries of {quoted(lacking, 10)}.")
    if given == checksums.keys():
        yield from _compare_values(summaries, stated)
        notes.append("Its values were computed again from all the partners' summaries.")


def _compare_values(summaries: list[Summary], stated: dict[str, Any]) -> Iterator[str]:
    """Compute the partners' values again, and yield a sentence for each saved figure that differs.

    ``summaries`` are the files of sums that all the partners sent, and ``stated`` is the content of
    the payout's statement.json.
    """
    evidence = measure_summaries(summaries, consortium_from(summaries), stated["pooled"], Log())
    facts = json.loads(json.dumps(evidence.facts))
    if "p_value" not in stated:
        for party in facts["parties"].values():
            # Under the second rules, its random draws depended on the machine's BLAS library.
            del party["share_interval"]
    recomputed = {key: facts[key] for key in (*_ROUNDED_KEYS, "privacy", "summaries_period")}
    for path, ours, theirs in differing_figures(stated, recomputed, ()):
        if path[0] not in _ROUNDED_KEYS or not _differ_by_rounding(path, ours, theirs):
            yield f"statement.json: {figure_name(path)} is {theirs}, but the summaries give {ours}"


def _differ_by_rounding(path: tuple[Any, ...], ours: Any, theirs: Any) -> bool:
    """Return whether two versions of the figure at ``path`` differ only in the last digit."""
    if not isinstance(ours, float) or not isinstance(theirs, int | float):
        return False
    key = [part for part in path if isinstance(part, str)][-1]
    if key == "p_value":
        return math.isclose(ours, theirs, rel_tol=0.01)
    return abs(ours - theirs) < 1.5 * 10 ** -decimals_of(key)
