import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.statements.text import as_text
from fedsweep.tables.labels import binary_labels
from fedsweep.tables.selection import select


def figures(statement):
    return statement.rows, statement.estate, [p.award for p in statement.parties.values()]


def test_every_way_of_saving_the_table_pays_the_same(pay, customers):
    clean, text = figures(pay()), customers.write_csv()
    european = customers.write_csv(separator=";", decimal_comma=True, null_value="?")
    messy = "\ufeffCustomers 2025;;;;;\n\n" + european.replace("\nC7;", "\n;;;;;\nC7;")
    saved = [
        messy.replace("\n", "\r\n"),
        text + "".join(text.splitlines(keepends=True)[5:50]),
        text + "Total,36000,2700000,,1.5,\n",
        text.replace(",yes\n", ",YES\n", 100),
        customers.with_columns(pl.col("churn") == "yes"),
        customers.select(reversed(customers.columns)).with_columns(remark=pl.lit("04/03/2021")),
    ]
    for table in saved:
        assert figures(pay(table)) == clean
    assert figures(pay(name="customers.parquet")) == clean
    by_position = {"bank": "3", "post": "column_4", "casino": "5"}
    headerless = pay(text.partition("\n")[2], label="6", active="2", parties=by_position)
    assert figures(headerless) == clean


def test_dropped_rows_and_unused_columns_are_noted(pay, customers):
    table = pl.concat([customers, customers[:3], customers[:1].with_columns(churn=pl.lit("?"))])
    notes = " ".join((statement := pay(table)).notes)
    assert "3 rows repeating" in notes and "nobody holds id" in notes
    assert "1 row with no 'churn'. The first is on line 905." in as_text(statement)
    assert pay(table, keep_duplicates=True).rows == 903


def test_codes_can_be_declared_categories(pay, customers):
    coded = customers.with_columns(pl.col("region").replace({"north": 1, "south": 2, "west": 3}))
    assert figures(pay(coded, categorical="region")) == figures(pay()) != figures(pay(coded))


def test_a_column_of_many_texts_is_flagged(pay, customers):
    table = customers.with_columns(remark="note " + (pl.int_range(900) % 700).cast(pl.String))
    assert "'remark' is text with 700 different" in pay(table, parties={"a": "remark"}).warnings[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"parties": {"a": "income", "b": "income,dice"}}, "'income' .* party 'a' and party 'b'"),
        ({"parties": {"a": "age"}}, "'age' is given to both the active party and party 'a'"),
        ({"parties": {"a": "dice,churn"}}, "label 'churn' is given to party 'a'"),
        ({"active": "dice:churn"}, "label 'churn' is given to the active party"),
        ({"parties": {"a": "incom"}}, "party 'a' .* did you mean 'income'"),
        ({"parties": {"a": []}}, "party 'a' has no columns"),
        ({"parties": {"a": "id"}, "id": "id"}, "the id 'id' is given to party 'a'"),
        ({"positive": "maybe"}, "unknown positive class 'maybe'"),
        ({"positive": "yes,no"}, "0 negative rows"),
    ],
)
def test_bad_assignments_are_refused_by_name(pay, settings, cause):
    with pytest.raises(InputError, match=cause):
        pay(**settings)


def test_a_label_without_two_classes_is_refused_by_name(pay, customers):
    with pytest.raises(InputError, match="'churn' has only one class, 'no'"):
        pay(customers.filter(churn="no"))
    with pytest.raises(InputError, match="'churn' has no values"):
        pay(customers.with_columns(churn=None))


@pytest.mark.parametrize(
    ("values", "given", "positive"),
    [
        ("1 1 1 0 0", (), ["1"]),
        ("+1 1.0 1 -1 -1", (), ["+1"]),
        ("ham ham ham spam spam", (), ["spam"]),
        ("1 1 1 2 2", (), ["2"]),
        ("Yes yes no no", ("NO",), ["no"]),
        ("Yes yes no no", (True,), ["Yes"]),
        ("0 0 1.0 2.0", ("1", "2"), ["1.0", "2.0"]),
    ],
)
def test_the_positive_class(values, given, positive):
    assert binary_labels(pl.Series(values.split()), given).positive == positive


def test_ways_to_name_columns():
    names = ["a", "w_1", "w_2", "x, y", "2", "p*q", "w_label"]
    assert select(["A, w_*", "w_1"], names, ["w_label"]) == ["a", "w_1", "w_2"]
    assert select(["a:w_2"], names) == select(["1-3"], names) == names[:3]
    assert select(['"x, y",2,p*q'], names) == select(["x, y", "5", "6"], names) == names[3:6]
    with pytest.raises(InputError, match="backwards"):
        select(["3-1"], names)


@pytest.fixture
def pay_files(tmp_path, customers):
    def pay_files(bank=None, **settings):
        bank = customers["id", "income"] if bank is None else bank
        customers["id", "age", "dice", "churn"].write_csv(tmp_path / "own.csv")
        bank.reverse().write_parquet(tmp_path / "bank.parquet")
        post = customers.select(Kunde="id", region="region").sort("region").write_csv(separator=";")
        (tmp_path / "post.csv").write_text(post, encoding="utf-16")
        (tmp_path / "payout.yaml").write_text(
            "file: own.csv\nid: id\nlabel: churn\npositive: yes\nactive: [age]\nrepeats: 5\n"
            "parties:\n  bank: {file: bank.parquet}\n"
            "  post: {file: post.csv, id: Kunde, format: {encoding: utf-16}}\n  casino: [dice]\n"
        )
        return fedsweep.vertical_payout(tmp_path / "payout.yaml", **settings)

    return pay_files


def test_one_file_per_party_pays_as_one_table_does(pay, pay_files):
    assert figures(pay_files()) == figures(pay())
    assert figures(pay_files(seed=1)) == figures(pay(seed=1)) != figures(pay())


def test_rows_that_do_not_match_are_reported(pay, pay_files, customers):
    strangers = pl.DataFrame({"id": ["X1", "X2"], "income": [1.0, 2.0]})
    statement = pay_files(pl.concat([customers["id", "income"][10:], strangers]))
    assert figures(statement) == figures(pay(customers[10:]))
    assert list(statement.unmatched.values()) == [10, 2, 10]
    assert "own.csv: left out 10 of 900 rows" in statement.warnings[0]
    shown = [statement.examples[warning] for warning in statement.warnings[:2]]
    assert "'C0', 'C1', 'C2'" in shown[0] and "'X1'" in shown[1]


def test_files_that_cannot_be_joined_are_refused(pay_files, customers):
    bank = customers["id", "income"]
    for table, cause in [
        (bank.with_columns(pl.col("id") + "x"), "no id in .*bank.parquet matches"),
        (pl.concat([bank, bank[:1].with_columns(income=1.0)]), "'C0' is in row 1 and again"),
        (bank.rename({"id": "key"}), "bank.parquet: unknown column 'id'"),
        (customers["id", "income", "churn"], "label 'churn' is given to party 'bank'"),
    ]:
        with pytest.raises(InputError, match=cause):
            pay_files(table)
