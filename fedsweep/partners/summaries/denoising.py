"""Estimating the partners' sums from their noisy releases, at the payer."""

from collections.abc import Sequence

import numpy as np

from fedsweep.clients.sums import NoiseVariances, Sums
from fedsweep.partners.summaries.calibration import Calibration
from fedsweep.partners.summaries.releases import unpack_symmetric


def estimated_sums(partners: Sequence[Calibration]) -> list[Sums]:
    """Estimate each partner's means and sums of products from the noisy sums that it sent.

    Each of the ``partners`` holds one partner's differentially private sums. The results are in the
    same order, and include the variances of the noise. The Gram matrices are estimated together, so
    each partner's depends a little on the others'.
    """
    grams = denoised_grams(
        np.array([unpack_symmetric(each.values("gram"), each.features) for each in partners]),
        np.array([noise_variances(each).gram for each in partners]),
        np.array([each.people for each in partners]),
    )
    return [_sums(each, gram) for each, gram in zip(partners, grams, strict=True)]


def noise_variances(partner: Calibration) -> NoiseVariances:
    """Return the variance of the privacy noise in one entry of each of a partner's sums.

    The sums are Xᵀy, XᵀX (off its diagonal), the features' totals and the label's total.
    """
    releases = partner.releases
    outcome_noise = releases["outcome_sum" if "outcome_sum" in releases else "counts"].noise
    return NoiseVariances(
        moment=releases["moment"].noise ** 2,
        gram=releases["gram"].noise ** 2 / 2,
        feature_sum=releases["feature_sums"].noise ** 2,
        outcome_sum=outcome_noise**2,
    )


def _sums(partner: Calibration, gram: np.ndarray) -> Sums:
    """Assemble a partner's estimated counts, means and sums of products from its noisy sums.

    ``gram`` is its XᵀX after denoising, (features, features), which is used in place of the noisy
    one.
    """
    moment = partner.values("moment").reshape(partner.features, -1)
    return Sums(
        rows=round(partner.people),
        count=partner.people,
        cases=noisy_cases(partner),
        missing=None,
        means=np.r_[partner.feature_means, partner.outcome_means],
        products=np.block([[gram, moment], [moment.T, _outcome_products(partner)]]),
        noise=noise_variances(partner),
    )


def noisy_cases(partner: Calibration) -> int | None:
    """Return a partner's noisy number of people with a positive label, or who had the event.

    It comes from the differentially private counts, and is kept between zero and the number of
    people. The result is None if the label has no positive class, as with a numeric or multi-class
    label.
    """
    if not partner.dictionary.outcome.positive:
        return None
    return round(float(np.clip(partner.values("counts")[1:].sum(), 0, partner.people)))


def _outcome_products(partner: Calibration) -> np.ndarray:
    """Estimate the centred label's sums of products, from a partner's noisy sums.

    The result is (classes, classes) for a multi-class label, and otherwise (1, 1).
    """
    kind = partner.dictionary.outcome.kind
    if kind == "amounts":
        least = partner.releases["outcome_squares"].noise
        return np.diag(partner.values("outcome_squares").clip(least))
    if kind == "time":  # As in exact sums, each person's label is given a variance of one.
        return np.array([[partner.people - 1]])
    rates = partner.outcome_means
    return partner.people * (np.diag(rates) - np.outer(rates, rates))


def denoised_grams(grams: np.ndarray, variances: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Return noisy Gram matrices (partners × features × features) without what noise explains.

    ``variances`` has the variance of the noise in each partner's entries off the diagonal. Each
    matrix is shrunk toward its share of the pooled one, and the pooled one toward its diagonal.
    Eigenvalues of the pooled matrix that lie within the noise are raised, so that it is positive
    definite and no direction looks informative only because noise has cancelled its variance.

    ``people`` has each partner's number of people, in proportion to which that raise is shared out.
    """
    features = grams.shape[1]
    traces = np.trace(grams, axis1=1, axis2=2).clip(min=1e-9)
    shares, pooled = traces / traces.sum(), grams.sum(axis=0)

    deviations = grams - np.multiply.outer(shares, pooled)
    deviation_variances = variances * (1 - 2 * shares) + variances.sum() * shares**2
    kept = _part_beyond_noise(
        np.square(deviations).sum(axis=(1, 2)), deviation_variances * features * (features + 1)
    )
    deviations *= kept[:, None, None]
    deviations -= np.multiply.outer(shares, deviations.sum(axis=0))

    diagonal = np.diag(np.diag(pooled))
    kept = _part_beyond_noise(
        np.square(pooled - diagonal).sum(), variances.sum() * features * (features - 1)
    )
    pooled = diagonal + kept * (pooled - diagonal)

    eigenvalues, basis = np.linalg.eigh(pooled)
    shortfall = np.maximum(np.sqrt(variances.sum() * features) / 2 - eigenvalues, 0)
    lift = np.multiply.outer(people / people.sum(), (basis * shortfall) @ basis.T)
    return np.multiply.outer(shares, pooled) + deviations + lift


def _part_beyond_noise(squares: np.ndarray, from_noise: np.ndarray) -> np.ndarray:
    """Return the part of a sum of squares that noise does not explain (James–Stein shrinkage).

    The result is 1 − ``from_noise`` / ``squares`` and at least 0, where ``from_noise`` is the sum
    of squares that noise alone is expected to give.
    """
    return np.maximum(0, 1 - from_noise / np.maximum(squares, 1e-300))
