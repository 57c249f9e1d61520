"""Finds parties that are copies of each other, who would be paid twice for separate claims."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

COPY_CORRELATION = 0.95


def find_copies(correlations: np.ndarray, names: Sequence[str]) -> dict[str, list[str]]:
    """Map each party's name to the names of the other parties that are copies of it.

    ``correlations`` is (parties, parties), between their contributions to a model's predictions.
    Two parties are copies if theirs is very high, and a copy of a copy counts too.
    """
    _, components = connected_components(correlations >= COPY_CORRELATION, directed=False)
    component_of = dict(zip(names, components, strict=True))
    copies = {}
    for name in names:
        copies[name] = [
            other for other in names if other != name and component_of[other] == component_of[name]
        ]
    return copies


def claimant_masks(copies: Mapping[str, Sequence[str]]) -> list[int]:
    """Return for each party a bit mask of itself and its copies, which are paid as one group.

    ``copies`` maps each party's name to the parties whose columns give nearly the same predictions.
    Bit i stands for its i-th key.
    """
    names = list(copies)
    masks = []
    for name in names:
        members = [name, *copies[name]]
        masks.append(sum(1 << names.index(member) for member in members))
    return masks
