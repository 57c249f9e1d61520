"""Time `fedsweep report` on a synthetic record of the paper's size, and of a tenth of it.

python workflows/benchmarks/report.py [--keep DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fedsweep
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.results.federations import to_frame, to_row
from fedsweep.results.record import Record
from fedsweep.runner.configs import read_study
from fedsweep.runner.shards import plan_frame, shards
from fedsweep.runner.study import Run


def synthetic_row(run: Run, rng: np.random.Generator) -> dict[str, object]:
    """Each round gains less than the last, roughly in proportion to size."""
    spec = run.spec
    members, everyone = all_coalitions(spec.clients), tuple(range(spec.clients))
    shares = np.random.default_rng(spec.seed_for("split")).dirichlet([spec.alpha] * spec.clients)
    gains = 0.45 / np.arange(1, spec.rounds + 1)[:, None] ** 2
    accuracy = 0.1 + gains.cumsum(0) - gains + gains * np.sqrt(members @ shares)
    accuracy = (accuracy + rng.normal(0, 0.004, accuracy.shape)).round(4)
    utilities = np.stack([accuracy, -np.log(accuracy) + rng.normal(0, 0.01, accuracy.shape)], 2)
    games = [RoundGame(everyone, members, u, "exact", "FedAvg", tuple(u[-1])) for u in utilities]
    sizes = np.ceil(shares * 50_000).astype(int).tolist()
    return to_row(run.run_id, spec.settings, "{}", list(map(str, everyone)), sizes, 10, games)


def build(folder: Path, overrides: dict[str, object]) -> tuple[int, int]:
    fedsweep.init(folder)
    study = read_study(folder / "configs" / "paper.yaml", overrides)
    runs, record, rng = study.identified(), Record(folder), np.random.default_rng(0)
    layout = shards(study, runs, on_gpu=True)
    if not record.exists():
        for shard in layout:
            record.write_results(shard.name, to_frame([synthetic_row(r, rng) for r in shard.runs]))
        manifest = {"kind": "horizontal", "name": "synthetic"}
        record.write_plan(manifest, plan_frame(study, runs, layout))
    return len(runs), study.work(runs)["utilities"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="build the records here, and reuse them")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        for seeds in (7, 70):
            folder = (keep or Path(scratch)) / f"seeds-{seeds}"
            runs, utilities = build(folder, {"seeds": seeds})
            start = time.perf_counter()
            command = [sys.executable, "-m", "fedsweep", "report", str(folder)]
            _, failed, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if failed:
                sys.exit("The report failed.")
            seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 2**20
            print(
                f"{runs:,} runs, {utilities:,} utilities: {seconds:.1f} s, {peak:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
