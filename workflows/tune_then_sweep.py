"""Tune every strategy, then compare them at their best settings.

python workflows/tune_then_sweep.py configs/tune.yaml
"""

import argparse

import fedsweep

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    search = fedsweep.tune(parser.parse_args().config)
    print(search["summary"])
    print(fedsweep.run(search["config"]).get("summary", "No run finished."))
