"""The budget moved by batch order and by strategy, and which pairs really differ, as CSV.

python analysis/noise_floor.py DIR
"""

import sys

from fedsweep.pages.tabular import to_csv
from fedsweep.sweep.analysis.measures import Measures

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    measures = Measures.of(sys.argv[1])
    print(to_csv(measures.moves_by_strategy))
    print(to_csv(measures.effects), end="")
