"""Clients whose columns or labels mean something other than the rest's do.

Real sites differ, so each check looks for the mark of a mistake: a clean factor between two sets of
clients, one set of codes in place of another, or labels that run against the others'.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from fedsweep.tables.encoding import Column, encode
from fedsweep.tables.labels import Labels
from fedsweep.tables.notices import quoted
from fedsweep.tables.table import Table

_FEWEST_ROWS, _MOST_LEVELS = 10, 7
OTHER_UNIT, _SPREAD = 1.8, 4.0
"""The least ratio of medians, or where values have both signs of spreads, that is a doubt."""
_YEARS = 1000
"""Numbers above this are no codes, and may be the years in which each client was at work."""
_SURELY_SEEN = 8
"""A client that lacks a value, of which it should have had so many, does not use it."""
_CONTRARY, _STANDARD_ERRORS = -0.1, 4
_MOST_ROWS, _MOST_COMPARED = 50_000, 5000


def doubt_differences(
    table: Table, columns: Sequence[Column], labels: Labels, names: dict[int, str]
) -> None:
    """``names`` has each owner as a message calls it."""
    every = ((names[owner], np.flatnonzero(table.owners == owner)) for owner in names)
    rows = {name: pl.Series(own[:: 1 + len(own) // _MOST_COMPARED]) for name, own in every}
    # Where the user has sorted the classes into two sides, their names do not matter.
    label = [labels.name] if labels.regression or (labels.classes and not labels.positive) else []
    numbers = (pl.Series(c.name, c.values, nan_to_null=True) for c in columns if not c.categories)
    others = (table.raw[name] for name in [*(c.name for c in columns if c.categories), *label])
    for column in chain(numbers, others):
        parts = {name: column.gather(own).drop_nulls() for name, own in rows.items()}
        parts = {name: part for name, part in parts.items() if len(part) >= _FEWEST_ROWS}
        _doubt_coding(table, column.name, parts)
        if column.dtype.is_numeric():
            scales = {name: typical_size(part.to_numpy()) for name, part in parts.items()}
            if found := other_scale({name: scale for name, scale in scales.items() if scale}):
                table.doubt("other scale", column.name, **found)


class TypicalSize(NamedTuple):
    """How large a client's values of a column are. The last two are of the positive ones."""

    rows: int
    signed: bool
    spread: float
    median: float
    log_spread: float

    def rounded(self) -> "TypicalSize":
        """Return the scale to two digits, which is enough to compare units by."""
        spread, median, log_spread = (float(f"{number:.2g}") for number in self[2:])
        return TypicalSize(self.rows, self.signed, spread, median, log_spread)


def typical_size(values: np.ndarray) -> TypicalSize | None:
    """None for a few values, which are codes."""
    if len(np.unique(values)) <= _MOST_LEVELS:
        return None
    logs = np.log(values[values > 0]) if values.max() > 0 else np.zeros(1)
    signed, median = bool((values < 0).mean() > 0.05), float(np.exp(np.median(logs)))
    return TypicalSize(len(values), signed, _spread(values), median, _spread(logs))


def other_scale(scales: Mapping[str, TypicalSize]) -> dict[str, str] | None:
    """A client whose values are in another unit, and one of the others, as a notice's facts."""
    what, least = "median", np.log(OTHER_UNIT)
    if any(scale.signed for scale in scales.values()):
        what, least = "spread", np.log(_SPREAD)
        scales = {client: scale for client, scale in scales.items() if scale.rows >= 30}
    elif scales:
        least = max(least, 2 * np.median([scale.log_spread for scale in scales.values()]))
    sizes = {client: getattr(scale, what) for client, scale in scales.items()}
    clients = sorted((client for client in sizes if sizes[client] > 0), key=sizes.__getitem__)
    gaps = np.diff(np.log([sizes[client] for client in clients]))
    # Sites of many sizes lie all along a line, and two units lie in two clusters.
    if gaps.max(initial=0) <= max(least, 0.45 * gaps.sum()):
        return None
    sides = clients[: gaps.argmax() + 1], clients[gaps.argmax() + 1 :]
    (odd, *_), (usual, *_) = sorted(sides, key=lambda side: (len(side), scales[side[0]].rows))
    example = f"its {what} is {sizes[odd]:.4g} there, and {sizes[usual]:.4g} at the other"
    return {"client": odd, "other": usual, "example": example}


def _spread(values: np.ndarray) -> float:
    """The standard deviation, as the quartiles give it."""
    ordered = np.sort(values)
    return float((ordered[-1 - len(values) // 4] - ordered[len(values) // 4]) / 1.349)


def _doubt_coding(table: Table, name: str, parts: dict[str, pl.Series]) -> None:
    shares = {
        client: dict(part.rename("value").value_counts(normalize=True).rows())
        for client, part in parts.items()
        if 2 <= part.n_unique() <= _MOST_LEVELS
        and not (part.dtype.is_numeric() and (part > _YEARS).any())
    }
    levels = {c: frozenset(v for v in own if own[v] >= 0.02) for c, own in shares.items()}
    sharing = {c: list(levels.values()).count(own) for c, own in levels.items()}
    # Where no two clients agree, the values are their own, such as their wards.
    if len(parts) > 2 and max(sharing.values(), default=0) < 2:
        return
    usual = max(shares, key=lambda client: (sharing[client], len(parts[client])), default="")

    def lacks(one: str, other: str) -> bool:
        unused = sum(share for value, share in shares[other].items() if value not in shares[one])
        return unused * len(parts[one]) >= _SURELY_SEEN and unused >= 0.05

    for client in shares:
        if (
            len(levels[client]) == len(levels[usual])
            and lacks(client, usual)
            and lacks(usual, client)
        ):
            own, theirs = (quoted(_written(levels[c]), _MOST_LEVELS) for c in (client, usual))
            example = f"it has {own}, and the other {theirs}"
            table.doubt("other coding", name, client=client, other=usual, example=example)
            return


def _written(values: frozenset[str | float]) -> list[str]:
    return [value if isinstance(value, str) else f"{value:g}" for value in sorted(values)]


def doubt_contrary_labels(
    table: Table, columns: Sequence[Column], labels: Labels, names: dict[int, str], rows: np.ndarray
) -> None:
    """Score each client's ``rows`` by the others' correlations of the columns with the label."""
    rows = rows[:_MOST_ROWS]
    x, y = encode(list(columns), rows, rows).T, labels.values[rows]
    y = (
        pl.Series(y).rank().to_numpy()[:, None]
        if labels.regression
        else y[:, None] == np.unique(y)[:20]
    )
    parts = {}
    for owner, client in names.items():
        if (own := table.owners[rows] == owner).sum() >= _FEWEST_ROWS:
            parts[client] = x[own] - x[own].mean(axis=0), y[own] - y[own].mean(axis=0)

    def lengths(client: str, direction: np.ndarray) -> float:
        return float(
            np.linalg.norm(parts[client][0] @ direction) * np.linalg.norm(parts[client][1])
        )

    moments = {client: (len(xs), xs.T @ ys) for client, (xs, ys) in parts.items()}
    if odd := contrary_client(moments, lengths):
        table.doubt("contrary labels", labels.name, client=odd)


def contrary_client(
    moments: Mapping[str, tuple[float, np.ndarray]], lengths: Callable[[str, np.ndarray], float]
) -> str | None:
    """Each client has its rows and Xᵀy. ``lengths`` gives |X × direction| × |y| for one of them."""
    # Beyond a few hundred rows each client has one vote, so that a large one can be outvoted.
    votes = {client: moment * min(1, 200 / rows) for client, (rows, moment) in moments.items()}
    contrary, everyone = {}, sum(votes.values())
    for client, (rows, moment) in moments.items():
        direction = everyone - votes[client]
        match = np.vdot(direction, moment) / (lengths(client, direction) or 1)
        if match < min(_CONTRARY, -_STANDARD_ERRORS / np.sqrt(rows)):
            contrary[client] = match
    return min(contrary, key=contrary.__getitem__, default=None)
