"""Compare the direction rule with Shapley values, on data that the rule was not chosen on.

    python workflows/benchmarks/direction.py OUT [--images FILE.npz ...] [--hospitals FOLDER]

Each file of images is partitioned among five clients in five ways, and the four hospitals keep
their own rows. The script prints two tables, and saves them in OUT:

- For each rule, the budget that another of the paper's eight strategies moves, and another initial
  model and batch order; its distance from retraining; and its cost.
- What each rule pays a corrupted client, as a fraction of its share of the examples.

Shares are those of `fedsweep payout`. Runs whose model got no better are left out. Runs that the
direction rule refuses to pay are counted, and their shares stay in the figures.
"""

import argparse
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import fedsweep
from fedsweep.federation.strategies import PAPER_STRATEGIES
from fedsweep.games.direction import is_direction, solve_direction
from fedsweep.games.money import budget_moved
from fedsweep.games.shares import to_shares
from fedsweep.results.federations import read_runs
from fedsweep.results.record import Record
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import model_improved, round_values, totals

RULES = ["own", "neutral", "direction"]
TWO_CLASSES = {"kind": "classes", "per_client": 2}
PARTITIONS: dict[str, dict[str, Any]] = {
    "sizes, α = 1": {"alphas": 1, "splits": "size"},
    "sizes, α = 100": {"alphas": 100, "splits": "size"},
    "labels, α = 1": {"alphas": 1, "splits": "label"},
    "labels, α = 0.3": {"alphas": 0.3, "splits": "label"},
    "two classes each": {"alphas": 100, "splits": [TWO_CLASSES]},
}
CORRUPTED_PARTITIONS = ("sizes, α = 100", "two classes each", "as they are")
CORRUPTIONS = [
    {"kind": "label_noise", "rate": 0.3},
    {"kind": "label_noise", "rate": 0.9},
    "free_rider",
    "replay",
]


def set_ups(
    images: list[Path], hospitals: Path | None
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the name of each dataset and partition, with the config that their sweeps share."""
    for path in images:
        dataset = {"path": str(path.absolute()), "clients": 5, "rounds": 10}
        training = {"model": "lenet", "lr": 0.002, "batch_size": 32}
        config = {"datasets": {path.stem: dataset}, "seeds": 3, "training": training}
        for partition, keys in PARTITIONS.items():
            yield path.stem, partition, config | keys
    if hospitals:
        dataset = {
            "clients": sorted(map(str, hospitals.absolute().glob("*.csv"))),
            "label": "target",
            "positive": "1,2,3,4",
            "ignore": ["slope", "ca", "thal"],
            "rounds": 15,
        }
        training = {"lr": 0.003, "batch_size": 32}
        config = {"datasets": {"hospitals": dataset}, "seeds": 10, "training": training}
        yield "hospitals", "as they are", config


def sweep(config: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Run a sweep, and return each run whose model improved, with its settings and its shares."""
    fedsweep.run({"local_epochs": 2, "vary_model": True, **config}, folder, report=False)
    record = Record.open(folder)
    plan = record.scan().runs.filter(status="done")
    settings = {row["run_id"]: row for row in plan.to_dicts()}
    runs = []
    for run in read_runs(record, plan):
        if not model_improved(run.games, "accuracy"):
            continue
        assert run.seconds is not None
        run_totals = totals(run.games, Conventions())
        by_direction = is_direction(run.games)
        gains = round_values(run.games, Conventions()).values.sum(axis=1)
        figures = {
            "totals": run_totals,
            "shares": to_shares(run_totals, "clip"),
            "size_shares": run.sizes / run.sizes.sum(),
            "refused": not solve_direction(run.games).adds_up if by_direction else None,
            "first_round": gains[0] / gains.sum() if by_direction and gains.any() else None,
            "models_scored": run.models_scored,
            "seconds": run.seconds[1],
        }
        runs.append(settings[run.run_id] | figures)
    return runs


def mean_moved(runs: list[dict[str, Any]]) -> float:
    """Return the mean percentage of the budget that moves between two runs of the same seed."""
    pairs = [(one, other) for one, other in combinations(runs, 2) if one["seed"] == other["seed"]]
    return 100 * float(np.mean([budget_moved(a["shares"], b["shares"]) for a, b in pairs]))


def mean_of(runs: list[dict[str, Any]], key: str, factor: float = 1) -> float | None:
    """Return the mean of a figure times ``factor``, over the runs that have it."""
    values = [run[key] for run in runs if run[key] is not None]
    return factor * float(np.mean(values)) if values else None


def compare_rules(config: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    """Yield a row for each rule with its steadiness, its distance from retraining and its cost."""
    by_rounds = config | {"valuation": {"rule": RULES}}
    strategies = sweep(by_rounds | {"strategies": list(PAPER_STRATEGIES)}, folder / "strategies")
    repeats = sweep(by_rounds | {"strategies": "FedAvg", "replicates": 3}, folder / "repeats")
    retraining = config | {"strategies": "FedAvg", "valuation": {"rule": "retrain"}}
    truth = {run["seed"]: run["shares"] for run in sweep(retraining, folder / "retrain")}
    for rule in RULES:
        # With its default settings FedAvgM is FedAvg, and that pair would flatter every rule.
        runs = [r for r in strategies if r["valuation"] == rule and r["strategy"] != "FedAvgM"]
        repeated = [run for run in repeats if run["valuation"] == rule]
        errors = [budget_moved(run["shares"], truth[run["seed"]]) for run in runs]
        by_size = [budget_moved(run["size_shares"], truth[run["seed"]]) for run in runs]
        yield {
            "rule": rule,
            "runs": len(runs),
            "by_strategy": mean_moved(runs),
            "by_seed": mean_moved(repeated),
            "from_retraining": 100 * float(np.mean(errors)),
            "sizes_from_retraining": 100 * float(np.mean(by_size)),
            "refused": mean_of(runs, "refused", 100),
            "first_round": mean_of(runs, "first_round", 100),
            "models_scored": mean_of(runs, "models_scored"),
            "seconds": mean_of(runs, "seconds"),
        }


def corrupt(config: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    """Yield a row for each corruption, with the corrupted client's share over its size share."""
    changes = {
        "strategies": ["FedAvg", "FedYogi", "FedMedian"],
        "scenarios": ["clean", *CORRUPTIONS],
        "valuation": {"rule": ["own", "direction"]},
    }
    runs = sweep(config | changes, folder / "corrupted")
    for scenario in dict.fromkeys(run["scenario"] for run in runs):
        chosen = [run for run in runs if run["scenario"] == scenario]
        row = {"scenario": scenario, "refused": mean_of(chosen, "refused", 100)}
        for rule in ("own", "direction"):
            paid = [r["shares"][0] / r["size_shares"][0] for r in chosen if r["valuation"] == rule]
            row[rule] = float(np.mean(paid))
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=Path, nargs="*", default=[], help="datasets, as .npz")
    parser.add_argument("--hospitals", type=Path, help="the four sites of UCI Heart Disease")
    args = parser.parse_args()
    if not (args.images or args.hospitals):
        parser.error("give --images, --hospitals or both")
    tables: dict[str, list[dict[str, Any]]] = {"rules": [], "corrupted": []}
    for number, (dataset, partition, config) in enumerate(set_ups(args.images, args.hospitals)):
        folder = args.out / f"{number}-{dataset}"
        labels = {"dataset": dataset, "partition": partition}
        tables["rules"] += [labels | row for row in compare_rules(config, folder)]
        if partition in CORRUPTED_PARTITIONS:
            tables["corrupted"] += [labels | row for row in corrupt(config, folder)]
    for name, rows in tables.items():
        table = pl.DataFrame(rows)
        table.write_csv(args.out / f"{name}.csv")
        with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, float_precision=2):
            print(table)


if __name__ == "__main__":
    main()
