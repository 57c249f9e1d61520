"""Tables on which a plain reading would pay for something that is not data."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.tables.groups import split_groups
from fedsweep.tables.reader import open_table
from fedsweep.vertical.trials import split

TABULAR = Path(__file__).parents[3] / "shared" / "data" / "tabular"
ALARMS = "gives .* away|look grouped|code for|threshold|different values|left out|in '.*', read"


def shown(statement):
    """Its first warning, as the terminal gives it."""
    return statement.examples[statement.warnings[0]]


def said(statement, pattern):
    return [text for text in statement.notes + statement.warnings if re.search(pattern, text)]


def claims(statement):
    return [party.raw_claim for party in statement.parties.values()]


def test_the_index_of_a_sorted_table_earns_nothing(pay, customers):
    ordered = customers.sort("churn")
    indexed = ordered.with_row_index("").write_csv()
    parties = {"bank": "income", "shop": "1,dice"}
    statement = pay(indexed, parties=parties)
    assert claims(statement) == claims(pay(ordered, parties={"bank": "income", "shop": "dice"}))
    assert said(statement, "left out 'column_1', .* row counter.* --keep-columns 'column_1'")
    assert pay(indexed, parties=parties, keep_columns="1").parties["shop"].share > 0.6


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([f"{100 + n % 60}/{60 + n // 60}" for n in range(900)], "write it as numbers.* '100/60'"),
        (np.random.default_rng(0).permutation(900), "such as a rank, pass --keep-columns 'bp'"),
    ],
)
@pytest.mark.parametrize("given", ["bp,dice", "b*,dice"])
def test_a_partys_column_that_may_be_an_id_or_data_stops_it(pay, customers, column, cause, given):
    with pytest.raises(InputError, match=cause):
        pay(customers.with_columns(bp=pl.Series(column)), parties={"clinic": given})


def test_a_rank_that_is_kept_earns_what_its_amounts_would(pay, customers):
    ranked = customers.drop_nulls().with_columns(place=pl.col("income").rank("ordinal"))
    kept = pay(ranked, parties={"bank": "place", "post": "region"}, keep_columns="place")
    usual = pay(ranked, parties={"bank": "income", "post": "region"})
    assert kept.parties["bank"].share == pytest.approx(usual.parties["bank"].share, abs=0.02)


def test_parquet_columns_of_any_type_can_stand_unused(pay, customers):
    wait = pl.duration(hours=pl.int_range(900) % 50)
    odd = customers.with_columns(wait=wait, both=pl.concat_list("age", "dice"), raw=pl.lit(b"\xff"))
    assert claims(pay(odd, "odd.parquet")) == claims(pay())
    with pytest.raises(InputError, match="'both' holds List"):
        pay(odd, "odd.parquet", group="both")


def test_a_party_with_only_an_id_is_paid_nothing(pay):
    statement = pay(parties={"a": "id", "bank": "income"}, budget=100)
    assert statement.parties["a"].amount == 0 and said(statement, "'a' holds nothing but ids")


@pytest.mark.parametrize("holder", ["active", "party"])
@pytest.mark.parametrize("kind", ["flag", "filled in", "amount", "band"])
def test_a_column_that_nearly_gives_the_label_away_is_named(pay, customers, holder, kind):
    rng = np.random.default_rng(1)
    left = (customers["churn"] == "yes").to_numpy() ^ (rng.random(900) < 0.01)
    after = {
        "flag": left.astype(int),
        "filled in": [f"desk {n % 9}" if gone else None for n, gone in enumerate(left)],
        "amount": left * rng.uniform(10, 99, 900),
        "band": np.where(left, 0, rng.choice([-2, 2], 900)) + rng.random(900),
    }[kind]
    held = {"active": "age,after"} if holder == "active" else {"parties": {"crm": "after"}}
    table = customers.with_columns(after=pl.Series(after))
    with pytest.raises(
        InputError, match=r"^[^\n]*'after' nearly gives .* --keep-columns 'after'.$"
    ):
        pay(table, repeats=2, **held)
    assert said(pay(table, repeats=2, keep_columns="after", **held), "'after' failed a data check")


def test_a_leak_of_an_amount_is_named(pay, customers):
    table = customers.drop_nulls().with_columns(tax=(pl.col("income") ** 2 / 1e5).round())
    with pytest.raises(InputError, match="'tax' nearly gives 'income' away"):
        pay(table, label="income", parties={"office": "tax", "casino": "dice"})


@pytest.fixture
def visits():
    """Twelve rows for each of 80 people, whose street says nothing about anyone else."""
    rng = np.random.default_rng(0)
    age, income = rng.normal(size=(2, 80)).round(3)
    ill = age + income + rng.logistic(size=80) > 0
    people = pl.DataFrame({"age": age, "income": income, "churn": ill})
    people = people.with_columns(
        who=pl.Series([f"p{n}" for n in range(80)]), street="s" + pl.int_range(80).cast(pl.String)
    )
    rows = people[np.repeat(np.arange(80), 12)].with_row_index("visit")
    return rows.with_columns(pl.col("income") + rng.normal(0, 0.1, 960).round(3))


def test_grouped_rows_stop_it_and_the_option_ends_the_leak(pay, visits):
    settings = {"parties": {"bank": "income", "post": "street"}}
    with pytest.raises(InputError, match="look grouped") as error:
        pay(visits, **settings)
    assert pay(visits, keep_columns="who,street,age", **settings).parties["post"].share > 0.6
    apart = pay(visits, group=re.search("--group '(.*?)'", str(error.value))[1], **settings)
    assert claims(pay(visits.rename({"who": "PatientID"}), **settings)) == claims(apart)
    assert apart.groups == 80 and not said(apart, ALARMS)
    assert apart.parties["post"].raw_claim == pytest.approx(0, abs=1e-9)


def test_no_group_is_on_both_sides_and_every_class_is():
    rng = np.random.default_rng(0)
    for seed in range(20):
        groups = np.unique(rng.integers(0, 60, 300), return_inverse=True)[1]
        labels = rng.choice(3, 300, p=[0.8, 0.17, 0.03])
        train, test = split_groups(lambda y, s=seed: split(y, 0.3, s, 0), labels, groups)
        assert sorted([*train, *test]) == list(range(300)) and 50 < len(test) < 130
        assert not set(groups[train]) & set(groups[test])
        assert set(labels[train]) == set(labels[test]) == {0, 1, 2}


def test_groups_that_cannot_be_split_are_refused(pay, customers):
    with pytest.raises(InputError, match="only 2 groups"):
        pay(customers.with_columns(ward="churn"), group="ward")
    with pytest.raises(InputError, match="cannot also be the group"):
        pay(group="churn")


def test_equal_answers_are_different_people(pay):
    rng = np.random.default_rng(0)
    age, smoker, dice = rng.integers(0, 2, (3, 500))
    ill = smoker ^ (rng.random(500) < 0.15)
    survey = pl.DataFrame({"age": age, "smoker": smoker, "dice": dice, "churn": ill})
    settings = {"parties": {"a": "smoker", "b": "dice"}, "budget": 1000, "metric": "auc"}
    statement = pay(survey, **settings)
    assert statement.rows == 500 and statement.parties["a"].amount > 950
    assert not said(statement, ALARMS)


def test_rows_are_equal_however_they_are_written(pay, customers):
    again = customers[:5].with_columns(pl.col("region").str.to_uppercase(), pl.col("age").cast(int))
    statement = pay(customers.write_csv() + again.write_csv(include_header=False, null_value="?"))
    assert statement.dropped[0].lines == [902, 903, 904, 905, 906]
    assert claims(statement) == claims(pay())


def test_a_payout_that_the_threshold_decides_gives_the_amounts_by_auc(pay):
    rng = np.random.default_rng(0)
    age, broad = rng.normal(size=(2, 1500)).round(3)
    bad = 0.3 * age + 0.7 * broad - 2.8 + rng.logistic(size=1500) > 0
    flag = bad & (rng.random(1500) < 0.12)
    table = pl.DataFrame({"age": age, "broad": broad, "flag": flag, "churn": bad})
    settings = {"parties": {"broad": "broad", "flag": "flag"}, "budget": 1000, "repeats": 20}
    by_f1, by_auc = pay(table, metric="f1", **settings), pay(table, **settings)
    assert by_f1.parties["flag"].share > 0.8 > 0.5 > by_auc.parties["flag"].share
    (warning,) = said(by_f1, "threshold")
    assert f"broad {by_auc.parties['broad'].amount:,}" in warning.partition("--metric auc")[2]
    assert not said(by_auc, ALARMS)


def test_classes_with_a_trailing_dot_are_merged_with_a_warning(pay, customers):
    dotted = customers.with_columns(churn=pl.col("churn") + pl.Series(["", "", "."] * 300))
    statement = pay(dotted, positive="yes.")
    assert claims(statement) == claims(pay()) and statement.classes == pay().classes
    assert "'yes.' as 'yes'" in shown(statement)


def test_a_stray_label_is_never_silently_a_class(pay, customers):
    table = customers.clone()
    table[3, "churn"] = "yse"
    typo = pay(table)
    assert typo.rows == 899 and "occurs only once. Found 'yse' on line" in shown(typo)
    table[4, "churn"] = table[3, "churn"] = "refused"
    with pytest.raises(InputError, match="--missing 'churn=refused'"):
        pay(table)
    assert said(pay(table.with_columns(pl.col("churn").replace("refused", "maybe"))), "of its own")
    assert pay(table, format={"missing": "refused"}).positive == ["yes"]


def test_a_total_is_no_amount(pay, customers):
    table = customers.drop_nulls().drop("id", "churn")
    settings = {"label": "income", "parties": {"post": "region"}}
    total = f",{table['income'].sum():.2f},,\n"
    assert claims(pay(table.write_csv() + total, **settings)) == claims(pay(table, **settings))


def test_a_second_header_is_pointed_out(pay, customers):
    text = "A,B,C,D,E,F\n" + customers.write_csv()
    with pytest.raises(InputError, match=r"line 2 has it.* --skip-rows 1"):
        pay(text)
    assert claims(pay(text, format={"skip_rows": 1})) == claims(pay())


def test_an_ordinary_table_raises_no_alarm(pay):
    assert not said(pay(), ALARMS)


@pytest.mark.slow
@pytest.mark.skipif(not TABULAR.exists(), reason="the UCI tables are not beside the project")
def test_the_uci_tables_raise_no_alarm():
    paths = [*TABULAR.rglob("*.csv"), *TABULAR.glob("*.data")]
    assert len(paths) >= 8
    for path in paths:
        width = open_table(path).raw.width
        first, second, third = ([str(c) for c in range(start, width, 3)] for start in (1, 2, 3))
        parties = {"a": second, "b": third}
        statement = fedsweep.vertical_payout(path, label=str(width), active=first, parties=parties)
        assert not said(statement, ALARMS), path.name
