"""Checking a statement by rows against the partners' summaries."""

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
    """Return whether a statement was made from summaries of this period."""
    try:
        stated = read_statement(folder)
        own_period = period_key(stated.get("summaries_period"))
        return bool(stated.get("summaries")) and own_period == period_key(period)
    except (OSError, *MALFORMED):
        return False  # Verifying it will say what is wrong with it.


def compare_with_summaries(
    summaries: list[Summary], folder: Path, notes: list[str], stated: dict[str, Any]
) -> Iterator[str]:
    """Yield each summary that a statement did not use, and with all of them each wrong value."""
    if not summaries:
        if stated.get("method") == "rows":
            source = (
                "naming the summaries checks"
                if stated["summaries"]
                else "only the partners' files can check"
            )
            notes.append(f"Its amounts follow from its values, which {source}.")
        return
    if not (checksums := stated.get("summaries")):
        raise Unverifiable(f"{folder} was not made from summaries")
    for summary in summaries:
        if summary.name not in checksums:
            yield f"it was made without a summary of {summary.name!r}"
        elif summary.checksum != checksums[summary.name]:
            yield f"the summary of {summary.name!r} is not the one that it was made from"
        else:
            notes.append(f"It was made from this summary of {summary.name!r}.")
    given = {summary.name for summary in summaries}
    if lacking := [name for name in checksums if name not in given]:
        notes.append(f"To check its values too, add the summaries of {quoted(lacking, 10)}.")
    if given != checksums.keys():
        return
    evidence = measure_summaries(summaries, consortium_from(summaries), stated["pooled"], Log())
    right = json.loads(json.dumps(evidence.facts))
    for party in right["parties"].values():
        del party["share_interval"]  # Its draws depend on how a machine turns the axes.
    keys = "parties", "scores", "gain_interval", "privacy", "summaries_period"
    for path, ours, theirs in differing_figures(stated, {key: right[key] for key in keys}, ()):
        yield f"statement.json: {figure_name(path)} is {theirs}, but the summaries give {ours}"
