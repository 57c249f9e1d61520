"""The sheet that tells a data-protection officer what is in a summary, and what that can reveal.

The sheet itself holds nothing about the table that the summary does not.
"""

import math
from statistics import NormalDist

from fedsweep.errors import counted
from fedsweep.pages.page import Page
from fedsweep.pages.tabular import DisplayTable
from fedsweep.partners.summaries.ledger import LedgerResult, epsilon_spent
from fedsweep.partners.summaries.people import FEWEST_PEOPLE
from fedsweep.partners.summaries.privacy import DEFAULT_PRIVACY, is_weaker_than_default
from fedsweep.partners.summaries.summary import ExactSummary, PrivateSummary, Summary
from fedsweep.partners.summaries.uncertainty import uncertainty_text

MARK = "is all that leaves"
"""Words that every sheet has, by which one that may be replaced is recognised."""

_RELEASES = {
    "counts": "How many people there are, by outcome where the outcome is a category or an event",
    "follow_up": "How many people were followed until each of the dictionary's times",
    "outcome_sum": "The total of the outcome",
    "outcome_squares": "How much the outcome varies",
    "feature_sums": "The total of each column, from which its average follows",
    "moment": "How each column goes together with the outcome",
    "gram": "How much each column varies, and how each pair of columns goes together",
}
_DICTIONARY_IS_NOT_PROTECTED = (
    "The dictionary. It is copied into the summary as you were given it, with no noise. It was "
    "drafted from one partner's real rows, and holds the names of columns and categories, and "
    f"round ranges, averages and spreads. A draft leaves out what under {FEWEST_PEOPLE} people "
    "have, however many rows they have, but that is a precaution and no guarantee. If it was "
    "drafted from your table, read it before it is shared."
)
_GROUPS_ARE_NOT_PROTECTED = (
    "Facts about groups. The summary is meant to show roughly how many people there are, how "
    "common the outcome is, and what predicts it. Such facts can be applied to any person, whether "
    "or not that person is in the table."
)


def sheet(recorded: LedgerResult, file: str, id_columns: list[str]) -> str:
    """Return an HTML page that tells a data-protection officer what a partner is about to send.

    ``recorded`` has the summary, which is the partner's file of sums, and the earlier ones that it
    made. ``file`` is the summary's file name, and ``id_columns`` are the columns that identified
    people.
    """
    summary = recorded.summary
    page = Page(f"What {file} holds")
    if isinstance(summary, PrivateSummary):
        _describe_private(page, summary, file, id_columns)
    else:
        _describe_exact(page, summary, file)
    _describe_ledger(page, recorded)
    return page.html()


def _describe_private(page: Page, summary: PrivateSummary, file: str, ids: list[str]) -> None:
    """Add to a page what a partner's file of noisy sums holds, protects and does not protect.

    The last section says how far the noise may move the partner's share. ``file`` is the name under
    which ``summary`` is saved, and ``ids`` are the columns that identified people.
    """
    page.lead(
        f"The file {file} {MARK} {summary.name}. It holds totals over about "
        f"{summary.calibration.people:,.0f} people, each with random noise added so that it says "
        "little about any one of them. It holds no row, id or free text."
    )
    if is_weaker_than_default(summary.privacy):
        page.warning(
            f"This summary has {summary.privacy}, which protects less than the default of "
            f"{DEFAULT_PRIVACY}. Whoever made it accepted that with --accept-weaker-privacy."
        )
    _describe_purpose(page, summary)
    page.heading("What is sent")
    rows = [
        [
            f"releases.{name}",
            _RELEASES[name],
            f"{len(release.values):,}",
            f"{release.bound:,.1f}",
            f"{release.noise:,.1f}",
        ]
        for name, release in summary.releases.items()
    ]
    header = ["Key", "Says", "Numbers", "Most from one person", "Noise in each"]
    caption = (
        "Everything that comes from the table. One person's part is cut down to the stated size "
        "before the noise, whose standard deviation is given, is added."
    )
    page.table(DisplayTable([header], rows, 2), caption)
    _describe_heading(page, summary)
    _describe_guarantee(page, summary, ids)
    page.heading("What is not protected")
    page.bullets(
        [
            _DICTIONARY_IS_NOT_PROTECTED,
            _GROUPS_ARE_NOT_PROTECTED,
            "A person who is listed as two people, or is in the tables of two partners, and a "
            "family taken together. They are protected less than one person is.",
            "Anything else that you publish or say about these rows. That includes the messages on "
            "the terminal, which hold exact counts and cells, whether the table passed its checks, "
            "and whether a second summary for the same period differs from the first.",
        ]
    )
    page.heading("What the noise costs")
    page.paragraph(uncertainty_text(summary.calibration))


def _describe_guarantee(page: Page, summary: PrivateSummary, id_columns: list[str]) -> None:
    """Add a section that explains the (ε, δ) of a partner's noisy sums in ordinary words.

    It also says who counts as one person: all rows that agree in ``id_columns``, or else each row.
    """
    privacy = summary.privacy
    page.heading("What the guarantee means")
    if id_columns:
        unit = f"All rows with the same {' and '.join(map(repr, id_columns))} count as one person."
    else:
        unit = "Each row counts as a different person, so please check that nobody has two rows."
    page.paragraph(
        f"The summary is differentially private with {privacy}. If any one person and all their "
        f"rows were removed from the table, it could have come out the same. {unit}"
    )
    # Together the releases are one Gaussian mechanism, whose two cases lie this far apart.
    distance = math.sqrt(2 * sum(release.rho for release in summary.releases.values()))
    best_guess = NormalDist().cdf(distance / 2)
    page.bullets(
        [
            "ε (epsilon) limits how much one person can matter. Whatever anyone concludes from the "
            f"summary is at most e^ε = {math.exp(min(privacy.epsilon, 700)):,.3g} times as likely "
            "with that person in the table as without. A smaller ε protects more. δ (delta) is an "
            f"allowance of 1 in {1 / privacy.delta:,.0f} for cases beyond that limit.",
            "In practice: suppose that someone knows every other row, knows all about one person, "
            "and wants to find out whether that person is in the table. At even odds, tossing a "
            "coin is right 50% of the time. With this summary, the best possible guess is right at "
            f"most {math.ceil(100 * best_guess)}% of the time. With exact totals it is always "
            "right.",
            "This holds whatever else the recipient knows, and for everything that is computed "
            "from the summary. The noise is drawn, and the guarantee computed, by the open-source "
            "library OpenDP.",
        ]
    )


def _describe_exact(page: Page, summary: ExactSummary, file: str) -> None:
    """Add sections to an HTML page that describe a summary without noise, and warn about it.

    The summary holds the means and sums of products of one data owner's table, from which single
    people can be recovered. ``file`` is the name under which it is saved.
    """
    page.lead(
        "This summary holds exact sums, and such sums can reveal patients: whether a person is in "
        "the table, and that person's values. No noise is added, and there is no privacy guarantee."
    )
    page.warning(
        "Protect the file as you would the table itself, and send it only if your agreement allows "
        "that. The dictionary asks for it with “privacy: none”, and whoever made this summary "
        "accepted that with --accept-weaker-privacy."
    )
    page.paragraph(f"The file {file} {MARK} {summary.name}.")
    _describe_purpose(page, summary)
    page.heading("What is sent")
    width = len(summary.means)
    contents = [
        ["rows, count", f"{summary.rows:,} rows, worth {summary.count:,.0f} independent ones"],
        ["cases", "Not used" if summary.cases is None else f"{summary.cases:,} rows are cases"],
        ["missing", f"{summary.missing:.0%} of the cells are missing"],
        ["scales", f"The median and spread of {counted(len(summary.scales), 'column')}"],
        ["means", f"{width:,} averages: of the columns, the categories and the outcome"],
        ["products", f"{width * (width + 1) // 2:,} sums of the product of two of those"],
    ]
    page.table(
        DisplayTable([["Key", "Holds"]], contents, 2), "Everything that comes from the table."
    )
    _describe_heading(page, summary)
    page.heading("What is not protected")
    page.bullets(
        [
            "Single people. If only one person has some category, or some combination of two, the "
            "sums show that person's values. Anyone who knows the other rows, or has a summary of "
            "nearly the same rows, can subtract them and read what is left.",
            _DICTIONARY_IS_NOT_PROTECTED,
            _GROUPS_ARE_NOT_PROTECTED,
        ]
    )


def _describe_purpose(page: Page, summary: Summary) -> None:
    """Add a paragraph on what a partner's file of sums is used for, and what other partners see."""
    page.paragraph(
        "It is used to work out what these rows add to a model that predicts "
        f"{summary.dictionary.outcome.column!r}, and so this partner's part of a payment. It is "
        "plain text, which you can open. The statement that all partners get has this partner's "
        "counts and value, and none of the other totals."
    )


def _describe_heading(page: Page, summary: Summary) -> None:
    """Add paragraphs on the parts of a partner's file of sums that do not come from its rows.

    These are the columns' names, the partner's name, the period, the agreed column definitions, the
    format's version and the checksum.
    """
    dictionary = summary.dictionary
    columns = [*dictionary.names, dictionary.outcome.column, dictionary.outcome.time]
    period = f"the period {summary.period}, " if summary.period else ""
    page.paragraph(f"The columns are {', '.join(filter(None, columns))}. No other is summed.")
    page.paragraph(
        f"The file also holds the partner's name, {period}the agreed dictionary "
        f"({dictionary.fingerprint}), the version of the summary's format, and a checksum of "
        f"itself ({summary.checksum[:12]})."
    )
    for key in summary.overrides:
        page.paragraph(
            f"It says that the option --{key.replace('_', '-')} overrode the checks of the table. "
            "The payout statement will say so too. No noise hides that fact."
        )


def _describe_ledger(page: Page, recorded: LedgerResult) -> None:
    """Add a section that lists the files of sums a partner has made, and the privacy they spent.

    ``recorded`` has the present file and the earlier ones that are stored on this computer.
    """
    page.heading("The total so far")
    page.paragraph(spending_text(recorded))
    rows = [
        [each.period or "None named", str(each.privacy or "None: exact sums"), each.checksum[:12]]
        for each in recorded.under_this_name
    ]
    page.table(DisplayTable([["Period", "Guarantee", "Checksum"]], rows, 3))
    page.paragraph(
        "Each new summary of the same people spends more privacy, so agree on a limit for the "
        "total. The same rows, dictionary and period are never given new noise. The ledger counts "
        "every summary that this user has made on this computer, whether or not it was sent. It "
        "does not know of others, or of the exact summaries that earlier versions of fedsweep made."
    )


def spending_text(recorded: LedgerResult) -> str:
    """Return sentences on the total privacy (ε, δ) that a partner's files of sums have spent.

    ``recorded`` has all such files that are stored on this computer. If some were made under other
    partners' names, a second total includes those.
    """
    delta = (recorded.summary.privacy or DEFAULT_PRIVACY).delta

    def total(summaries: list[Summary]) -> str:
        if (epsilon := epsilon_spent(summaries, delta)) is None:
            return "there is no guarantee, because of exact sums"
        return f"the total spent is ε = {math.ceil(10 * epsilon) / 10:g}, at δ = {delta:g}"

    own, every = recorded.under_this_name, recorded.under_any_name
    text = (
        f"The ledger holds {counted(len(own), 'summary', 'summaries')} of {recorded.summary.name}. "
        f"For a person who is in {'it' if len(own) == 1 else 'all of them'}, {total(own)}."
    )
    if others := len(every) - len(own):
        text += (
            f" It also holds {others:,} under other names. If those have the same people too, "
            f"{total(every)}."
        )
    return text
