"""Refusing summaries that no table could have given.

This finds damage and mistakes. It cannot find a partner that invents plausible sums.
"""

import numpy as np

from fedsweep.clients.sums import Sums
from fedsweep.errors import InputError
from fedsweep.partners.summaries.calibration import BUDGET_FRACTIONS, Calibration
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.encoding import feature_ranges
from fedsweep.partners.summaries.privacy import Privacy
from fedsweep.partners.summaries.releases import noise_deviation, unpack_symmetric

MOST_PEOPLE = 10**10
_DEVIATIONS = 6
"""Honest noisy sums can be impossible too, but almost never by so many standard deviations."""
_NEVER_NEGATIVE = ("counts", "follow_up", "outcome_squares")


def check_releases(known: Calibration, privacy: Privacy) -> None:
    """Raise an ``InputError`` if no table plus privacy noise could give a partner's noisy sums.

    ``known`` holds the named vectors of sums that the partner sent, and ``privacy`` is the agreed
    (ε, δ). The vectors' names, lengths, clipping bounds, noise and values are checked, and the
    error names the field at fault.
    """
    names = list(BUDGET_FRACTIONS[known.dictionary.outcome.kind])
    if known.releases.keys() != set(names):
        raise InputError(f"releases: its kind of outcome needs {', '.join(names)}, and no others")
    # Each release's bound follows from the earlier ones, so they are checked in their order.
    for name in names:
        _check_form(name, known, privacy)
        _check_size(name, known)
    _check_feature_means(known)
    _check_gram(known)


def _check_form(name: str, known: Calibration, privacy: Privacy) -> None:
    """Refuse a differentially private vector with the wrong length, clipping bound or noise.

    ``known`` holds the vectors of sums that a partner sent, and ``name`` picks one, such as
    "counts" or "gram". What is right follows from the agreed columns, the partner's earlier vectors
    and the (ε, δ) in ``privacy``.
    """
    release = known.releases[name]
    if len(release.values) != known.size(name):
        raise InputError(
            f"releases.{name}.values: its dictionary makes {known.size(name):,} of them, and there "
            f"are {len(release.values):,}"
        )
    if not np.isclose(release.bound, known.bound(name), rtol=1e-6, atol=0):
        raise InputError(f"releases.{name}.bound: it is not the one that its dictionary gives")
    # Another version of OpenDP may find that a little less noise is enough.
    if not np.isclose(release.noise, noise_deviation(name, known, privacy), rtol=0.1, atol=0):
        raise InputError(f"releases.{name}.noise: it does not fit the dictionary's {privacy}")


def _most_people(known: Calibration) -> float:
    """Return an upper limit on a partner's people: its noisy count plus six standard deviations."""
    counts = known.releases["counts"]
    return known.people + _DEVIATIONS * counts.noise * float(np.sqrt(len(counts.values)))


def _check_size(name: str, known: Calibration) -> None:
    """Refuse a vector of noisy sums that is too large for the partner's number of people.

    ``name`` picks the vector among the partner's sums in ``known``. Counts and sums of squares are
    also refused if they lie further below zero than the privacy noise explains.
    """
    release, values = known.releases[name], known.values(name)
    if name in _NEVER_NEGATIVE and values.min() < -_DEVIATIONS * release.noise:
        raise _impossible(f"releases.{name}", "a value is far below zero")
    noise_norm = release.noise * (np.sqrt(len(values)) + _DEVIATIONS)
    most = min(_most_people(known), MOST_PEOPLE) * release.bound + noise_norm
    if np.linalg.norm(values) > most:
        raise _impossible(f"releases.{name}", "the values are too large for its number of people")


def _check_feature_means(known: Calibration) -> None:
    """Refuse noisy sums that put the mean of a feature or a numeric label outside its range.

    ``known`` holds one partner's sums and the columns' agreed ranges. A sum may miss by six
    standard deviations of its privacy noise.
    """
    people, slack = _most_people(known), _DEVIATIONS * known.releases["feature_sums"].noise
    sums = known.values("feature_sums")
    for total, (column, low, high) in zip(sums, feature_ranges(known.dictionary), strict=True):
        # Clipping and missing values both move a mean toward zero, which is the centre.
        if not people * min(low, 0) - slack <= total <= people * max(high, 0) + slack:
            raise _impossible(
                "releases.feature_sums", f"the mean of {column!r:.80} is out of range"
            )
    outcome = known.dictionary.outcome
    if outcome.range:
        low, high = outcome.standardised(np.array(outcome.range))
        slack = _DEVIATIONS * known.releases["outcome_sum"].noise
        total = known.values("outcome_sum")[0]
        if not people * min(low, 0) - slack <= total <= people * max(high, 0) + slack:
            raise _impossible("releases.outcome_sum", "the outcome's mean is out of range")


def _check_gram(known: Calibration) -> None:
    """Refuse a partner's noisy XᵀX if an eigenvalue is more negative than its noise explains.

    ``known`` holds the partner's differentially private sums. Only the Gram matrix is examined.
    """
    gram_noise, features = known.releases["gram"].noise, known.features
    eigenvalues = np.linalg.eigvalsh(unpack_symmetric(known.values("gram"), features))
    # The largest eigenvalue of the noise alone is about √(2 × features) standard deviations.
    slack = gram_noise * (np.sqrt(2 * features) + _DEVIATIONS)
    if eigenvalues[0] < -slack - 1e-6 * features * abs(eigenvalues[-1]):
        raise _impossible("releases.gram", "its matrix is far from positive semi-definite")


def check_exact_sums(sums: Sums, dictionary: Dictionary) -> None:
    """Raise an ``InputError``, naming the field, if no table could give these noise-free sums.

    The counts must agree with each other, and the matrix of products must be positive
    semi-definite. Means and variances must fit the ranges in ``dictionary``, the partners' agreed
    column definitions.
    """
    if sums.count > sums.rows:
        raise _impossible("count", "it counts more than its rows")
    if (sums.cases is None) == bool(dictionary.outcome.positive):
        raise InputError("cases: there must be a number exactly if the outcome has positive levels")
    if (sums.cases or 0) > sums.rows:
        raise _impossible("cases", "it counts more than its rows")
    variances = sums.products.diagonal()
    spread = np.sqrt(np.maximum(np.abs(variances), 1e-6 * sums.count))
    if np.linalg.eigvalsh(sums.products / spread / spread[:, None])[0] < -1e-4:
        raise _impossible("products", "its matrix is not positive semi-definite")
    for at, (column, low, high) in enumerate(_exact_ranges(dictionary)):
        # A column with no values at all is summed as if it were at its centre, which is zero.
        least, most = min(low, 0), max(high, 0)
        if not least * 1.001 - 1e-6 <= sums.means[at] <= most * 1.001 + 1e-6:
            raise _impossible("means", f"the mean of {column!r:.80} is out of range")
        is_event = dictionary.outcome.time and at == len(variances) - 1
        if variances[at] > 1.001 * sums.count * (high - low) ** 2 / 4 and not is_event:
            raise _impossible("products", f"{column!r:.80} varies more than its range allows")


def _exact_ranges(dictionary: Dictionary) -> list[tuple[str, float, float]]:
    """Return (column name, least value, greatest value) for each feature, then for the label.

    ``dictionary`` has the partners' agreed column definitions. The features are those of sums that
    are sent without noise, with numbers standardised. A multi-class label has an entry for each
    class.
    """
    ranges, outcome = [], dictionary.outcome
    for variable in dictionary.design.variables:
        entry = dictionary.columns[variable.name]
        low, high = entry.standardised(np.array(entry.range or (0, 1)))
        ranges.append((variable.name, low, high))
        ranges += [(variable.name, 0.0, 1.0)] * (variable.width - 1)
    ranges += [("a non-linear feature", 0.0, np.inf)] * dictionary.nonlinear
    low, high = outcome.standardised(np.array(outcome.range or (0, 1)))
    return ranges + [(outcome.column, low, high)] * outcome.outputs


def _impossible(field: str, reason: str) -> InputError:
    """Return the error to raise when no table could give a ``field`` of a partner's sums."""
    return InputError(f"{field}: no table could give this, since {reason}")
