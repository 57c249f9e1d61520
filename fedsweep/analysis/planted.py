"""Whether each strategy's payouts expose a planted client."""

import numpy as np
import polars as pl

from fedsweep.analysis.contributions import Contributions
from fedsweep.analysis.intervals import means
from fedsweep.analysis.values import ROUNDING

EXPOSED = 0.8
"""A strategy exposes a planted client if the payout singles it out in this part of the runs."""


def planted(contributions: Contributions) -> pl.DataFrame:
    """Per scenario and strategy: the planted client's share, and how often it is singled out.

    A noisy client or a free rider is singled out when nobody is paid less for its size, and it gets
    less than its size share. A duplicate is when it and its original are paid more alike than any
    other two. ``clean_share`` is the same client's share with nothing planted, if that was run.
    """
    paid, sizes, runs = contributions.paid, contributions.sample.size_shares, contributions.runs
    same = [axis for axis in contributions.sample.axes.selectors if axis != "scenario"]
    clean = runs.filter(scenario="clean").select(*same, clean="index")
    runs = runs.drop_nulls("planted").join(
        clean, on=same, how="left", nulls_equal=True, maintain_order="left"
    )
    rows = []
    for index, count, client, original, before in runs.select(
        "index", "clients", "planted", "copy_of", "clean"
    ).iter_rows():
        shares, size = paid[index, :count], sizes[index, :count]
        if original is None:
            rate = shares / size
            found = rate[client] <= rate.min() + ROUNDING and rate[client] < 1
        else:
            gaps = np.abs(shares[:, None] - shares)[np.triu_indices(count, 1)]
            found = np.sum(gaps <= abs(shares[client] - shares[original]) + ROUNDING) == 1
        clean_share = None if before is None else paid[before, client]
        rows.append((shares[client], size[client], clean_share, float(found)))
    values = ("share", "size_share", "clean_share", "singled_out")
    runs = runs.hstack(pl.DataFrame(rows, dict.fromkeys(values, pl.Float64), orient="row"))
    table = means(runs, ["panel", "strategy"], *values)
    return table.with_columns(exposed=pl.col("singled_out") >= EXPOSED)
