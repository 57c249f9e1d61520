import json
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.results.record import Record
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.statements.terms import Terms
from fedsweep.statements.text import as_text
from fedsweep.sweep.valuation.stored import gather_evidence
from tests.support import additive, cli_in_process, shapley_by_orders, store

VALUES = [[0.3, 0.1, 0.0], [0.0, 0.2, -0.1], [0.0, 0.0, 0.03]]


def amounts(statement):
    return [client["amount"] for client in statement["clients"]]


def test_amounts_by_hand(tmp_path):
    store(tmp_path, [{"values": VALUES}])
    assert amounts(fedsweep.payout(tmp_path, 10_000)) == [5625.0, 4375.0, 0.0]
    assert amounts(fedsweep.payout(tmp_path, 10_000, halting_round=1)) == [7500.0, 2500.0, 0.0]
    assert amounts(fedsweep.payout(tmp_path, "99.99", rounds=(3, 3))) == [0.0, 0.0, 99.99]
    assert amounts(fedsweep.payout(tmp_path, 100, rounds=(2, 3))) == [0.0, 100.0, 0.0]


@pytest.mark.parametrize(
    ("values", "rounds", "reason"),
    [
        ([[-0.01, -0.02, 0]], None, "got no better. Its accuracy went from 10.0% to 7.0%"),
        ([[0.3, 0.2, 0.1], [0.01, -0.02, 0], [0.01, 0, 0]], (2, 3), "went from 70.0% to 70.0%"),
        ([[-0.05, -0.01, 0], [0.03, 0.01, 0]], (2, 2), "than guessing, which scores 10.0%"),
    ],
)
def test_without_a_gain_the_budget_is_retained(values, rounds, reason, tmp_path):
    statement = fedsweep.payout(store(tmp_path, [{"values": values}]), 100, rounds=rounds)
    assert amounts(statement) == [0, 0, 0] and statement["retained"] == 100
    opening = as_text(statement).splitlines()[0]
    assert opening.startswith("Nobody is paid") and reason in opening
    page = Path(statement["statement"]).read_text()
    assert page.index(opening) < page.index("In each round") and fedsweep.verify(tmp_path)["holds"]


def test_a_run_without_a_gain_is_left_out(tmp_path):
    store(tmp_path, [{"values": [[0.3, 0.1]]}, {"values": [[0.01, -0.02]], "strategy": "Krum"}])
    statement = fedsweep.payout(tmp_path, 100)
    assert amounts(statement) == [75, 25] and statement["clients"][0]["strategy_range"] == [0, 75]
    assert "no better in 1 of 2 runs" in " ".join(statement["notes"])
    assert fedsweep.export(tmp_path, "shares")["share"].to_list() == pytest.approx([0.75, 0.25])
    assert fedsweep.verify(tmp_path)["holds"]


def test_a_studys_equal_shares_leave_out_whoever_took_no_part(tmp_path):
    games = [replace(game, participants=(0, 2)) for game in additive([[-0.01, -0.02]])]
    store(tmp_path, [{"games": games, "sizes": [1, 1, 1]}])
    assert fedsweep.export(tmp_path, "contributions")["share"].to_list() == [0.5, 0, 0.5]


def test_it_lists_the_federations_and_picks_none(tmp_path):
    axes = [{"dataset": "pilot study"}, {"dataset": "real"}, {"dataset": "real", "seed": 1}]
    store(tmp_path, [{"values": VALUES} | own for own in axes])
    result = cli_in_process("payout", tmp_path, "--budget", 100)
    assert result.returncode == 2 and "--dataset 'pilot study', real" in result.stderr
    with pytest.raises(InputError, match=r"with:\n  --seed 0, 1$"):
        fedsweep.payout(tmp_path, 100, dataset="real")
    assert not (tmp_path / "payouts").exists()
    assert sum(amounts(fedsweep.payout(tmp_path, 100, dataset="real", seed=1))) == 100


def test_named_clients_are_paid_by_retraining_unless_rounds_are_asked_for(tmp_path):
    by_rounds = {"values": [[0.4, 0.1]], "alpha": None}
    with pytest.raises(InputError, match=r"mostly noise.* --valuation own"):
        fedsweep.payout(store(tmp_path / "rounds", [by_rounds]), 100)
    store(
        tmp_path / "both", [by_rounds, by_rounds | {"values": [[0.2, 0.2]], "valuation": "retrain"}]
    )
    assert amounts(fedsweep.payout(tmp_path / "both", 100)) == [50, 50]
    asked = fedsweep.payout(tmp_path / "both", 100, valuation="own")
    assert amounts(asked) == [80, 20] and "may be noise" in as_text(asked).splitlines()[0]


def test_a_cell_pays_mean_shares_with_ranges(tmp_path):
    first = {("A", 0): 0.5, ("A", 1): 0.6, ("B", 0): 0.8, ("B", 1): 0.9}
    runs = [
        {"values": [[x / 2, (1 - x) / 2]], "strategy": s, "replicate": r}
        for (s, r), x in first.items()
    ]
    store(tmp_path, [*runs, runs[0] | {"strategy": "C", "status": "diverged"}])
    statement = fedsweep.payout(tmp_path, 100)
    client = statement["clients"][0]
    assert (client["amount"], client["low"], client["high"]) == (70, 50, 90)
    assert (client["replicate_range"], client["strategy_range"]) == ([65, 75], [55, 85])
    assert any("1 diverged" in note for note in statement["notes"])
    client = fedsweep.payout(tmp_path, 100, strategy="a", replicate=1)["clients"][0]
    assert (client["amount"], client["replicate_range"]) == (60, [50, 60])
    assert client["strategy_range"] == [60, 90]
    with pytest.raises(InputError, match="1 diverged"):
        fedsweep.payout(tmp_path, 100, strategy="C")


def test_a_runs_amounts_stay_when_the_sweep_grows(tmp_path):
    run = {"values": VALUES, "sizes": [75, 25, 1]}
    before = fedsweep.payout(store(tmp_path / "small", [run]), 1000)
    more = [run | {"seed": 1, "sizes": [1, 1, 9]}, {"values": VALUES[::-1], "strategy": "B"}, run]
    after = fedsweep.payout(store(tmp_path / "large", more), 1000, run=before["runs"][0]["run_id"])
    assert amounts(after) == amounts(before)


def test_a_partner_can_recompute_the_statement(tmp_path):
    rng = np.random.default_rng(0)
    store(tmp_path, [{"values": rng.normal(0.02, 0.03, (5, 3)), "replicate": r} for r in range(2)])
    printed = cli_in_process(
        "payout", tmp_path, "--budget", "12345.67", "--rounds", "2:4", "--json"
    )
    folder = Path(json.loads(printed.stdout)["statement"]).parent
    weights = json.loads((folder / "statement.json").read_text())["round_weights"]
    shares = []
    for run in pl.read_csv(folder / "tables" / "utilities.csv").partition_by("run_id"):
        games = run.sort("round", "coalition")["accuracy"].to_numpy().reshape(3, 8)
        totals = np.maximum(0, weights @ np.array([shapley_by_orders(game) for game in games]))
        shares.append(totals / totals.sum())
    paid = pl.read_csv(folder / "tables" / "amounts.csv", infer_schema=False)["amount"]
    assert sum(map(Decimal, paid)) == Decimal("12345.67")
    assert paid.cast(float).to_list() == pytest.approx(np.mean(shares, 0) * 12345.67, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rounds 2:9", "1:3"),
        ("--rounds 3:2", "3:2"),
        ("--rounds two", "like 1:10"),
        ("--halting-round 4", "halting round 4"),
        ("--strategy Krum", "there is FedAvg"),
        ("--run nope", "no run has run_id nope"),
    ],
)
def test_bad_input(tmp_path, flags, cause):
    result = cli_in_process(
        "payout", store(tmp_path, [{"values": VALUES}]), "--budget", 5, *flags.split()
    )
    assert result.returncode == 2 and cause in result.stderr


def test_a_statement_is_verified_by_the_rules_that_made_it(tmp_path):
    evidence = gather_evidence(Record.open(store(tmp_path, [{"values": [[-0.01, -0.02]]}])), {}, {})
    facts = {key: value for key, value in evidence.facts.items() if key != "rules"}
    earlier = Statement(replace(evidence, facts=facts), Terms(budget=100))
    assert amounts(earlier) == [50, 50] and fedsweep.verify(save(earlier, tmp_path / "a"))["holds"]
    later = Statement(replace(evidence, facts=facts | {"rules": 99}), Terms(budget=100))
    with pytest.raises(InputError, match="newer fedsweep"):
        fedsweep.verify(save(later, tmp_path / "b"))
