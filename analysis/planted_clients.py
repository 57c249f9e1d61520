"""Whether each strategy's payouts expose a planted client, as CSV.

python analysis/planted_clients.py DIR
"""

import sys

from fedsweep.pages.tabular import to_csv
from fedsweep.sweep.analysis.measures import Measures

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    measures = Measures.of(sys.argv[1])
    print(to_csv(measures.planted), end="")
