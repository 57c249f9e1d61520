"""A report says what holds in each condition, and claims no more than its numbers show."""

import io
import re
from itertools import product

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.federation.catalogue import builtin
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.equivalent_strategies import find_equivalent_strategies
from fedsweep.sweep.report.findings import findings
from fedsweep.sweep.report.layouts import paper_table
from tests.support import TINY, cli_in_process, engine, store, write_config
from tests.sweep.report.test_report import report

pytestmark = pytest.mark.shared_ray


def two_clients(share, **axes):
    return {"values": [[share / 2, (1 - share) / 2]], **axes}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Luck moves 2% at α = 1 and 30% at α = 10. The strategy moves 10%, only under label skew."""
    runs = [
        two_clients(
            0.3 + replicate * {1.0: 0.02, 10.0: 0.3}[alpha] + 0.1 * ((s, split) == ("B", "label")),
            **{"alpha": alpha, "split": split, "seed": seed, "replicate": replicate, "strategy": s},
        )
        for alpha, split, seed, replicate, s in product(
            (1.0, 10.0), ("size", "label"), range(5), range(2), "AB"
        )
    ]
    return store(tmp_path_factory.mktemp("uneven"), runs)


def test_findings_name_the_axis_that_changes_them(uneven):
    page, summary = report(uneven)
    assert summary.startswith("- For 20 sets of clients on toy, contributions depend on the")
    assert "moves 2.0% to 30.0% of the budget, depending on the setting" in summary
    assert "By α: 2.0% at 1, 30.0% at 10. Its mean differs little by split." in summary
    assert "By split: 0.0% at size, 10.0% at label" in summary
    assert "By split: 0 of 1 at size, 1 of 1 at label" in summary
    assert "16.0%" not in summary  # Luck's mean describes neither α.
    assert page.index("depend on the aggregation") < page.index("<nav>") < page.index("<img")
    assert "No remedy that was tried lowers the budget that a change of strategy moves" in summary


def test_the_steadiest_remedy_is_named_with_what_it_saves(tmp_path):
    moved_by_strategy = {"own": 0.1, "neutral": 0.02}
    runs = [
        two_clients(0.3 + moved * (strategy == "B"), seed=seed, strategy=strategy, valuation=rule)
        for (rule, moved), seed, strategy in product(moved_by_strategy.items(), range(5), "AB")
    ]
    summary = report(store(tmp_path, runs))[1]
    assert re.search(
        r"neutral valuation.*a change of strategy moves 2\.0%.*instead of 10\.0%", summary
    )


def test_where_chooses_a_part(uneven, tmp_path):
    part = fedsweep.report(uneven, out=tmp_path, where={"alpha": 10, "split": "LABEL"})["summary"]
    assert (
        "moves 30.0% of" in " ".join(part.split()) and "where alpha is 10; split is label" in part
    )
    seeds = ["--where", "seed=1", "--where", "seed=3", "--where", "strategy=B"]
    runs = pl.read_csv(io.StringIO(cli_in_process("export", uneven, "runs", *seeds).stdout))
    assert len(runs) == 16 and set(runs["seed"]) == {1, 3}
    for where, cause in (({"alfa": 1}, "did you mean 'alpha'"), ({"alpha": 5}, "there is 1, 10")):
        with pytest.raises(InputError, match=cause):
            fedsweep.export(uneven, "distances", where=where)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["export", "runs", "--empty", "zero", "--empty=omit"], "--empty is given 2 times"),
        (["payout", "--budget", "1", "--budget", "2"], "--budget is given 2 times"),
        (["payout", "--budget", "1", "--where", "seed=1", "--where", "seed=2"], "gives seed twice"),
        (["payout", "--budget", "1", "--where", "seed=1", "--seed", "2"], "seed is chosen twice"),
        (["rerun", "--set", "seeds=1", "--set", "seeds=2"], "gives seeds twice"),
        (["ui", "--port", "1", "--port", "2"], "--port is given 2 times"),
    ],
)
def test_a_repeated_option_is_refused(uneven, words, cause):
    result = cli_in_process(words[0], uneven, *words[1:])
    assert result.returncode == 2 and cause in result.stderr


def test_the_three_analyses_are_exported_with_every_axis(uneven):
    axes = {"dataset", "alpha", "local_epochs", "split", "scenario", "valuation", "strategy"}
    rounds, gaps, distances = (
        fedsweep.export(uneven, name) for name in ("optimal_rounds", "discrepancies", "distances")
    )
    for table in (rounds, gaps, distances):
        assert axes | {"halting_round"} <= set(table.columns)
    assert len(rounds) == 80 and {"seed", "replicate"} <= set(gaps.columns) & set(rounds.columns)
    first = gaps.filter(client=0).group_by("split").agg(pl.col("discrepancy").mean()).sort("split")
    assert first["discrepancy"].to_list() == pytest.approx([-0.1, 0])


def test_figure_1_marks_the_halting_round_that_the_tables_use(tmp_path):
    early, late = [[0.1, 0.1], *[[0.1, 0]] * 3], [[0.3, 0], *[[0, 0.01]] * 3]
    runs = [
        {"values": values, "split": split, "alpha": alpha}
        for (values, split), alpha in product(((early, "size"), (late, "label")), (1.0, 2.0))
    ]
    table = fedsweep.export(store(tmp_path, runs), "distances")
    assert table["halting_round"].to_list() == [1, 1, 4, 4]
    axes = fedsweep.figures(tmp_path)["halting_density"].axes
    assert [ax.collections[1].get_segments()[0][0, 0] for ax in axes] == [25, 25, 100, 100]


def test_only_what_the_intervals_show_is_marked(tmp_path):
    def cells(name, shares, **options):
        runs = [
            two_clients(share + seed / 1000, strategy=strategy, seed=seed, sizes=[20, 80])
            for strategy, own in shares.items()
            for seed, share in enumerate(own)
        ]
        found = Measures.of(store(tmp_path / name, runs))
        arguments = found.distances, found.equal_payout, "squared_euclidean", list(shares)
        table = paper_table(*arguments, **options)
        return [table.cells(row)[-1] for row in table.rows]

    clear = cells("clear", {"best": [0.25] * 4, "good": [0.4] * 4, "bad": [0.6] * 4})
    assert [(c.bold, c.underline) for c in clear[:3]] == [(1, 1), (0, 1), (0, 0)]
    shares = {"a": [0.2, 0.5, 0.3], "b": [0.3, 0.5, 0.4]}
    assert not any(cell.bold or cell.underline for cell in cells("overlapping", shares))
    assert not any(c.bold or c.underline for c in cells("one seed", {"a": [0.2], "b": [0.9]}))
    each = 200 * np.square(np.add(shares["a"], [0, 0.001, 0.002]) - 0.2)
    assert cells("sd", shares, sd=True)[0].text == f"{each.mean():.2f} ± {each.std(ddof=1):.2f}"


def test_no_interval_passes_the_largest_possible_distance(tmp_path):
    sizes = [[1, 999], [400, 600]]
    runs = [two_clients(1.0, seed=seed, sizes=own) for seed, own in enumerate(sizes)]
    found = Measures.of(store(tmp_path, runs))
    assert found.distances["squared_euclidean_high", "chebyshev_high"].row(0) == (2, 1)
    assert found.equal_payout["squared_euclidean_high", "chebyshev_high"].row(0) == (0.5, 0.5)
    assert found.methods.filter(method="equal")["distance_high"][0] == 0.5
    assert found.methods["distance_high"].max() == 1


def test_a_negative_total_is_set_beside_retraining(tmp_path):
    runs = [{"values": [[0.4, -0.1]]}, {"values": [[0.4, 0.1]], "valuation": "retrain"}]
    page, summary = report(store(tmp_path, runs))
    assert "retraining gives those clients 20.0%" in summary and "harm" not in page


ALIKE = [
    *("FedAvg", "FedAvgM", "FedProx", {"name": "MultiKrum", "num_nodes_to_select": 3}),
    *("FedMedian", {"name": "FedTrimmedAvg", "beta": 0.4}, {"name": "FedTrimmedAvg", "beta": 0.3}),
    *("Krum", {"name": "Krum", "num_malicious_nodes": 1}, "MultiKrum", "FedYogi", "FedNova"),
    *({"name": "FedRandom", "pool": ["FedYogi"]}, {"name": "FedAvgM", "server_momentum": 0.5}),
]


@pytest.mark.parametrize(("clients", "steps"), [(3, None), (4, 3), (5, None)])
def test_twins_are_the_strategies_that_play_the_same_games(clients, steps):
    from dataclasses import replace

    from tests.federation.test_engine import BASE, utilities

    base = replace(BASE, clients=clients, training=replace(BASE.training, local_steps=steps))
    entries = [{"name": entry} if isinstance(entry, str) else dict(entry) for entry in ALIKE]
    specs = [replace(base, strategy=builtin(entry.pop("name"), **entry)) for entry in entries]
    losses = [utilities(run)[..., 1] for run in engine().run(specs)]
    firsts = [next(k for k, a in enumerate(losses) if np.allclose(a, b, atol=1e-6)) for b in losses]
    wanted = {str(k): str(first) for k, first in enumerate(firsts) if first != k}
    assert (
        find_equivalent_strategies({str(k): spec.settings for k, spec in enumerate(specs)})
        == wanted
    )


def test_twins_are_announced_and_do_not_dilute_an_average(tmp_path):
    config = write_config(tmp_path, strategies=["FedAvg", "FedAvgM", "FedYogi"])
    printed = " ".join(cli_in_process("plan", config).stdout.split())
    assert "FedAvgM is the same rule as FedAvg" in printed and "Nothing is repeated" in printed
    assert cli_in_process("run", config, "--out", tmp_path / "out", "--no-report").returncode == 0
    whole, part = (
        Measures.of(tmp_path / "out", where=where)
        for where in ({}, {"strategy": ["FedAvg", "FedYogi"]})
    )
    for frame in ("moves_overall", "effects", "remedies", "sensitivity"):
        assert getattr(whole, frame).equals(getattr(part, frame))
    assert whole.methods["by_strategy"].equals(part.methods["by_strategy"])
    assert any("FedAvgM is the same rule as FedAvg" in line for line in findings(whole))
    assert whole.discrepancies["twin"].sum() == 2 * len(part.discrepancies)


def test_a_plan_says_whether_a_difference_could_be_shown():
    def cautions(**changes):
        return " ".join(fedsweep.plan(TINY | changes)["cautions"])

    assert "no difference among 1 pair of strategies could be significant" in cautions(replicates=3)
    assert cautions(replicates=2, seeds=5) == ""


def test_round_scale_by_hand(tmp_path):
    values = [[0.3, 0.1, 0.0], [0.02, -0.01, 0.0], [0.0, 0.0, 0.0]]
    scaled = np.array([[0.75, 0.25, 0], [0.75, 0, 0.25], [1 / 3] * 3])
    found = fedsweep.export(store(tmp_path, [{"values": values}]), "shapley", round_scale="unit")
    np.testing.assert_allclose(found["value"], scaled.ravel(), atol=1e-12)
    shares = fedsweep.export(tmp_path, "contributions", round_scale="unit", halting_round=3)[
        "share"
    ]
    np.testing.assert_allclose(shares, [3, 2, 1] @ scaled / 6)
    paid = fedsweep.export(tmp_path, "shares", round_scale="unit")["share"]
    assert paid.equals(fedsweep.export(tmp_path, "shares")["share"])
    with pytest.raises(InputError, match="must sum to the gain"):
        fedsweep.payout(tmp_path, 100, round_scale="unit")
