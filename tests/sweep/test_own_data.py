"""Loaders, natural partitions, clients drawn from many, and data that is not standardised."""

import json
import os
import re

import numpy as np
import polars as pl
import pytest
import torch

import fedsweep
from fedsweep import InputError
from fedsweep.data.partition import Split, partition
from fedsweep.runner.configs import read_study
from fedsweep.sweep.executor import FederationExecutor
from tests.support import ROOT, TINY, cli, images, partners, write_config

MINE = """
import numpy as np
from torch import nn

def tokens(writers=0, top=50, **more):
    print("loading")
    rng = np.random.default_rng(0)
    x = rng.integers(top, size=(3200, 4))
    y = np.where(x[:, 0] % 2, "odd", "even")
    data = {"x_train": x[:3000], "y_train": y[:3000], "x_test": x[3000:], "y_test": y[3000:]}
    if writers:
        data["client"] = [f"w{k % writers}" for k in range(3000)]
    return data | more

def broken():
    return 1 / 0

def listed():
    return []

def embedding(classes, width=4):
    return nn.Sequential(nn.Embedding(50, width), nn.Flatten(), nn.Linear(4 * width, classes))
"""


def study_of(folder, dataset, **changes):
    (folder / "mine.py").write_text(MINE)
    return read_study(write_config(folder, datasets={"d": {"rounds": 3, **dataset}}, **changes))


def executor_of(study, number):
    run = study.identified()[number]
    return FederationExecutor([run.spec], study.data_for(run.group), 0)


@pytest.mark.slow
def test_token_ids_reach_an_embedding_and_each_seed_draws_its_writers(tmp_path):
    dataset = {
        "loader": {"name": "mine:tokens", "writers": 300, "top": 4},
        "clients": 4,
        "rounds": 6,
    }
    training = {"model": {"name": "mine:embedding", "width": 2}, "lr": 0.1}
    changes = {"alphas": None, "local_epochs": 5, "replicates": 2, "training": training}
    study_of(tmp_path, dataset | {"standardize": False}, **changes)
    assert json.loads(cli("plan", "sweep.yaml", "--json", cwd=tmp_path).stdout)["runs"] == 8
    result = cli("run", "sweep.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    runs = fedsweep.export(folder := tmp_path / "sweeps" / "sweep", "runs")
    clients = fedsweep.export(folder, "clients").join(runs, "run_id")
    drawn = [set(own["name"]) for own in clients.partition_by("seed")]
    assert list(map(len, drawn)) == [4, 4] and drawn[0] != drawn[1]
    assert set(clients["size"]) == {10} and runs.filter(strategy="FedAvg")["accuracy"].min() == 1
    # Seeds have other clients, so only replicates are compared, and a payout needs one seed.
    assert fedsweep.export(folder, "noise")["pairs"].to_list() == [2, 2]
    with pytest.raises(InputError, match="--seed 0, 1"):
        fedsweep.payout(folder, 100, valuation="own")


def test_a_loaders_clients_keep_their_own_examples(tmp_path):
    study = study_of(tmp_path, {"loader": {"name": "mine:tokens", "writers": 12}})
    dataset, x = (
        study.dataset(study.identified()[0]),
        np.random.default_rng(0).integers(50, size=(3200, 4)),
    )
    assert dataset.clients == tuple(f"w{k}" for k in range(12))
    for k in range(12):
        np.testing.assert_array_equal(dataset.x_train[dataset.owners == k], x[k:3000:12])
    np.testing.assert_array_equal(dataset.x_test, x[3000:])


def test_a_loader_without_clients_is_dealt_and_named_by_its_data(tmp_path):
    def ids(**args):
        dataset = {"loader": {"name": "mine:tokens", **args}, "clients": 3}
        return [
            (run.run_id, run.axes["origin"]) for run in study_of(tmp_path, dataset).identified()
        ]

    assert ids() == ids(top=50) != ids(top=49) and ids()[0][1] == "dealt"


@pytest.mark.parametrize(
    ("dataset", "changes", "cause"),
    [
        ({"loader": "mine:broken"}, {}, r"(?s)ZeroDivisionError.*mine.py, line"),
        ({"loader": "mine:listed"}, {}, "returned list, and must return a dict"),
        ({"loader": {"name": "mine:tokens", "clients": [1]}}, {}, "did you mean 'client'"),
        ({"loader": {"name": "mine:tokens", "client": [1]}}, {}, "one name for each of the 3,000"),
        ({"loader": {"name": "mine:tokens", "x_test": [[1], [1, 2]]}}, {}, "x_test is no array"),
        ({"loader": {"name": "mine:tokens", "writers": 2}}, {}, "2 clients, so 3 cannot be drawn"),
        ({"loader": "mine:tokens"}, {"alphas": None}, "'alphas' is required"),
        ({"loader": "mine:tokens", "path": "x.npz"}, {}, "path is for files"),
        (
            {"loader": {"name": "mine:tokens", "top": 999}, "standardize": False},
            {"training": {"precision": "bf16"}},
            "in bf16, integers that are not standardised can be at most 256",
        ),
    ],
)
def test_a_bad_loader_is_named(tmp_path, dataset, changes, cause):
    with pytest.raises(InputError, match=cause):
        study_of(tmp_path, {"clients": 3, **dataset}, **changes).identified()


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_without_standardising_bytes_are_only_scaled(tmp_path, backend):
    np.savez(tmp_path / "d.npz", **(arrays := images(shape=(8, 8, 1))))
    study = study_of(tmp_path, {"path": "d.npz", "clients": 3, "standardize": False})
    (run, *_) = study.identified()
    engine = FederationExecutor([run.spec], study.data_for(run.group), 0, backend).engine
    module, model = engine.network.module(), engine.network.initial(0)
    engine.network.load(module, model)
    wanted = module(torch.tensor(arrays["x_test"]).permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(engine.backend.outputs(model[None])[0], wanted)


@pytest.mark.parametrize("file", ["d.csv", "d.npz"])
def test_some_of_a_columns_many_clients(tmp_path, file):
    table = partners("a", 6000)["a"].with_columns(writer=pl.int_range(pl.len()) // 20)
    table.write_csv(tmp_path / "d.csv")
    x, y = table["age", "blood_level"].to_numpy(), table["ill"].to_list()
    np.savez(tmp_path / "d.npz", x=x, y=y, writer=table["writer"].to_numpy())
    dataset = {"path": file} | ({"label": "ill"} if file == "d.csv" else {})
    with pytest.raises(InputError, match=r"names 300 clients.*by: writer, draw: 10"):
        study_of(tmp_path, dataset | {"clients": {"by": "writer"}}).identified()
    study = study_of(tmp_path, dataset | {"clients": {"by": "writer", "draw": 5}})
    first, second = (executor_of(study, number).engine.data.dataset for number in (0, -1))
    assert len(first.clients) == 5 and first.clients != second.clients
    assert len(first.y_train) + len(first.y_test) == 100
    for k, name in enumerate(first.clients if file == "d.npz" else ()):
        own = x[20 * int(name) :][:20, 1].astype(np.float32)
        assert np.isin(first.x_train[first.owners == k, 1], own).all()


@pytest.mark.parametrize(("clients", "each"), [(5, 2), (20, 3), (3, 2), (4, 10)])
def test_each_client_holds_so_many_classes(clients, each):
    labels, split = np.arange(1000) % 10, Split("classes", per_client=each)
    parts = partition(labels, clients, 0.1, split, np.random.default_rng(0))
    assert [len(set(part.labels)) for part in parts] == [each] * clients
    holders = np.bincount([label for part in parts for label in set(part.labels)], minlength=10)
    rows = np.concatenate([part.rows for part in parts])
    assert np.ptp(holders) <= 1 and len(set(rows)) == len(rows) == 100 * np.count_nonzero(holders)


def test_more_classes_than_there_are_is_refused_before_training():
    study = read_study(TINY | {"splits": [{"kind": "classes", "per_client": 11}]})
    with pytest.raises(InputError, match="cannot hold 11 classes, since there are 10"):
        study.check(study.identified())


def test_a_table_with_no_usable_column_says_what_became_of_each(tmp_path):
    rows = range(200)
    columns = {"site": ["a", "b"] * 100, "y": [0, 0, 1, 1] * 50, "note": "x"}
    pl.DataFrame(columns | {"record": [f"r{k}" for k in rows]}).write_csv(tmp_path / "d.csv")
    dataset = {"path": "d.csv", "label": "y", "clients": {"by": "site"}}
    with pytest.raises(InputError, match=r"'note': ignored; 'record': taken for .*keep_columns"):
        study_of(tmp_path, dataset | {"ignore": "note"}).identified()
    with pytest.raises(InputError, match=r"'note': one value throughout; 'record': taken for"):
        study_of(tmp_path, dataset | {"clients": 2, "ignore": "site"}).identified()


@pytest.mark.slow
def test_the_manuals_hugging_face_example(tmp_path):
    datasets = pytest.importorskip("datasets")
    from PIL import Image

    section = (ROOT / "docs/reference/datasets.md").read_text().partition("## Loaders")[2]
    (_, code), (_, config) = re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)[:2]
    arrays = images(train=900, test=1)
    columns = {
        "image": [Image.fromarray(image[..., 0]) for image in arrays["x_train"]],
        "character": arrays["y_train"].tolist(),
        "writer_id": [f"f{k % 30:04}" for k in range(900)],
    }
    (tmp_path / "local").mkdir()
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "local" / "train.parquet")
    (tmp_path / "my_data.py").write_text(code)
    (tmp_path / "writers.yaml").write_text(config)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    local = ["datasets.femnist.loader.path=local", "datasets.femnist.rounds=4", "seeds=1"]
    options = [word for setting in local for word in ("--set", setting)]
    result = cli("run", "writers.yaml", "--no-report", *options, cwd=tmp_path, env=offline)
    assert result.returncode == 0, result.stderr
    names = set(fedsweep.export(tmp_path / "sweeps" / "writers", "clients")["name"])
    assert len(names) == 8 and names < set(columns["writer_id"])
    assert fedsweep.export(tmp_path / "sweeps" / "writers", "runs")["accuracy"].min() > 0.5
