"""Gaussian noise and privacy accounting, both of which OpenDP does.

Privacy is accounted in zero-concentrated differential privacy (zCDP). Its one parameter, ρ, adds up
over releases, and OpenDP converts a total to (ε, δ). OpenDP's sampler is safe in floating point and
draws on the operating system's randomness, so it cannot be seeded.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fedsweep.partners.summaries.privacy import Privacy

if TYPE_CHECKING:
    from opendp.mod import Measurement


def add_gaussian_noise(values: np.ndarray, standard_deviation: float) -> np.ndarray:
    """Return a vector with independent Gaussian noise added to each entry."""
    return np.array(_gaussian_mechanism(standard_deviation)(values.tolist()))


def epsilon_of(noise_multipliers: Iterable[float], delta: float) -> float:
    """Return the total differential-privacy ε of several Gaussian mechanisms, at this δ.

    A mechanism's noise multiplier is the standard deviation of its noise, divided by the most that
    one person can move its result in the Euclidean norm.
    """
    from opendp.combinators import make_composition, make_fix_delta, make_zCDP_to_approxDP

    together = make_composition([_gaussian_mechanism(each) for each in noise_multipliers])
    epsilon, _ = make_fix_delta(make_zCDP_to_approxDP(together), delta).map(1.0)
    return float(epsilon)


@cache
def noise_multiplier(privacy: Privacy) -> float:
    """Return the smallest noise multiplier with which one Gaussian mechanism meets an (ε, δ).

    The multiplier is the noise's standard deviation over the L2 sensitivity. A mechanism that may
    spend only a fraction f of the privacy budget needs 1 / √f times as much.
    """
    from opendp.mod import binary_search

    # The textbook conversion, ε = ρ + 2√(ρ ln(1/δ)), is looser than OpenDP's and so gives a
    # multiplier that is certainly enough. OpenDP overflows on multipliers that are far too small.
    log_term = math.log(1 / privacy.delta)
    enough = 1 / (math.sqrt(2) * (math.sqrt(log_term + privacy.epsilon) - math.sqrt(log_term)))
    too_little = 1 / math.sqrt(2 * (2 * privacy.epsilon + 1))
    return float(
        binary_search(
            lambda multiplier: epsilon_of([multiplier], privacy.delta) <= privacy.epsilon,
            bounds=(too_little, enough),
        )
    )


def _gaussian_mechanism(standard_deviation: float) -> "Measurement":
    """Return OpenDP's Gaussian mechanism for vectors of floats."""
    # opendp.prelude would take seconds to load scikit-learn, and valuing files needs no OpenDP.
    from opendp.domains import atom_domain, vector_domain
    from opendp.measurements import make_gaussian
    from opendp.metrics import l2_distance
    from opendp.mod import enable_features

    enable_features("contrib")
    vectors = vector_domain(atom_domain(T=float, nan=False))
    return make_gaussian(vectors, l2_distance(T=float), scale=float(standard_deviation))
