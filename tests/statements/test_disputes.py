"""A statement shows its id and date, records overrides, and is the same on another machine."""

import json
import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep.statements import page


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 12)).round(3)
    y = (x[:, :4].sum(axis=1) + x[:, 0] * x[:, 1] + rng.normal(size=600)).round(3)
    rows = pl.DataFrame(x).with_columns(y=y, site=pl.Series(list("aaab") * 150))
    rows.write_csv("all.csv")
    return rows


def value(**options):
    return fedsweep.value("all.csv", "y", by="site", budget=1000, **options)


def page_of(statement):
    return Path(statement["statement"], "statement.html").read_text()


def test_the_id_is_the_hash_and_a_later_day_keeps_both_id_and_date(table, monkeypatch):
    first = value()
    assert first["issued"] == date.today().isoformat()
    assert first["id"] == Path(first["statement"]).name
    assert f"statement {first['id']}, issued on {first['issued']}" in page_of(first)

    class Later(date):
        today = classmethod(lambda cls: date(2099, 1, 2))

    monkeypatch.setattr(page, "date", Later)
    again, elsewhere = value(), value(out="elsewhere")
    assert (again["id"], again["issued"]) == (first["id"], first["issued"])
    assert (elsewhere["id"], elsewhere["issued"]) == (first["id"], "2099-01-02")
    assert fedsweep.verify("elsewhere")["holds"]


@pytest.mark.parametrize(("key", "other"), [("id", "0123456789ab"), ("issued", "1999-01-01")])
def test_a_changed_id_or_date_is_found(table, key, other):
    path = Path(value()["statement"], "statement.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: other}))
    (checked,) = fedsweep.verify(path)["statements"]
    assert "differ in the id or in the date" in checked["differences"][-1]


def test_the_headline_percentage_includes_the_base_fee(table):
    statement = value(base_fee=300)
    amount = statement["parties"]["b"]["amount"]
    assert 350 < amount < 450
    assert f"b gets {amount:.2f} ({amount / 1000:.1%})" in page_of(statement)


def test_kept_duplicates_are_on_the_page(table):
    pl.concat([table, table.filter(site="b")]).write_csv("all.csv")
    assert "overrode" not in page_of(value())
    assert "The option --keep-duplicates overrode" in page_of(value(keep_duplicates=True))


def test_a_partners_override_reaches_the_statement_through_its_summary(table):
    table.drop("site").write_csv("both.csv")
    fedsweep.dictionary("both.csv", "y", person="row", out="study.yaml")
    for site, options in {"a": {}, "b": {"keep_duplicates": True}}.items():
        table.filter(site=site).drop("site").write_csv(f"{site}.csv")
        fedsweep.summary(f"{site}.csv", "study.yaml", site, **options)
    warnings = fedsweep.value(["a.json", "b.json"])["warnings"]
    assert [each for each in warnings if "overrode" in each] == [
        "'b' made its summary with the option --keep-duplicates, which overrode the checks of its "
        "table."
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "value all.csv --by site --label y",
        "vertical all.csv --label y --active column_0 --party p=column_1 --party q=column_2",
    ],
)
def test_other_blas_kernels_give_the_same_statement(table, command):
    for core in "Haswell", "Nehalem", "Prescott":
        arguments = [sys.executable, "-m", "fedsweep", *command.split(), "--budget=999", "--out=o"]
        subprocess.run(arguments, env=os.environ | {"OPENBLAS_CORETYPE": core}, check=True)
    assert len(list(Path("o").glob("**/statement.json"))) == 1
    assert fedsweep.verify("o")["holds"]
