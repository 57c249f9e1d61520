"""The value of rows, against finite differences, other libraries, and what must not move it."""

import numpy as np
import pytest
from scipy.integrate import quad
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as LibraryRidge
from statsmodels.duration.hazard_regression import PHReg

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.features import Design, Variable
from fedsweep.clients.signal import has_signal, p_value
from fedsweep.clients.sums import Rows, compute_sums
from fedsweep.games.money import budget_moved
from fedsweep.partners.evidence import measure
from fedsweep.tables.notices import Log
from tests.support import shapley_by_orders

KINDS = "two classes", "classes", "amounts", "time"
WIDTH = 5
DESIGN = Design([Variable(f"x{k}") for k in range(WIDTH)])


def drawn(rng, kind, rows, shift=0.0):
    x = rng.normal(size=(rows, WIDTH)) @ (np.eye(WIDTH) + 0.3) + shift
    risk = (x - shift)[:, :3] @ [1, -0.8, 0.5]
    y, times = risk + shift + rng.logistic(size=rows), None
    if kind == "time":
        until, seen = rng.exponential(np.exp(-risk / 2 - shift)), rng.exponential(2, rows)
        y, times = until < seen, np.minimum(until, seen).round(1)
    labels = {"two classes": y > 0, "classes": np.eye(3)[np.digitize(y, [-1, 1])]}.get(kind, y)
    return Rows(list(x.T), labels.reshape(rows, -1) * 1.0, times)


def part(rows, chosen):
    times = None if rows.times is None else rows.times[chosen]
    return Rows([column[chosen] for column in rows.cells], rows.labels[chosen], times)


def consortium(kind, partners, test=None):
    sums = {str(k): compute_sums(rows, DESIGN, kind, 0) for k, rows in enumerate(partners)}
    return Consortium("y", kind, sums, WIDTH, 0, test and compute_sums(test, DESIGN, kind, 0))


def ridge(kind, partners, test=None):
    return consortium(kind, partners, test).ridge(False)[0]


def shares(kind, partners):
    values = ridge(kind, partners).values.clip(0)
    return values / values.sum()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def partners(kind, rng):
    return [drawn(rng, kind, rows, shift) for rows, shift in ((600, 0), (250, 0.5), (80, -0.3))]


@pytest.mark.parametrize("tested", [False, True])
def test_values_sum_to_the_gain_and_integrate_finite_differences(kind, partners, rng, tested):
    model = ridge(kind, partners, drawn(rng, kind, 200) if tested else None)
    assert model.values.sum() == pytest.approx(model.worth(np.ones(3)), rel=1e-5)

    def slope(log_t):
        t = np.exp(log_t)
        ends = (model.worth(t * np.array([1, 1 + step, 1])) for step in (1e-4, -1e-4))
        return np.subtract(*ends) / 2e-4

    assert model.values[1] == pytest.approx(quad(slope, -25, 0, limit=200)[0], rel=1e-4)


def test_the_gain_on_a_test_set_is_that_of_scikit_learns_ridge(rng):
    *partners, test = (drawn(rng, "amounts", 150, shift) for shift in (0, 2, -1))
    model = ridge("amounts", partners, test)
    *own, (x, y) = ((np.array(r.cells).T, r.labels[:, 0]) for r in (*partners, test))
    centred = [
        np.concatenate([side - side.mean(0) for side in each]) for each in zip(*own, strict=True)
    ]
    fitted = LibraryRidge(model.penalty, fit_intercept=False).fit(*centred)
    assert model.values.sum() == pytest.approx(fitted.score(x - x.mean(0), y - y.mean()), rel=1e-5)


def test_two_classes_are_a_newton_step_of_logistic_regression_within_partners():
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(60_000, WIDTH)), np.repeat([0, 1], 30_000)
    y = x @ [0.15, -0.1, 0.05, 0, 0] + np.array([0, -2.5])[site] + rng.logistic(size=len(x)) > 0
    group = consortium(
        "two classes", [Rows(list(x[site == k].T), y[site == k, None] * 1.0) for k in (0, 1)]
    )
    products = sum(group._centred(sums, None) for sums in group.partners.values())
    wanted = LogisticRegression(C=1e6).fit(np.c_[x, site], y).coef_[0, :WIDTH]
    assert np.linalg.solve(products[:-1, :-1], products[:-1, -1]) == pytest.approx(
        wanted, abs=0.003
    )


def test_times_give_the_score_and_information_of_a_stratified_cox_model(rng):
    partners = [drawn(rng, "time", 200, shift) for shift in (0, 1, -1)]
    x, times, events = (
        np.concatenate([get(rows) for rows in partners])
        for get in (lambda r: np.array(r.cells).T, lambda r: r.times, lambda r: r.labels[:, 0])
    )
    cox = PHReg(times, x, events, strata=np.repeat(range(3), 200), ties="breslow")
    products = sum(sums.products for sums in consortium("time", partners).partners.values())
    assert products[:-1, -1] == pytest.approx(cox.score(np.zeros(WIDTH)))
    assert products[:-1, :-1] == pytest.approx(-cox.hessian(np.zeros(WIDTH)))
    step = np.linalg.solve(products[:-1, :-1], products[:-1, -1])
    assert np.corrcoef(step, cox.fit().params)[0, 1] > 0.99


def test_p_values_agree_with_a_permutation_test(rng):
    rows = drawn(rng, "amounts", 120)
    weak = Rows(rows.cells, 0.08 * rows.labels + rng.normal(size=(120, 1)))
    x = np.array(rows.cells).T - np.mean(rows.cells, axis=1)
    damped = x.T @ x + np.trace(x.T @ x) / WIDTH * np.eye(WIDTH)
    labels = np.array(
        [weak.labels[:, 0], *(rng.permutation(weak.labels[:, 0]) for _ in range(4000))]
    )
    statistics = (labels @ x @ np.linalg.inv(damped) * (labels @ x)).sum(axis=1)
    expected = np.mean(statistics[1:] >= statistics[0])
    assert p_value(ridge("amounts", [weak])) == pytest.approx(expected, rel=0.1, abs=0.01)


def test_a_random_split_and_the_order_move_next_to_nothing(kind, partners, rng):
    whole, (first, *others) = shares(kind, partners), partners
    pieces = [part(first, rows) for rows in np.split(rng.permutation(600), 3)]
    split = shares(kind, [*pieces, *others])
    assert budget_moved(whole, np.r_[split[:3].sum(), split[3:]]) < 0.025
    assert shares(kind, partners[::-1])[::-1] == pytest.approx(whole)


def test_random_labels_earn_next_to_nothing(kind, partners, rng):
    honest = drawn(rng, kind, 400)
    shuffled = part(honest, rng.permutation(400))
    assert shares(kind, [*partners, Rows(honest.cells, shuffled.labels, shuffled.times)])[-1] < 0.01


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_one_class_earns_nothing(rng, label):
    partners = [drawn(rng, "two classes", 300) for _ in range(3)]
    partners[2].labels[:] = label
    assert shares("two classes", partners)[2] == 0


def test_a_person_counts_once_however_often_they_were_seen(rng):
    partners = [drawn(rng, "amounts", 200) for _ in range(2)]
    seen = part(partners[1], person := np.repeat(np.arange(200), 6))
    again = Rows(seen.cells, seen.labels, groups=person)
    assert shares("amounts", [partners[0], again]) == pytest.approx(shares("amounts", partners))


def test_the_figures_for_comparison_are_those_of_the_same_game(kind, partners):
    model = ridge(kind, partners)
    game = [model.worth(np.array([mask >> k & 1 for k in range(3)], float)) for mask in range(8)]
    parties = measure(consortium(kind, partners), False, Log()).facts["parties"].values()
    assert [p["shapley"] for p in parties] == pytest.approx(shapley_by_orders(game), abs=1e-6)
    assert [p["alone"] for p in parties] == pytest.approx([game[1], game[2], game[4]], abs=1e-6)
    assert [p["without"] for p in parties] == pytest.approx([game[6], game[5], game[3]], abs=1e-6)


def test_intervals_cover_and_noise_is_not_paid():
    rng, found, paid = np.random.default_rng(0), [], 0
    for _ in range(40):
        partners = [drawn(rng, "two classes", rows) for rows in (300, 100)]
        found.append(
            measure(consortium("two classes", partners), False, Log()).facts["parties"]["1"]
        )
        model = ridge("two classes", [Rows(r.cells, rng.permutation(r.labels)) for r in partners])
        paid += has_signal(p_value(model), model.values.sum())
    low, high = np.array([party["share_interval"] for party in found]).T
    assert ((low < 0.25) & (high > 0.25)).mean() >= 0.9 and (high - low).mean() < 0.35 and paid <= 2
