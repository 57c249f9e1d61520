"""This module finds clients whose columns or labels mean something different from the others'.

Real sites differ, so each check looks for the mark of a mistake: a clean factor between two sets of
clients, one set of codes in place of another, or labels that run against the others'.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fedsweep.tables.encoding import Column, encode
from fedsweep.tables.labels import Labels
from fedsweep.tables.notices import quoted
from fedsweep.tables.table import Table

_FEWEST_ROWS = 10
_MOST_LEVELS = 7
"""A column with no more distinct values than this is taken to hold codes."""
OTHER_UNIT = 1.8
"""The least ratio between two medians that suggests different units."""
_OTHER_UNIT_SPREAD = 4.0
"""The least ratio between two spreads that suggests different units, for values of both signs."""
_YEARS = 1000
"""Numbers above this are no codes, and may be the years in which each client was at work."""
_SURELY_SEEN = 8
"""If a client would be expected to have a value this often but never has it, it does not use it."""
_CONTRARY = -0.1
_STANDARD_ERRORS = 4
"""Labels are contrary if their correlation is below ``_CONTRARY``, and this far below zero."""
_MOST_ROWS = 50_000
_MOST_COMPARED = 5000


def check_units_and_codes(
    table: Table, columns: Sequence[Column], labels: Labels, names: dict[int, str]
) -> None:
    """Log a failed data check for each column in which a client uses another unit or other codes.

    The label is checked too. ``names`` maps each client's number to its name in messages.
    """
    sampled_rows = {}
    for owner, client in names.items():
        rows = np.flatnonzero(table.owners == owner)
        sampled_rows[client] = pl.Series(rows[:: 1 + len(rows) // _MOST_COMPARED])
    for column in _columns_to_compare(table, columns, labels):
        parts = {client: column.gather(rows).drop_nulls() for client, rows in sampled_rows.items()}
        parts = {client: part for client, part in parts.items() if len(part) >= _FEWEST_ROWS}
        _check_coding(table, column.name, parts)
        if column.dtype.is_numeric():
            scales = {client: typical_size(part.to_numpy()) for client, part in parts.items()}
            facts = find_other_scale({client: scale for client, scale in scales.items() if scale})
            if facts:
                table.doubt("other scale", column.name, **facts)


def _columns_to_compare(
    table: Table, columns: Sequence[Column], labels: Labels
) -> Iterator[pl.Series]:
    """Yield each column whose units or codes are to be compared between clients.

    The numeric features come first, then the categorical features as text, and last the label. The
    label is left out if its classes have been sorted into positive and negative, since their names
    then do not matter.
    """
    for column in columns:
        if not column.categories:
            yield pl.Series(column.name, column.values, nan_to_null=True)
    for column in columns:
        if column.categories:
            yield table.raw[column.name]
    # Where the user has sorted the classes into two sides, their names do not matter.
    if labels.regression or (labels.classes and not labels.positive):
        yield table.raw[labels.name]


class TypicalSize(NamedTuple):
    """The magnitude of one client's values in a column, from which units can be compared.

    ``signed`` says whether over 5% of the values are negative, and ``spread`` is a robust standard
    deviation. ``median`` and ``log_spread``, the spread of the logarithms, describe only the
    positive values.
    """

    rows: int
    signed: bool
    spread: float
    median: float
    log_spread: float

    def rounded(self) -> "TypicalSize":
        """Return a copy of these statistics of a column, rounded to two significant digits.

        The fields ``spread``, ``median`` and ``log_spread`` are rounded. That is precise enough to
        tell whether two clients measure the column in different units.
        """
        spread, median, log_spread = (float(f"{number:.2g}") for number in self[2:])
        return TypicalSize(self.rows, self.signed, spread, median, log_spread)


def typical_size(values: np.ndarray) -> TypicalSize | None:
    """Return the median and spread of a column's values.

    Returns None if there are so few distinct values that they are probably codes.
    """
    if len(np.unique(values)) <= _MOST_LEVELS:
        return None
    logs = np.log(values[values > 0]) if values.max() > 0 else np.zeros(1)
    signed = bool((values < 0).mean() > 0.05)
    median = float(np.exp(np.median(logs)))
    return TypicalSize(
        len(values), signed, _robust_deviation(values), median, _robust_deviation(logs)
    )


def find_other_scale(scales: Mapping[str, TypicalSize]) -> dict[str, str] | None:
    """Find a client whose values in a column seem to be in another unit than the others'.

    ``scales`` maps each client's name to the median and spread of its values. Returns None if there
    is no such client. Otherwise the dict has that client's name under ``client``, the name of a
    client with the usual unit under ``other``, and a phrase that compares their medians or spreads
    under ``example``.
    """
    statistic = "median"
    least_gap = np.log(OTHER_UNIT)
    if any(scale.signed for scale in scales.values()):
        statistic = "spread"
        least_gap = np.log(_OTHER_UNIT_SPREAD)
        scales = {client: scale for client, scale in scales.items() if scale.rows >= 30}
    elif scales:
        least_gap = max(least_gap, 2 * np.median([scale.log_spread for scale in scales.values()]))
    sizes = {client: getattr(scale, statistic) for client, scale in scales.items()}
    clients = sorted((client for client in sizes if sizes[client] > 0), key=sizes.__getitem__)
    gaps = np.diff(np.log([sizes[client] for client in clients]))
    # Sites of many sizes lie all along a line, and two units lie in two clusters.
    if gaps.max(initial=0) <= max(least_gap, 0.45 * gaps.sum()):
        return None
    split = gaps.argmax() + 1
    clusters = clients[:split], clients[split:]
    minority, majority = sorted(clusters, key=lambda side: (len(side), scales[side[0]].rows))
    odd, usual = minority[0], majority[0]
    example = f"its {statistic} is {sizes[odd]:.4g} there, and {sizes[usual]:.4g} at the other"
    return {"client": odd, "other": usual, "example": example}


def _robust_deviation(values: np.ndarray) -> float:
    """Return a robust estimate of the standard deviation, from the interquartile range."""
    ordered = np.sort(values)
    return float((ordered[-1 - len(values) // 4] - ordered[len(values) // 4]) / 1.349)


def _check_coding(table: Table, name: str, parts: dict[str, pl.Series]) -> None:
    """Log a failed data check if a client codes a column differently, such as 1/2 for 0/1.

    ``parts`` has each client's non-missing values of the column ``name``.
    """
    shares = {
        client: dict(part.rename("value").value_counts(normalize=True).rows())
        for client, part in parts.items()
        if _could_be_codes(part)
    }
    levels = {}
    for client, share_by_value in shares.items():
        levels[client] = frozenset(v for v, share in share_by_value.items() if share >= 0.02)
    agreeing = {client: list(levels.values()).count(values) for client, values in levels.items()}
    # Where no two clients agree, the values are their own, such as their wards.
    if len(parts) > 2 and max(agreeing.values(), default=0) < 2:
        return
    usual = max(shares, key=lambda client: (agreeing[client], len(parts[client])), default="")

    def lacks(one: str, other: str) -> bool:
        """Return whether client ``one`` never has values that are common at client ``other``."""
        unused = sum(share for value, share in shares[other].items() if value not in shares[one])
        return unused * len(parts[one]) >= _SURELY_SEEN and unused >= 0.05

    for client in shares:
        as_many_levels = len(levels[client]) == len(levels[usual])
        if as_many_levels and lacks(client, usual) and lacks(usual, client):
            odd_values = quoted(_as_sorted_texts(levels[client]), _MOST_LEVELS)
            usual_values = quoted(_as_sorted_texts(levels[usual]), _MOST_LEVELS)
            example = f"it has {odd_values}, and the other {usual_values}"
            table.doubt("other coding", name, client=client, other=usual, example=example)
            return


def _could_be_codes(values: pl.Series) -> bool:
    """Return whether a column has a few distinct values, none of which is as large as a year."""
    if not 2 <= values.n_unique() <= _MOST_LEVELS:
        return False
    return not (values.dtype.is_numeric() and (values > _YEARS).any())


def _as_sorted_texts(values: frozenset[str | float]) -> list[str]:
    """Return a set of values as a sorted list of texts."""
    return [value if isinstance(value, str) else f"{value:g}" for value in sorted(values)]


def check_contrary_labels(
    table: Table, columns: Sequence[Column], labels: Labels, names: dict[int, str], rows: np.ndarray
) -> None:
    """Log a failed data check if a client's labels run against what the others' data predict.

    Only the positions ``rows`` are used. ``names`` maps each client's number to its name in
    messages.
    """
    rows = rows[:_MOST_ROWS]
    x = encode(list(columns), rows, rows).T
    y = labels.values[rows]
    if labels.regression:
        y = pl.Series(y).rank().to_numpy()[:, None]
    else:
        first_classes = np.unique(y)[:20]
        y = y[:, None] == first_classes
    centred = {}
    for owner, client in names.items():
        owned = table.owners[rows] == owner
        if owned.sum() >= _FEWEST_ROWS:
            centred[client] = x[owned] - x[owned].mean(axis=0), y[owned] - y[owned].mean(axis=0)

    def lengths(client: str, direction: np.ndarray) -> float:
        """Return the norm of a client's predictions times the norm of its labels."""
        features, targets = centred[client]
        return float(np.linalg.norm(features @ direction) * np.linalg.norm(targets))

    moments = {client: (len(xs), xs.T @ ys) for client, (xs, ys) in centred.items()}
    contrary = contrary_client(moments, lengths)
    if contrary:
        table.doubt("contrary labels", labels.name, client=contrary)


def contrary_client(
    moments: Mapping[str, tuple[float, np.ndarray]], lengths: Callable[[str, np.ndarray], float]
) -> str | None:
    """Return the client whose labels most contradict what the other clients predict, or None.

    A client counts only if its labels have a clearly negative correlation with those predictions.

    Args:
        moments: For each client, its number of rows and Xᵀy, from centred features and labels.
        lengths: Given a client and coefficients, returns |X × coefficients| × |y| for that client.
    """
    # Beyond a few hundred rows each client has one vote, so that a large one can be outvoted.
    votes = {client: moment * min(1, 200 / rows) for client, (rows, moment) in moments.items()}
    everyone = sum(votes.values())
    contrary = {}
    for client, (rows, moment) in moments.items():
        direction = everyone - votes[client]
        correlation = np.vdot(direction, moment) / (lengths(client, direction) or 1)
        if correlation < min(_CONTRARY, -_STANDARD_ERRORS / np.sqrt(rows)):
            contrary[client] = correlation
    return min(contrary, key=contrary.__getitem__, default=None)
