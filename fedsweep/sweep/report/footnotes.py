"""This module words the footnote by which each table and figure names its conventions.

A report has two kinds of share. Those of a payout count all rounds, and ignore the config's
``report`` section. Those of the paper follow that section, and stop at a halting round.
"""

from collections.abc import Iterator

from fedsweep.games.direction import DIRECTION
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.valuation.conventions import Conventions

NO_SHARES = "Convention: none applies."
_OPTIONS = ("utility", "empty", "round_scale", "weights", "negatives", "concept")
_DIRECTION = "utility = loss, weights = uniform"


def payout_shares(measures: Measures) -> str:
    """Return the footnote for results that rest on a payout's shares."""
    return _footnote(measures, "a payout's", measures.contributions.paying, "all rounds")


def paper_shares(measures: Measures) -> str:
    """Return the footnote for results that rest on the paper's shares."""
    is_fitted = measures.runs["optimal_round"].count() > 0
    rounds = "rounds up to each strategy's R" if is_fitted else "all rounds"
    return _footnote(measures, "the paper's", measures.conventions, rounds)


def _footnote(measures: Measures, whose: str, conventions: Conventions, rounds: str) -> str:
    """Return a footnote that lists the conventions. ``rounds`` applies unless they fix the last."""
    if conventions.halting_round:
        rounds = f"rounds 1 to {conventions.halting_round}"
    if measures.sample.valuation == DIRECTION:
        return f"Convention: the direction rule's shares, with {_DIRECTION}, {rounds}."
    text = f"Convention: {whose} shares, with {_listed(conventions, _OPTIONS)}, {rounds}."
    if DIRECTION in measures.runs["valuation"]:
        text += f" The direction rule always has {_DIRECTION}."
    return text


def _listed(conventions: Conventions, options: tuple[str, ...]) -> str:
    """Return the values of these options, as in "empty = omit, round_scale = unit"."""
    return ", ".join(f"{option} = {getattr(conventions, option)}" for option in options)


def _differing_options(measures: Measures) -> tuple[str, ...]:
    """Return the options in which the paper's shares differ from a payout's."""
    paper, paying = measures.conventions, measures.contributions.paying
    return tuple(name for name in _OPTIONS if getattr(paper, name) != getattr(paying, name))


def paper_convention_remark(measures: Measures) -> str:
    """Return a remark to end a finding on the paper's shares, or "" if a payout's are the same."""
    differing = _differing_options(measures)
    return f" This is with {_listed(measures.conventions, differing)}." if differing else ""


def two_conventions(measures: Measures) -> Iterator[str]:
    """Yield a finding that says that the report uses two conventions, if it does."""
    differing = _differing_options(measures)
    if differing and measures.sample.valuation != DIRECTION:
        yield (
            "This report uses two conventions. What it says of payouts is with "
            f"{_listed(measures.contributions.paying, differing)}. The paper's tables and figures "
            f"are with {_listed(measures.conventions, differing)}. Each names its own."
        )
