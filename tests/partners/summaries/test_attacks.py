"""Attacks that succeed on exact sums must fail on private summaries of the same rows.

The private summaries get OpenDP's noise. Each limit leaves chance under one in a million to fail.
"""

import numpy as np
import polars as pl
import pytest

from fedsweep.clients.sums import Rows
from fedsweep.partners.summaries.dictionary import read_dictionary
from fedsweep.partners.summaries.receiving import read_summary
from fedsweep.partners.summaries.releases import clipped_sums, unpack_symmetric
from fedsweep.partners.summaries.summary import summarise
from tests.partners.summaries.support import STUDY, edit_dictionary, rows_of, summarised

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")
PEOPLE, EXPOSED, SECRETS = 200, 20, 4


def write_study(columns):
    STUDY.write_text("dictionary: 1")
    outcome = {"column": "ill", "levels": [0, 1], "positive": [1]}
    edit_dictionary(person="row", outcome=outcome, columns=columns)


def covariances(summary):
    """Return the sums of products of the centred numeric columns, and those columns' means."""
    if summary.privacy is None:  # Each number is followed by its indicator of missing values.
        return summary.sums.products[:-1:2, :-1:2], summary.sums.means[:-1:2]
    known = summary.calibration
    return unpack_symmetric(known.values("gram"), known.features), known.feature_means


@pytest.mark.parametrize(("privacy", "least", "most"), [("none", EXPOSED, EXPOSED), ({}, 0, 1)])
def test_rebuilding_the_rows_of_patients_with_a_rare_drug(privacy, least, most):
    """A drug that one patient takes has that patient's values as its sums of products."""
    rng = np.random.default_rng(0)
    secrets = rng.normal(size=(PEOPLE, SECRETS)).round(4)
    columns = {f"drug{at:02}": np.arange(PEOPLE) == at for at in range(EXPOSED)}
    columns |= {f"secret{at}": secrets[:, at] for at in range(SECRETS)}
    write_study({name: {"range": [-6, 6], "centre": 0, "scale": 1} for name in columns})
    edit_dictionary(privacy=privacy)
    table = pl.DataFrame(columns).cast(float).with_columns(ill=rng.integers(2, size=PEOPLE))
    products, means = covariances(read_summary(summarised("a", table, accept_weaker_privacy=True)))
    guesses = products[:EXPOSED, EXPOSED:] + means[EXPOSED:]
    rebuilt = (np.abs(guesses - secrets[:EXPOSED]) < 0.1).all(axis=1).sum()
    assert least <= rebuilt <= most


def membership_accuracy(privacy, score, trials):
    """Guess whether a known patient is in the table, knowing every other row too."""
    rng = np.random.default_rng(0)
    columns = {f"x{at}": rng.normal(size=PEOPLE).round(4) for at in range(3)}
    write_study({name: {"range": [-6, 6], "centre": 0, "scale": 1} for name in columns})
    edit_dictionary(privacy=privacy)
    table = pl.DataFrame(columns).with_columns(ill=rng.integers(2, size=PEOPLE))
    table[-1, "x0"] = 6.0  # The most exposed patient is one whose row is clipped.
    table.write_csv("a.csv")
    dictionary, present = read_dictionary(STUDY), rows_of("a.csv")
    absent = Rows([cells[:-1] for cells in present.cells], present.labels[:-1])
    right = 0
    for trial in range(trials):
        summary = summarise(present if trial % 2 else absent, dictionary, "a", None)
        right += (score(summary, present) < score(summary, absent)) == trial % 2
    return right / trials


def test_guessing_membership_from_exact_sums_always_succeeds():
    def distance(summary, rows):
        expected = np.cov(rows.cells, bias=True) * len(rows.labels)
        return np.square(covariances(summary)[0] - expected).sum()

    assert membership_accuracy("none", distance, 20) == 1


@pytest.mark.slow
def test_the_best_guess_of_membership_does_no_better_than_the_sheet_says():
    """This is the likelihood-ratio test, which no attack beats. The sheet's limit is 69%."""

    def distance(summary, rows):
        known = summary.calibration
        return sum(
            np.square((known.values(name) - clipped_sums(name, rows, known)) / release.noise).sum()
            for name, release in summary.releases.items()
        )

    assert 0.58 < membership_accuracy({}, distance, 800) < 0.77
