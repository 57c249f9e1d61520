"""Which convention for paying by rounds moves least with the initial model, and nears retraining.

    python workflows/benchmarks/conventions.py OUT [--hospitals FOLDER]

A recording can only be paid by rounds, so this decides its defaults. Each federation is trained
from 12 initial models on one test set, and valued by Shapley values under each convention, by the
direction rule and by retraining; and again with a first client that does not train.
"""

import argparse
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.datasets import load_digits

import fedsweep
from fedsweep.games.direction import is_direction
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import to_shares
from fedsweep.results.federations import StoredRun, read_runs
from fedsweep.results.record import Record
from fedsweep.sweep.valuation.conventions import CHOICES, DIRECTION_OPTIONS, Conventions
from fedsweep.sweep.valuation.values import totals


def simulated(folder: Path) -> dict[str, dict[str, Any]]:
    """Three equal clients of a table; and four of digits, of which the last has random labels."""
    rng, digits = np.random.default_rng(0), load_digits()
    x = rng.normal(size=(1200, 6))
    y = x @ np.linspace(1.2, 0.2, 6) + rng.logistic(size=len(x)) > 0
    np.savez(folder / "equal.npz", x=x, y=y, site=np.repeat(list("abc"), 400))
    images, labels = digits.images / 16, digits.target
    sites = rng.choice(list("abcdt"), len(labels), p=[0.3, 0.2, 0.1, 0.2, 0.2])
    labels, test = np.where(sites == "d", rng.permutation(labels), labels), sites == "t"
    np.savez(folder / "digits.npz", x=images[~test], y=labels[~test], site=sites[~test])
    np.savez(folder / "test.npz", x=images[test], y=labels[test])
    by = {"clients": {"by": "site"}}
    return {
        "equal": {"path": str(folder / "equal.npz"), **by},
        "digits": {"path": str(folder / "digits.npz"), "test": str(folder / "test.npz"), **by},
    }


def ways_to_pay() -> Iterator[tuple[str, Conventions]]:
    """Yield the direction rule, and Shapley values with each combination of conventions."""
    yield "direction", Conventions.parse(DIRECTION_OPTIONS)
    for utility, empty, weights in product(
        ("accuracy", "loss"), CHOICES["empty"], CHOICES["weights"]
    ):
        conventions = Conventions(utility, empty, weights)
        if not conventions.conflict(utility == "loss"):
            yield "own", conventions


def shares_by_rounds(
    runs: list[StoredRun], rule: str, conventions: Conventions
) -> list[np.ndarray]:
    """Return the shares in each of the runs that ``rule`` valued."""
    by_rounds = [run for run in runs if not run.retrained]
    chosen = [run for run in by_rounds if is_direction(run.games) == (rule == "direction")]
    return [to_shares(totals(run.games, conventions), "clip") for run in chosen]


def measure(name: str, dataset: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    config = {
        "datasets": {name: dataset | {"rounds": 15}},
        **{"seeds": 1, "replicates": 12, "local_epochs": 2, "strategies": "FedAvg"},
        "training": {"lr": 0.003, "batch_size": 32},
        "valuation": {"rule": ["own", "direction", "retrain"]},
        "scenarios": ["clean", "free_rider"],
    }
    fedsweep.run(config, folder / name, report=False)
    record = Record.open(folder / name)
    runs, riding = (
        list(read_runs(record, record.scan().runs.filter(pl.col("planted").is_null() == clean)))
        for clean in (True, False)
    )
    rows = []
    for rule, conventions in ways_to_pay():
        # The direction rule is held to the same truth as the Shapley default, which is accuracy.
        utility = "accuracy" if rule == "direction" else conventions.utility
        retrained = [totals(run.games, Conventions(utility)) for run in runs if run.retrained]
        truth = to_shares(np.mean(retrained, axis=0), "clip")
        each = shares_by_rounds(runs, rule, conventions)
        with_rider = shares_by_rounds(riding, rule, conventions)
        rows.append(
            {"rule": rule, "utility": conventions.utility, "empty": conventions.empty}
            | {"weights": conventions.weights, "federation": name}
            | {"luck": np.mean([budget_moved(*pair) for pair in combinations(each, 2)])}
            | {"from_retraining": np.mean([budget_moved(own, truth) for own in each])}
            | {"equal_from_retraining": budget_moved(np.full(len(truth), 1 / len(truth)), truth)}
            | {
                "last_client": np.mean(each, axis=0)[-1],
                "free_rider": np.mean(with_rider, axis=0)[0],
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--hospitals", type=Path, help="the four sites of UCI Heart Disease")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    datasets = simulated(args.out.absolute())
    if args.hospitals:
        files = sorted(map(str, args.hospitals.absolute().glob("*.csv")))
        how = {"label": "target", "positive": "1,2,3,4", "ignore": ["slope", "ca", "thal"]}
        datasets["hospitals"] = {"clients": files, **how}
    rows = [row for name, each in datasets.items() for row in measure(name, each, args.out)]
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=160, float_precision=3):
        table = pl.DataFrame(rows)
        print(table)
        ways = table.group_by("rule", "utility", "empty", "weights", maintain_order=True)
        print("Summed over the federations:")
        print(ways.agg(pl.col("luck", "from_retraining", "free_rider").sum()))


if __name__ == "__main__":
    main()
