"""Time `fedsweep value` on ten simulated partners of 10,000 rows, or check its two uncertainties.

python workflows/benchmarks/value.py [--coverage]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import fedsweep
from fedsweep.runner.cluster import connected


def write(path: Path, rng: np.random.Generator, rows: int, wrong: float = 0.0) -> Path:
    """Twenty columns, of which six decide the label, and two of those together."""
    x = rng.normal(size=(rows, 20))
    y = x[:, :4] @ [2, -1.5, 1, 0.5] + 1.5 * x[:, 4] * x[:, 5] + rng.logistic(size=rows) > 0
    pl.DataFrame(x.round(4)).with_columns(y=y ^ (rng.random(rows) < wrong)).write_csv(path)
    return path


def speed(folder: Path, rng: np.random.Generator) -> None:
    files = [write(folder / f"site{k}.csv", rng, 10_000, k / 30) for k in range(10)]
    began = time.perf_counter()
    found = fedsweep.value(files, "y", out=folder / "out")
    print(f"{time.perf_counter() - began:.0f} s, {found['replicates']} replicates")
    print({name: round(party["share"], 3) for name, party in found["parties"].items()})


def coverage(folder: Path, rng: np.random.Generator) -> None:
    """The truth is what the same partners get on 10,000 test rows, after 200 replicates."""
    sizes = (600, 0.0), (200, 0.0), (600, 0.2)
    files = [write(folder / f"site{k}.csv", rng, *own) for k, own in enumerate(sizes)]

    def value(test: Path, seed: int, most: int = 500, within: float = 0.01) -> pl.DataFrame:
        found = fedsweep.value(
            files,
            "y",
            test=test,
            seed=seed,
            within=within,
            max_replicates=most,
            out=folder / f"{seed}{test.stem}",
        )
        return pl.DataFrame(list(found["parties"].values()))

    with connected(None):
        truth = value(large := write(folder / "large.csv", rng, 10_000), 0, 200, 1e-6)["share"]
        seeds = pl.concat(value(large, n).with_columns(truth=truth) for n in range(1, 41))
        tests = (write(folder / f"test{n}.csv", rng, 200) for n in range(40))
        small = pl.concat(
            value(test, n, within=0.003).with_columns(truth=truth) for n, test in enumerate(tests)
        )
    low, high = (pl.col("share_interval").list.get(end) for end in (0, 1))
    print(seeds.select(luck=((pl.col("share") - pl.col("truth")).abs() <= pl.col("luck")).mean()))
    print(small.select(data=pl.col("truth").is_between(low, high).mean()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coverage", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        (coverage if parser.parse_args().coverage else speed)(
            Path(scratch), np.random.default_rng(0)
        )
