import ast
import io
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import yaml
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import fedsweep
from fedsweep import InputError
from tests.support import ROOT, TINY, cli, shapley_by_orders, store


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


@pytest.mark.slow
def test_the_worked_example_as_written(tmp_path):
    (_, code), (_, config), (_, commands), (_, notebook) = re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs" / "comparing.md").read_text(), re.DOTALL
    )
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "bench.yaml").write_text(config)
    results = [cli(*line.split()[1:], cwd=tmp_path) for line in commands.splitlines()]
    assert all(result.returncode == 0 for result in results), results
    table, folder = pl.read_csv(io.StringIO(results[-1].stdout)), tmp_path / "sweeps" / "bench"
    for method in ("mine:halfway", "mine:agreement", "cosine", "shapley"):
        found = row(table, method)
        assert all(found[key] > 0 for key in ("distance", "by_luck", "by_strategy", "seconds"))
        assert 0 <= found["planted_found"] <= 1 and -1 <= found["rank_correlation"] <= 1
        assert method in (folder / "report" / "index.html").read_text()
    assert table["method"][-1].endswith("retrained") and len(code.splitlines()) <= 20
    printed = subprocess.check_output([sys.executable, "-c", notebook], cwd=tmp_path, text=True)
    assert ast.literal_eval(printed) == table["method"].to_list()
    assert b"Type3" not in (tmp_path / "values.pdf").read_bytes()

    scores = fedsweep.export(folder, "measures")
    assert len(scores) == 24 * 2 * 6 * 4 and scores["value"].abs().max() <= 1
    (tmp_path / "mine.py").write_text(code.replace("0.5", "0.4"))
    assert "data or code has changed" in cli("rerun", folder).stderr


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
