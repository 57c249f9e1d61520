"""How much of a budget moves between two payouts that differ only in their train/test splits.

    python analysis/vertical_split_noise.py sweeps/vertical

It reads a vertical sweep's stored scores and trains nothing. Each run's splits are cut into
disjoint groups of k, each group gives a payout, and every pair of payouts is compared.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep import divide
from fedsweep.results.record import Record
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.study.analysis import Outcomes, solve


def budget_moved(gains: Gains, size: int) -> float:
    """The mean over pairs of groups. What the active party keeps counts as one more share."""
    payouts = []
    for start in range(0, len(gains.estates) - size + 1, size):
        group = slice(start, start + size)
        shares = divide(gains.estates[group].mean(), gains.claims[group].mean(axis=0)).shares
        payouts.append(np.append(shares, 1 - shares.sum()))
    return float(np.mean([np.abs(a - b).sum() / 2 for a, b in combinations(payouts, 2)]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Budget moved between train/test splits.")
    parser.add_argument("folder", type=Path, help="a vertical sweep with two or more repeats")
    record = Record.open(parser.parse_args().folder)
    outcomes, rows = Outcomes(record, record.scan(), {}), []
    for run in outcomes.finished:
        gains = solve(run, outcomes.metric).gains
        sizes = [size for size in (1, 2, 5, 10, 20) if 2 * size <= len(gains.estates)]
        rows += [(run.dataset, size, budget_moved(gains, size)) for size in sizes]
    moved = pl.DataFrame(rows, ["dataset", "splits", "budget_moved"], orient="row")
    means = moved.group_by("dataset", "splits", maintain_order=True).mean()
    print(means.write_csv(float_precision=3), end="")


if __name__ == "__main__":
    main()
