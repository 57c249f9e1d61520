"""This module holds the words in which a statement explains each rule that values by rounds."""

from collections.abc import Sequence
from typing import NamedTuple

from fedsweep.games.direction import DIRECTION
from fedsweep.metrics import title
from fedsweep.sweep.valuation.runs import BIT_MASK_NOTE, SolvedRuns

_LAST_STEP = (
    "Its share of a run is its total, or zero if that is negative, over the sum of those. Its "
    "share of the budget is the mean over the runs in which the model got better."
)
_SHAPLEY_STEPS = [
    f"tables/utilities.csv holds each coalition's scores in each round. {BIT_MASK_NOTE} "
    "Coalition 0 is the model before the round.",
    "tables/values.csv holds each round's solution of that game. (A prenucleolus has none: it "
    "solves the weighted sum of the rounds' games.)",
    "A client's total in a run is the sum of its values times the round weights, which "
    "statement.json lists. Totals and shares for each run are in tables/runs.csv.",
    _LAST_STEP,
]
_DIRECTION_STEPS = [
    "tables/utilities.csv holds each round's scores in this order: the model before the round, the "
    "model after it, the rule's whole step, its half step, and the half step without each client. "
    f"{BIT_MASK_NOTE}",
    "A client's effect is the loss of the half step without it, less the loss of the half step. A "
    "round's progress is how far the whole step's loss lies below the lowest so far, among the "
    "models before this and earlier rounds, and the earlier whole steps.",
    "tables/values.csv holds each round's progress, divided in proportion to the positive effects.",
    "A client's total in a run is the sum of its values. Totals, shares and the overlap of each "
    "run are in tables/runs.csv.",
    _LAST_STEP,
]
DIRECTION_CONVENTIONS = [
    "rule = direction: a client is valued by how much its update lowers the test loss, with all "
    "updates scaled to one length and weighted by their clients' examples",
    "utility = loss: the direction rule always values by the loss",
    "weights = uniform: every round has weight 1, and counts only for a loss below the lowest so "
    "far",
]
"""A line for each choice that the direction rule makes."""

# The figures are those of docs/explanation/choosing-a-rule.md.
_SHAPLEY_NOISE = (
    "Much of each amount may be noise. Values by round follow the initial model: in trials, "
    "another one moved 2% to 25% of the budget."
)
_DIRECTION_NOISE = (
    "Part of each amount may be noise. The direction rule's values follow the initial model: in "
    "trials, another one moved 0.4% to 12% of the budget."
)


class RuleTexts(NamedTuple):
    """What a statement says about the rule that it pays by."""

    name: str
    """The sentence that names the rule."""
    why: str
    """The paragraph that says how the shares came about."""
    steps: Sequence[str]
    """How to compute the shares by hand."""
    noise: str
    """A warning on how far another initial model moves the shares of real clients."""


def rule_texts(runs: SolvedRuns) -> RuleTexts:
    """Return the words that explain the rule by which ``runs`` were valued."""
    first, last = runs.facts["rounds"]
    rule = runs.facts["federation"]["valuation"]
    if rule == DIRECTION:
        name = "The shares follow the direction rule."
        why = (
            "In each round of training we combined the clients' updates, each at the same length "
            "and weighted by its client's examples, and measured the loss on test data with and "
            "without each. A client is paid by its part in lowering that loss, over rounds "
            f"{first} to {last}. The rule trusts the number of examples that a client states."
        )
        return RuleTexts(name, f"{name} {why}{runs.scope}", _DIRECTION_STEPS, _DIRECTION_NOISE)
    concept = runs.conventions.concept
    values = "Shapley values" if concept == "shapley" else f"the concept {concept}"
    builder = "FedAvg" if rule == "neutral" else "the strategy itself"
    name = f"The shares follow {values} by round, of models that {builder} makes (rule {rule})."
    why = (
        f"In each round of training we scored, by {title(runs.conventions.utility)} on test data, "
        f"the model that each group of clients would have made. A client is paid by {runs.paid_by} "
        f"in that score, over rounds {first} to {last}."
    )
    return RuleTexts(name, f"{name} {why}{runs.scope}", _SHAPLEY_STEPS, _SHAPLEY_NOISE)
