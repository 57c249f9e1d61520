"""The methods by which a payout can be decided."""

from collections.abc import Callable

from fedsweep.valuation import retraining, rounds, vertical
from fedsweep.valuation.evidence import Evidence
from fedsweep.valuation.result import Valuation

METHODS: dict[str, Callable[[Evidence], Valuation]] = {
    "rounds": rounds.solve,
    "retrain": retraining.solve,
    "vertical": vertical.solve,
}
"""Each method's solver, by the ``method`` in a statement. Paying and verifying both call it."""
