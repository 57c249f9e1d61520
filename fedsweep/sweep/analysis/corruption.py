"""This module measures whether payouts expose a client that a scenario corrupted on purpose.

The plan's column ``planted`` holds that client's number. If it is a duplicate, ``copy_of`` holds
the number of its original.
"""

import numpy as np
import polars as pl

from fedsweep.games.shares import ROUNDING
from fedsweep.results.axes import UNCORRUPTED
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means

EXPOSED = 0.8
"""A strategy exposes a corrupted client if payouts single it out in this fraction of the runs."""


def singled_out(runs: pl.DataFrame, paid: np.ndarray, sizes: np.ndarray) -> pl.Series:
    """Return, for each of some runs with a corrupted client, whether its share gives it away.

    A noisy client or a free rider is singled out when nobody is paid less for its size, and it gets
    less than its size share. A duplicate is singled out when it and its original are paid more
    alike than any other two clients.

    Args:
        runs: The runs to judge, whose ``index`` is their row in the two arrays.
        paid: The clients' shares of the budget (all runs × most clients).
        sizes: The clients' shares of the examples, in the same shape.
    """
    verdicts = []
    for index, clients, client, original in runs["index", "clients", "planted", "copy_of"].rows():
        shares = paid[index, :clients]
        if original is None:
            rates = shares / sizes[index, :clients]
            is_lowest = rates[client] <= rates.min() + ROUNDING
            verdicts.append(is_lowest and rates[client] < 1 - ROUNDING)
        else:
            all_gaps = np.abs(shares[:, None] - shares)[np.triu_indices(clients, 1)]
            gap_to_original = abs(shares[client] - shares[original])
            verdicts.append(np.sum(all_gaps <= gap_to_original + ROUNDING) == 1)
    return pl.Series(np.array(verdicts, dtype=bool))


def corrupted_clients(contributions: Contributions) -> pl.DataFrame:
    """Return a table of how a deliberately corrupted client, such as a noisy one, is paid.

    There is a row for each dataset, kind of corruption, Dirichlet α and strategy. It has the
    client's mean ``share`` of the budget, its ``size_share`` of the examples, and its
    ``clean_share`` without corruption, if that was run too.

    ``singled_out`` is the fraction of runs that pay it the least for its size or, for a copy, pay
    it and its original more alike than any other two clients. ``exposed`` says that this fraction
    is at least 80%.
    """
    paid = contributions.paid
    sizes = contributions.sample.size_shares
    other_axes = [axis for axis in contributions.sample.axes.selectors if axis != "scenario"]
    clean_runs = contributions.runs.filter(UNCORRUPTED).select(*other_axes, clean="index")
    runs = contributions.runs.drop_nulls("planted").join(
        clean_runs, on=other_axes, how="left", nulls_equal=True, maintain_order="left"
    )
    index = runs["index"].to_numpy()
    client = runs["planted"].to_numpy()
    clean_shares = pl.Series(paid[runs["clean"].fill_null(0).to_numpy(), client])
    runs = runs.with_columns(
        share=paid[index, client],
        size_share=sizes[index, client],
        clean_share=pl.when(pl.col("clean").is_not_null()).then(clean_shares),
        singled_out=singled_out(runs, paid, sizes),
    )
    values = ("share", "size_share", "clean_share", "singled_out")
    table = means(runs, ["panel", "alpha", "strategy"], *values)
    return table.with_columns(exposed=pl.col("singled_out") >= EXPOSED)
