"""One run of the study: a dataset's columns dealt among an active party and n passive ones.

From *Using the Nucleolus for Incentive Allocation in Vertical Federated Learning*.

For the axiom table, two more parties are trained like any other, one at a time: party n holds
Gaussian noise and party n + 1 holds a copy of party n − 1's columns.
"""

import numpy as np

from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.study.pool import Pool
from fedsweep.vertical.trials import needed_coalitions

NOISE, CLONE = "noise", "clone"


def federations(parties: int) -> dict[str, list[int]]:
    """Who takes part in each row of the axiom table. The first is the experiment proper."""
    real = list(range(parties))
    return {"efficiency": real, "null player": [*real, parties], "symmetry": [*real, parties + 1]}


def party_names(parties: int) -> list[str]:
    return [*(f"H{party + 1}" for party in range(parties)), NOISE, CLONE]


def deal(pool: Pool, parties: int, seed: int) -> VerticalData:
    """Hands that differ by at most one column. A column's indicators stay with its holder."""
    rng = generator("vertical deal", parties, seed)
    active, *hands = (
        [pool.columns[column] for column in sorted(hand)]
        for hand in np.array_split(rng.permutation(len(pool.columns)), parties + 1)
    )
    noise = [Column(NOISE, rng.normal(size=len(pool.labels.values))) for _ in hands[-1]]
    held = zip(party_names(parties), [*hands, noise, hands[-1]], strict=True)
    return VerticalData(pool.labels, active, dict(held), pool.log, pool.groups)


def experiment_coalitions(parties: int, retrain: bool) -> list[int]:
    """What estate and claims need; then each added party singly, and with all the real ones."""
    coalitions = needed_coalitions(parties, retrain)
    for added in 2**parties, 2 ** (parties + 1):
        coalitions += [added, added + 2**parties - 1]
    return coalitions
