"""Compare what `fedsweep check` says of some configs with how long `fedsweep run` then takes.

python workflows/benchmarks/check.py CONFIG...
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time


def timed(*args: str) -> tuple[float, bytes]:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "fedsweep", *args], capture_output=True, check=True
    )
    return time.perf_counter() - began, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    for config in parser.parse_args().configs:
        checking, printed = timed("check", config, "--json")
        found = json.loads(printed)
        with tempfile.TemporaryDirectory() as out:
            running, _ = timed("run", config, "--out", out)
        print(
            f"{found['name']}: check takes {checking:.0f} s and says {found['seconds']:.0f} s; "
            f"run takes {running:.0f} s; error {found['seconds'] / running - 1:+.0%} "
            f"{found['parts']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
