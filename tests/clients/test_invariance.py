"""No name, order, single row or constant label decides what ``value`` pays."""

import numpy as np
import polars as pl
import pytest

import fedsweep


@pytest.fixture
def value(tmp_path):
    def value(table, **options):
        table.write_csv(path := tmp_path / "all.csv")
        result = fedsweep.value(path, "y", by="site", out=tmp_path / "out", **options)
        return result, {name: party["share"] for name, party in result["parties"].items()}

    return value


def curved(seed, rows=900):
    """Three sites whose label needs non-linear features."""
    rng = np.random.default_rng(seed)
    u, v, w = rng.normal(size=(3, rows)).round(3)
    kind = rng.choice(list("pqrs"), rows)
    y = u * v + np.abs(w) + (kind == "p") * u + 0.5 * rng.normal(size=rows)
    site = rng.choice(list("abc"), rows, p=[0.6, 0.37, 0.03])
    return pl.DataFrame({"site": site, "u": u, "v": v, "w": w, "kind": kind, "y": y.round(3)})


@pytest.mark.parametrize("seed", range(3))
def test_names_and_order_of_columns_rows_and_partners_move_nothing(value, seed):
    table = curved(seed)
    result, shares = value(table)
    assert result["nonlinear"]
    names = {"a": "z", "b": "y", "c": "x"}
    other = table.select(
        "y",
        colour=pl.col("kind").replace({"p": "t", "s": "a"}),
        zeta="u",
        alpha="w",
        mu="v",
        site=pl.col("site").replace(names),
    )
    _, renamed = value(other.sample(fraction=1, shuffle=True, seed=seed))
    assert {name: renamed[names[name]] for name in shares} == pytest.approx(shares, abs=1e-7)


@pytest.mark.parametrize("extreme", [30, 1e6])
def test_one_extreme_row_does_not_lift_a_small_partner(value, extreme):
    table = curved(0, 3000).with_columns(y=pl.col("y") + 3 * pl.col("u"))
    row = table.filter(site="c")[:1].with_columns(u=pl.lit(extreme * 1.0), y=extreme * 3.0)
    _, with_row = value(pl.concat([table, row]))
    assert with_row == pytest.approx(value(table)[1], abs=0.015)


def test_a_site_with_one_of_three_classes_earns_nothing(value):
    table = curved(1).with_columns(site=pl.Series(list("abc") * 300))
    at_c = pl.col("site") == "c"
    grade = pl.col("u").cut([-0.4, 0.4], labels=["low", "middle", "high"]).cast(pl.String)
    table = table.with_columns(
        y=pl.when(at_c).then(pl.lit("high")).otherwise(grade),
        u=pl.col("u") + pl.col("v"),
        scanner=at_c,
    )
    result, shares = value(table)
    assert shares["c"] == 0 and min(shares["a"], shares["b"]) > 0.4
    assert "All rows of 'c' have one outcome" in result["warnings"][0]


def test_a_small_study_with_a_clear_signal_is_paid(value):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(200, 7)).round(3)
    table = pl.DataFrame(x).with_columns(
        y=(0.22 * x[:, 0] + rng.normal(size=200)).round(3), site=np.arange(200) % 4
    )
    result, shares = value(table)
    assert result["p_value"] < 0.025 and result["gain_interval"][0] < 0
    assert sum(shares.values()) == pytest.approx(1)


def test_a_metric_does_not_switch_to_retraining(value):
    with pytest.raises(fedsweep.InputError, match="auc needs --method retrain"):
        value(curved(0).with_columns(pl.col("y") > 1), metric="auc")
