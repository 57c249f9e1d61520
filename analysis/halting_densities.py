"""Each strategy's optimal halting round as CSV, and its density as halting_density.png.

python analysis/halting_densities.py DIR
"""

import sys

from fedsweep.analysis.measures import Measures
from fedsweep.pages.canvas import theme
from fedsweep.pages.tabular import to_csv
from fedsweep.reports.figures import halting_density

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    measures = Measures.of(sys.argv[1])
    with theme():
        halting_density(measures.runs, measures.sample.strategies).savefig("halting_density.png")
    print(to_csv(measures.halting), end="")
