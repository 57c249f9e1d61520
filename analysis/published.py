"""The factor by which each strategy's squared distances miss the paper's Table II, as CSV.

python analysis/published.py DIR

The factor is a geometric mean over the cells that the paper also has, for each convention.
"""

import sys

import polars as pl

from fedsweep.pages.tabular import to_csv
from fedsweep.sweep.analysis.distances import beside_published, typical_miss
from fedsweep.sweep.analysis.measures import Measures

CONVENTIONS = (("previous", "none"), ("omit", "none"), ("omit", "unit"))

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows = []
    for empty, round_scale in CONVENTIONS:
        measures = Measures.of(sys.argv[1], empty=empty, round_scale=round_scale)
        table = beside_published(measures.distances)
        for names, own in table.group_by("valuation", "strategy", maintain_order=True):
            rows.append((empty, round_scale, *names, len(own), typical_miss(own)))
    columns = ["empty", "round_scale", "valuation", "strategy", "cells", "miss"]
    print(to_csv(pl.DataFrame(rows, columns, orient="row")), end="")
