"""This module measures whether shares expose the clients that a scenario corrupted on purpose.

The plan's column ``planted`` lists those clients' numbers. If they are duplicates, ``copy_of``
holds the number of their original. Each result has a control: the run with the same seed and
settings in which nobody is corrupted.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedsweep.games.shares import ROUNDING
from fedsweep.results.axes import UNCORRUPTED
from fedsweep.sweep.analysis.contributions import Contributions
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.method_list import ValuationMethod
from fedsweep.sweep.analysis.sample import Sample

_RESULTS = {
    "detection_auroc": pl.Float64,
    "clean_auroc": pl.Float64,
    "singled_out": pl.Boolean,
    "share": pl.Float64,
    "size_share": pl.Float64,
    "clean_share": pl.Float64,
}


def detection(sample: Sample, runs: pl.DataFrame, shares: np.ndarray) -> pl.DataFrame:
    """Return those of ``runs`` that have corrupted clients, with how well ``shares`` expose them.

    ``shares`` has the shape (all runs × most clients). These columns are added:

    - ``detection_auroc``: the chance that a corrupted client gets less for its size than an honest
      one, with ties counted as a half.
    - ``clean_auroc``: the same for the same clients, in the control.
    - ``singled_out``: whether the corrupted clients stand out from all others. It is null if there
      is no control, or if they stand out in that too.
    - ``share``, ``size_share`` and ``clean_share``: what they have together of the budget, of the
      examples, and of the budget in the control.
    """
    same = [axis for axis in sample.axes.selectors if axis != "scenario"]
    controls = runs.filter(UNCORRUPTED).select(*same, control="index").unique(same, keep="first")
    corrupted = runs.drop_nulls("planted").join(
        controls, on=same, how="left", nulls_equal=True, maintain_order="left"
    )
    sizes = sample.size_shares
    rows = []
    for run in corrupted["index", "control", "clients", "planted", "copy_of"].rows():
        index, control, count, planted, original = run
        paid = shares[index, :count], sizes[index, :count]
        row = {
            "detection_auroc": _auroc(*paid, planted, original),
            "share": shares[index, planted].sum(),
            "size_share": sizes[index, planted].sum(),
        }
        if control is not None:
            clean = shares[control, :count], sizes[control, :count]
            row["clean_auroc"] = _auroc(*clean, planted, original)
            row["clean_share"] = shares[control, planted].sum()
            if not _stand_out(*clean, planted, original):
                row["singled_out"] = _stand_out(*paid, planted, original)
        rows.append(row)
    return corrupted.hstack(pl.DataFrame(rows, _RESULTS))


def _auroc(
    shares: np.ndarray, sizes: np.ndarray, planted: Sequence[int], original: int | None
) -> float | None:
    """Return the area under the ROC curve for finding the ``planted`` clients by share over size.

    A duplicate's ``original`` is left out, since no method can tell the two apart. The result is
    None if no honest client is left.
    """
    rates = shares / sizes
    honest = np.delete(rates, [*planted] if original is None else [*planted, original])
    if not len(honest):
        return None
    gaps = honest - rates[planted, None]
    return float(np.where(np.abs(gaps) <= ROUNDING, 0.5, gaps > 0).mean())


def _stand_out(
    shares: np.ndarray, sizes: np.ndarray, planted: Sequence[int], original: int | None
) -> bool:
    """Return whether the shares give all of the ``planted`` clients away.

    Each must get less than its size share, and no other client may get less for its size.
    Duplicates and their ``original`` must instead be paid more alike than any other two clients.
    """
    if original is None:
        rates = shares / sizes
        highest = rates[planted].max()
        lowest_other = np.delete(rates, planted).min(initial=np.inf)
        return bool(highest <= lowest_other + ROUNDING and highest < 1 - ROUNDING)
    copies = [*planted, original]
    gaps = np.abs(shares[:, None] - shares)[np.triu_indices(len(shares), 1)]
    pairs_of_copies = len(copies) * (len(copies) - 1) // 2
    return bool(np.sum(gaps <= np.ptp(shares[copies]) + ROUNDING) == pairs_of_copies)


def detection_by_scenario(sample: Sample, methods: list[ValuationMethod]) -> pl.DataFrame:
    """Return each method's mean ``detection_auroc`` and ``clean_auroc`` in each scenario."""
    columns = ["scenario", "seed", "detection_auroc", "clean_auroc"]
    runs = pl.concat(
        detection(sample, method.runs, method.shares)
        .select(columns)
        .with_columns(method=pl.lit(method.name))
        for method in methods
    )
    return means(runs.drop_nulls("detection_auroc"), ["method", "scenario"], *columns[2:])


def corrupted_clients(contributions: Contributions) -> pl.DataFrame:
    """Return how a payout treats the corrupted clients, with the means of ``detection``'s columns.

    There is a row for each dataset, scenario, valuation rule, Dirichlet α and strategy.
    """
    runs = detection(contributions.sample, contributions.runs, contributions.paid)
    return means(runs, ["panel", "valuation", "alpha", "strategy"], *_RESULTS)
