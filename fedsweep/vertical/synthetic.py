"""The built-in dataset of the vertical study."""

import numpy as np

from fedsweep.vertical.encoding import Column
from fedsweep.vertical.labels import Labels


def synthetic_pool(rows: int, columns: int, noise: float) -> tuple[Labels, list[Column]]:
    """scikit-learn's ``make_classification`` plus Gaussian noise with this standard deviation.

    Half the columns are informative and a quarter are mixtures of those; the rest say nothing.
    """
    from sklearn.datasets import make_classification

    features, classes = make_classification(
        rows, columns, n_informative=columns // 2, n_redundant=columns // 4, random_state=0
    )
    features += np.random.default_rng(0).normal(scale=noise, size=features.shape)
    pool = [Column(f"x{i}", np.ascontiguousarray(values)) for i, values in enumerate(features.T, 1)]
    return Labels("class", classes == 1, ["1"], ["0"], []), pool
