"""Compare Shapley estimators with exact values on real 12-client round games, at equal budgets.

    pip install -e ".[benchmark]"
    python workflows/benchmarks/estimators.py [images.npz] [--games kept.npy]

Without a file the federations train on digits. ``--games`` keeps the exact games for next time.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from shapiq import approximator
from threadpoolctl import threadpool_limits

from fedsweep.data.builtin import load_builtin
from fedsweep.data.files import load_path
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training
from fedsweep.games import estimate_shapley, shapley
from fedsweep.games.estimators import UtilityFunction
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network

CLIENTS = 12
BUDGETS = (64, 128, 256, 512, 1024)
PLAIN = "shapiq permutation"

Estimator = Callable[[UtilityFunction, int, int], tuple[np.ndarray, np.ndarray | None]]
"""Maps a game, a budget and a seed to values and, if it has them, standard errors."""


def round_games(path: Path | None) -> np.ndarray:
    """Every coalition's accuracy in 3 rounds of 4 strategies at α = 1 and 10: (24 × 4,096)."""
    data = load_path(path).subset(None, 500) if path else load_builtin("digits")
    hardware, training = Hardware.claim(0), Training("mlp", lr=0.003, batch_size=32)
    network = build_network(training.model, data.shape, data.classes)
    specs = [
        RunSpec("benchmark", CLIENTS, 3, alpha, 0, 2, builtin(strategy), training=training)
        for strategy in ("FedAvg", "FedYogi", "FedMedian", "Krum")
        for alpha in (1, 10)
    ]
    runs = Engine(choose_backend(network, ResidentData(data, hardware.device), hardware)).run(specs)
    return np.array([game.utilities[:, 0] for run in runs for game in run.games])


def ours(method: str) -> Estimator:
    def estimate(worth: UtilityFunction, budget: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        result = estimate_shapley(worth, CLIENTS, budget, seed, method)
        return result.values, result.stderr

    return estimate


def theirs(kind: Any, **options: Any) -> Estimator:
    def estimate(worth: UtilityFunction, budget: int, seed: int) -> tuple[np.ndarray, None]:
        result = kind(n=CLIENTS, random_state=seed, **options).approximate(budget, worth)
        return np.array([result[(client,)] for client in range(CLIENTS)]), None

    return estimate


def estimators() -> dict[str, tuple[Estimator, int]]:
    """Each with its number of seeds per game and budget: fewer for the slow ones."""
    paired = partial(theirs, pairing_trick=True)
    by_leverage = np.ones(CLIENTS + 1)
    return {
        **{method: (ours(method), 10) for method in ("regression", "gtg", "permutation")},
        "shapiq SVARM, paired": (paired(approximator.SVARM), 5),
        "shapiq SVARM": (theirs(approximator.SVARM), 5),
        "shapiq KernelSHAP, paired": (paired(approximator.KernelSHAP), 5),
        "shapiq KernelSHAP, paired, leverage": (
            paired(approximator.KernelSHAP, sampling_weights=by_leverage),
            5,
        ),
        "shapiq unbiased KernelSHAP, paired": (paired(approximator.UnbiasedKernelSHAP), 2),
        "shapiq 3-additive SHAP, paired": (paired(approximator.kADDSHAP, max_order=3), 1),
        "shapiq stratified": (theirs(approximator.StratifiedSamplingSV), 2),
        "shapiq Owen": (theirs(approximator.OwenSamplingSV), 2),
        PLAIN: (theirs(approximator.PermutationSamplingSV), 5),
    }


def lookup(game: np.ndarray, members: np.ndarray) -> np.ndarray:
    return game[np.atleast_2d(members) @ (1 << np.arange(CLIENTS))] - game[0]


def measure(
    estimator: Estimator, seeds: int, games: np.ndarray, budget: int
) -> tuple[float, float]:
    """The mean squared distance to the exact values, and how often the 95% intervals cover."""
    errors, covered = [], []
    for number, game in enumerate(games):
        exact = shapley(game)
        for seed in range(seeds):
            values, stderr = estimator(partial(lookup, game), budget, 1000 * number + seed)
            errors.append(np.square(values - exact).sum())
            covered.append(
                np.nan if stderr is None else np.mean(abs(values - exact) <= 1.96 * stderr)
            )
    return float(np.mean(errors)), float(np.mean(covered))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--games", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    threadpool_limits(1)
    if options.games and options.games.exists():
        games = np.load(options.games)
    else:
        games = round_games(options.data)
        if options.games:
            np.save(options.games, games)

    print(f"Squared error × 100,000 over {len(games)} games (coverage of 95% intervals)\n")
    print("| Budget |", " | ".join(f"{budget:,}" for budget in BUDGETS), "|")
    print("|---" * (len(BUDGETS) + 1) + "|")
    errors = {}
    for name, (estimator, seeds) in estimators().items():
        row = [measure(estimator, seeds, games, budget) for budget in BUDGETS]
        errors[name] = np.array([error for error, _ in row])
        cells = (f"{1e5 * e:,.1f}" + ("" if np.isnan(c) else f" ({c:.0%})") for e, c in row)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    best = np.min([row for name, row in errors.items() if name.startswith("shapiq")], axis=0)
    for name, other in (("shapiq's best", best), ("plain permutation", errors[PLAIN])):
        ratios = errors["regression"] / other
        print(f"| regression ÷ {name} |", " | ".join(f"{ratio:.2g}" for ratio in ratios), "|")


if __name__ == "__main__":
    main()
