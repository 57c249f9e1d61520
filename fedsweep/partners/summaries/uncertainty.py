"""Telling a partner, before it sends a summary, how much the noise may move its share."""

import numpy as np

from fedsweep.clients.ridge import Z
from fedsweep.partners.summaries.calibration import Calibration
from fedsweep.partners.summaries.denoising import noise_variances

_ASSUMED_GAIN = 0.2
"""The part of the outcome's variation that the columns are assumed to explain."""
_EXAMPLE_SHARE = 0.1


def relative_uncertainty(partner: Calibration) -> float:
    """Estimate by what fraction privacy noise may change a partner's value, at 95% confidence.

    A result of 0.2 means ±20%. ``partner`` holds its differentially private sums. Its value is what
    it adds to a ridge model θ, which is about 2θᵀXᵀy − θᵀXᵀXθ. The model is not known yet, so its
    norm is taken from an assumed R² of 0.2. Only noisy numbers are used, so a partner that decides
    by this whether to send its sums gives nothing away.
    """
    kind, means = partner.dictionary.outcome.kind, partner.outcome_means
    noise = noise_variances(partner)
    class_variance = float(means @ (1 - means))
    # What one person adds to each entry on the diagonal of G, and to the label's sum of squares.
    gram_weight = {"two classes": class_variance, "time": means[0]}.get(kind, 1.0)
    label_variance = class_variance if kind == "classes" else 1.0
    gram_variance = noise.gram * gram_weight**2 if kind == "two classes" else noise.gram

    explained = _ASSUMED_GAIN * max(label_variance, 1e-9)
    model_squared = explained / gram_weight
    variance = 4 * noise.moment * model_squared + 2 * gram_variance * model_squared**2
    return float(Z * np.sqrt(variance) / (partner.people * explained))


def uncertainty_text(partner: Calibration) -> str:
    """Return sentences on how far privacy noise may move this partner's share of the payout.

    ``partner`` holds the noisy sums that the partner is about to send.
    """
    relative = relative_uncertainty(partner)
    low, high = (
        value / (value + 1 - _EXAMPLE_SHARE)
        for value in _EXAMPLE_SHARE * np.array([max(0, 1 - relative), 1 + relative])
    )
    advice = (
        " More people, a longer period or fewer columns would narrow it." if relative > 0.25 else ""
    )
    return (
        f"The noise makes your share uncertain by roughly ±{relative:.0%} of itself: a share of "
        f"{_EXAMPLE_SHARE:.0%} could come out between {low:.1%} and {high:.1%}. That assumes that "
        f"the columns explain {_ASSUMED_GAIN:.0%} of the outcome's variation; if they explain "
        f"{_ASSUMED_GAIN / 4:.0%}, it is about twice as wide.{advice}"
    )
