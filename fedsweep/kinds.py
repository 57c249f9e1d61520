"""The kinds of study, and the code that runs and shows each.

The parts are named by import path, so that reading a folder loads nothing that runs one.
"""

import pkgutil
from typing import Any, NamedTuple

from fedsweep.errors import unknown


class Kind(NamedTuple):
    study: str | None
    """The ``Study`` that ``fedsweep run`` makes of a config."""
    exports: str
    """The module with the ``TABLES`` that ``fedsweep export`` prints, and its ``export``."""
    entries: str
    """The function that turns stored rows into MLflow runs."""
    report: str | None
    """The function that composes the report's page and its summary."""


KINDS = {
    "horizontal": Kind(
        "studies.horizontal.study:HorizontalStudy",
        "analysis.exports",
        "tracking.horizontal:entries",
        "reports.horizontal:compose",
    ),
    "vertical": Kind(
        "studies.vertical.study:VerticalStudy",
        "analysis.vertical",
        "tracking.vertical:entries",
        "reports.vertical.report:compose",
    ),
    "tuning": Kind(None, "analysis.trials", "tracking.trials:entries", None),
}


def part_of(kind: str, part: str) -> Any:
    """Import one part of a kind of study, which must have that part."""
    paths = {name: path for name, each in KINDS.items() if (path := getattr(each, part))}
    if kind not in paths:
        raise unknown("kind of study", kind, paths)
    return pkgutil.resolve_name(f"fedsweep.{paths[kind]}")
