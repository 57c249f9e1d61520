"""The checks that compare partners' files, made on their summaries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedsweep.clients.sums import Sums
from fedsweep.partners.summaries.summary import ExactSummary, Summary
from fedsweep.tables.differences import contrary_client, find_other_scale
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Option, as_flag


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
            log.add(what, None, column=column, remedy=remedy, **facts)

    exact = [summary for summary in summaries if isinstance(summary, ExactSummary)]
    for name in (*dictionary.names, dictionary.outcome.column):
        scales = {repr(each.name): each.scales[name] for each in exact if name in each.scales}
        if found := find_other_scale(scales):
            doubt("other scale", name, **found)
    if partner := _with_reversed_labels(sums, dictionary.outcome.outputs):
        doubt("contrary labels", dictionary.outcome.column, client=repr(partner))
    log.stop_if_in_doubt()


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
    return contrary_client(moments, lengths)
