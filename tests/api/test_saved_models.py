"""Sweeps that only train, and the final models that a sweep keeps."""

import inspect
import json
import pickle
import zipfile

import numpy as np
import polars as pl
import pytest
import torch
from mlflow import MlflowClient
from torch import nn

import fedsweep
from fedsweep import InputError
from tests.support import ROOT, TINY, cli, cli_in_process, images, mlflow_runs

pytestmark = pytest.mark.shared_ray

DATA = images(shape=(12, 12, 3))


def head_on_random_features(classes):
    return nn.Sequential(
        nn.Conv2d(3, 4, 5).requires_grad_(False), nn.ReLU(), nn.Flatten(), nn.Linear(256, classes)
    )


def config(folder, data=DATA, **changes):
    np.savez(folder / "own.npz", **data)
    datasets = {"own": {"path": str(folder / "own.npz"), "clients": 3, "rounds": 2}}
    return TINY | {"name": "sweep", "datasets": datasets, "save_models": True} | changes


def assert_scores_as_stored(out, factory=None):
    for run in fedsweep.export(out, "runs").to_dicts():
        model = fedsweep.load_model(out, run["run_id"], factory)
        assert not model.training
        outputs = model(model.preparation.inputs(DATA["x_test"]))
        right = model.preparation.labels(outputs) == DATA["y_test"].astype(str)
        loss = nn.functional.cross_entropy(outputs, torch.tensor(DATA["y_test"]))
        assert (right.mean(), loss.item()) == pytest.approx((run["accuracy"], run["loss"]), 1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = config(folder, valuation={"rule": "none"}, training={"model": "resnet8"})
    result = fedsweep.run(settings, folder / "out")
    return settings, folder / "out", result


def test_a_saved_model_has_the_stored_scores(trained):
    assert_scores_as_stored(trained[1])


def test_plan_states_the_disk_space(trained):
    settings, out, _ = trained
    taken = sum(path.stat().st_size for path in out.glob("final_models/*"))
    assert fedsweep.plan(settings)["saved_model_bytes"] == pytest.approx(taken, rel=0.05)
    assert "saved_model_bytes" not in fedsweep.plan(settings | {"save_models": False})


def test_mlflow_has_the_curves_and_the_model_but_no_shares(trained):
    out = trained[1]
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    for run in mlflow_runs(out):
        assert {key.split("/")[0] for key in run.data.metrics} == {
            *("accuracy", "loss", "seconds", "size")
        }
        (artifact,) = client.list_artifacts(run.info.run_id, "model")
        assert artifact.file_size == (out / run.data.tags["model"]).stat().st_size


def test_a_sweep_without_valuation_reports_its_scores_and_pays_nobody(trained):
    _, out, result = trained
    assert "valued no clients" in result["summary"]
    assert fedsweep.export(out, "shapley").is_empty()
    with pytest.raises(InputError, match=r"valuation\.rule"):
        fedsweep.payout(out, 100)


def test_valuing_changes_no_training_and_models_can_be_saved_afterwards(tmp_path):
    rules = {"rule": ["none", "own", "direction", "retrain"]}
    settings = config(tmp_path, valuation=rules, save_models=False, seeds=1)
    fedsweep.run(settings, tmp_path / "out")
    runs = fedsweep.export(tmp_path / "out", "runs")
    assert runs.n_unique(["strategy", "loss"]) == 2 and len(runs) == 8
    with pytest.raises(InputError, match="--set save_models=true"):
        fedsweep.load_model(tmp_path / "out", runs["run_id"][0])
    fedsweep.rerun(tmp_path / "out", overrides={"save_models": True}, report=False)
    assert_scores_as_stored(tmp_path / "out")
    assert [("model" in run.data.tags) for run in mlflow_runs(tmp_path / "out")] == [True] * 8


@pytest.mark.slow
def test_a_users_model_needs_its_factory(tmp_path):
    source = "from torch import nn\n" + inspect.getsource(head_on_random_features)
    (tmp_path / "own_head.py").write_text(source)
    settings = config(tmp_path, training={"model": "own_head:head_on_random_features"})
    (tmp_path / "sweep.yaml").write_text(json.dumps(settings))
    out = tmp_path / "out"
    assert cli("run", tmp_path / "sweep.yaml", "--out", out, "--no-report").returncode == 0
    assert_scores_as_stored(out, head_on_random_features)
    run_id = fedsweep.export(out, "runs")["run_id"][0]
    with pytest.raises(InputError, match="pass it as factory"):
        fedsweep.load_model(out, run_id)
    with pytest.raises(InputError, match="not the saved one"):
        fedsweep.load_model(out, run_id, lambda: nn.Sequential(nn.Flatten(), nn.Linear(432, 4)))


@pytest.mark.slow
def test_the_example_fine_tunes_a_head_and_leaves_the_pretrained_backbone_as_it_was(tmp_path):
    timm = pytest.importorskip("timm")
    try:
        pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    except Exception as error:
        pytest.skip(f"needs the model from Hugging Face: {error}")
    np.savez(tmp_path / "own.npz", **DATA)
    dataset = {"path": str(tmp_path / "own.npz"), "train_size": 150, "test_size": 40, "rounds": 40}
    settings = {f"datasets.cifar10.{key}": value for key, value in dataset.items()}
    settings |= {"seeds": 1, "strategies": "FedAvg", "valuation.rule": "own", "alphas": 100}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    out = tmp_path / "out"
    result = cli("run", ROOT / "configs" / "finetune.yaml", "--out", out, "--no-report", *flags)
    assert result.returncode == 0, result.stderr
    (run,) = fedsweep.export(out, "runs").to_dicts()
    assert run["accuracy"] > 0.4
    model = fedsweep.load_model(out, run["run_id"], "configs.pretrained:HeadOnBackbone")
    torch.testing.assert_close(model.backbone.state_dict(), pretrained.state_dict())


def test_a_regression_predicts_in_the_labels_own_unit(tmp_path):
    x = np.random.default_rng(0).normal(50, 10, size=(400, 3)).astype("float32")
    y = 1000 + x @ [3, -2, 0]
    data = {"x_train": x[:300], "y_train": y[:300], "x_test": x[300:], "y_test": y[300:]}
    settings = config(tmp_path, data, metrics=["rmse"], seeds=1, strategies="FedAvg")
    fedsweep.run(settings, tmp_path / "out", report=False)
    (run,) = fedsweep.export(tmp_path / "out", "runs").to_dicts()
    model = fedsweep.load_model(tmp_path / "out", run["run_id"])
    errors = model.preparation.labels(model(model.preparation.inputs(x[300:]))) - y[300:]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run["rmse"], rel=1e-3)


@pytest.mark.parametrize("clients", [3, {"by": "site"}])
def test_a_tables_model_predicts_from_its_cells(tmp_path, clients):
    rng = np.random.default_rng(0)
    weight, ward = rng.normal(70, 15, 600).round(1), rng.choice(["east", "west", "north"], 600)
    known = rng.random(600) > 0.2
    dose = np.where(known, 2 * weight, 100) + 50 * (ward == "west") + rng.normal(0, 8, 600)
    table = pl.DataFrame({"weight": np.where(known, weight, np.nan), "ward": ward, "dose": dose})
    table = table.fill_nan(None).with_columns(site=rng.choice(["a", "b", "c"], 600))
    table.write_csv(tmp_path / "doses.csv")
    dataset = {"path": str(tmp_path / "doses.csv"), "label": "dose", "clients": clients}
    settings = TINY | {"datasets": {"doses": dataset | {"rounds": 10}}, "save_models": True}
    settings |= {"metrics": ["r2"], "seeds": 1, "strategies": "FedAvg", "training": {"lr": 0.01}}
    fedsweep.run(settings, tmp_path / "out", report=False)
    model = fedsweep.load_model(tmp_path / "out", fedsweep.export(tmp_path / "out", "runs")[0, 0])

    inputs = model.preparation.inputs(table.select(reversed(table.columns)))
    errors = model.preparation.labels(model(inputs)) - dose
    assert np.sqrt(np.mean(errors**2)) < 11 < dose.std() / 3
    torch.testing.assert_close(model.preparation.inputs(table.to_pandas()), inputs)
    with pytest.raises(InputError, match="the rows have no column 'weight'"):
        model.preparation.inputs(np.zeros((2, 3)))
    with pytest.raises(InputError, match="'weight' must hold numbers"):
        model.preparation.inputs(table.cast({"weight": pl.String}))


def test_loading_runs_no_code_from_the_folder(trained, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    out = trained[1]
    path = next(out.glob("final_models/*.npz"))
    original, arrays = path.read_bytes(), dict(np.load(path))
    description = json.loads(str(arrays[".fedsweep"])) | {"model": "os:getcwd"}
    try:
        for change in ({"0.weight": np.array([Trap()])}, {".fedsweep": json.dumps(description)}):
            np.savez(path, **arrays | change)
            with pytest.raises(InputError, match=r"damaged|factory"):
                fedsweep.load_model(out, path.stem)
        for content in (pickle.dumps(Trap()), original[:1000]):
            path.write_bytes(content)
            with pytest.raises(InputError, match="damaged"):
                fedsweep.load_model(out, path.stem)
    finally:
        path.write_bytes(original)
    assert not (tmp_path / "ran").exists() and zipfile.is_zipfile(path)
    with pytest.raises(InputError, match="has no run"):
        fedsweep.load_model(out, "../sweep")


@pytest.mark.parametrize(
    ("training", "shape", "message"),
    [
        ({"model": "lenet", "norm": "group"}, (12, 12, 3), "norm applies to cnn, resnet8"),
        ({"model": "cnn"}, (3, 3, 1), "at least 4×4"),
        ({"model": "resnet20"}, (5,), "needs images"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(tmp_path, training, shape, message):
    settings = config(tmp_path, images(shape=shape), training=training)
    (tmp_path / "sweep.yaml").write_text(json.dumps(settings))
    result = cli_in_process("run", "sweep.yaml", "--out", "out", cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr
