"""Sets up one run of the study, in which an active party and n passive ones share the columns.

The experiment is from *Using the Nucleolus for Incentive Allocation in Vertical Federated
Learning*.

For the axiom table, two more parties are trained like any other, one at a time: party n holds
Gaussian noise and party n + 1 holds a copy of party n − 1's columns.
"""

import numpy as np

from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.study.pool import Pool
from fedsweep.vertical.trials import needed_coalitions

NOISE = "noise"
CLONE = "clone"


def axiom_members(parties: int) -> dict[str, list[int]]:
    """Return, by fairness axiom, the indices of the passive parties with which it is tested.

    "efficiency" is the experiment proper, with the real ``parties`` alone. "null player" adds the
    party that holds noise, and "symmetry" adds the clone of the last real party.
    """
    real = list(range(parties))
    return {"efficiency": real, "null player": [*real, parties], "symmetry": [*real, parties + 1]}


def party_names(parties: int) -> list[str]:
    """Return the names H1, H2 and so on of the real passive parties, then "noise" and "clone"."""
    return [*(f"H{party + 1}" for party in range(parties)), NOISE, CLONE]


def partition_columns(pool: Pool, parties: int, seed: int) -> VerticalData:
    """Divide a dataset's columns at random among an active party and ``parties`` passive ones.

    Their numbers of columns differ by at most one, and all one-hot features of a column stay with
    its holder. The result also has a party of noise, and a clone of the last passive party.
    """
    rng = generator("vertical deal", parties, seed)
    holdings = []
    for indices in np.array_split(rng.permutation(len(pool.columns)), parties + 1):
        holdings.append([pool.columns[index] for index in sorted(indices)])
    active, *passive = holdings
    clone = passive[-1]
    noise = [Column(NOISE, rng.normal(size=len(pool.labels.values))) for _ in clone]
    columns_by_party = dict(zip(party_names(parties), [*passive, noise, clone], strict=True))
    return VerticalData(pool.labels, active, columns_by_party, pool.log, pool.groups)


def experiment_coalitions(parties: int, retrain: bool) -> list[int]:
    """Return the bit masks of all coalitions that one run trains.

    First come those that the real parties' payout needs. Then the noise party and the clone each
    train singly, and with all the real parties.
    """
    coalitions = needed_coalitions(parties, retrain)
    all_real = 2**parties - 1
    noise = 2**parties
    clone = 2 ** (parties + 1)
    return [*coalitions, noise, noise + all_real, clone, clone + all_real]
