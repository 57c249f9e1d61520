import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fedsweep.tables.encoding import MAX_CATEGORIES, Column, encode
from fedsweep.vertical.training import Party, fit

TRAIN, TEST = np.arange(300), np.arange(300, 400)


def problem(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 9)) @ rng.normal(size=(9, 9)) * 10.0 ** rng.integers(-3, 6, 9)
    signal = StandardScaler().fit_transform(x) @ rng.normal(size=9)
    if kind == "copies":
        x[:, 6:] = x[:, 3:6]
    if kind == "outliers":
        x[:5] *= 1e4
    noise = 0 if kind == "separable" else rng.logistic(size=400)
    threshold = np.quantile(signal + noise, 0.98 if kind == "rare" else 0.4)
    return x, (signal + noise > threshold).astype(float)


def parties_of(x):
    blocks = np.split(x, [1, 3, 6], axis=1)
    return [Party([Column("", values) for values in block.T], TRAIN, TEST) for block in blocks]


@pytest.mark.parametrize("c", [1e-4, 1, 100])
@pytest.mark.parametrize("kind", ["plain", "copies", "outliers", "separable", "rare"])
def test_it_reaches_the_centralised_optimum(kind, c):
    x, y = problem(kind)
    parties = parties_of(x)
    scores = fit(y[TRAIN], parties, c).intercept + sum(party.test_scores() for party in parties)
    scaled = StandardScaler().fit(x[TRAIN]).transform(x)
    central = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-12)
    central.fit(scaled[TRAIN], y[TRAIN])
    assert_allclose(scores, central.decision_function(scaled[TEST]), atol=1e-3 * max(1, c / 10))


class Wire:
    """Stands between a party and everyone else: all that crosses is recorded, and copied."""

    def __init__(self, party):
        self.sent, self.received = [], []
        self.gradient_scores = self.tap(party.gradient_scores)
        self.set_weights = self.tap(party.set_weights)
        self.test_scores = self.tap(party.test_scores)

    def tap(self, method):
        def call(*messages):
            self.received += [message.copy() for message in messages]
            answer = method(*(message.copy() for message in messages))
            self.sent += [] if answer is None else [answer.copy()]
            return answer

        return call


def test_only_residuals_and_partial_scores_cross():
    x, y = problem("plain")
    active, *passive = parties_of(x)
    wires = [Wire(party) for party in passive]
    fit(y[TRAIN], [active, *wires])
    for wire in wires:
        wire.test_scores()
        assert len(wire.sent) > 5
        for message in wire.sent + wire.received:
            assert message.shape in [TRAIN.shape, TEST.shape]
            rows = TRAIN if len(message) == len(TRAIN) else TEST
            for secret in [*x.T, y]:
                assert not np.allclose(message, secret[rows])
        # Nor is the final model's score any one column in disguise.
        assert np.abs(np.corrcoef(wire.sent[-1], x[TEST].T)[0, 1:]).max() < 0.999


def test_residuals_do_reveal_the_labels_as_the_docs_say():
    x, y = problem("plain")
    fit(y[TRAIN], [wire := Wire(parties_of(x)[1])])
    assert ((wire.received[0] < 0) == y[TRAIN]).all()


def test_a_party_with_nothing_to_offer_leaves_the_base_rate():
    _, y = problem("plain")
    empty = [Column("same", np.full(400, 0.1)), Column("absent", np.full(400, np.nan))]
    parties = [Party([], TRAIN, TEST), Party(empty, TRAIN, TEST)]
    assert expit(fit(y[TRAIN], parties).intercept) == pytest.approx(y[TRAIN].mean())
    assert not parties[1].test_scores().any()


def test_preprocessing_is_fitted_on_training_rows_only():
    train, rows = np.arange(4), np.arange(6)
    numbers = Column.of(pl.Series([1.0, 2, 9, None, None, 1e9]))
    missing, scaled = encode([numbers], train, rows)
    assert_allclose(missing, np.array([0, 0, 0, 1, 1, 0]) - 0.25)
    assert_allclose(scaled, (np.array([1, 2, 9, 2, 2, 1e9]) - 3.5) / np.std([1, 2, 9, 2]))
    text = Column.of(pl.Series(["a", "b", "a", None, "unseen", "b"]))
    indicators = encode([text], train, rows) + np.array([[0.5], [0.25], [0.25]])
    assert indicators.T.tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [1, 0, 0],
        [0, 0, 1],
        [0, 0, 0],
        [0, 1, 0],
    ]


def test_huge_numbers_and_many_categories_stay_bounded():
    rows = np.arange(300)
    columns = [Column("huge", rows * 1e300), Column.of(pl.Series(rows).cast(pl.String))]
    matrix = encode(columns, rows, rows)
    assert len(matrix) == 1 + MAX_CATEGORIES and matrix[0].std() == pytest.approx(1)
