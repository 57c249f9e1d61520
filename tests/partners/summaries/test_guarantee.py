"""The noise is as large as the guarantee needs, and weaker privacy needs the partner's consent."""

import html
import inspect
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kstest, norm

import fedsweep
from fedsweep import InputError
from fedsweep.partners.summaries.noise import add_gaussian_noise, noise_multiplier
from fedsweep.partners.summaries.privacy import Privacy
from fedsweep.partners.summaries.receiving import read_summary
from tests.partners.summaries.support import (
    KINDS,
    STUDY,
    drafted,
    edit_dictionary,
    summarised,
    tables_with,
)
from tests.support import cli_in_process

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")


def exact_delta(distance, epsilon):
    """The δ of a Gaussian mechanism, by Balle and Wang (2018), Theorem 8."""
    above = norm.logcdf(-distance / 2 - epsilon / distance)
    return norm.cdf(distance / 2 - epsilon / distance) - np.exp(epsilon + above)


def sheet_text(name):
    body = Path(f"{name}.html").read_text().partition("</h1>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.mark.parametrize("kind", KINDS)
def test_the_releases_together_meet_the_default_guarantee(kind):
    frames, options = tables_with(kind)
    drafted(frames["a"], **options)
    releases = json.loads(summarised("a", frames["a"]).read_text())["releases"].values()
    rho = sum((release["bound"] / release["noise"]) ** 2 / 2 for release in releases)
    assert rho == pytest.approx(0.463, abs=0.002)
    assert exact_delta(np.sqrt(2 * rho), 5) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("delta", [1e-15, 1e-6, 0.1])
@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 1000])
def test_every_allowed_guarantee_is_met(epsilon, delta, frames):
    multiplier = noise_multiplier(Privacy(epsilon=epsilon, delta=delta))
    assert exact_delta(1 / multiplier, epsilon) <= delta < exact_delta(3 / multiplier, epsilon)
    edit_dictionary(privacy={"epsilon": epsilon, "delta": delta})
    files = [summarised(name, frames[name], accept_weaker_privacy=True) for name in "ab"]
    statement = fedsweep.value(files, keep_columns="ill")
    assert statement["privacy"] == {"epsilon": epsilon, "delta": delta}


def test_the_noise_is_gaussian_and_cannot_be_seeded():
    draws = []
    for _ in range(2):
        random.seed(0)
        np.random.seed(0)
        draws.append(add_gaussian_noise(np.full(2000, 100.0), 3.0))
    assert not np.isin(*draws).any()
    assert kstest(np.concatenate(draws), norm(100, 3).cdf).pvalue > 1e-9
    assert "seed" not in cli_in_process("summary", "--help").stdout + str(
        inspect.signature(fedsweep.summary)
    )


@pytest.mark.parametrize(
    "privacy", ["none", "None", {"epsilon": 5.1}, {"epsilon": 1, "delta": 1e-5}]
)
def test_weaker_privacy_needs_the_partners_consent(frames, privacy):
    edit_dictionary(privacy=privacy)
    with pytest.raises(InputError, match=r"study\.yaml asks for .* --accept-weaker-privacy"):
        summarised("a", frames["a"])
    assert not list(Path().glob("a.[jh]*"))
    command = "summary", "a.csv", "--dictionary", STUDY, "--name", "a", "--accept-weaker-privacy"
    assert cli_in_process(*command).returncode == 0
    sheet = sheet_text("a")
    if isinstance(privacy, str):
        assert sheet.startswith("This summary holds exact sums, and such sums can reveal patients")
        assert read_summary(Path("a.json")).rows == 300
    else:
        assert "protects less than the default" in sheet


def test_stronger_privacy_needs_no_consent_and_has_more_noise(frames):
    usual = read_summary(summarised("a", frames["a"])).releases["counts"].noise
    edit_dictionary(privacy={"epsilon": 1})
    assert read_summary(summarised("a", frames["a"])).releases["counts"].noise > 4 * usual


@pytest.mark.parametrize("privacy", [None, False, "", "off", 0, []])
def test_only_the_word_none_gives_up_the_guarantee(frames, privacy):
    edit_dictionary(privacy=privacy)
    with pytest.raises(InputError, match=r"study\.yaml: privacy: "):
        summarised("a", frames["a"], accept_weaker_privacy=True)


def test_the_sheet_says_what_is_sent_and_what_is_not_protected(frames):
    frames["a"].write_csv("a.csv")
    made = fedsweep.summary("a.csv", STUDY, "<b>a", out="a.json", period="2026 <Q4>")
    sheet, content = sheet_text("a"), json.loads(Path(made["summary"]).read_text())
    assert all(key in sheet for key in (*content, *content["releases"]))
    assert "<b>a" in sheet and "2026 <Q4>" in sheet and "ε = 5, δ = 1e-06" in sheet
    assert "right at most 69% of the time" in sheet
    assert "What is not protected The dictionary." in sheet
