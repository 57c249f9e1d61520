"""How often the report's 95% intervals cover the mean of many seeds, on real runs.

python workflows/benchmarks/intervals.py [--keep DIR]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import fedsweep
from fedsweep.sweep.analysis.distances import run_distances
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import Measures

SEEDS, DRAWS = 150, 1000
CONFIG = {
    "datasets": {"digits": {"clients": 3, "rounds": 6}},
    **{"alphas": [1, 10], "seeds": SEEDS, "local_epochs": 2, "replicates": 2},
    "strategies": ["FedAvg", "FedYogi", "Krum"],
    "training": {"lr": 0.005},
}


def coverage(cell: pl.DataFrame, value: str, seeds: int) -> float:
    drawn = np.random.default_rng(0).integers(SEEDS, size=DRAWS * seeds)
    sweep, place = np.divmod(np.arange(len(drawn)), seeds)
    rows = pl.DataFrame({"sweep": sweep, "place": place, "seed": drawn}).join(cell, on="seed")
    table = means(rows.with_columns(seed="place"), ["sweep"], value)
    truth = float(cell[value].to_numpy().mean())
    return float(
        ((table[f"{value}_low"] <= truth) & (truth <= table[f"{value}_high"])).to_numpy().mean()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="run the sweep here, and reuse it")
    with tempfile.TemporaryDirectory() as scratch:
        fedsweep.run(CONFIG, folder := parser.parse_args().keep or Path(scratch), report=False)
        measures = Measures.of(folder)
    runs = run_distances(measures.contributions, measures.contributions.shares)
    for frame, by, values in (
        (runs, "strategy", ("squared_euclidean", "chebyshev", "score", "optimal_fraction")),
        (
            measures.moves,
            "change",
            ("budget_moved", "pairs_swapped", "ranking_changed", "top_changed"),
        ),
    ):
        for value in values:
            cells = [
                cell.select("seed", value, "^spread_of_.*$")
                for cell in frame.partition_by("alpha", by)
            ]
            found = (np.array([coverage(cell, value, n) for cell in cells]) for n in (3, 5, 10))
            print(
                value,
                *(f"{f.mean():.0%} ({f.min():.0%} to {f.max():.0%})" for f in found),
                sep=" | ",
            )


if __name__ == "__main__":
    main()
