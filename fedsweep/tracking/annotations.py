"""Keeps the notes and tags that a user gives a run in MLflow, when that run is logged again."""

import re
from collections.abc import Mapping, Sequence

from fedsweep.seeds import digest

_DESCRIPTION = "mlflow.note.content"
_FINDINGS_TAG = "fedsweep.findings"
"""The tag that holds the length and the hash of the findings within a report's description."""
_FINDINGS_HEADING = "Findings (a new report replaces these, and keeps your own notes):"
_LONGEST_DESCRIPTION = 4000
REPORT_TAG = "fedsweep.report"
"""The tag that marks the run which holds the report."""
_OUR_TAGS = {"status", "dataset", "strategy", "clients", "provenance", "shard", "error", "model"}
"""The tags that fedsweep gives a run that is training or has failed, or whose model is saved."""
_UNMARKED_FINDINGS = re.compile(r"^    - .*(?:\n    .*)*", re.MULTILINE)
"""Matches the findings in the description of a report that has no ``_FINDINGS_TAG``."""


def users_annotations(tags: Mapping[str, str]) -> dict[str, str]:
    """Return those of a run's tags that a user has set, with the notes in its description."""
    ours = () if REPORT_TAG in tags else _OUR_TAGS
    annotations = {
        key: value
        for key, value in tags.items()
        if key not in ours and not key.startswith(("fedsweep.", "mlflow."))
    }
    notes = _without_findings(tags.get(_DESCRIPTION, ""), tags).strip("\n")
    return annotations | {_DESCRIPTION: notes} if notes.strip() else annotations


def _without_findings(description: str, tags: Mapping[str, str]) -> str:
    """Return a run's description without the findings that fedsweep wrote there.

    Findings that the user has edited count as the user's own text.
    """
    if _FINDINGS_TAG not in tags:
        is_report = REPORT_TAG in tags
        return _UNMARKED_FINDINGS.sub("", description, count=1) if is_report else description
    length = tags[_FINDINGS_TAG].partition(":")[0]
    for heading in re.finditer(re.escape(_FINDINGS_HEADING), description):
        block = description[heading.start() :][: int(length) if length.isdigit() else 0]
        if _fingerprint(block) == tags[_FINDINGS_TAG]:
            return description.replace(block, "")
    return description.replace(_FINDINGS_HEADING, "Earlier findings, with your edits:")


def _fingerprint(block: str) -> str:
    """Return a short text by which this block can be found again in a longer one."""
    return f"{len(block)}:{digest(block)[:12]}"


def merged(annotations: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return several runs' annotations as one. The first run's tags win, and all notes are kept."""
    tags = {key: value for each in reversed(annotations) for key, value in each.items()}
    notes = dict.fromkeys(each[_DESCRIPTION] for each in annotations if _DESCRIPTION in each)
    return tags | {_DESCRIPTION: "\n\n".join(notes)} if notes else tags


def with_findings(annotations: Mapping[str, str], findings: str) -> dict[str, str]:
    """Return a report's tags: the user's, with as much of the findings as fits below the notes."""
    notes = annotations.get(_DESCRIPTION)
    start = f"{notes}\n\n" if notes else ""
    # The description is Markdown, in which indented lines are shown verbatim.
    lines = [_FINDINGS_HEADING, "", *(f"    {line}" for line in findings.splitlines())]
    block = "\n".join(lines)[: max(0, _LONGEST_DESCRIPTION - len(start))].rstrip()
    if len(block) <= len(_FINDINGS_HEADING):
        block = ""
    return {
        **annotations,
        _DESCRIPTION: (start + block).rstrip(),
        _FINDINGS_TAG: _fingerprint(block),
    }
