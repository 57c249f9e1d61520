"""The checks that compare partners' files, made on their summaries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedsweep.clients.sums import Sums
from fedsweep.partners.summaries.summary import ExactSummary, Summary
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Option, as_flag
from fedsweep.tables.scales import TypicalSize, find_other_scale

_CONTRARY = -0.1
_STANDARD_ERRORS = 4
"""Labels are contrary if their correlation is below ``_CONTRARY``, and this far below zero."""


def compare(summaries: Sequence[Summary], sums: Mapping[str, Sums], log: Log) -> None:
    """Raise an error if a partner seems to use another unit or to have reversed its labels.

    ``summaries`` are the files of sums that partners send in place of their rows, and ``sums`` has
    each partner's means and sums of products by name. Findings go to ``log``. A column that the
    user has confirmed with ``--keep-columns`` is only noted.

    Units are compared by medians, which only exact summaries hold. A partner that sends noisy sums
    has compared its units with the agreed column definitions itself, before it spent any privacy.
    """
    dictionary = summaries[0].dictionary

    def doubt(what: str, column: str, **facts: Any) -> None:
        if column in log.vouched:
            log.add("vouched", column=column)
        else:
            remedy = as_flag(Option("keep_columns", repr(column)))
            log.add(what, None, column=column, remedy=remedy, evidence="", **facts)

    exact = [summary for summary in summaries if isinstance(summary, ExactSummary)]
    for name in (*dictionary.names, dictionary.outcome.column):
        scales = {repr(each.name): each.scales[name] for each in exact if name in each.scales}
        found = find_other_scale(scales)
        # Sums give no errors by row, so here the clients' values must also hardly overlap.
        if found and _hardly_overlap(scales[found.odd[0]], scales[found.usual]):
            doubt(
                "other scale", name, client=found.odd[0], other=found.usual, example=found.example
            )
    if partner := _with_reversed_labels(sums, dictionary.outcome.outputs):
        doubt("contrary labels", dictionary.outcome.column, client=repr(partner))
    log.stop_if_in_doubt()


def _hardly_overlap(one: TypicalSize, other: TypicalSize) -> bool:
    """Return whether two partners' values lie two deviations apart, or spread fourfold apart."""
    if one.signed or other.signed:
        return bool(abs(np.log(one.spread / other.spread)) > np.log(4))
    return bool(abs(np.log(one.median / other.median)) > one.log_spread + other.log_spread)


def _with_reversed_labels(sums: Mapping[str, Sums], outputs: int) -> str | None:
    """Return a partner whose labels run against the others' by more than chance and noise would.

    ``sums`` has each partner's sums of products by name, in which the last ``outputs`` columns
    encode the label. The result is the partner's name, or None if there is no such partner.
    """

    def lengths(partner: str, direction: np.ndarray) -> float:
        own = sums[partner]
        scores = np.vdot(direction, own.products[:-outputs, :-outputs] @ direction)
        from_rows = max(0, scores * own.products[-outputs:, -outputs:].trace())
        from_noise = own.count * own.noise.moment * np.square(direction).sum()
        return float(np.sqrt(from_rows + from_noise))

    moments = {name: (own.count, own.products[:-outputs, -outputs:]) for name, own in sums.items()}
    return _contrary_client(moments, lengths)


def _contrary_client(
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
