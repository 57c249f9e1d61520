"""Time what a run costs to log to a folder's own MLflow store, and through MLflow's client.

    python -m workflows.benchmarks.tracking

Both write SQLite. Each syncs a small and a large synthetic record, so that start-up cancels.
"""

import os
import tempfile
import time
from pathlib import Path

import fedsweep
from workflows.benchmarks.report import build


def seconds(scratch: Path, rounds: int, seeds: int, client: bool) -> tuple[int, float]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    datasets = {"mnist": {"clients": 5, "rounds": rounds}}
    runs, _ = build(folder, {"datasets": datasets, "seeds": seeds, "local_epochs": [1]})
    start = time.perf_counter()
    fedsweep.sync(folder, tracking_uri=f"sqlite:///{folder}/client.db" if client else None)
    return runs, time.perf_counter() - start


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


if __name__ == "__main__":
    main()
