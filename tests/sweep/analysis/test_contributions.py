"""Small cases worked by hand."""

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.games.shares import to_shares
from fedsweep.sweep.analysis import distances
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.measures import Measures
from tests.support import store

# Totals at R = 1, 2, 3: (.3, .1), (.3, .2), (.33, .2333); shares .75, .6, .5858.
VALUES = [[0.3, 0.1], [0.0, 0.2], [0.09, 0.0]]


def shares(folder, **options):
    return fedsweep.export(folder, "contributions", **options)["share"].to_list()


def test_equation_2(tmp_path):
    store(tmp_path, [{"values": VALUES, "sizes": [60, 40]}])
    assert shares(tmp_path, halting_round=1) == pytest.approx([0.75, 0.25])
    assert shares(tmp_path, halting_round=3)[0] == pytest.approx(0.33 / (0.33 + 0.1 + 0.4 / 3))
    assert shares(tmp_path, halting_round=3, weights="uniform")[0] == pytest.approx(0.39 / 0.69)
    table = fedsweep.export(tmp_path, "contributions")
    assert table["halting_round"].to_list() == [2, 2]
    assert table["share"].to_list() == pytest.approx([0.6, 0.4])
    assert fedsweep.export(tmp_path, "shapley")["value"].to_list() == pytest.approx(
        np.ravel(VALUES)
    )


def test_a_tie_goes_to_the_earliest_round(tmp_path):
    store(tmp_path, [{"values": [[0.3, 0.1], [0.03, 0.01], [0.06, 0.02]]}])
    assert fedsweep.export(tmp_path, "contributions")["optimal_round"][0] == 1


def test_a_strategys_round_is_its_mean_fraction(tmp_path):
    runs = [
        {"values": VALUES, "sizes": [75, 25], "seed": 0},
        {"values": VALUES, "sizes": [50, 50], "seed": 1},
        {"values": VALUES * 3, "sizes": [75, 25], "seed": 2, "local_epochs": 2},
    ]
    measures = Measures.of(store(tmp_path, runs))
    assert measures.runs["optimal_round"].to_list() == [1, 3, 1]
    assert measures.halting["optimal_fraction"][0] == pytest.approx((1 / 3 + 1 + 1 / 9) / 3)
    assert measures.runs["halting_round"].to_list() == [1, 1, 4]
    assert measures.runs["held_out_round"].to_list() == [2, 1, 6]
    row = fedsweep.export(tmp_path, "distances").row(0, named=True)
    assert (row["runs"], row["squared_euclidean"]) == (2, pytest.approx((0 + 2 * 0.25**2) / 2))
    assert row["chebyshev"] == pytest.approx(0.125)


def test_conventions(tmp_path):
    accuracy, loss = [0.2, 0.6, 0.4, 0.7], [2.0, 1.5, 1.0, 0.5]
    game = RoundGame(
        (0, 1), all_coalitions(2), np.c_[accuracy, loss], "exact", "FedAvg", (0.7, 0.5)
    )
    store(tmp_path, [{"games": [game]}])
    assert shares(tmp_path)[0] == pytest.approx(0.35 / 0.5)
    assert shares(tmp_path, empty="zero")[0] == pytest.approx(0.45 / 0.7)
    assert shares(tmp_path, empty="chance")[0] == pytest.approx(0.4 / 0.6)
    assert shares(tmp_path, utility="loss")[0] == pytest.approx(0.5 / 1.5)
    assert shares(tmp_path, concept="leave-one-out")[0] == pytest.approx(0.3 / 0.4)
    moved = dict(Measures.of(tmp_path).sensitivity["choice", "budget_moved"].rows())
    assert moved["loss"] == pytest.approx(0.7 - 1 / 3)
    assert moved["banzhaf"] == pytest.approx(0)
    for options in ({"utility": "f2"}, {"halting_round": 0}, {"utility": "loss", "empty": "zero"}):
        with pytest.raises(InputError):
            shares(tmp_path, **options)


def test_prenucleolus_of_the_weighted_game(tmp_path):
    # Two left gloves and a right one: the nucleolus gives the right one everything.
    gloves = 0.1 + 0.3 * np.array([0, 0, 0, 0, 0, 1, 1, 1])
    game = RoundGame(
        (0, 1, 2), all_coalitions(3), np.c_[gloves, gloves], "exact", "FedAvg", (0.4, 0)
    )
    store(tmp_path, [{"games": [game, game]}])
    assert shares(tmp_path, concept="prenucleolus") == pytest.approx([0, 0, 1], abs=1e-7)
    assert shares(tmp_path) == pytest.approx([1 / 6, 1 / 6, 2 / 3])


@pytest.mark.parametrize(
    ("raw", "clipped", "unclipped"),
    [
        ([0.2, -0.1, -0.1], [1, 0, 0], [1, 0, 0]),
        ([0.3, -0.1 - 0.2, 1e-17], [1, 0, 0], [1, 0, 0]),
        ([0.1, -0.3, 0.1], [0.5, 0, 0.5], [0.5, 0, 0.5]),
        ([-0.2, -0.1, -0.1], [1 / 3] * 3, [1 / 3] * 3),
        ([0, 1e-17, 0], [1 / 3] * 3, [1 / 3] * 3),
        ([0.3, 0.2, -0.1], [0.6, 0.4, 0], [0.75, 0.5, -0.25]),
    ],
)
def test_no_share_is_infinite_or_sign_flipped(raw, clipped, unclipped):
    assert to_shares(np.array(raw), "clip") == pytest.approx(clipped)
    assert to_shares(np.array(raw), "raw") == pytest.approx(unclipped)


def test_only_finished_runs_enter_an_average(tmp_path):
    states = ["done", "diverged", "failed", "pending"]
    store(tmp_path, [{"values": VALUES, "seed": i, "status": s} for i, s in enumerate(states)])
    assert fedsweep.export(tmp_path, "runs")["status"].to_list() == states
    assert fedsweep.export(tmp_path, "runs")["accuracy"].count() == 1
    assert fedsweep.export(tmp_path, "distances")["runs"].to_list() == [1]


@pytest.mark.parametrize(
    "table", ["clients", "utilities", "shapley", "contributions", "distances", "noise"]
)
def test_nothing_finished_exports_a_header(tmp_path, table):
    frame = fedsweep.export(store(tmp_path, [{"values": VALUES, "status": "pending"}]), table)
    assert frame.is_empty() and len(frame.columns) >= 3


def test_intervals_cover_the_true_mean():
    rng = np.random.default_rng(0)
    # Runs of one seed are copies, so resampling runs instead of seeds would cover far less.
    values = rng.normal(size=(300, 40, 1)).repeat(4, axis=2)
    group, seed, _ = np.indices(values.shape).reshape(3, -1)
    table = means(pl.DataFrame({"group": group, "seed": seed, "x": values.ravel()}), ["group"], "x")
    assert table["x"].to_list() == pytest.approx(values.mean((1, 2)))
    assert 0.9 < ((table["x_low"] < 0) & (table["x_high"] > 0)).mean() < 0.98


def test_lemma_1_gives_the_papers_last_row():
    row = [round(100 * distances.lemma_1(k, alpha), 2) for k in (3, 5) for alpha in (1, 10, 100)]
    assert row == [16.67, 2.15, 0.22, 13.33, 1.57, 0.16]


def test_the_shipped_figures_are_the_published_ones(shared):
    source = pl.read_csv(shared / "reference" / "published-distances.csv")
    source = source.with_columns(pl.col("alpha").cast(float), algorithm="strategy")
    both = source.join(distances.published(), on=["dataset", "alpha", "local_epochs", "algorithm"])
    assert len(both) == 288
    for measure in distances.MEASURES:
        np.testing.assert_allclose(both[f"published_{measure}"] * 100, both[f"{measure}_x100"])
