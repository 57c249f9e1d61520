"""Run grids of tiny federations through Ray, the record, MLflow and the report, and time it all.

    python workflows/benchmarks/scale.py DIR [--seeds 84 840]

A seed is 24 runs: 3 α and 8 strategies, on digits with an MLP for two rounds. "Scheduling and
storing" is the processor time of the driver's main thread and of Ray's own services, from the first
stored shard to the last. It needs the `benchmark` extra.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

import fedsweep
from fedsweep.federation.strategies import PAPER_STRATEGIES

FEDSWEEP = [sys.executable, "-m", "fedsweep"]


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([*FEDSWEEP, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def sample(driver: psutil.Process) -> tuple[float, int]:
    """Processor seconds spent on scheduling so far, and the largest worker's memory."""
    main = next(thread for thread in driver.threads() if thread.id == driver.pid)
    spent, memory = main.user_time + main.system_time, 0
    for child in driver.children(recursive=True):
        if child.name() in ("raylet", "gcs_server"):
            spent += sum(child.cpu_times()[:2])
        elif child.name().startswith("ray::shard_task"):
            memory = max(memory, child.memory_info().rss)
    return spent, memory


def measure(folder: Path, seeds: int) -> None:
    config, out = folder / f"scale-{seeds}.yaml", folder / f"scale-{seeds}"
    grid = {"alphas": [1, 10, 100], "seeds": seeds, "local_epochs": [1]}
    content = {"datasets": {"digits": {"clients": 3, "rounds": 2}}, **grid}
    config.write_text(yaml.safe_dump(content | {"strategies": list(PAPER_STRATEGIES)}))
    plan, start = fedsweep.plan(config), time.perf_counter()
    driver = psutil.Popen([*FEDSWEEP, "run", str(config), "--out", str(out)], stdout=sys.stderr)
    samples, peak, trained = [], 0, 0.0
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak, stored = max(peak, driver.memory_info().rss), len(list(out.glob("shards/[!.]*")))
            if stored == plan["shards"]:
                trained = trained or time.perf_counter() - start
            elif stored:
                samples.append((stored, *sample(driver)))
        time.sleep(0.5)
    if driver.returncode:
        sys.exit("The sweep failed.")
    (first, before, _), (last, after, _) = samples[0], samples[-1]
    per_run = (after - before) / ((last - first) / plan["shards"] * plan["runs"])
    logged, worker = time.perf_counter() - start, max(memory for *_, memory in samples)
    print(
        f"{plan['runs']:,} runs in {plan['shards']} shards",
        f"  stored after {trained:.0f} s, all done after {logged:.0f} s",
        f"  scheduling and storing: {per_run * 1e3:.2f} ms a run",
        f"  peak memory: driver {peak / 2**30:.2f} GiB, worker {worker / 2**30:.2f} GiB",
        f"  status {seconds('status', out):.1f} s",
        f"  resume {seconds('run', config, '--out', out):.1f} s",
        f"  sync {seconds('sync', out):.0f} s",
        sep="\n",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[84, 840])
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    for count in options.seeds:
        measure(options.folder, count)
