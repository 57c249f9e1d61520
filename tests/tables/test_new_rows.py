"""New rows get the features that the same cells had in training, however a library read them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fedsweep import InputError
from fedsweep.tables.encoding import Column, fit_features
from fedsweep.tables.new_rows import encode_new_rows


def features_of(cells):
    return fit_features(Column.of(pl.Series("x", cells)), np.arange(len(cells)))


def indicators(features, table):
    return (encode_new_rows(features, table) + [each.mean for each in features]).round().tolist()


@pytest.mark.parametrize("read", [pl.read_csv, lambda file: pl.DataFrame(pd.read_csv(file))])
@pytest.mark.parametrize(
    "cells",
    [("TRUE", "FALSE"), ("True", "False"), ("01", "02"), ("1", "2"), ("1.50", "2"), ("é", "B")],
    ids=str,
)
@pytest.mark.parametrize("missing", ["", "NaN"])
def test_categories_survive_a_librarys_reading(read, cells, missing):
    file = io.BytesIO(f"x,y\n{cells[0]},0\n{cells[1]},0\n{missing},0\n".encode())
    assert indicators(features_of([*cells, None]), read(file)) == np.eye(3).tolist()


def test_an_exact_spelling_comes_first_and_an_unknown_category_gets_no_indicator():
    features = features_of(["ab", "ab", "AB"])
    table = pl.DataFrame({"x": ["AB", "ab", " Ab", "c", None]})
    assert indicators(features, table) == [[0, 1], [1, 0], [1, 0], [0, 0], [0, 0]]


def test_numbers_are_standardised_and_a_missing_one_is_the_median():
    features = features_of([1.0, 3.0])
    assert encode_new_rows(features, pl.DataFrame({"x": [5, None]})).tolist() == [
        [pytest.approx(3)],
        [pytest.approx(0)],
    ]
    assert encode_new_rows(features, pl.DataFrame({"x": [None]})) == pytest.approx(0)


def test_a_column_of_the_wrong_kind_is_refused():
    with pytest.raises(InputError, match="'x' must hold categories such as 'male'"):
        encode_new_rows(features_of(["female", "male"]), pl.DataFrame({"x": [1, 2]}))
    with pytest.raises(InputError, match="'x' must hold numbers"):
        encode_new_rows(features_of([1.0, 2.0]), pl.DataFrame({"x": ["low"]}))
