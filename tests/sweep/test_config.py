import json

import numpy as np
import pytest
import yaml

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import parse_study, read_study
from fedsweep.runner.shards import shards
from tests.support import ROOT, TINY, cli, images, write_config


def ids(path, **overrides):
    return [run.run_id for run in read_study(path, overrides).identified()]


def digits(**keys):
    return {"datasets": {"digits": {"clients": 3, "rounds": 2} | keys}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"alpha": [1]}, "unknown key 'alpha'; did you mean 'alphas'"),
        ({"training": {"learning_rate": 1}}, "training: unknown key 'learning_rate'"),
        ({"strategies": ["FedAdan"]}, "did you mean 'FedAdam'"),
        ({"strategies": [{"name": "FedAdam", "etta": 1}]}, "did you mean 'eta'"),
        ({"strategies": [{"name": "FedAdam", "eta": -1}]}, "eta must be a number above 0"),
        ({"strategies": ["FedAvg", "fedavg"]}, "lists 'FedAvg' twice"),
        ({"strategies": ["FedAvg", {"name": "FedAvg", "label": "B"}]}, "same settings"),
        ({"strategies": ["nowhere:Strategy"]}, "cannot find the module 'nowhere'"),
        ({"strategies": []}, "strategies"),
        ({"alphas": [0]}, "alphas.0: must be greater than 0"),
        ({"alphas": [float("nan")]}, "alphas.0"),
        ({"seeds": True}, "seeds"),
        ({"seeds": 10**12}, "limit of 200,000"),
        ({"seeds": 150_000}, "300,000 runs; the limit is 200,000"),
        ({"training": {"model": "resnet"}}, "unknown model 'resnet'"),
        ({"training": {"model": "os:getcwd"}}, "cannot use the model os:getcwd"),
        ({"datasets": {"minst": {"clients": 3, "rounds": 1}}}, "did you mean 'mnist'"),
        (digits(clients=201), "the limit is 200"),
        (digits(clients=9, train_size=8), "9 clients cannot share 8 training rows"),
        (digits(train_size=5000), "train_size is 5,000 but there are 1,437"),
        (digits(total_epochs=4), "either rounds or total_epochs"),
        (
            digits(rounds=None, total_epochs=5) | {"local_epochs": [2]},
            "5 is not divisible by local_epochs 2",
        ),
        (digits(path="gone.npz"), "gone.npz does not exist"),
        (digits(clients=50) | {"valuation": {"budget": 20}}, "budget"),
        ({"splits": [{"sizes": [1, 2]}]}, "3 clients, but a split is sizes 1:2"),
        ({"scenarios": [{"kind": "free_rider", "client": 3}]}, "clients are 0 to 2"),
        ({"tracking": {"uri": "127.0.0.1:5000"}}, "must start with http"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        fedsweep.run(write_config(tmp_path, **change), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold keys"),
        ("a: [", "not valid YAML"),
        ("seeds: 1\nseeds: 2", "twice"),
        ("seeds: 1", "'datasets' is required"),
    ],
)
def test_the_command_exits_2_with_one_message(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    result = cli("run", "bad.yaml", cwd=tmp_path, fresh=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it(tmp_path, encoding):
    typed = (
        "datasets:\r\n  digits: {clients: 3, total_epochs: 3}  # α below\r\n"
        "alphas: 1\r\nseeds: '2'\r\n"
        "local_epochs: 1\r\nstrategies: [fedavg, {name: FEDYOGI, tau: 1e-3}]\r\n"
        "training: {lr: 1e-3, optimizer: Adam}\r\n"
    )
    (tmp_path / "typed.yaml").write_bytes(typed.encode(encoding))
    assert ids(tmp_path / "typed.yaml") == ids(write_config(tmp_path))


def test_run_ids_are_pinned(tmp_path):
    assert ids(write_config(tmp_path))[:2] == ["0983b78210416c20", "635fbb6b1fd59058"]


def test_only_science_names_a_run(tmp_path):
    path = write_config(tmp_path)
    base = set(ids(path))
    for harmless in (
        {"name": "other"},
        {"resources.runs_per_shard": 1},
        {"strategies": ["FedYogi", {"name": "FedAvg", "label": "baseline"}], "seeds": [1, 0]},
        {"valuation.budget": 64, "valuation.method": "gtg", "training.momentum": 0.5},
    ):
        assert set(ids(path, **harmless)) == base
    for key, value in {
        "training.lr": 0.01,
        "paired": False,
        "training.precision": "bf16",
        "datasets.digits.clients": 4,
    }.items():
        assert not base & set(ids(path, **{key: value}))
    assert base < set(ids(path, seeds=5, replicates=2))


def test_data_counts_by_content_not_by_path(tmp_path):
    arrays = images()
    np.savez(tmp_path / "a.npz", **arrays)
    np.savez_compressed(tmp_path / "b.npz", **arrays)
    np.savez(tmp_path / "c.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    a, b, c = (ids(write_config(tmp_path, **digits(path=f"{name}.npz"))) for name in "abc")
    assert a == b and not set(a) & set(c)


def test_a_users_source_names_its_runs(tmp_path):
    (tmp_path / "my_net.py").write_text("from my_layers import build\n")
    path, seen = write_config(tmp_path, training={"model": "my_net:build"}), []
    for helper in (b"# 1\n", b"# 1\r\n", b"# 2\n"):
        build = b"from torch.nn import *; build = lambda: Sequential(Flatten(), Linear(64, 10))"
        (tmp_path / "my_layers.py").write_bytes(helper + build)
        seen.append(ids(path))
    assert seen[0] == seen[1] != seen[2]
    assert [module.name for module in read_study(path).modules()] == ["my_layers.py", "my_net.py"]


def test_the_paper_plans_to_20160_runs():
    plan = json.loads(cli("plan", ROOT / "configs" / "paper.yaml", "--json").stdout)
    assert (plan["runs"], plan["shards"]) == (20_160, 84)
    assert plan["examples_trained"] == pytest.approx(4.9e11, rel=0.01)
    assert plan["examples_scored"] == pytest.approx(2.7e11, rel=0.03)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_example_plans_and_its_resolved_form_parses_again(path):
    content = yaml.safe_load(path.read_text())
    if "datasets" not in content:
        pytest.skip("not a sweep")
    # To say how much disk the models need, a plan would download the data.
    overrides = {"save_models": False} if "save_models" in content else None
    study = read_study(path)
    dumped = json.loads(study.config.model_dump_json(exclude_none=True))
    again = parse_study({"kind": study.kind, **dumped}, study.folder, "dump")
    assert again.config == study.config and fedsweep.plan(path, overrides)["runs"] > 0


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("seeds", [1, 7, 300])
def test_shards_hold_every_run_once_and_fill_the_cores(tmp_path, on_gpu, seeds):
    study = read_study(write_config(tmp_path, seeds=seeds, local_epochs=[1, 2]))
    layout = shards(study, runs := study.identified(), on_gpu)
    assert sorted(r.run_id for s in layout for r in s.runs) == sorted(r.run_id for r in runs)
    assert len(runs) == seeds * 2 * len(TINY["strategies"]) and len(layout) >= 4
    assert all(len({run.group for run in shard.runs}) == 1 for shard in layout)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (BOMB, "1,000,000 characters"),
        (MERGES, "1,000,000 characters"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "1,000,000 characters"),
        ("strategies: [&s {name: FedRandom, pool: [*s]}]", "32 levels"),
        ("a: " + "[" * 100_000, "32 levels"),
        (CHAIN, "32 levels"),
    ],
    ids=["bomb", "merges", "long", "cycle", "deep", "chain"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, limit):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"limit of {limit}"):
        fedsweep.plan(tmp_path / "bad.yaml")


def test_ordinary_aliases_still_work(tmp_path):
    (tmp_path / "good.yaml").write_text(
        "datasets: {digits: &d {clients: 3, rounds: 2}, mnist: {<<: *d, clients: 4}}\n"
        "alphas: &one [1]\nseeds: 1\nlocal_epochs: *one\nstrategies: [FedAvg]"
    )
    assert fedsweep.plan(tmp_path / "good.yaml")["utilities"] == 2 * (8 + 16)


BLOCK = """datasets:
  digits:
    clients: 3
    rounds: 2
alphas: [1, 10]
seeds: 2
local_epochs: 1
splits: label
strategies:
  - name: FedAdam
    eta: 0.01
"""


@pytest.mark.parametrize(
    "text",
    [
        f"```yaml\n{BLOCK}```\n",
        BLOCK.replace(" ", "\xa0"),
        BLOCK.replace("  ", "\t"),
        BLOCK.replace("0.01", '"0.01"').replace("2\n", '"2"\n'),
        "kind: Horizontal\n" + BLOCK.replace("label", "LABEL"),
    ],
)
def test_a_config_as_people_paste_it_names_the_same_runs(tmp_path, text):
    (tmp_path / "clean.yaml").write_text(BLOCK)
    (tmp_path / "pasted.yaml").write_text(text, encoding="utf-8")
    assert ids(tmp_path / "pasted.yaml") == ids(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rounds: 2", "rounds: 2.000", "2.000 could have thousands"),
        ("seeds: 2", "seeds: 1.000", "1.000 could have thousands"),
        ("    rounds", "\trounds", "spaces, not tabs"),
    ],
)
def test_a_config_that_reads_two_ways_is_refused(tmp_path, old, new, cause):
    (tmp_path / "c.yaml").write_text(BLOCK.replace(old, new))
    with pytest.raises(InputError, match=cause):
        ids(tmp_path / "c.yaml")


def test_three_decimals_are_decimals_where_a_fraction_may_stand(tmp_path):
    (tmp_path / "c.yaml").write_text(BLOCK.replace("0.01", "1.500").replace("10]", "10.000]"))
    (tmp_path / "d.yaml").write_text(BLOCK.replace("0.01", "1.5"))
    assert ids(tmp_path / "c.yaml") == ids(tmp_path / "d.yaml")
