"""Whether each strategy's payouts expose a planted client."""

import numpy as np
import polars as pl

from fedsweep.games.shares import ROUNDING
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means

EXPOSED = 0.8
"""A strategy exposes a planted client if the payout singles it out in this part of the runs."""


def singled_out(runs: pl.DataFrame, paid: np.ndarray, sizes: np.ndarray) -> pl.Series:
    """For runs with a planted client, whether these shares single it out.

    A noisy client or a free rider is when nobody is paid less for its size, and it gets less than
    its size share. A duplicate is when it and its original are paid more alike than any other two.
    """
    found = []
    for index, count, client, original in runs["index", "clients", "planted", "copy_of"].rows():
        shares = paid[index, :count]
        if original is None:
            rate = shares / sizes[index, :count]
            found.append(rate[client] <= rate.min() + ROUNDING and rate[client] < 1 - ROUNDING)
        else:
            gaps = np.abs(shares[:, None] - shares)[np.triu_indices(count, 1)]
            found.append(np.sum(gaps <= abs(shares[client] - shares[original]) + ROUNDING) == 1)
    return pl.Series(np.array(found, dtype=bool))


def planted(contributions: Contributions) -> pl.DataFrame:
    """Per scenario, α and strategy: the planted client's share, and how often it is singled out.

    ``clean_share`` is the same client's share with nothing planted, if that was run.
    """
    paid, sizes, runs = contributions.paid, contributions.sample.size_shares, contributions.runs
    same = [axis for axis in contributions.sample.axes.selectors if axis != "scenario"]
    clean = runs.filter(scenario="clean").select(*same, clean="index")
    runs = runs.drop_nulls("planted").join(
        clean, on=same, how="left", nulls_equal=True, maintain_order="left"
    )
    index, client = runs["index"].to_numpy(), runs["planted"].to_numpy()
    before = pl.Series(paid[runs["clean"].fill_null(0).to_numpy(), client])
    runs = runs.with_columns(
        share=paid[index, client],
        size_share=sizes[index, client],
        clean_share=pl.when(pl.col("clean").is_not_null()).then(before),
        singled_out=singled_out(runs, paid, sizes),
    )
    values = ("share", "size_share", "clean_share", "singled_out")
    table = means(runs, ["panel", "alpha", "strategy"], *values)
    return table.with_columns(exposed=pl.col("singled_out") >= EXPOSED)
