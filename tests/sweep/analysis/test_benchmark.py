"""Detection, removal curves and estimators, against answers worked out another way."""

from itertools import permutations

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import fedsweep
from fedsweep import InputError
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame
from fedsweep.sweep.analysis.measures import Measures
from tests.support import TINY, cli_in_process, store
from tests.sweep.analysis.test_methods import row


def game(scores):
    players = len(scores).bit_length() - 1
    utilities = np.stack([scores, 1 - scores], axis=1)
    everyone = tuple(range(players))
    return RoundGame(
        everyone, all_coalitions(players), utilities, "exact", "FedAvg", tuple(utilities[-1])
    )


def test_the_auroc_is_scikit_learns_and_its_control_is_the_same_seeds_clean_run(tmp_path):
    rng = np.random.default_rng(0)
    sizes = np.array([10, 20, 30, 40, 70, 90])
    values = rng.normal(0.02, 0.02, (2, 5, 6))
    noisy = {"scenario": "label_noise", "planted": [1, 4]}
    runs = [
        {
            "values": [values[corrupt, seed]],
            "sizes": sizes,
            "seed": seed,
            **(noisy if corrupt else {}),
        }
        for corrupt in (0, 1)
        for seed in range(5)
    ]
    table = fedsweep.export(store(tmp_path, runs), "methods")
    is_corrupt = np.isin(range(6), [1, 4])
    for column, by_seed in zip(("clean_auroc", "detection_auroc"), values, strict=True):
        expected = np.mean([roc_auc_score(is_corrupt, -v.clip(0) / sizes) for v in by_seed])
        assert row(table, "shapley")[column] == pytest.approx(expected)
        assert row(table, "size")[column] == 0.5


def test_a_client_that_would_have_been_last_anyway_is_not_found(tmp_path):
    rider = {"scenario": "free_rider", "planted": 0}
    copy = {"scenario": "duplicate", "planted": 0, "copy_of": 1}
    runs = [
        {"values": [[0.1, 0.2, 0.6]], "strategy": "last anyway"},
        {"values": [[0.0, 0.2, 0.6]], "strategy": "last anyway", **rider},
        {"values": [[0.5, 0.1, 0.2]], "strategy": "found"},
        {"values": [[0.0, 0.4, 0.4]], "strategy": "found", **rider},
        {"values": [[0.2, 0.21, 0.4]], "strategy": "found", **copy},
        {"values": [[0.0, 0.4, 0.4]], "strategy": "no control", **rider},
    ]
    table = Measures.of(store(tmp_path, runs)).planted
    assert table["singled_out"].to_list() == [None, 1, 1, None]
    assert table["clean_auroc"].to_list() == [1, 0, 0, None]
    assert table["clean_share"][1] == pytest.approx(5 / 8)


def test_removal_curves_are_the_mean_over_all_orders_that_a_ranking_allows(tmp_path):
    scores = np.random.default_rng(0).random((2, 16))
    values = np.array([0.1, -0.05, 0.1, -0.01])
    runs = [{"values": [values]}]
    runs += [
        {"games": [game(s)], "valuation": "retrain", "replicate": r} for r, s in enumerate(scores)
    ]
    table = fedsweep.export(store(tmp_path, runs), "removal")
    assert {"dataset", "seed", "strategy", "scenario"} <= set(table.columns)
    for order, ranking in {"best": values, "worst": -values, "random": 0 * values}.items():
        allowed = [p for p in permutations(range(4)) if (np.diff(ranking[list(p)]) <= 0).all()]
        left = [[sum(1 << client for client in p[k:]) for k in range(4)] for p in allowed]
        curve = table.filter(method="shapley", order=order)
        assert curve["removed"].to_list() == [0, 1, 2, 3]
        assert curve["score"].to_list() == pytest.approx(scores.mean(axis=0)[left].mean(axis=0))


def test_a_table_that_the_sweep_cannot_give_says_what_it_needs(tmp_path):
    store(tmp_path, [{"values": [[0.1, 0.2]]}])
    for table, cause in {"removal": "add retrain", "estimators": "--estimator-budget"}.items():
        result = cli_in_process("export", tmp_path, table)
        assert cause in result.stderr and len(result.stdout.splitlines()) == 1


def test_replayed_estimators_are_exact_on_an_additive_game_and_keep_to_their_budget(tmp_path):
    rng = np.random.default_rng(0)
    runs = [
        {"values": rng.uniform(0.02, 0.04, (2, 7))},
        {"games": [game(rng.random(128))], "seed": 1},
    ]
    table = fedsweep.export(store(tmp_path, runs), "estimators", estimator_budget=[30, 64, 128])
    sampled = table.filter(pl.col("method") != "exact")
    assert sorted(set(sampled["method", "budget"].rows())) == [
        ("gtg", 30),
        ("gtg", 64),
        ("permutation", 30),
        ("permutation", 64),
        ("regression", 64),
    ]
    assert (sampled["evaluations"] <= sampled["budget"]).all()
    assert sampled.filter(seed=0)["error"].max() < 1e-9 < sampled.filter(seed=1)["error"].min()
    with pytest.raises(InputError, match="whole number of coalitions"):
        fedsweep.export(tmp_path, "estimators", estimator_budget=0)


@pytest.mark.shared_ray
def test_each_estimator_that_ran_has_a_row_with_its_error_against_the_exact_run(tmp_path):
    grid = {"valuation.method": ["gtg", "permutation"], "valuation.budget": [40, 64]}
    config = TINY | {"datasets": {"digits": {"clients": 6, "rounds": 2}}, "grid": grid}
    fedsweep.run(config | {"seeds": 1, "strategies": ["FedAvg"]}, out=tmp_path)
    table = fedsweep.export(tmp_path, "estimators")
    methods = fedsweep.export(tmp_path, "methods")
    assert table["method", "budget"].rows() == [("gtg", 40), ("permutation", 40), ("exact", 64)]
    shares = [
        np.array([c["share"] for c in fedsweep.payout(tmp_path, 1, run=run_id)["clients"]])
        for run_id in table["run_id"]
    ]
    utilities = fedsweep.export(tmp_path, "utilities")
    for run, estimated in zip(table.head(2).to_dicts(), shares, strict=False):
        assert run["error"] == pytest.approx(np.abs(estimated - shares[-1]).sum() / 2)
        assert run["evaluations"] == len(utilities.filter(run_id=run["run_id"])) / 2
        listed = row(methods, f"shapley, {run['method']} 40")
        assert listed["estimator_error"] == pytest.approx(run["error"])
        assert listed["models_scored"] == 2 * (run["evaluations"] - 1)
    assert row(methods, "leave-one-out")["models_scored"] == 2 * 7


def test_several_concepts_each_get_the_row_that_they_would_get_alone(tmp_path):
    store(tmp_path, [{"games": [game(np.random.default_rng(0).random(8))], "sizes": [1, 2, 3]}])
    concepts = [lambda v: v[[1, 2, 4]], "prenucleolus", lambda v: v[[6, 5, 3]]]
    together = fedsweep.export(tmp_path, "methods", concept=concepts)
    name = f"{__name__}:<lambda>"
    for concept, title in zip(concepts, (name, "prenucleolus", f"{name} 2"), strict=True):
        alone = fedsweep.export(tmp_path, "methods", concept=concept)
        assert row(together, title)["distance"] == row(alone, title.removesuffix(" 2"))["distance"]
    printed = cli_in_process(
        "export", tmp_path, "methods", "--concept", "banzhaf", "--concept", "prenucleolus"
    )
    assert "\nprenucleolus," in printed.stdout
    with pytest.raises(InputError, match="a payout follows one concept"):
        fedsweep.payout(tmp_path, 1, concept=concepts)
    with pytest.raises(InputError, match="follows one concept"):
        fedsweep.export(tmp_path, "shares", concept=concepts)
