"""Time what a run costs to log to a folder's own MLflow store, and through MLflow's client.

    python -m workflows.benchmarks.tracking

Both write SQLite. Each syncs a small and a large synthetic record, so that start-up cancels.
Then MLflow sorts a store of 20,160 runs by a metric, with SQLite's statistics and without them.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import fedsweep
from fedsweep.tracking.database import new_client, transaction
from workflows.benchmarks.report import build


def seconds(scratch: Path, rounds: int, seeds: int, client: bool) -> tuple[int, float]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    datasets = {"mnist": {"clients": 5, "rounds": rounds}}
    runs, _ = build(folder, {"datasets": datasets, "seeds": seeds, "local_epochs": [1]})
    start = time.perf_counter()
    fedsweep.sync(folder, tracking_uri=f"sqlite:///{folder}/client.db" if client else None)
    return runs, time.perf_counter() - start


def sorting_seconds(database: Path) -> float:
    """Return how long MLflow takes for the first page of its runs table, sorted by accuracy."""
    client = new_client(f"sqlite:///{database}")
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    client.search_runs(experiments[:1], max_results=1)  # The first search loads its modules.
    start = time.perf_counter()
    client.search_runs(experiments, max_results=100, order_by=["metrics.accuracy DESC"])
    return time.perf_counter() - start


def time_sorting(scratch: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    datasets = {"mnist": {"clients": 5, "rounds": 4}}
    runs, _ = build(folder, {"datasets": datasets, "seeds": 840, "local_epochs": [1]})
    fedsweep.sync(folder)
    without = folder / "without.db"
    shutil.copy(folder / "mlflow.db", without)
    with transaction(without) as connection:
        connection.execute("DROP TABLE sqlite_stat1")
    print(
        f"Sorting {runs:,} runs: {sorting_seconds(folder / 'mlflow.db'):.2f} s a page, "
        f"and {sorting_seconds(without):.1f} s without the statistics"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch  # Where chosen addresses are remembered.
        for rounds, seeds in (2, 20), (16, 20), (500, 4):
            costs = []
            for client in False, True:
                _, (few, least), (many, most) = (
                    seconds(Path(scratch), rounds, count, client) for count in (1, 1, seeds)
                )
                costs.append(1000 * (most - least) / (many - few))
            own, theirs = costs
            print(
                f"{rounds} rounds: {own:.2f} ms a run, and {theirs:.1f} ms through the client, "
                f"{theirs / own:.1f}×",
                flush=True,
            )
        time_sorting(Path(scratch))


if __name__ == "__main__":
    main()
