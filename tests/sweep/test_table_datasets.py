import numpy as np
import polars as pl
import pytest
import yaml
from sklearn.datasets import load_wine

import fedsweep
from fedsweep import InputError
from fedsweep.data.holdout import hold_out
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.datasets import DatasetSources

pytestmark = pytest.mark.shared_ray


@pytest.fixture
def wine():
    data = load_wine()
    return pl.DataFrame(data.data, data.feature_names).with_columns(
        id=pl.int_range(pl.len()),
        cellar=pl.Series(["north", "south"] * 89),
        grape=pl.Series(np.array(["Nebbiolo", "Grignolino", "Barbera"])[data.target]),
    )


def source(path, **keys):
    keys = {"label": "grape", "ignore": "id"} | keys
    return DatasetSources(path.parent).open(
        "wine", DatasetConfig(clients=3, rounds=1, path=path.name, **keys)
    )


def written(frame, path, **options):
    frame.write_csv(path, **options)
    return path


def test_features_are_fitted_on_the_training_rows_alone(wine, tmp_path):
    data = source(written(wine, tmp_path / "wine.csv")).content
    train, test = hold_out(load_wine().target)
    assert np.bincount(data.y_test).tolist() == [12, 14, 10]
    assert data.shape == (13 + 2,)
    raw = load_wine().data
    expected = (raw - raw[train].mean(0)) / raw[train].std(0)
    assert data.x_train[:, :13] == pytest.approx(expected[train], abs=1e-5)
    assert data.x_test[:, :13] == pytest.approx(expected[test], abs=1e-5)
    wine[int(test[0]), "alcohol"], wine[int(test[0]), "cellar"] = 1e6, "unheard of"
    assert (source(written(wine, tmp_path / "wine.csv")).content.x_train == data.x_train).all()


def test_how_the_table_is_saved_does_not_matter(wine, tmp_path, capsys):
    clean = source(written(wine, tmp_path / "wine.csv")).fingerprint
    wine.write_parquet(tmp_path / "wine.parquet")
    assert source(tmp_path / "wine.parquet").fingerprint == clean
    unlabelled = wine[:1].with_columns(grape=pl.lit("N/A"))
    messy = pl.concat([wine, wine[:2], unlabelled])
    messy[5, "grape"] = " NEBBIOLO "
    text = messy.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    text += "Total;" * 15 + "3 grapes\r\n"
    (tmp_path / "excel.csv").write_bytes(f"Wines of Piedmont\r\n{text}".encode("utf-8-sig"))
    assert source(tmp_path / "excel.csv").fingerprint == clean
    notes = " ".join(capsys.readouterr().err.split())
    assert "dropped 2 rows repeating" in notes
    assert "dropped 1 row with no 'grape'" in notes
    assert "1 row of totals. The first is on line 184." in notes
    bare = written(wine, tmp_path / "wine.data", include_header=False)
    assert source(bare, label=16, ignore=14).fingerprint == clean


def test_options_choose_categories_duplicates_and_the_test_share(wine, tmp_path):
    wine = wine.with_columns(cellar=pl.col("id") % 4)
    options = {"categorical": "cellar", "keep_duplicates": True, "test_share": 0.5}
    path = written(pl.concat([wine, wine]), tmp_path / "wine.csv")
    data = source(path, ignore=["id", "alcohol:ash"], table=options).content
    assert (data.x_train.shape, data.x_test.shape) == ((176, 10 + 4), (180, 10 + 4))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "grapes"}, "did you mean 'grape'"),
        ({"label": None, "ignore": None}, "needs `label`"),
        ({"label": "proline"}, "classes, not measurements"),
        ({"label": "year"}, "only one class, '1991'"),
        ({"ignore": "*"}, "no column is left"),
        ({"ignore": ["1:cellar", "note"]}, "one value throughout"),
        ({}, "'note' holds numbers, but 'cork' on line 5.* table.missing"),
    ],
)
def test_bad_tables_name_the_cause(wine, tmp_path, keys, message):
    wine = wine.with_columns(year=1991, note=pl.col("id").cast(pl.String).replace("3", "cork"))
    with pytest.raises(InputError, match=message):
        source(written(wine, tmp_path / "wine.csv"), **keys)


def test_a_counter_is_left_out_and_the_classes_are_listed(wine, tmp_path, capsys):
    path = written(wine, tmp_path / "wine.csv")
    assert source(path, ignore=None).fingerprint == source(path).fingerprint
    notes = capsys.readouterr().err
    assert "left out 'id'" in notes and "table.keep_columns: 'id'" in notes
    assert "'Barbera' × 48, 'Grignolino' × 71, 'Nebbiolo' × 59" in notes
    assert source(path, ignore=None, table={"keep_columns": "id"}).shape == (16,)
    assert source(path, ignore=["1:proline", "cellar"]).shape == (1,)
    assert "every column looks like an id" in capsys.readouterr().err


def test_a_group_stays_on_one_side(wine, tmp_path, capsys):
    thrice = pl.concat([wine] * 3).with_columns(ash=pl.col("ash") + pl.int_range(pl.len()) / 1e3)
    path = written(thrice, tmp_path / "wine.csv")
    data = source(path).content
    train, test = ({tuple(row[3:]) for row in x} for x in (data.x_train, data.x_test))
    assert not train & test and "taken as 178 groups" in " ".join(capsys.readouterr().err.split())
    assert source(path, table={"group": "id"}).fingerprint == source(path).fingerprint


def test_an_unknown_format_gets_the_list(tmp_path):
    (path := tmp_path / "leaf.json").write_text('{"users": []}')
    with pytest.raises(InputError, match=r"\.npz .* IDX .* images .* CSV .* Parquet .*\.xlsx"):
        source(path, label=None, ignore=None)


def test_a_sweep_learns_a_table_and_can_be_rerun(wine, tmp_path):
    written(wine, tmp_path / "wine.csv", separator="|")
    dataset = {"path": "wine.csv", "label": "grape", "ignore": "id", "table": {"delimiter": "|"}}
    config = {
        "datasets": {"wine": dataset | {"clients": 3, "rounds": 5}},
        **{"alphas": 10, "seeds": 1, "local_epochs": 2, "strategies": "FedAvg"},
        "training": {"lr": 0.01},
    }
    (tmp_path / "wine.yaml").write_text(yaml.safe_dump(config))
    fedsweep.run(tmp_path / "wine.yaml", tmp_path / "out", report=False)
    assert fedsweep.export(tmp_path / "out", "runs")["accuracy"][0] > 0.9
    assert fedsweep.export(tmp_path / "out", "clients")["size"].sum() == 178 - 36
    assert fedsweep.rerun(tmp_path / "out", report=False)["runs"]["done"] == 1
    with pytest.raises(InputError, match="did you mean 'decimal'"):
        fedsweep.plan(tmp_path / "wine.yaml", overrides={"datasets.wine.table.decimals": ","})
