"""Each strategy's optimal halting round as CSV, and its density as halting_density.png.

python analysis/halting_densities.py DIR
"""

import sys

from fedsweep.pages.canvas import theme
from fedsweep.pages.tabular import to_csv
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report.facets import Facets
from fedsweep.sweep.report.figures import halting_density

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    measures = Measures.of(sys.argv[1])
    with theme():
        figure = halting_density(Facets(measures.optimal_rounds), measures.sample.strategies)
        figure.savefig("halting_density.png")
    print(to_csv(measures.halting), end="")
