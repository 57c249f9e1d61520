"""Files that a model loads are part of its runs' names, and reach the workers."""

import shutil

import numpy as np
import pytest
import torch

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import read_study
from fedsweep.sweep.model_files import network_of
from tests.support import cli, write_config

MODEL = """
import json, pathlib
import numpy as np, polars as pl, torch
from torch import nn

{module}

def net(classes, scale=1.0):
    layer = nn.Linear(64, classes)
    layer.weight.data = scale * {weights}
    return nn.Sequential(nn.Flatten(), layer)
"""
WAYS = {
    "relative": ("", "torch.load('../weights/w.pt')"),
    "beside the module": ("", "torch.load(pathlib.Path(__file__).parents[1] / 'weights/w.pt')"),
    "on import": ("W = torch.load('../weights/w.pt')", "W"),
    "by compiled code": ("", "torch.from_file('../weights/w.bin', size=640).view(10, 64).clone()"),
}


def project(folder, way, seed=0, **training):
    for name in ("configs", "weights"):
        (folder / name).mkdir(exist_ok=True)
    weights = torch.randn(10, 64, generator=torch.Generator().manual_seed(seed)) / 8
    torch.save(weights, folder / "weights" / "w.pt")
    weights.numpy().tofile(folder / "weights" / "w.bin")
    code = MODEL.format(module=WAYS[way][0], weights=WAYS[way][1])
    (folder / "configs" / "pretrained.py").write_text(code)
    changes = {
        "seeds": 1,
        "strategies": "FedAvg",
        "training": {"model": "pretrained:net", **training},
    }
    return write_config(folder / "configs", **changes)


def ids(config):
    return [run.run_id for run in read_study(config).identified()]


@pytest.mark.parametrize("way", WAYS)
def test_other_weights_give_other_runs_and_a_move_does_not(tmp_path, way):
    (tmp_path / "a").mkdir()
    first = ids(project(tmp_path / "a", way))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert first == ids(tmp_path / "b" / "configs" / "sweep.yaml")
    assert first != ids(project(tmp_path / "a", way, seed=1))


def test_arguments_and_named_files_are_part_of_the_name(tmp_path):
    def named(**training):
        return ids(project(tmp_path, "relative", **training))[0]

    (tmp_path / "notes.json").write_text("1")
    found = {
        named(),
        named(model={"name": "pretrained:net", "scale": 2}),
        named(files="../notes.json"),
    }
    (tmp_path / "notes.json").write_text("2")
    assert len(found | {named(files="../notes.json")}) == 4
    with pytest.raises(InputError, match=r"training.files names .*absent.pt, which does not exist"):
        named(files="absent.pt")
    with pytest.raises(InputError, match="unexpected keyword argument 'depth'"):
        named(model={"name": "pretrained:net", "depth": 2})


def test_a_model_that_loads_nothing_keeps_its_name(tmp_path):
    code = "from torch import nn\n\ndef net():\n    return nn.Sequential({})\n"
    (tmp_path / "plain.py").write_text(
        code.format("nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 10)")
    )
    study = read_study(write_config(tmp_path, training={"model": "plain:net"}))
    assert study.identified()[0].spec.training.source == study.code["plain:net"].fingerprint
    assert not study.files.contents


@pytest.mark.parametrize("way", ["beside the module", "by compiled code"])
def test_the_files_travel(loopback, tmp_path, way):
    """A measure deletes them when the driver tries it, which is before any worker starts."""
    named = {"files": "../weights/w.bin"} if way == "by compiled code" else {}
    config, out = project(tmp_path, way, lr=1e-9, **named), tmp_path / "out"
    options = "--out", out, "--address", loopback.address, "--no-report"
    study = read_study(config)
    dataset = study.dataset(study.identified()[0])
    weights = torch.load(tmp_path / "weights" / "w.pt").numpy()
    deleting = f"shutil.rmtree({str(tmp_path / 'weights')!r}, True)"
    code = f"import shutil\n\ndef delete(updates, sizes):\n    {deleting}\n    return sizes\n"
    (tmp_path / "configs" / "measure.py").write_text(code)
    measures = "--set", "valuation.measures=measure:delete"
    result = cli("run", config, *options, *measures, env=loopback.env)
    assert result.returncode == 0 and not (tmp_path / "weights").exists(), result.stderr
    x = (dataset.x_test - dataset.x_train.mean()) / dataset.x_train.std()
    wanted = ((x.reshape(-1, 64) @ weights.T).argmax(1) == dataset.y_test).mean()
    assert fedsweep.export(out, "runs")["accuracy"][0] == pytest.approx(wanted, abs=0.02)


def test_a_worker_with_other_weights_is_refused(tmp_path, monkeypatch):
    study = read_study(project(tmp_path, "by compiled code"))
    (run,) = study.identified()
    monkeypatch.chdir(tmp_path / "configs")
    with study.code["pretrained:net"].fresh():
        network = network_of(run.spec.training, study.dataset(run), True)
        study.files.check(run.spec.training, network)
        np.arange(640, dtype=np.float32).tofile(tmp_path / "weights" / "w.bin")
        with pytest.raises(InputError, match="loads other weights on a worker"):
            study.files.check(run.spec.training, network)
