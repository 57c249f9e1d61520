import json
import pickle
import re

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import fedsweep
from fedsweep import InputError
from tests.support import TINY, cli, shapley_by_orders, store


def row(table, method):
    return table.filter(method=method).row(0, named=True)


def test_the_table_by_hand(tmp_path):
    by_round = {("A", 0): [5, 3, 2], ("A", 1): [4, 4, 2], ("B", 0): [2, 3, 5], ("B", 1): [2, 3, 5]}
    runs = [
        {"values": [np.divide(v, 20)], "strategy": s, "replicate": r, "sizes": [1, 1, 2]}
        for (s, r), v in by_round.items()
    ]
    table = fedsweep.export(store(tmp_path / "sizes", runs), "methods")
    assert table["method"][-1] == "size" and row(table, "size")["distance"] is None
    assert row(table, "shapley")["distance"] == pytest.approx((0.3 + 0.3 + 0.05 + 0.05) / 4)

    truth = [run | {"values": [[0.3, 0.15, 0.05]], "valuation": "retrain"} for run in runs]
    table = fedsweep.export(store(tmp_path / "retrained", runs + truth), "methods")
    shapley, correlations = (
        row(table, "shapley"),
        [spearmanr(v, [6, 3, 1])[0] for v in by_round.values()],
    )
    assert table["method"][-1] == "shapley, retrained" and table["federations"][-1] == 7
    assert shapley["distance"] == pytest.approx((0.1 + 0.2 + 0.4 + 0.4) / 4)
    assert shapley["rank_correlation"] == pytest.approx(np.mean(correlations))
    assert (shapley["by_strategy"], shapley["by_luck"]) == pytest.approx((0.3, 0.05))
    assert row(table, "size")["distance"] == pytest.approx(0.4)
    assert (row(table, "equal")["rank_correlation"], shapley["models_scored"]) == (0, 7)


def test_a_rule_of_ones_own_solves_each_round(tmp_path):
    values = np.random.default_rng(0).normal(0.03, 0.03, (4, 3))
    store(tmp_path, [{"values": values}])
    own = fedsweep.export(tmp_path, "shapley", concept=shapley_by_orders)["value"]
    np.testing.assert_allclose(own, values.ravel())

    def squared(game):
        game -= game[0]  # It may do as it likes with its copy.
        return game[[1, 2, 4]] ** 2

    totals = np.arange(4, 0, -1) @ values**2
    paid = fedsweep.payout(tmp_path, 100, concept=squared)
    assert [client["share"] for client in paid["clients"]] == pytest.approx(totals / totals.sum())
    assert fedsweep.verify(paid["statement"], concept=squared)["holds"]
    np.testing.assert_allclose(fedsweep.export(tmp_path, "shapley")["value"], values.ravel())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"concept": lambda game: game}, "a finite number for each of 2 players"),
        ({"concept": lambda game: [np.nan, 1]}, "a finite number"),
        ({"concept": lambda game: 1 / 0}, r"(?s)ZeroDivisionError.*test_methods.py, line"),
        ({"concept": "nowhere:rule"}, "cannot import the concept nowhere:rule"),
        ({"concept": "math:pi"}, "not a function"),
        ({"concept": sum, "empty": "omit"}, "no sum with a term to omit"),
    ],
)
def test_a_bad_rule_is_named(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        fedsweep.payout(store(tmp_path, [{"values": [[0.1, 0.2]]}]), 1, **options)


@pytest.mark.parametrize(
    ("body", "cause"),
    [("return 1", "a finite number for each of 3 clients"), ("return {}[0]", "KeyError")],
)
def test_a_bad_measure_is_refused_before_training(body, cause, tmp_path):
    (tmp_path / "bad.py").write_text(f"def score(updates, sizes):\n    {body}\n")
    (tmp_path / "s.yaml").write_text(
        yaml.safe_dump(TINY | {"valuation": {"measures": "bad:score"}})
    )
    result = cli("run", "s.yaml", cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr and not (tmp_path / "sweeps").exists()


def test_in_a_notebook_results_are_tables_and_figures_are_matplotlibs(tmp_path):
    store(tmp_path, [{"values": [[0.3, 0.1]], "names": ["<b>a", "b"]}])
    paid, state = fedsweep.payout(tmp_path, 100), fedsweep.status(tmp_path)
    assert re.search(r"(?s)<table>.*&lt;b&gt;a.*<td>75.00</td>", paid._repr_html_())
    assert "total 1, done 1" in state._repr_html_()
    for copy in (json.loads(json.dumps(state)), yaml.safe_load(yaml.safe_dump(state))):
        assert copy == state == pickle.loads(pickle.dumps(state))
    assert "<td>75</td>" in fedsweep.divide(200, [100, 200, 300])._repr_html_()
    figures = fedsweep.figures(tmp_path)
    assert {"client_shares", "values_by_round", "learning_curves"} <= figures.keys()
    assert all(isinstance(figure, Figure) for figure in figures.values())
    assert [bar.get_width() for bar in figures["client_shares"].axes[0].patches] == pytest.approx(
        [75, 25]
    )
    assert figures["client_shares"]._repr_png_().startswith(b"\x89PNG")
    assert not (tmp_path / "report").exists()


def test_a_scenario_of_ones_own_reaches_the_workers_and_is_part_of_a_runs_id(tmp_path):
    attack = "def flip(x, y, rng, by):\n    return x[::2], (y[::2] + by) % 10\n"
    (tmp_path / "my_attacks.py").write_text(attack)
    scenarios = ["clean", "feature_noise", {"kind": "my_attacks:flip", "by": 1, "clients": [0]}]
    config = {"alphas": [100], "seeds": 1, "strategies": ["FedAvg"], "scenarios": scenarios}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(TINY | config))
    assert cli("run", "s.yaml", "--out", "out", cwd=tmp_path).returncode == 0
    table = fedsweep.export(tmp_path / "out", "shares").filter(name="0")
    clean, noisy, flipped = table.to_dicts()
    assert flipped["scenario"] == "my_attacks:flip clients=0 by=1"
    assert flipped["size"] == (clean["size"] + 1) // 2 and flipped["share"] < 0.02 < clean["share"]
    assert noisy["share"] != clean["share"] and noisy["size"] == clean["size"]
    (tmp_path / "my_attacks.py").write_text(attack.replace("% 10", "% 11"))
    assert "data or code has changed" in cli("rerun", tmp_path / "out").stderr
    refused = cli("run", "s.yaml", "--out", "out", cwd=tmp_path)
    assert refused.returncode == 2 and "whole numbers from 0 to 9" in refused.stderr
