"""The evidence for paying partners by their rows, from their summaries."""

from collections.abc import Sequence
from dataclasses import replace

from fedsweep.clients.consortium import Consortium
from fedsweep.partners.evidence import measure
from fedsweep.partners.summaries.denoising import estimated_sums
from fedsweep.partners.summaries.summary import ExactSummary, PrivateSummary, Summary
from fedsweep.statements.evidence import Evidence
from fedsweep.tables.notices import Log
from fedsweep.tables.spelling import in_natural_order


def consortium_from(summaries: Sequence[Summary]) -> Consortium:
    """Collect the partners' means and sums of products, in the order of their names.

    Each summary is the file of sums that one partner sent in place of its rows, and all must use
    the same column definitions. Sums with privacy noise are denoised first.
    """
    ordered = sorted(summaries, key=lambda summary: in_natural_order(summary.name))
    dictionary = ordered[0].dictionary
    if private := [each.calibration for each in ordered if isinstance(each, PrivateSummary)]:
        sums, linear = estimated_sums(private), private[0].features
    else:
        sums = [each.sums for each in ordered if isinstance(each, ExactSummary)]
        linear = dictionary.design.linear
    partners = {summary.name: own for summary, own in zip(ordered, sums, strict=True)}
    outcome = dictionary.outcome
    return Consortium(outcome.column, outcome.kind, partners, linear, dictionary.nonlinear)


def measure_summaries(
    summaries: Sequence[Summary], consortium: Consortium, pooled: bool, log: Log
) -> Evidence:
    """Return each partner's value, computed from the files of sums that the partners sent.

    ``consortium`` holds the sums in those ``summaries``. With ``pooled``, differences between the
    partners count as well as patterns within each. The result also records the notes in ``log``,
    and the summaries' checksums, period and privacy guarantee.
    """
    ordered = sorted(summaries, key=lambda summary: summary.name)
    for summary in ordered:
        for key in summary.overrides:
            log.add("partner's override", partner=summary.name, option=key.replace("_", "-"))
    evidence = measure(consortium, pooled, log)
    privacy = ordered[0].privacy
    source = {
        "summaries": {summary.name: summary.checksum for summary in ordered},
        "summaries_period": ordered[0].period,
        "privacy": privacy and privacy.model_dump(),
    }
    return replace(evidence, facts={**evidence.facts, **source})
