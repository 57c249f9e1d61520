"""``value`` stops for a mistake that the fit confirms, and pays sites that merely differ."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from tests.support import write_config
from workflows.benchmarks.real_tables import read_tables

REAL_TABLES = Path(__file__).parents[3] / "shared" / "data" / "sites"


def patients(seed, rows=400, ages=(55, 10)):
    rng = np.random.default_rng(seed)
    age, glucose, shift = rng.normal(size=(3, rows))
    smoker, male = rng.integers(2, size=(2, rows))
    risk = age + 2 * glucose + 2 * shift + 2 * smoker + 2 * male + rng.logistic(size=rows)
    return pl.DataFrame(
        {
            "age": (ages[0] + ages[1] * age).round(1),
            "glucose": (6 + 0.8 * glucose).round(2),
            "shift": shift.round(3),
            "smoker": smoker,
            "sex": np.where(male, "M", "F"),
            "weight": (75 + 3 * risk).round(1),
            "ill": (risk > 2) * 1,
        }
    )


SITES = {name: patients(seed) for seed, name in enumerate("abc")}


@pytest.fixture
def value(tmp_path):
    """Value the sites, with some of them replaced."""

    def value(label="ill", options=(), **changed):
        parts = [rows.with_columns(site=pl.lit(name)) for name, rows in (SITES | changed).items()]
        table = pl.concat(parts, how="diagonal_relaxed").drop("weight" if label == "ill" else "ill")
        table.write_csv(path := tmp_path / "all.csv")
        return fedsweep.value(path, label, by="site", out=tmp_path / "out", **dict(options))

    return value


def shares(result):
    return [party["share"] for party in result["parties"].values()]


@pytest.mark.parametrize(
    ("column", "change", "cause"),
    [
        ("glucose", pl.col("glucose") * 18, "another scale at 'c'"),
        ("glucose", pl.col("glucose") / 18, "another scale at 'c'"),
        ("shift", pl.col("shift") * 10, "another scale at 'c'"),
        ("weight", pl.col("weight") * 2.2, "another scale at 'c'"),
        ("smoker", 1 - pl.col("smoker"), "other way round at 'c'"),
        ("sex", pl.col("sex").replace({"F": "M", "M": "F"}), "other way round at 'c'"),
        ("ill", 1 - pl.col("ill"), "its opposite at 'c'"),
        ("weight", 162 - pl.col("weight"), "its opposite at 'c'"),
    ],
)
def test_a_mistake_that_moves_money_is_named_and_an_override_is_recorded(
    value, column, change, cause
):
    label = "weight" if column == "weight" else "ill"
    wrong = patients(2, 300).with_columns(change.alias(column))
    with pytest.raises(InputError, match=f"{cause}.* of the budget.* --keep-columns '{column}'"):
        value(label, c=wrong)
    paid = value(label, {"keep_columns": column}, c=wrong)
    assert f"--keep-columns '{column}' overrode" in " ".join(paid["warnings"])
    assert "Correcting it can move" in " ".join(paid["warnings"])


def test_an_honest_site_is_not_named_for_a_larger_sites_mistake(value):
    larger = patients(2, 600)
    paid = value(c=larger.with_columns(smoker=1 - pl.col("smoker")))
    assert shares(paid) == pytest.approx(shares(value(c=larger)), abs=0.02)
    with pytest.raises(InputError, match="its opposite at 'c'"):
        value(c=larger.with_columns(ill=1 - pl.col("ill")))


def test_a_coding_that_moves_no_money_stops_nothing(value):
    from_one = value(c=SITES["c"].with_columns(pl.col("smoker") + 1))
    assert shares(from_one) == pytest.approx(shares(value()), abs=0.02)
    assert "'smoker' differs much between 'c' and the others" in " ".join(from_one["notes"])


def test_classes_that_count_from_another_number_are_named(value):
    graded = {
        name: rows.with_columns(ill=(pl.col("weight") - 72).clip(0, 17) // 6 + (name == "c"))
        for name, rows in SITES.items()
    }
    with pytest.raises(InputError, match="'ill' has other values at 'c'"):
        value(**graded)


def test_every_mistake_is_named_at_once(value):
    with pytest.raises(InputError) as error:
        value(c=SITES["c"].with_columns(pl.col("glucose") * 18, smoker=1 - pl.col("smoker")))
    assert set(re.findall("--keep-columns '(\\w+)'", str(error.value))) == {"glucose", "smoker"}


def test_a_childrens_hospital_is_paid_and_its_low_share_is_explained(value):
    rng = np.random.default_rng(0)
    adults = {}
    for name, ages in {"a": (55, 15), "b": (60, 15), "c": (8, 2)}.items():
        rows = patients(ord(name), ages=ages)
        risk = (rows["age"] - ages[0]) / 5 + rows["shift"] + rng.normal(size=400)
        adults[name] = rows.with_columns(weight=risk.round(2))
    result = value("weight", **adults)
    assert 0 < shares(result)[2] < 0.15
    (warning,) = result["warnings"]
    assert "population differs from the others' in 'age'" in warning
    assert "Noisy labels" not in warning


def test_a_small_honest_site_is_not_blamed(value):
    warnings = []
    for seed in range(100, 130):
        warnings += value(d=patients(seed, 3))["warnings"]
    assert any("within chance" in warning for warning in warnings)
    assert not any("Noisy labels" in warning for warning in warnings)


def test_a_site_with_shuffled_labels_is_told_how_weakly_they_follow(value):
    result = value(c=SITES["c"].with_columns(pl.col("ill").shuffle(0)))
    assert shares(result)[2] == 0
    assert "Noisy labels can cause that" in result["warnings"][0]


def test_sites_with_one_design_are_no_copies_unless_their_labels_are_too(value):
    rng = np.random.default_rng(0)
    design = pl.DataFrame(np.indices((4, 4, 5)).reshape(3, -1).T, ["dose", "block", "variety"])
    fields = {
        name: design.with_columns(weight=pl.col("dose") + rng.normal(size=80).round(2), ill=0)
        for name in "abc"
    }
    assert min(shares(value("weight", **fields))) > 0.2
    with pytest.raises(InputError, match="'a' and 'c' have 80 rows in common"):
        value("weight", **fields | {"c": fields["a"]})


def test_a_column_that_only_names_the_site_is_neither_a_person_nor_a_leak(value):
    firms = {
        f"firm{k}": patients(k, 20).with_columns(pl.col("weight") + 60 * k, staff=pl.lit(7.5 * k))
        for k in range(3, 23)
    }
    firms |= {name: rows[:20].with_columns(staff=1.0 + ord(name)) for name, rows in SITES.items()}
    assert sum(shares(value("weight", **firms))) == pytest.approx(1)


def test_a_category_may_bear_its_columns_name(value):
    named = pl.col("sex").replace({"F": "sex", "M": "none"})
    renamed = value(**{name: rows.with_columns(named) for name, rows in SITES.items()})
    assert shares(renamed) == shares(value())


@pytest.mark.slow
def test_a_sweep_pays_nothing_for_shuffled_labels_by_any_rule(value, tmp_path):
    assert shares(value(c=SITES["c"].with_columns(pl.col("ill").shuffle(0))))[2] == 0
    config = write_config(
        tmp_path,
        datasets={"t": {"path": "all.csv", "clients": {"by": "site"}, "label": "ill", "rounds": 3}},
        strategies=["FedAvg"],
        metrics=["auc"],
        valuation={"rule": ["retrain", "own", "direction"]},
    )
    fedsweep.run(config, out=tmp_path / "sweep")
    for rule in "retrain", "own", "direction":
        statement = fedsweep.payout(tmp_path / "sweep", 100, valuation=rule)
        assert shares(statement)[2] == 0 and sum(shares(statement)) == pytest.approx(1)
        assert "The labels of 'c' look random" in " ".join(statement["warnings"])
    assert fedsweep.verify(tmp_path / "sweep")["holds"]


@pytest.mark.slow
@pytest.mark.skipif(not REAL_TABLES.is_dir(), reason="needs the real tables of sites")
def test_real_tables_are_paid_at_the_first_try():
    tables = {table.name: table for table in read_tables(REAL_TABLES)}
    assert {name: stop for name, each in tables.items() if (stop := each.stop(each.rows))} == {}
    lung = tables["survival-cancer.csv"]
    assert sum(lung.shares(lung.rows).values()) == pytest.approx(1)
