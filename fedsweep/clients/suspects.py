"""Lists the mistakes that a partner's table might hold, each with its correction.

A difference between partners proves nothing, since real sites differ. ``mistakes.py`` tries each
correction, and decides on that evidence.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, permutations

import numpy as np

from fedsweep.clients.sites import Sites
from fedsweep.tables.encoding import Column
from fedsweep.tables.notices import quoted
from fedsweep.tables.scales import MOST_LEVELS, find_other_scale, typical_size
from fedsweep.tables.spelling import in_natural_order

FEWEST_ROWS = 10
"""A partner with fewer values in a column gives too little evidence to be suspected."""
_SURELY_SEEN = 8
"""A partner that should have a value this often, but never has it, does not use that value."""
_MOST_RECODED = 3
_MOST_SWAPPED_CLASSES = 4
"""With up to this many classes, a partner is suspected of swapping any two."""
_MIRRORED = 0.25
"""A column's rate mirrors the others' if swapping its codes brings it this much nearer theirs."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """A mistake that some partners may have made in one column.

    Attributes:
        kind: The name of the message that describes it, such as "other scale".
        column: The column's position among the features, or None for the label.
        owners: The numbers of the partners that would have made it.
        correct: Maps their values in the column to the corrected ones.
        visible: Whether the column's values alone suggest the mistake. If not, every partner is
            suspected of it.
        other: The number of a partner that has the column as most do.
        example: What the values look like, for the terminal.
        stark: Whether the values are beyond anything that differences between sites explain.
    """

    kind: str
    column: int | None
    owners: tuple[int, ...]
    correct: Callable[[np.ndarray], np.ndarray]
    visible: bool = True
    other: int | None = None
    example: str = ""
    stark: bool = False

    def corrected(self, sites: Sites) -> Sites:
        """Return the partners' tables with the mistake undone."""
        rows = np.isin(sites.owners, self.owners)
        columns = list(sites.examples)
        values = (sites.labels if self.column is None else columns[self.column].values).copy()
        values[rows] = self.correct(values[rows])
        if self.column is None:
            return replace(sites, labels=values)
        columns[self.column] = replace(columns[self.column], values=values)
        return replace(sites, examples=columns)


def find_suspects(sites: Sites) -> Iterator[Suspect]:
    """Yield every suspected mistake in the partners' tables, whose examples must be columns."""
    spans = sites.spans()
    label = Column("", sites.labels, names=sites.classes)
    for position, column in [*enumerate(sites.examples), (None, label)]:
        parts = {owner: column.values[span][~column.blank(span)] for owner, span in spans.items()}
        parts = {owner: part for owner, part in parts.items() if len(part) >= FEWEST_ROWS}
        if len(parts) < 2:
            continue
        if not column.categories:
            yield from _other_units(position, parts)
        if position is None:
            yield from _reversed_labels(sites, parts)
        else:
            yield from _swapped_codes(position, parts)
        if position is not None or len(sites.classes) > 2:
            yield from _other_codes(position, column, parts)


def _other_units(position: int | None, parts: dict[int, np.ndarray]) -> Iterator[Suspect]:
    """Yield the partners whose values in a numeric column lie on a scale of their own, if any."""
    if len(np.unique(np.concatenate(list(parts.values())))) <= 2 * MOST_LEVELS:
        return  # So few values are probably codes, even if some partners have their own.
    sizes = {owner: typical_size(np.abs(part), most_codes=3) for owner, part in parts.items()}
    found = find_other_scale({owner: size for owner, size in sizes.items() if size})
    if found:
        divide = partial(np.multiply, 1 / found.ratio)
        yield Suspect(
            "other scale",
            position,
            found.odd,
            divide,
            other=found.usual,
            example=found.example,
            stark=found.stark,
        )


def _swapped_codes(position: int, parts: dict[int, np.ndarray]) -> Iterator[Suspect]:
    """Yield, for a column of two values, each partner that may have them the other way round."""
    codes = np.unique(np.concatenate([np.unique(part) for part in parts.values()]))
    if len(codes) != 2:
        return
    rates = {owner: np.mean(part == codes[1]) for owner, part in parts.items()}
    for owner, rate in rates.items():
        usual = np.median([rates[other] for other in rates if other != owner])
        nearer_by = abs(rate - usual) - abs(1 - rate - usual)
        if 0 < rate < 1 and nearer_by > -_MIRRORED:
            swap = partial(_recoded, dict(zip(codes, codes[::-1], strict=True)))
            yield Suspect("swapped codes", position, (owner,), swap, bool(nearer_by > _MIRRORED))


def _reversed_labels(sites: Sites, parts: dict[int, np.ndarray]) -> Iterator[Suspect]:
    """Yield each partner, with each way in which its labels may be the wrong way round."""
    classes = sorted(range(len(sites.classes)), key=lambda k: in_natural_order(sites.classes[k]))
    recodings: list[dict[float, float]] = [dict(zip(classes, classes[::-1], strict=True))]
    if 2 < len(classes) <= _MOST_SWAPPED_CLASSES:
        recodings += [{one: other, other: one} for one, other in combinations(classes, 2)]
    for owner, part in parts.items():
        if not np.ptp(part):
            continue
        corrections = [partial(_recoded, recoding) for recoding in recodings]
        if sites.regression:
            corrections = [partial(np.subtract, 2 * np.median(part))]
        for correct in corrections:
            yield Suspect("contrary labels", None, (owner,), correct, visible=False)


def _other_codes(
    position: int | None, column: Column, parts: dict[int, np.ndarray]
) -> Iterator[Suspect]:
    """Yield the partners that have as many codes as most do but not the same, as 1/2 for 0/1."""
    shares = {}
    for owner, part in parts.items():
        codes, counts = np.unique_counts(part)
        if 2 <= len(codes) <= MOST_LEVELS:
            shares[owner] = dict(zip(codes.tolist(), counts / len(part), strict=True))
    levels = {owner: frozenset(c for c in own if own[c] >= 0.02) for owner, own in shares.items()}
    agreeing = Counter(levels.values())
    # Where no two partners agree, the values are their own, such as their wards.
    if not levels or (len(parts) > 2 and max(agreeing.values()) < max(2, len(parts) / 2)):
        return
    usual = max(levels, key=lambda owner: (agreeing[levels[owner]], len(parts[owner])))

    def lacks(one: int, other: int) -> bool:
        """Return whether partner ``one`` never has values that are common at partner ``other``."""
        unused = sum(share for code, share in shares[other].items() if code not in shares[one])
        return unused * len(parts[one]) >= _SURELY_SEEN and unused >= 0.05

    def name(code: float) -> str:
        """Return a code as the table has it."""
        return column.names[int(code)] if column.names else f"{code:g}"

    owners_by_codes: dict[frozenset[float], list[int]] = {}
    for owner, own in levels.items():
        if len(own) == len(levels[usual]) and lacks(owner, usual) and lacks(usual, owner):
            owners_by_codes.setdefault(own, []).append(owner)
    for own, owners in owners_by_codes.items():
        theirs, usuals = (
            sorted(codes, key=lambda code: in_natural_order(name(code)))
            for codes in (own, levels[usual])
        )
        example = f"it has {quoted(map(name, theirs), 7)}, and the other "
        example += quoted(map(name, usuals), 7)
        for recoding in _recodings(theirs, usuals):
            correct = partial(_recoded, recoding)
            yield Suspect(
                "other coding", position, tuple(owners), correct, other=usual, example=example
            )


def _recodings(theirs: list[float], usuals: list[float]) -> list[dict[float, float]]:
    """Return the likely ways to map one sorted list of codes to another of the same length.

    The codes may count from another number, or those that differ may be other words.
    """
    recodings = [dict(zip(theirs, usuals, strict=True))]
    own = [code for code in theirs if code not in usuals]
    if len(own) <= _MOST_RECODED:
        for lacking in permutations(code for code in usuals if code not in theirs):
            recodings.append(dict(zip(own, lacking, strict=True)))
    return recodings


def _recoded(new_by_old: dict[float, float], values: np.ndarray) -> np.ndarray:
    """Return the values with each code in ``new_by_old`` replaced."""
    return np.select([values == old for old in new_by_old], list(new_by_old.values()), values)
