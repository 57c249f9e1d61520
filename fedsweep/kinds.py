"""The one place where products register with the shared packages.

It lists each kind of study with the code that runs and shows it, and each payout method with the
code that solves it. The parts are named by import path. So the shared packages import no product,
and reading a folder loads nothing that runs one.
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
    earlier_evidence: str | None
    """The function that reads the evidence in a statement of format 1 or 2."""


KINDS = {
    "horizontal": Kind(
        "sweep.study:HorizontalStudy",
        "sweep.analysis.exports",
        "sweep.mlflow_runs:entries",
        "sweep.report.page:compose",
        "sweep.valuation.earlier:earlier_evidence",
    ),
    "vertical": Kind(
        "vertical.study.runs:VerticalStudy",
        "vertical.study.analysis",
        "vertical.study.mlflow_runs:entries",
        "vertical.study.report:compose",
        "vertical.earlier:earlier_evidence",
    ),
    "tuning": Kind(None, "sweep.tuning.exports", "sweep.tuning.mlflow_runs:entries", None, None),
}

METHODS = {
    "rounds": "fedsweep.sweep.valuation.rounds:solve",
    "retrain": "fedsweep.sweep.valuation.retraining:solve",
    "vertical": "fedsweep.vertical.valuation:solve",
    "rows": "fedsweep.partners.valuation:solve",
}
"""By the ``method`` in a statement, the function that turns its evidence into a valuation."""
METHODS_WITHOUT_GAMES = {"rows"}
"""The methods whose statements hold each party's value, and no table of games."""


def solver_of(method: str) -> Any:
    """Import the function that solves a payout method's evidence."""
    return pkgutil.resolve_name(METHODS[method])


def part_of(kind: str, part: str) -> Any:
    """Import one part of a kind of study, which must have that part."""
    paths = {name: path for name, each in KINDS.items() if (path := getattr(each, part))}
    if kind not in paths:
        raise unknown("kind of study", kind, paths)
    return pkgutil.resolve_name(f"fedsweep.{paths[kind]}")
