from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedsweep
from fedsweep import InputError, games
from fedsweep.vertical.claims import Gains
from fedsweep.vertical.trials import split
from workflows.benchmarks.guards import mean_vertical_shares

TABULAR = Path(__file__).parents[3] / "shared" / "data" / "tabular"


def central_score(customers, columns, train, test, scorer):
    steps = {
        "age": [(StandardScaler(), ["age"])],
        "income": [
            (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["income"]),
            (MissingIndicator(), ["income"]),
        ],
        "region": [(OneHotEncoder(), ["region"])],
    }
    model = make_pipeline(
        make_column_transformer(*(step for column in columns for step in steps[column])),
        LogisticRegression(solver="newton-cholesky", tol=1e-10),
    )
    x, y = customers.to_pandas(), (customers["churn"] == "yes").to_numpy()
    return get_scorer(scorer)(model.fit(x.iloc[train], y[train]), x.iloc[test], y[test])


@pytest.mark.parametrize(
    ("metric", "scorer"),
    [(name, name) for name in ("f1", "accuracy", "balanced_accuracy", "average_precision")]
    + [("auc", "roc_auc"), ("loss", "neg_log_loss")],
)
def test_estate_and_claims_match_a_scikit_learn_pipeline(pay, customers, metric, scorer):
    parties = {"bank": "income", "post": "region"}
    statement = pay(parties=parties, metric=metric, repeats=3, retrain=True)
    labels = (customers["churn"] == "yes").to_numpy()
    coalitions = ["age"], ["age", "income"], ["age", "region"], ["age", "income", "region"]
    scores = np.array(
        [
            [central_score(customers, c, *split(labels, 0.3, 0, r), scorer) for c in coalitions]
            for r in range(3)
        ]
    )
    alone, bank, post, both = scores.mean(axis=0)
    assert statement.estate == pytest.approx(both - alone, abs=1e-4)
    found = statement.parties["bank"]
    assert found.raw_claim == pytest.approx(bank - alone, abs=1e-4)
    assert statement.parties["post"].raw_claim == pytest.approx(post - alone, abs=1e-4)
    assert found.retrained_shapley == pytest.approx((bank - alone + both - post) / 2, abs=1e-4)
    spread = (scores[:, 1] - scores[:, 0]).std(ddof=1) * np.sqrt(1 / 3 + 3 / 7)
    expected = stats.t.interval(0.95, 2, bank - alone, spread)
    assert found.claim_interval == pytest.approx(expected, abs=1e-3)


def test_a_statement_adds_up(pay):
    progress = []
    statement = pay(budget="1000.01", progress=lambda *step: progress.append(step))
    parties = statement.parties.values()
    assert statement.trainings == len(progress) == 5 * (3 + 2) and progress[-1] == (25, 25)
    game = games.bankruptcy_game(statement.estate, [party.claim for party in parties])
    assert [party.award for party in parties] == pytest.approx(games.nucleolus(game))
    assert [party.shapley for party in parties] == pytest.approx(games.shapley(game))
    assert sum(party.amount for party in parties) + statement.retained == statement.budget
    for party in parties:
        assert party.share == pytest.approx(party.award / statement.estate)
        assert party.award_interval[0] <= party.award <= party.award_interval[1]
        assert party.amount_interval[0] <= party.amount <= party.amount_interval[1]
    assert statement.parties["bank"].amount > statement.parties["post"].amount


def test_award_intervals_are_the_claims_where_claims_are_paid_in_full():
    claims = np.random.default_rng(0).normal(10, 1, (20, 2))
    gains = Gains(np.full(20, 100.0), claims, 3 / 7)
    awards, shares = gains.award_intervals("talmud")
    assert awards == pytest.approx(gains.interval(claims), abs=0.15)
    assert shares == pytest.approx(gains.interval(claims) / 100, abs=0.0015)
    assert (awards <= gains.interval(claims)).all()


def test_noise_is_flagged_and_signal_is_not(pay):
    statement = pay(metric="auc", repeats=10)
    assert [party.like_noise for party in statement.parties.values()] == [False, False, True]
    assert statement.warnings == [
        "The claim of 'casino' can't be told from noise, so it is discounted."
    ]


def test_only_a_claim_whose_interval_reaches_zero_is_discounted():
    errors = np.tile([-1.0, 1.0], 10)[:, None]
    margin = stats.t.ppf(0.975, 19) * errors.std(ddof=1) * np.sqrt(1 / 20 + 0.25)
    claims = margin * np.array([-1, 0.1, 0.5, 1, 3]) + errors
    paid = Gains(claims.sum(axis=1), claims, 0.25).paid_claims
    assert paid / margin == pytest.approx([-1, 0.001, 0.125, 1, 3])


@pytest.mark.slow
def test_a_random_party_earns_next_to_nothing_beside_a_weak_one(tmp_path):
    _, weak, random = mean_vertical_shares(range(48), tmp_path / "table.csv")
    assert random < 0.02 and weak > 0.08


def test_few_noise_parties_pass_for_real(pay, customers):
    noise = pl.DataFrame(np.random.default_rng(1).normal(size=(900, 40)))
    parties = {name: name for name in noise.columns}
    statement = pay(customers.hstack(noise), parties=parties, repeats=10)
    assert sum(party.raw_claim > 0 for party in statement.parties.values()) >= 3
    assert sum(not party.like_noise for party in statement.parties.values()) <= 2


def test_entering_twice_gains_nothing(pay, customers, tmp_path):
    noise = np.random.default_rng(1).normal(0, 300, 900)
    table = customers.with_columns(wealth=7 - pl.col("income") * 12 + noise)
    once = pay(parties={"bank": "income", "post": "region"})
    parties = {"bank": "income", "post": "region", "twin": "wealth"}
    statement = pay(table, parties=parties, budget=100, out=tmp_path / "out")
    bank, post, twin = statement.parties.values()
    assert (bank.copies, post.copies, twin.copies) == (["twin"], [], ["bank"])
    assert bank.share == pytest.approx(twin.share, abs=0.01)
    assert bank.share + twin.share == pytest.approx(once.parties["bank"].share, abs=0.01)
    merged = pay(table, parties={"both": "income,wealth", "post": "region"})
    assert bank.award + twin.award == pytest.approx(merged.parties["both"].award)
    assert any("'bank' and 'twin' are copies" in text for text in statement.notes)
    assert fedsweep.verify(statement.statement)["holds"]


def test_columns_that_give_the_label_away_together_stop_the_payout(pay, customers):
    table = customers.with_columns(net=pl.col("dice") + 0.3 * (pl.col("churn") == "yes"))
    settings = {"parties": {"spy": "dice,net"}, "c": 100}
    with pytest.raises(InputError, match=r"'spy' predicts 'churn' perfectly.* --keep-columns"):
        pay(table, **settings)
    assert pay(table, keep_columns="dice", **settings).parties["spy"].share == 1


@pytest.mark.slow
def test_noise_alone_is_hardly_ever_paid(pay):
    statements = []
    for seed in range(40):
        own, *x = np.random.default_rng(seed).normal(size=(5, 300)).round(3)
        table = pl.DataFrame({"age": own, "a": x[0], "b": x[1], "c": x[2], "churn": x[3] > 0})
        statements.append(pay(table, parties={n: n for n in "abc"}, repeats=10, budget=100))
    assert sum(statement.estate > 0 for statement in statements) >= 4
    retained = [statement for statement in statements if statement.retained == 100]
    assert len(retained) >= 38
    assert all(each.warnings[0].startswith("Nobody is paid") for each in retained)


def test_no_party_is_paid_for_bringing_a_model_back_to_guessing(pay, customers):
    table = customers.with_columns(luck=np.random.default_rng(3).normal(size=900).round(3))
    statement = pay(table, active="luck", repeats=20)
    assert statement.active_score < 0.5
    assert statement.estate == pytest.approx(statement.federated_score - 0.5)


def test_with_no_estate_nobody_is_paid(pay, customers):
    statement = pay(customers.with_columns(same=1), parties={"idle": "same"}, budget=100)
    assert statement.estate == 0 and statement.parties["idle"].amount == 0
    assert statement.retained == 100 and any("not positive" in note for note in statement.notes)


def test_one_split_has_no_intervals_and_says_so(pay):
    statement = pay(repeats=1, budget=10)
    bank = statement.parties["bank"]
    assert bank.claim_interval is bank.amount_interval is bank.like_noise is None
    assert "raise --repeats" in statement.warnings[0] and statement.retained == 10


def test_splits_are_stratified_and_differ_by_seed_and_repeat():
    labels = np.arange(1000) < 100
    tests = [split(labels, 0.3, *address)[1] for address in [(0, 0), (0, 1), (1, 0)]]
    assert all(len(test) == 300 and labels[test].sum() == 30 for test in tests)
    assert len({tuple(test) for test in tests}) == 3
    train, test = split(np.arange(10) < 2, 0.01, 0, 0)
    assert sorted([*train, *test]) == list(range(10)) and (train < 2).sum() == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"metric": "mse"}, "metric"),
        ({"repeats": 0}, "repeats"),
        ({"budget": "1.005"}, "fraction of a cent"),
        ({"repeat": 3}, "did you mean 'repeats'"),
        ({"active": None}, "--active"),
        ({"label": None}, "--label"),
        ({"retrain": True, "parties": {str(i): "age" for i in range(13)}}, "limit is 12"),
    ],
)
def test_bad_settings_are_refused(pay, settings, cause):
    with pytest.raises(InputError, match=cause):
        pay(**settings)


@pytest.mark.skipif(not TABULAR.exists(), reason="the UCI tables are not beside the project")
@pytest.mark.parametrize(
    ("name", "label", "positive", "rows", "floor"),
    [
        ("heart.csv", 14, None, 302, 0.75),
        ("processed.cleveland.data", 14, "1,2,3,4", 303, 0.7),
        ("bank.csv", 17, None, 11_162, 0.78),
        ("spambase.data", 58, None, pytest.approx(4_260, abs=50), 0.87),
    ],
)
def test_the_uci_files_work_as_they_come(name, label, positive, rows, floor):
    parties = {"a": "4-8", "b": f"9-{label - 1}"}
    statement = fedsweep.vertical_payout(
        TABULAR / name, label=label, positive=positive, active="1-3", parties=parties, repeats=2
    )
    assert statement.rows == rows and statement.federated_score > floor


@pytest.mark.parametrize(
    "settings",
    [
        {"repeats": 1},
        {"budget": 100, "active": "income", "parties": {"casino": "dice"}, "metric": "auc"},
        {
            "budget": 100,
            "label": "age",
            "active": "dice",
            "parties": {"a": "churn"},
            "metric": "rmse",
        },
    ],
)
def test_a_saved_statement_holds(settings, pay, tmp_path):
    from fedsweep import verify

    statement = pay(out=tmp_path / "saved", **settings)
    assert verify(statement.statement)["holds"] and "<table>" in statement._repr_html_()
    assert pay(**settings).statement is None
