"""Measure what privacy costs a payout, and check that the noise is neither paid nor understated.

python workflows/benchmarks/private_summaries.py [--hospitals FOLDER] [--trials N]

Every trial goes through the public functions, from CSV files to a statement, with OpenDP's noise
and the dictionary as it is drafted from the first partner's table.
"""

import argparse
import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import fedsweep
from fedsweep.api.types import Value
from fedsweep.games.money import budget_moved

KINDS = "two classes", "more classes", "numeric", "time to an event"
COLUMNS = 10
UNEQUAL_SIZES = 2000, 800, 300, 150


@contextlib.contextmanager
def scratch_folder() -> Iterator[None]:
    """Work in a temporary folder, with a ledger of its own and without the notes on tables."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_STATE_HOME"] = str(Path(folder, "state"))
        with contextlib.redirect_stderr(io.StringIO()):
            yield


def simulate(
    rng: np.random.Generator, kind: str, sizes: Sequence[int], signal: float
) -> list[Path]:
    """Write a table for each site. The sites differ in their means and in their base rates."""
    files = []
    for site, rows in enumerate(sizes):
        x = rng.normal(size=(rows, COLUMNS))
        risk = signal * x[:, :4] @ [1, -0.7, 0.5, 0.3]
        base_rate = -0.3 * site
        noisy_risk = risk + base_rate + rng.logistic(size=rows)
        table = pl.DataFrame((x + 0.15 * site).round(4))
        if kind == "time to an event":
            until = rng.exponential(365 * np.exp(-0.7 * (risk + base_rate)))
            followed = rng.exponential(550, rows)
            table = table.with_columns(
                y=until < followed, days=np.ceil(np.minimum(until, followed))
            )
        else:
            labels = {
                "two classes": noisy_risk > 0,
                "more classes": np.digitize(noisy_risk, [-1, 1]),
            }
            table = table.with_columns(y=labels.get(kind, noisy_risk.round(4)))
        files.append(Path(f"site{site}.csv"))
        table.write_csv(files[-1])
    return files


def label_options(kind: str) -> dict[str, Any]:
    """Return the options that name a simulated table's outcome."""
    return {"label": "y", "time": "days" if kind == "time to an event" else None}


def value_privately(files: Sequence[Path], options: dict[str, Any]) -> Value:
    """Draft a dictionary, summarise each file with new noise, and value the summaries."""
    Path("study.yaml").unlink(missing_ok=True)
    shutil.rmtree("state", ignore_errors=True)
    fedsweep.dictionary(files[0], **options)
    summaries = [fedsweep.summary(file, "study.yaml", file.stem)["summary"] for file in files]
    return fedsweep.value(summaries)


def shares(statement: Value) -> np.ndarray:
    """Return the partners' shares, in the order of their names."""
    return np.array([party["share"] for party in statement["clients"]])


def covered(statements: Sequence[Value], truth: np.ndarray) -> np.ndarray:
    """Return how often each partner's interval holds its true share. No payout counts as a miss."""
    intervals = [
        [party["share_interval"] or [np.nan, np.nan] for party in statement["clients"]]
        for statement in statements
    ]
    low, high = np.moveaxis(np.array(intervals), -1, 0)
    return ((low <= truth) & (truth <= high)).mean(axis=0)


def report_moved(title: str, moved: Sequence[np.ndarray]) -> None:
    """Print the median and the 90th percentile of the budget that moved."""
    median, high = np.quantile(moved, [0.5, 0.9])
    print(f"  {title:<46}{median:6.1%} moved; nine in ten under {high:.1%}", flush=True)


def hospitals(folder: Path, trials: int) -> None:
    """Compare payouts from the four hospitals' summaries with the one from their files."""
    files = sorted(folder.glob("*.csv"))
    options: dict[str, Any] = {"label": "target", "positive": "1,2,3,4", "ignore": "slope,ca,thal"}
    from_files = shares(fedsweep.value(files, **options))
    found = [value_privately(files, options) for _ in range(trials)]
    report_moved("Four hospitals", [budget_moved(shares(each), from_files) for each in found])
    coverage = covered(found, from_files).mean()
    print(f"  Their intervals hold the files' shares {coverage:.1%} of the time")


def cost(rng: np.random.Generator, kind: str, rows: int, trials: int) -> None:
    """Compare payouts from summaries and from files, on four new sites of equal size each time."""
    moved = []
    for _ in range(trials):
        files, options = simulate(rng, kind, [rows] * 4, 0.6), label_options(kind)
        from_files = shares(fedsweep.value(files, **options))
        moved.append(budget_moved(shares(value_privately(files, options)), from_files))
    report_moved(f"4 × {rows:,} rows, {kind}", moved)


def soundness(rng: np.random.Generator, kind: str, trials: int) -> None:
    """Count how often pure noise is paid, and how often an interval holds the true share.

    The true share is the mean over all trials of the share that the files give.
    """
    options, paid, from_files, found = label_options(kind), 0, [], []
    for _ in range(trials):
        pure_noise = simulate(rng, kind, UNEQUAL_SIZES, 0)
        paid += bool(shares(value_privately(pure_noise, options)).any())
        files = simulate(rng, kind, UNEQUAL_SIZES, 0.6)
        from_files.append(shares(fedsweep.value(files, **options)))
        found.append(value_privately(files, options))
    coverage = covered(found, np.mean(from_files, axis=0))
    print(
        f"  {kind:<18}noise paid in {paid} of {trials}; intervals cover {coverage.mean():.1%}, and "
        f"{coverage.min():.1%} for the worst partner",
        flush=True,
    )


def main() -> None:
    """Run every measurement, and print a line for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hospitals", type=Path, help="the four sites of UCI Heart Disease")
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    rng, folder = np.random.default_rng(0), args.hospitals and args.hospitals.absolute()
    with scratch_folder():
        print("Median budget moved from the payout on the files")
        if folder:
            hospitals(folder, args.trials)
        for rows in 300, 1000, 10_000:
            for kind in KINDS:
                cost(rng, kind, rows, max(1, args.trials // 4))
        print(f"Sites of {', '.join(map(str, UNEQUAL_SIZES))} rows")
        for kind in KINDS:
            soundness(rng, kind, args.trials)


if __name__ == "__main__":
    main()
