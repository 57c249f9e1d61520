"""Values from noisy sums: corrected for the noise, and with intervals that include it."""

import numpy as np
import pytest
from scipy.integrate import quad

from fedsweep.clients.ridge import PrivacyNoise, Ridge, Z
from fedsweep.clients.sums import Rows
from fedsweep.partners.evidence import measure
from fedsweep.partners.summaries.denoising import denoised_grams
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.encoding import level_contrasts
from fedsweep.partners.summaries.evidence import consortium_from
from fedsweep.partners.summaries.summary import summarise
from fedsweep.partners.summaries.uncertainty import relative_uncertainty
from fedsweep.tables.notices import Log
from tests.partners.summaries.support import KINDS

pytestmark = pytest.mark.usefixtures("seeded_noise")
WIDTH = 8
OUTCOMES = {
    "two classes": {"levels": [0, 1], "positive": [1]},
    "classes": {"levels": [0, 1, 2]},
    "amounts": {"range": [-50, 50], "centre": 0, "scale": 1},
    "time": {"levels": [0, 1], "positive": [1], "time": "t", "intervals": [0.1, 0.3, 0.6, 1, 4]},
}


def drawn(rng, kind, rows, signal):
    x = rng.normal(size=(rows, WIDTH))
    risk = signal * x[:, :3] @ [1, -0.8, 0.5]
    y, times = (risk + rng.logistic(size=rows)) / 2, None
    if kind == "time":
        until, seen = rng.exponential(np.exp(-risk * 0.7)), rng.exponential(1.5, rows)
        y, times = until < seen, np.minimum(until, seen)
    labels = {"two classes": y > 0.2, "classes": np.eye(3)[np.digitize(y, [-0.5, 0.5])]}
    return Rows(list(x.T), labels.get(kind, y).reshape(rows, -1) * 1.0, times)


def summaries(kind, partners, epsilon=5):
    dictionary = Dictionary(
        dictionary=1,
        privacy={"epsilon": epsilon},
        person="row",
        outcome={"column": "y", **OUTCOMES[kind]},
        columns={f"x{at}": {"range": [-9, 9], "centre": 0, "scale": 1} for at in range(WIDTH)},
    )
    return [summarise(rows, dictionary, str(at), None) for at, rows in enumerate(partners)]


def ridge(kind, partners, epsilon=5):
    return consortium_from(summaries(kind, partners, epsilon)).ridge(kind == "classes")[0]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("sizes", "epsilon"), [((40, 60, 100), 5), ((300, 300, 900), 1)])
def test_pure_noise_is_not_paid(kind, sizes, epsilon, rng):
    models = [ridge(kind, [drawn(rng, kind, n, 0) for n in sizes], epsilon) for _ in range(60)]
    assert sum(model.values.sum() > Z * model.gain_error for model in models) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover_the_shares_of_partners_from_one_population(kind, rng):
    sizes = np.array([1000, 400, 150])
    intervals = []
    for _ in range(25):
        consortium = consortium_from(summaries(kind, [drawn(rng, kind, n, 0.8) for n in sizes]))
        parties = measure(consortium, False, Log()).facts["parties"]
        intervals.append([party["share_interval"] for party in parties.values()])
    low, high = np.moveaxis(np.array(intervals), -1, 0)
    truth = sizes / sizes.sum()
    assert ((low <= truth) & (truth <= high)).mean() >= 0.9 and (high - low).mean() < 0.25


def test_the_correction_removes_what_fitting_the_noise_would_gain(rng):
    """Mallows' gain should match the gain on the true sums, which the noisy fit overstates."""
    x = rng.normal(size=(400, WIDTH))
    y = x[:, 0] * 0.7  # With no noise in the labels, only the privacy noise is left to correct.
    gram, moment, deviation = x.T @ x, x.T @ y, 15.0
    stated, uncorrected, true = [], [], []
    for _ in range(300):
        noisy = moment + rng.normal(0, deviation, WIDTH)
        products = np.block([[gram, noisy[:, None]], [noisy, np.array([y @ y + 100])]])[None]
        privacy = PrivacyNoise(np.array([deviation**2]), np.zeros(1), np.zeros(1))
        model = Ridge(products, np.array([1e9]), WIDTH, privacy=privacy)
        theta = np.linalg.solve(gram + model.penalty * np.eye(WIDTH), noisy)
        stated.append(model.values.sum() * model.total)
        uncorrected.append(2 * theta @ noisy - theta @ gram @ theta)
        true.append(2 * theta @ moment - theta @ gram @ theta)
    assert np.mean(uncorrected) - np.mean(true) > 7
    assert np.mean(stated) == pytest.approx(np.mean(true), abs=2.5)


@pytest.mark.parametrize("kind", KINDS)
def test_noisy_values_sum_to_the_gain_and_integrate_finite_differences(kind, rng):
    model = ridge(kind, [drawn(rng, kind, rows, 1) for rows in (600, 250, 80)])
    assert model.values.sum() == pytest.approx(model.worth(np.ones(3)), rel=1e-5)

    def slope(log_t):
        ends = (model.worth(np.exp(log_t) * np.array([1, 1 + step, 1])) for step in (1e-4, -1e-4))
        return np.subtract(*ends) / 2e-4

    assert model.values[1] == pytest.approx(quad(slope, -25, 0, limit=200)[0], rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_partner_is_told_about_how_much_the_noise_moves_its_value(kind, rng):
    signal = 1.2 if kind == "classes" else 0.75  # The columns then explain about a fifth.
    partners = [drawn(rng, kind, rows, signal) for rows in (2000, 200)]
    values = np.array([ridge(kind, partners).values[1] for _ in range(50)])
    told = relative_uncertainty(summaries(kind, partners)[1].calibration)
    assert 0.6 < told / (Z * values.std() / values.mean()) < 1.7


def test_denoised_gram_matrices_are_closer_to_the_truth(rng):
    people = np.array([300.0, 200, 100])
    true = np.multiply.outer(people, np.eye(WIDTH) + 0.1)
    noise = rng.normal(0, 20, true.shape)
    noisy = true + (noise + noise.transpose(0, 2, 1)) / 2
    found = denoised_grams(noisy, np.full(3, 200.0), people)
    assert np.linalg.norm(found - true) < 0.7 * np.linalg.norm(noisy - true)
    assert np.linalg.eigvalsh(found.sum(axis=0))[0] > 0
    assert denoised_grams(noisy, np.zeros(3), people) == pytest.approx(noisy)


@pytest.mark.parametrize("levels", [2, 3, 7])
def test_levels_are_equally_far_apart(levels):
    contrasts = level_contrasts(levels)
    wanted = np.where(np.eye(levels), 1, -1 / (levels - 1))
    assert contrasts @ contrasts.T == pytest.approx(wanted)
