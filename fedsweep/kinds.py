"""The one place where products register with the shared packages.

It lists each kind of study with the code that runs and shows it, and each payout method with the
code that solves it. The parts are named by import path. So the shared packages import no product,
and reading a folder loads nothing that runs one.
"""

import pkgutil
from typing import Any, NamedTuple

from fedsweep.errors import unknown_name_error


class Kind(NamedTuple):
    """What one kind of study declares to the shared packages.

    All fields but ``compared_axes`` are import paths inside ``fedsweep``. A path is None if the
    kind has no such part.
    """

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
    compared_axes: tuple[str, ...] = ()
    """The plan's columns whose values are compared with each other on the same clients.

    If a study varies one of them, MLflow's saved view shows only runs with the same clients.
    """


KINDS = {
    "horizontal": Kind(
        study="sweep.study:HorizontalStudy",
        exports="sweep.analysis.exports",
        entries="sweep.mlflow_runs:entries",
        report="sweep.report.page:compose",
        earlier_evidence="sweep.valuation.earlier:earlier_evidence",
        compared_axes=("strategy", "replicate"),
    ),
    "vertical": Kind(
        study="vertical.study.runs:VerticalStudy",
        exports="vertical.study.analysis",
        entries="vertical.study.mlflow_runs:entries",
        report="vertical.study.report:compose",
        earlier_evidence="vertical.earlier:earlier_evidence",
    ),
    "tuning": Kind(
        study=None,
        exports="sweep.tuning.exports",
        entries="sweep.tuning.mlflow_runs:entries",
        report=None,
        earlier_evidence=None,
    ),
}
DEFAULT_KIND = "horizontal"
"""The kind of a config that has no ``kind`` key."""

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
    """Import and return the function that computes each party's value for a payout method.

    ``method`` is "rounds", "retrain", "vertical" or "rows". The function takes the evidence, which
    is the measurements saved with a payout, such as coalitions' scores.
    """
    return pkgutil.resolve_name(METHODS[method])


def part_of(kind: str, part: str) -> Any:
    """Import and return the class, module or function that does one job for a kind of study.

    ``kind`` is "horizontal", "vertical" or "tuning". ``part`` names the job by a field of ``Kind``,
    such as "report" for the function that composes the report. An ``InputError`` is raised if the
    kind is unknown or has no such part.
    """
    paths = {
        name: getattr(declared, part) for name, declared in KINDS.items() if getattr(declared, part)
    }
    if kind not in paths:
        raise unknown_name_error("kind of study", kind, paths)
    return pkgutil.resolve_name(f"fedsweep.{paths[kind]}")
