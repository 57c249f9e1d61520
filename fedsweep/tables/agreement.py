"""This module measures how well pairs of rows agree in a column or on the label.

The data checks use it to find leaks and repeated people without training a model.
"""

import numpy as np
import polars as pl

from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column
from fedsweep.tables.labels import Labels


class Agreement:
    """A measure of how alike pairs of rows are in one column, or in the label.

    It is 0 for random pairs, and 1 if the rows of a pair never differ. Categories are compared for
    equality, and numbers by the squared difference of their ranks.
    """

    def __init__(self, column: Labels | Column) -> None:
        """Prepare to measure how alike pairs of rows are in one column of a table.

        This stores the column's values, or their ranks if they are numbers. It also works out how
        much random pairs of rows differ, which is the baseline for the measure.
        """
        self.numeric = column.regression if isinstance(column, Labels) else not column.categories
        counts = pl.Series(column.values).unique_counts().to_numpy()
        self.chance_of_differing = 1 - np.square(counts / counts.sum()).sum()
        if self.numeric:
            self.values = pl.Series(column.values).rank().to_numpy().astype(float)
            self.random_distance = 2 * self.values.var()
        else:
            self.values = column.values
            self.random_distance = self.chance_of_differing

    def __call__(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return how alike the given pairs of rows are in this column, as one number.

        Pair i is the rows at positions ``first[i]`` and ``second[i]``. The result is 1 less the
        ratio of their mean distance to that of random pairs. So it is about 0 for random pairs, and
        1 if the two rows of a pair never differ. With no pairs, or a constant column, it is 0.
        """
        if not len(first) or not self.random_distance:
            return 0.0
        one, other = self.values[first], self.values[second]
        distances = np.square(one - other) if self.numeric else one != other
        return float(1 - distances.mean() / self.random_distance)

    def standard_error(self, pairs: int) -> float:
        """Return the approximate standard error of the agreement of ``pairs`` unrelated pairs.

        Agreement measures how alike pairs of rows are in this column, from 0 for random pairs to 1
        for equal ones. The result is how far from 0 it typically falls by chance alone.
        """
        information_per_pair = min(self.chance_of_differing, 0.5 if self.numeric else 1)
        return float(np.sqrt(1 / max(pairs * information_per_pair, 1e-9)))


def shuffled(rows: int) -> np.ndarray:
    """Return a fixed random permutation of this many rows.

    A file's own order could follow the label, and this order cannot.
    """
    return generator("neighbours").permutation(rows)


def one_row_per_unit(units: np.ndarray) -> np.ndarray:
    """Return the position of one random row from each unit, in a random but repeatable order.

    ``units`` has a number for each row, which is equal for rows that belong together.
    """
    rows = shuffled(len(units))
    return rows[np.sort(np.unique(units[rows], return_index=True)[1])]


def neighbours(column: Column, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort ``rows`` by their value in a column, and return the pairs that are next to each other.

    The result is two arrays of row positions, in which ``second[i]`` follows ``first[i]``.
    Categories are sorted in a random order.
    """
    values = column.values[rows]
    if column.categories:
        values = generator("categories").permutation(column.categories)[values]
    order = rows[np.argsort(values, kind="stable")]
    return order[:-1], order[1:]
