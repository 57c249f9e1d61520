"""A drafted dictionary names nobody, and says who counts as one person."""

import re

import numpy as np
import polars as pl
import pytest

from fedsweep import InputError
from tests.partners.summaries.support import STUDY, drafted, summarised, tables_with
from tests.support import partners

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")


def test_a_dictionary_holds_no_rare_value():
    frame = partners()["a"].with_columns(
        pl.col("age").cast(float), note=pl.format("n{}", pl.int_range(300))
    )
    frame[[0, 1, 2], "ward"] = "zebra ward"
    frame[4, "age"] = 987654.0
    frame[[5, 6], "ill"] = "zebra"
    content = drafted(frame, positive="yes")
    assert not re.search("zebra|9876|n12", STUDY.read_text())
    assert content["columns"]["ward"] == {"levels": ["east", "west"]}
    assert content["columns"]["age"]["range"][1] <= 100
    assert content["person"] == "row" and content["privacy"] == {"epsilon": 5, "delta": 1e-6}
    with pytest.raises(InputError, match="exists, and may have been edited"):
        drafted(frame)


@pytest.mark.parametrize(
    ("id_column", "options"),
    [("patient_id", {}), ("who", {"person": "who"}), ("who", {"group": "who"})],
)
@pytest.mark.parametrize("visits", [12, 150])
def test_rare_values_are_counted_in_people(id_column, options, visits):
    frame = partners()["a"].with_columns(pl.format("P{}", pl.int_range(300)).alias(id_column))
    one_patient = frame[[0] * visits].with_columns(
        age=pl.lit(977, pl.Int64),
        blood_level=5 + pl.int_range(visits) / 400,
        ward=pl.lit("zebra ward"),
        ill=pl.lit("zebra fever"),
    )
    table = pl.concat([frame[1:], one_patient])
    content = drafted(table, positive="yes", **options)
    assert content["person"] == id_column and id_column not in content["columns"]
    assert "zebra" not in STUDY.read_text()
    age = content["columns"]["age"]
    assert age["range"][1] <= 100 and abs(age["centre"] - 50) <= 2
    assert summarised("a", table).exists()


def test_a_column_of_household_sizes_is_no_id():
    sizes = np.random.default_rng(0).geometric(0.3, 300).clip(max=14)
    content = drafted(partners()["a"].with_columns(household=sizes))
    assert content["person"] == "row" and "household" in content["columns"]


def test_a_few_people_with_many_rows_are_too_few():
    with pytest.raises(InputError, match="too few people to draft from"):
        drafted(partners()["a"].with_columns(patient_id=pl.int_range(300) % 6))


def test_intervals_are_round_and_hide_the_longest_times():
    frames, options = tables_with("time")
    frames["a"][3, "days"] = 98765.0
    ends = drafted(frames["a"], **options)["outcome"]["intervals"]
    assert 4 <= len(ends) <= 5 and ends == sorted(ends) and ends[-1] < 1000
    assert all(re.fullmatch("[1-9]0*", str(end)) for end in ends)
