"""Checks a statement that pays by rows against the partners' summaries."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
                how_to_check = "naming the summaries checks"
            else:
                how_to_check = "only the partners' files can check"
            notes.append(f"Its amounts follow from its values, which {how_to_check}.")
        return

    checksums = stated.get("summaries")
    if not checksums:
        raise Unverifiable(f"{folder} was not made from summaries")
    for summary in summaries:
        if summary.name not in checksums:
            yield f"it was made without a summary of {summary.name!r}"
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


def _compare_values(summaries: list[Summary], stated: dict[str, Any]) -> Iterator[str]:
    """Compute the partners' values again, and yield a sentence for each saved figure that differs.

    ``summaries`` are the files of sums that all the partners sent, and ``stated`` is the content of
    the payout's statement.json. The shares' simulated intervals are not compared.
    """
    evidence = measure_summaries(summaries, consortium_from(summaries), stated["pooled"], Log())
    facts = json.loads(json.dumps(evidence.facts))
    for party in facts["parties"].values():
        # Its random draws depend on which eigenvectors a machine's linear algebra picks.
        del party["share_interval"]
    keys = ("parties", "scores", "gain_interval", "privacy", "summaries_period")
    recomputed = {key: facts[key] for key in keys}
    for path, ours, theirs in differing_figures(stated, recomputed, ()):
        yield f"statement.json: {figure_name(path)} is {theirs}, but the summaries give {ours}"
