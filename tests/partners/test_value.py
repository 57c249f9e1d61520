"""``value`` by rows, from files."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import fedsweep
from fedsweep import InputError
from tests.support import cli_in_process, partners, store


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value(frames, label="ill", **options):
    for name, frame in frames.items():
        frame.write_csv(f"{name}.csv")
    return fedsweep.value([f"{name}.csv" for name in frames], label, **options)


def shares(found):
    return np.array([party["share"] for party in found["parties"].values()])


def test_from_files_to_a_statement_that_finance_accepts():
    frames = partners()
    frames["c"] = frames["c"][:100].with_columns(pl.when(pl.int_range(100) % 4 > 0).then("ward"))
    pl.concat(f.with_columns(region=k + 1) for k, f in enumerate(frames.values())).write_csv(
        "all.csv"
    )
    terms = "--budget", "999.99", "--base-fee", 100, "--currency", "eur", "--period", "2026 <Q4>"
    found = json.loads(
        cli_in_process(
            "value", "all.csv", "--by", "region", "--label", "ill", *terms, "--json"
        ).stdout
    )
    assert (found["method"], found["settled"], found["currency"]) == ("rows", True, "EUR")
    assert sum(Decimal(str(party["amount"])) for party in found["clients"]) == Decimal("999.99")
    for party, frame in zip(found["clients"], frames.values(), strict=True):
        assert party["amount"] == pytest.approx(100 + 699.99 * party["share"], abs=0.01)
        assert party["amount_interval"][0] < party["amount"] < party["amount_interval"][1]
        assert (party["rows"], party["cases"]) == (len(frame), (frame["ill"] == "yes").sum())
        assert party["worth_per_row"] == pytest.approx(party["share"] * 700 / len(frame))
        assert party["luck"] == 0 and 0 < party["alone"] < 1
    assert [party["missing"] for party in found["clients"]] == pytest.approx([0, 0, 1 / 12])

    folder = Path(found["statement"])
    table = pl.read_csv(folder / "tables" / "amounts.csv")
    assert table["name", "rows", "currency"].rows() == [
        (1, 300, "EUR"),
        (2, 300, "EUR"),
        (3, 100, "EUR"),
    ]
    page = (folder / "statement.html").read_text()
    assert (
        "2026 &lt;Q4&gt;" in page
        and "Of EUR 999.99" in page
        and "not picked by its outcome" in page
    )
    assert cli_in_process("verify", folder).returncode == 0
    stated = json.loads((folder / "statement.json").read_text())
    for key, other in ("base_fee", 90), ("currency", "USD"), ("period", "2027"):
        (folder / "statement.json").write_text(json.dumps(stated | {key: other}))
        assert not fedsweep.verify(folder)["holds"]


def test_every_payout_takes_the_terms(tmp_path):
    folder = store(tmp_path / "sweep", [{"values": [[0.3, 0.1], [-0.01, 0]]}])
    paid = fedsweep.payout(folder, 100, base_fee=10, halting_round=1, currency="CHF", period="May")
    assert [client["amount"] for client in paid["clients"]] == [70, 30]
    idle = fedsweep.payout(folder, 100, base_fee=10, rounds=(2, 2))
    assert [client["amount"] for client in idle["clients"]] == [10, 10] and idle["retained"] == 80
    assert idle["warnings"][0].startswith("Nobody is paid beyond the base fee")
    partners()["a"].write_csv("a.csv")
    parties = {"lab": "blood_level", "porter": "ward"}
    found = fedsweep.vertical_payout(
        "a.csv",
        label="ill",
        active="age",
        parties=parties,
        budget=100,
        base_fee="7.50",
        out=folder / "payouts",
    )
    assert found.parties["porter"].amount == pytest.approx(Decimal("7.5"), abs=1)
    assert fedsweep.verify(folder)["holds"]
    with pytest.raises(InputError, match=r"2 base fees of 60\.00 come to 120\.00"):
        fedsweep.payout(folder, 100, base_fee=60)


def test_its_folder_pays_another_budget_with_the_same_shares():
    found = value(partners())
    assert shares(fedsweep.payout(found["folder"], 50)).tolist() == shares(found).tolist()
    with pytest.raises(InputError, match="holds a valuation by rows"):
        fedsweep.report(found["folder"])
    Path(found["folder"], "values.json").write_text("mine")
    with pytest.raises(InputError, match="is not fedsweep's"):
        value(partners())


def test_units_and_the_order_of_columns_move_nothing():
    frames = partners()
    converted = {
        n: f.select("ill", "ward", pl.col("blood_level") * 18, pl.col("age") * 12 + 6)
        for n, f in frames.items()
    }
    assert shares(value(converted)) == pytest.approx(shares(value(frames)), abs=1e-6)


def test_tiny_partners_and_high_base_rates_earn_little():
    big, five, other = partners(rows=2000).values()
    assert shares(value({"big": big, "five": five[:5], "other": other[:5]}))[1:].sum() < 0.01
    rate = other.with_columns(
        ill=pl.Series(np.random.default_rng(0).choice(["no", "yes"], 2000, p=[0.1, 0.9])),
        age=pl.col("age") + 15,
    )
    frames = {"a": big, "b": five, "c": rate}
    assert shares(value(frames))[2] == 0


def test_a_test_file_decides_whose_rows_help():
    frames = partners("abt", 600)
    frames["b"] = frames["b"].with_columns(pl.col("blood_level").shuffle(0))
    frames.pop("t").write_csv("held.csv")
    found = value(frames, test="held.csv")
    assert found["test_rows"] == 600 and shares(found)[0] > 0.8


def test_non_linear_features_are_used_only_where_they_help():
    straight = (pl.col("age") / 10 + pl.col("blood_level") + pl.int_range(300) % 7 / 3).round(3)
    assert not value({n: f.with_columns(ill=straight) for n, f in partners().items()})["nonlinear"]
    either = (pl.col("age") > 50) ^ (pl.col("blood_level") > 5)
    found = value({name: frame.with_columns(ill=either) for name, frame in partners().items()})
    assert found["nonlinear"] and found["scores"]["everyone"] > 0.5
    assert np.abs(shares(found) - 1 / 3).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["npz", "flat", "folders"])
def test_images_are_paid_near_their_numbers_and_shuffled_ones_nothing(saved):
    digits, files = load_digits(), []
    rows = np.split(np.random.default_rng(0).permutation(1797), [900, 1350])
    for name, own in zip("abc", rows, strict=True):
        x = (digits.images[own] * 15).astype(np.uint8)
        y = digits.target[own[:: -1 if name == "c" else 1]]
        files.append(name if saved == "folders" else f"{name}.npz")
        np.savez(f"{name}.npz", x=x.reshape(len(x), -1) if saved == "flat" else x, y=y)
        for number, image in enumerate(x if saved == "folders" else ()):
            Path(name, str(y[number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"{name}/{y[number]}/{number}.png")
    assert shares(fedsweep.value(files)) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.04)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "rows", "metric": "auc"}, "auc needs --method retrain"),
        ({"method": "shapley"}, "method"),
        ({"time": "age", "method": "retrain"}, "valued by rows"),
        ({"time": "ward"}, "must hold durations"),
        ({"time": "days"}, "unknown column 'days'"),
        ({"label": "ward", "time": "age"}, "which values of 'ward' mean that the event came"),
        ({"time": "age", "pooled": True}, "--pooled does not apply"),
        ({"base_fee": 5}, "needs a budget"),
        ({"budget": 10, "base_fee": 5}, "more than the budget"),
        ({"budget": 10, "currency": "euros"}, "three letters"),
        ({"budget": 10, "base_fee": "0.001"}, "base fee 0.001 has a fraction"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, cause):
    with pytest.raises(InputError, match=cause):
        value(partners(), **options)
    assert not Path("sweeps").exists()
