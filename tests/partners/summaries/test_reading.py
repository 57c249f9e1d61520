"""A partner's table is read as the dictionary says, and no row decides how another is read."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyreadstat
import pytest

import fedsweep
from fedsweep import InputError
from tests.partners.summaries.support import (
    STUDY,
    drafted,
    edit_dictionary,
    rows_of,
    summarised,
    tables_with,
)

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")
ROW = pl.int_range(pl.len())


def cells_of(frame, column, **options):
    """Return how a column is read from a file that is separated by semicolons."""
    frame.write_csv("b.csv", separator=";")
    names = sorted(set(frame.columns) - {"ill"})
    return rows_of("b.csv", **options).cells[names.index(column)]


def test_how_a_partner_saves_its_table_does_not_matter(frames):
    clean = summarised("b", frames["b"]).read_bytes()
    messy = frames["b"].reverse().rename({"blood_level": "Blood Level"})
    messy = messy.with_columns(
        pl.col("ward").str.to_uppercase(), ill=pl.col("ill") == "yes", more=1
    )
    text = messy.select(messy.columns[::-1]).write_csv(separator=";", decimal_comma=True)
    Path("b.txt").write_text(f"Export of patients\n\n{text}Total;;;1500,2;15000\n")
    frames["b"].write_parquet("b.parquet")
    STUDY.write_text(STUDY.read_text().replace("''", "") + "# Agreed.")
    for table in "b.txt", "b.parquet":
        again = fedsweep.summary(table, STUDY, "b")
        assert again["reused"] and Path(again["summary"]).read_bytes() == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.drop("age"), "lacks the dictionary's 'age'"),
        (lambda f: f.with_columns(pl.col("age") * 12), "'age' lie outside the dictionary's range"),
        (lambda f: f.with_columns(age=pl.lit("old")), "'age' holds text such as 'old'"),
        (lambda f: f.with_columns(pl.col("ward").replace("east", "E")), "'ward' has 'E', where"),
        (lambda f: f.with_columns(pl.col("ill").replace("no", "well")), "'ill' has 'well', where"),
        (lambda f: f.with_columns(ill=ROW % 3 - 1), "'ill' has both 0 and -1"),
        (lambda f: f.with_columns(ill=None), "it has 0 people with an outcome"),
        (lambda f: pl.concat([f[:20]] * 10), "180 rows equal to an earlier one.*--keep-dupl"),
        (lambda f: pl.concat([f, f[:30]]), "30 rows equal to an earlier one"),
        (
            lambda f: f.with_columns(pl.col("blood_level") / 2.2),
            "'blood_level' is on another scale",
        ),
        (lambda f: f.with_columns(patient_id=ROW.clip(1)), "share a value of 'patient_id'"),
        (
            lambda f: f.with_columns(age=pl.when(ROW < 9).then(-99).otherwise("age")),
            "--missing 'age=-99'",
        ),
    ],
)
def test_a_table_that_cannot_be_summarised_is_refused(frames, change, cause):
    with pytest.raises(InputError, match=cause):
        summarised("b", change(frames["b"]))
    assert not list(Path().glob("b.[jh]*")) and not list(Path().glob("state/**/*.json"))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (None, "lacks 'patient_id', by which the dictionary identifies people"),
        (pl.when(ROW != 7).then(ROW), "'patient_id' is blank in 1 row, first on line 9"),
        (pl.when(ROW != 7).then(ROW).otherwise(pl.lit("NA")), "is blank in 1 row"),
        (pl.when(ROW != 7).then(ROW).otherwise(pl.lit("003")), "has '3', '003', which may be one"),
    ],
)
def test_every_row_needs_a_clear_id(frames, ids, cause):
    edit_dictionary(person="patient_id")
    with pytest.raises(InputError, match=cause):
        summarised("b", frames["b"] if ids is None else frames["b"].with_columns(patient_id=ids))


def test_a_partner_can_name_its_own_id_but_not_split_people(frames):
    visits = frames["b"].with_columns(mrn=ROW // 3, visit=ROW)
    visits.write_csv("b.csv")
    assert fedsweep.summary("b.csv", STUDY, "b", group="mrn")["people"] == 100
    assert "All rows with the same &#39;mrn&#39;" in Path("b.html").read_text()
    edit_dictionary(person="visit")
    with pytest.raises(InputError, match=r"share a value of 'mrn'.*--group 'mrn'"):
        summarised("b", visits)


def test_a_few_pasted_rows_are_refused_where_columns_can_tell():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(300, 6)).round(2)).with_columns(ill=ROW % 2)
    drafted(table)
    with pytest.raises(InputError, match="2 rows equal to an earlier one"):
        summarised("b", pl.concat([table, table[:2]]))
    pl.concat([table, table[:1]]).write_csv("b.csv")
    warning = fedsweep.summary("b.csv", STUDY, "b")["notes"][-3]
    assert warning.startswith("Warning: b.csv: kept 1 row equal") and "on line 302" in warning


def test_equal_rows_are_never_removed(frames):
    pl.concat([frames["b"], frames["b"][:1]]).write_csv("b.csv")
    made = fedsweep.summary("b.csv", STUDY, "b")
    assert made["rows"] == 301 and "kept 1 row equal to an earlier one" in " ".join(made["notes"])
    pl.concat([frames["b"]] * 2).write_csv("b.csv")
    assert fedsweep.summary("b.csv", STUDY, "b", keep_duplicates=True)["rows"] == 600


def test_the_dictionarys_range_decides_between_decimals_and_thousands(frames):
    level = np.random.default_rng(0).uniform(3, 7, 300).round(2) + 0.001
    written = frames["b"].with_columns(blood_level=pl.Series([f"{x:.3f}" for x in level]))
    with_commas = written.with_columns(pl.col("blood_level").str.replace(".", ",", literal=True))
    with pytest.raises(InputError, match="could have decimals or thousands"):
        cells_of(with_commas, "blood_level")
    assert cells_of(with_commas, "blood_level", decimal=",") == pytest.approx(level)
    with_commas[0, "blood_level"] = "4,5"
    assert cells_of(with_commas, "blood_level")[1:] == pytest.approx(level[1:])
    # Where the range allows both readings, one row must not decide for all the others.
    columns = {"blood_level": {"range": [0, 9000], "centre": 5, "scale": 1}}
    edit_dictionary(columns=columns)
    with pytest.raises(InputError, match=r"does not let other rows decide\. Pass --decimal"):
        cells_of(with_commas["blood_level", "ill"], "blood_level")


def test_one_date_does_not_decide_the_order_of_the_others(frames):
    dates = [datetime.date(2001 + at % 20, 1 + at % 12, 1 + at % 11) for at in range(299)]
    dates.append(datetime.date(2005, 3, 25))
    frame = frames["b"].with_columns(seen=pl.Series(dates))
    STUDY.unlink()
    assert drafted(frame)["columns"]["seen"]["unit"] == "days since 1970"
    days = frame["seen"].cast(int).to_numpy()
    assert cells_of(frame, "seen") == pytest.approx(days)
    for style in "%d/%m/%Y", "%d.%m.%y":
        day_first = frame.with_columns(pl.col("seen").dt.to_string(style))
        with pytest.raises(InputError, match="--date-order dmy"):
            cells_of(day_first, "seen")
        assert cells_of(day_first, "seen", date_order="dmy") == pytest.approx(days)


def test_units_limits_and_rare_levels_are_read_cell_by_cell(frames):
    frame = frames["b"].with_columns(pl.format("{} years", "age"), pl.col("blood_level").cast(str))
    frame[0, "blood_level"], frame[1, "ward"], frame[2, "ward"] = "<3", "attic", " EAST "
    assert cells_of(frame, "age", detection_limits=True) == pytest.approx(frames["b"]["age"])
    assert cells_of(frame, "blood_level", detection_limits=True)[0] == 1.5
    assert list(cells_of(frame, "ward", detection_limits=True)[1:3]) == [2, 0]


def test_one_code_without_a_label_does_not_change_a_stata_column(frames):
    coded = frames["b"].with_columns(ward=1.0 + (pl.col("ward") == "west"))
    coded[5, "ward"], coded[6, "age"] = 3.0, 999
    labels = {"ward": {1: "east", 2: "west"}, "age": {999: "unknown"}}
    pyreadstat.write_dta(coded.to_pandas(), "b.dta", variable_value_labels=labels)
    age, _, ward = rows_of("b.dta").cells
    wanted = (frames["b"]["ward"] == "west").cast(int).scatter(5, 2)
    assert list(ward) == list(wanted) and list(np.flatnonzero(np.isnan(age))) == [6]


def test_a_line_with_an_outcome_is_never_skipped(frames):
    """Whether the last line is a total depends on whether another row starts with that word."""
    text = frames["b"].select("ward", "age", "blood_level", "ill").write_csv()
    Path("b.csv").write_text(f"{text}Total,50,5.5,yes\n")
    with pytest.raises(InputError, match="line 302 looks like a title, units or a total"):
        rows_of("b.csv")


def test_columns_whose_names_differ_only_in_punctuation_stay_apart():
    table = pl.DataFrame(
        {"x1_1": np.arange(300) % 7, "x11": np.arange(300) % 3, "ill": np.arange(300) % 2}
    )
    drafted(table)
    assert [cells.max() for cells in rows_of("draft.csv", keep_duplicates=True).cells] == [2, 6]
    with pytest.raises(InputError, match="lacks the dictionary's 'x11'"):
        summarised("b", table.drop("x11"))


def test_times_in_another_unit_stop():
    frames, options = tables_with("time")
    drafted(frames["a"], **options)
    for factor in 1 / 365, 24:
        with pytest.raises(InputError, match="'days' is on another scale than the dictionary's"):
            summarised("b", frames["b"].with_columns(pl.col("days") * factor))
