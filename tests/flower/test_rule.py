import pickle
import textwrap

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import fedsweep
from fedsweep import InputError
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import Strategy
from fedsweep.federation.strategies import Updates, fed_avg, rule_for
from fedsweep.flower.rule import FlowerRule, check_strategy
from fedsweep.games.coalitions import all_coalitions
from fedsweep.runner.configs import read_study
from fedsweep.runner.worker import run_shard
from fedsweep.training.models import MLP
from tests.support import TINY

NEW, OLD = "flwr.serverapp.strategy", "flwr.server.strategy"
CLIENTS = 5
EVERYONE = np.ones((1, CLIENTS), dtype=bool)


class Normalised(MLP):
    def module(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def updates(network, number=1, model=None):
    rng = np.random.default_rng(number)
    model = network.initial(0) if model is None else model
    # Unequal spreads keep Krum's distances apart, so that only true ties are left.
    steps = rng.normal(size=(CLIENTS, network.size)) * np.geomspace(0.1, 0.5, CLIENTS)[:, None]
    clients = model + torch.tensor(steps, dtype=torch.float32)
    sizes, order = rng.integers(1, 100, CLIENTS), rng.permutation(CLIENTS)
    return Updates(model, clients, sizes, number, order, network.trainable, draw=number)


@pytest.mark.parametrize("api", [NEW, OLD])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("FedAvg", {}),
        ("FedAvgM", {"server_momentum": 0.9, "server_learning_rate": 0.5}),
        ("FedAdagrad", {"tau": 1e-3}),
        ("FedAdam", {"tau": 1e-3}),
        ("FedYogi", {}),
        ("FedMedian", {}),
        ("FedTrimmedAvg", {}),
        ("Krum", {}),
    ],
)
def test_flower_and_the_built_in_rule_agree_on_every_coalition(api, name, args):
    network = MLP((3,), 2)
    flower = FlowerRule(Strategy(f"{api}:{name}", args), network)
    ours, members = rule_for(builtin(name, **args)), all_coalitions(CLIENTS)[1:]
    if (api, name) == (NEW, "Krum"):  # It sums in float32, so its ties fall by rounding.
        members = members[members.sum(1) > 3]
    theirs = own = model = None
    for number in (1, 2, 3):
        given = updates(network, number, model)
        before = given.clients.clone()
        expected = ours(own, given, members).each()
        torch.testing.assert_close(
            flower(theirs, given, members).each(), expected, atol=1e-4, rtol=0
        )
        assert torch.equal(given.clients, before)
        theirs = pickle.loads(pickle.dumps(flower(theirs, given, EVERYONE).state))
        own, model = ours(own, given, EVERYONE).state, expected[-1]


@pytest.mark.parametrize("api", [NEW, OLD])
def test_buffers_are_averaged_and_never_stepped(api):
    network = Normalised((3,), 2)
    given, members = updates(network), all_coalitions(CLIENTS)[1:]
    models = FlowerRule(Strategy(f"{api}:FedYogi"), network)(None, given, members).models
    mean, count = fed_avg(None, given, members).models, network.trainable
    torch.testing.assert_close(models[:, count:], mean[:, count:])
    assert not torch.allclose(models[:, :count], mean[:, :count], atol=0.01)


@pytest.mark.parametrize(("api", "key"), [(NEW, "fraction_train"), (OLD, "fraction_fit")])
def test_clients_that_the_strategy_does_not_sample_add_nothing(api, key):
    network = MLP((3,), 2)
    rule, given = FlowerRule(Strategy(f"{api}:FedAvg", {key: 0.6}), network), updates(network)
    alone = rule(None, given, np.eye(CLIENTS, dtype=bool)).models
    sampled = (alone != given.model).any(1).numpy()
    assert sampled.sum() == 3
    expected = fed_avg(None, given, sampled[None]).models
    torch.testing.assert_close(rule(None, given, EVERYONE).models, expected)


def test_a_wrapped_strategy_with_noise_repeats_and_leaves_global_randomness_alone():
    args = {"noise_multiplier": 0.1, "clipping_norm": 100.0, "num_sampled_clients": CLIENTS}
    name = f"{NEW}:DifferentialPrivacyServerSideFixedClipping"
    strategy = Strategy(name, args | {"strategy": {"name": f"{NEW}:FedAvg"}})
    check_strategy(strategy, CLIENTS)
    network = MLP((3,), 2)
    rule, given = FlowerRule(strategy, network), updates(network)
    np.random.seed(0)
    noisy = rule(None, given, EVERYONE).models
    assert np.random.random() == np.random.RandomState(0).random()
    assert torch.equal(rule(None, given, all_coalitions(CLIENTS)[1:]).models[-1:], noisy)
    noise = noisy - fed_avg(None, given, EVERYONE).models
    assert noise.std() == pytest.approx(0.1 * 100 / CLIENTS, rel=0.15)


@pytest.mark.parametrize(("api", "args"), [(NEW, {}), (OLD, {"to_keep": 0})])
def test_a_coalition_too_small_for_the_strategy_keeps_the_model(api, args):
    network, members = MLP((3,), 2), all_coalitions(CLIENTS)[1:]
    given = updates(network)
    models = FlowerRule(Strategy(f"{api}:Bulyan", args), network)(None, given, members).models
    assert ((models == given.model).all(1).numpy() == (members.sum(1) < 3)).all()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        (f"{NEW}:FedYoghurt", {}, "no attribute 'FedYoghurt'"),
        ("json:loads", {}, "not a Flower strategy"),
        (f"{NEW}:FedAdam", {"beta1": 0.5}, "did you mean 'beta_1'"),
        (f"{NEW}:FedAdam", {"eta": "fast"}, "TypeError"),
        (f"{NEW}:QFedAvg", {}, "client_learning_rate"),
        (f"{NEW}:QFedAvg", {"client_learning_rate": 0.1}, "example counts only.*train_loss"),
        (f"{NEW}:Bulyan", {"num_malicious_nodes": 1}, "no model of 4 clients"),
        (f"{NEW}:FedAvg", {"min_available_nodes": 5}, "more than the dataset's 4 clients"),
        (f"{OLD}:FedAvg", {"min_available_clients": 5}, "more than the dataset's 4 clients"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused_at_once(name, args, message):
    with pytest.raises(InputError, match=message):
        check_strategy(Strategy(name, args), 4)


def test_a_sweep_runs_flowers_classes_and_the_users_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "unused")  # So that sys.path is put back afterwards.
    (tmp_path / "my_strategies.py").write_text(
        textwrap.dedent("""
            from flwr.serverapp.strategy import FedAvg

            class Favourite(FedAvg):
                def __init__(self, client, **kwargs):
                    super().__init__(**kwargs)
                    self.client, self.rounds = client, 0

                def aggregate_train(self, server_round, replies):
                    self.rounds += 1
                    assert self.rounds == server_round
                    own = [r for r in replies if r.metadata.src_node_id == self.client + 1]
                    return super().aggregate_train(server_round, own)
        """)
    )
    (tmp_path / "own.yaml").write_text(
        textwrap.dedent(f"""
            datasets: {{digits: {{clients: 3, rounds: 3}}}}
            alphas: 10
            seeds: 1
            local_epochs: 2
            training: {{lr: 0.01}}
            strategies:
              - FedYogi
              - {{name: "{NEW}:FedYogi", label: new}}
              - {{name: "{OLD}:FedYogi", label: old}}
              - {{name: "my_strategies:Favourite", client: 1, label: own}}
        """)
    )
    out = tmp_path / "out"
    assert fedsweep.run(tmp_path / "own.yaml", out, report=False)["failures"] == []
    labels = fedsweep.export(out, "runs").select("run_id", "strategy")
    utilities = fedsweep.export(out, "utilities").join(labels, on="run_id", maintain_order="left")
    losses = {key: rows["loss"].to_numpy() for (key,), rows in utilities.group_by("strategy")}
    assert losses["new"] == pytest.approx(losses["FedYogi"], abs=1e-3)
    assert losses["old"] == pytest.approx(losses["FedYogi"], abs=1e-3)
    values = fedsweep.export(out, "shapley").join(labels.filter(strategy="own"), on="run_id")
    assert not values.filter(pl.col("client") != 1)["value"].to_numpy().any()
    assert values["value"].sum() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        {"name": "flwr.serverapp.strategy:FedAvg", "fraction_train": 0.25},
        {"name": "flwr.server.strategy:FedAvg", "fraction_fit": 0.25},
    ],
)
def test_clients_that_are_not_sampled_are_no_players(strategy, tmp_path):
    config = TINY | {"datasets": {"digits": {"clients": 12, "rounds": 1}}, "seeds": 1}
    config |= {"strategies": [strategy], "valuation": {"budget": 64}, "training": {"lr": 0.01}}
    fedsweep.run(config, tmp_path, report=False)
    masks = fedsweep.export(tmp_path, "utilities")["coalition"]
    assert len(masks) == 8 and masks.max().bit_count() == 3
    paid = fedsweep.payout(tmp_path, 10_000)
    assert all(c["amount"] == 0 for c in paid["clients"] if not masks.max() >> c["client"] & 1)
    everyone = {"name": strategy["name"], "label": "all"}
    runs = read_study(config | {"strategies": [strategy, everyone]}).identified()
    assert ["samples" in run.spec.settings["strategy"] for run in runs] == [True, False]


@pytest.mark.slow
def test_a_hundred_clients_with_a_few_in_each_round_get_exact_games(tmp_path):
    config = TINY | {"datasets": {"digits": {"clients": 100, "rounds": 3}}, "seeds": 1}
    config |= {"strategies": ["Krum", "flwr.serverapp.strategy:FedAvg"], "participation": 0.04}
    assert fedsweep.plan(config)["utilities"] == 2 * 3 * 16
    fedsweep.run(config, tmp_path)
    values = fedsweep.export(tmp_path, "shapley", concept="banzhaf")
    assert set(values["method"]) == {"exact"} and len(fedsweep.export(tmp_path, "utilities")) == 96
    assert 4 < values.filter(values["value"] != 0)["client"].n_unique() <= 12


def test_retraining_by_a_flower_class_agrees_with_the_built_in_one():
    strategies = ["FedYogi", "flwr.serverapp.strategy:FedYogi"]
    study = read_study(
        TINY | {"seeds": 1, "strategies": strategies, "valuation": {"rule": "retrain"}}
    )
    *_, outcome = run_shard(
        type(study), study.identified(), study.data_for(("digits", 0)), None, 0, 9
    )
    ours, theirs = outcome.rows["coalition_loss"]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
