"""Time `fedsweep value` by rows from the command to the statement, or check its intervals.

python workflows/benchmarks/rows.py [--hospitals FOLDER] [--coverage]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.features import Design, Variable
from fedsweep.clients.sums import Kind, Rows, compute_sums
from fedsweep.partners.evidence import measure
from fedsweep.tables.notices import Log

TRIES = 150


def write(folder: Path, partners: int, rows: int, columns: int) -> list[str]:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for partner in range(partners):
        x = rng.normal(size=(rows, columns))
        y = x[:, :4] @ [2, -1.5, 1, 0.5] + 1.5 * x[:, 4] * x[:, 5] + rng.logistic(size=rows) > 0
        pl.DataFrame(x.round(4)).with_columns(y=y).write_csv(folder / f"site{partner}.csv")
    return [*map(str, folder.iterdir()), "--label", "y"]


def timed(title: str, arguments: list[str], out: Path) -> None:
    """The median of three, each in a process of its own."""
    command, seconds, peaks = [sys.executable, "-m", "fedsweep", "value", *arguments], [], []
    for _ in range(3):
        began = time.perf_counter()
        quiet = subprocess.DEVNULL
        child = subprocess.Popen([*command, "--out", str(out)], stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{title} failed")
        seconds.append(time.perf_counter() - began)
        peaks.append(usage.ru_maxrss / 1024)
    print(f"{title:<48}{median(seconds):6.1f} s{median(peaks):8,.0f} MB", flush=True)


def simulated(rng: np.random.Generator, kind: Kind, strength: float, tested: bool) -> Consortium:
    """Four partners of unequal size, of which the last has noisier labels."""
    design = Design([Variable(f"x{k}") for k in range(8)])
    sums = []
    for rows, clarity in (500, 1), (200, 1), (60, 1), (300, 0.6), (400, 1):
        x = rng.normal(size=(rows, 8))
        risk = strength * clarity * x[:, :4] @ [1, -0.7, 0.5, 0.3]
        y, times = risk + rng.logistic(size=rows), None
        if kind == "time":
            until, seen = rng.exponential(np.exp(-risk / 2)), rng.exponential(1.5, rows)
            y, times = (until < seen).astype(float), np.minimum(until, seen)
        labels = {"two classes": y > 0.5, "classes": np.eye(3)[np.digitize(y, [-1, 1])]}.get(
            kind, y
        )
        sums.append(
            compute_sums(
                Rows(list(x.T), np.asarray(labels, float).reshape(rows, -1), times), design, kind, 0
            )
        )
    return Consortium(
        "y", kind, dict(zip("abcd", sums, strict=False)), 8, 0, sums[-1] if tested else None
    )


def coverage() -> None:
    """The truth is each partner's mean share over all the tries."""
    rng = np.random.default_rng(0)
    kinds: tuple[Kind, ...] = "two classes", "classes", "amounts", "time"
    for kind in kinds:
        for strength, tested in (0.5, False), (3.0, False), (1.0, True):
            tries = (simulated(rng, kind, strength, tested) for _ in range(TRIES))
            found = [[*measure(each, False, Log()).facts["parties"].values()] for each in tries]
            values = np.array([[party["value"] for party in each] for each in found]).clip(0)
            low, high = np.array([[party["share_interval"] for party in each] for each in found]).T
            truth = (values / values.sum(axis=1, keepdims=True)).mean(axis=0)[:, None]
            covered = ((low <= truth) & (truth <= high)).mean(axis=1)
            print(
                f"{kind}, signal {strength}{', test set' * tested}: {covered.mean():.1%} covered, "
                f"and {covered.min():.1%} for the worst partner",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hospitals", type=Path, help="the four sites of UCI Heart Disease")
    parser.add_argument("--coverage", action="store_true")
    args = parser.parse_args()
    if args.coverage:
        return coverage()
    # A child's peak memory starts from its parent's, so another process writes the files.
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, context) as writer:
        folder = Path(name)
        if args.hospitals:
            how = "--label", "target", "--positive", "1,2,3,4", "--ignore", "slope,ca,thal"
            timed("Four hospitals", [*map(str, args.hospitals.glob("*.csv")), *how], folder / "out")
        for shape in (200, 500, 50), (10, 100_000, 50):
            arguments = writer.submit(write, folder / str(shape[0]), *shape).result()
            timed(
                "{} partners of {:,} rows and {} columns".format(*shape), arguments, folder / "out"
            )


if __name__ == "__main__":
    main()
