"""Every rule against the installed Flower, over several rounds and every coalition."""

import copy
from itertools import permutations

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedsweep.federation.catalogue import builtin
from fedsweep.federation.strategies import PAPER_STRATEGIES, Updates, rule_for, rule_name
from fedsweep.games.coalitions import all_coalitions

CLIENTS, WEIGHTS = 6, 30
SIZES = np.array([50, 3, 20, 11, 200, 7])
CASES = [(name, {}) for name in PAPER_STRATEGIES] + [
    ("FedAvgM", {"server_learning_rate": 0.7, "server_momentum": 0.9}),
    ("FedAdam", {"eta": 0.01, "beta_1": 0.5, "beta_2": 0.9, "tau": 1e-6}),
    ("FedTrimmedAvg", {"beta": 0.34}),
    ("Krum", {"num_malicious_nodes": 1}),
    ("MultiKrum", {"num_nodes_to_select": 3}),
    ("FedProx", {"proximal_mu": 0.1}),
]


def updates(model, number, rng, clients=CLIENTS, trainable=WEIGHTS):
    noise = torch.tensor(rng.normal(0, 0.3, (clients, WEIGHTS)))
    sizes = np.resize(SIZES, clients)
    return Updates(model, model + noise, sizes, number, rng.permutation(clients), trainable, number)


def flower_model(strategy, round_, order):
    replies = []
    for client in map(int, order):
        arrays = ArrayRecord([round_.clients[client].numpy()])
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": int(SIZES[client])})}
        metadata = Metadata(1, "", client + 1, 0, "", "", 0.0, 60.0, "train")
        replies.append(Message(RecordDict(content), metadata=metadata))
    return strategy.aggregate_train(round_.round, replies)[0].to_numpy_ndarrays()[0]


@pytest.mark.parametrize(("name", "args"), CASES)
def test_matches_flower(name, args, caplog):
    rng, rule = np.random.default_rng(0), rule_for(builtin(name, **args))
    theirs = getattr(flower, name)(fraction_train=0.0, **args)
    model, state = torch.tensor(rng.normal(size=WEIGHTS)), None
    members = all_coalitions(CLIENTS)[1:]
    caplog.set_level("ERROR", "flwr")
    for number in range(1, 5):
        round_ = updates(model, number, rng)
        theirs.configure_train(number, ArrayRecord([model.numpy()]), ConfigRecord(), None)
        for coalition, ours in zip(members, rule(state, round_, members).each(), strict=True):
            # Flower's Krum settles a tie by reply order, so any order's answer is Flower's.
            orders = permutations(client for client in round_.order if coalition[client])
            orders = orders if "Krum" in name else [next(orders)]
            answers = (flower_model(copy.deepcopy(theirs), round_, order) for order in orders)
            assert any(np.allclose(ours, answer, rtol=0, atol=1e-9) for answer in answers)
        flower_model(theirs, round_, range(CLIENTS))
        result = rule(state, round_, members[-1:])
        model, state = result.each()[0], result.state


def test_the_rounds_order_settles_krums_ties():
    round_ = updates(torch.zeros(WEIGHTS).double(), 1, np.random.default_rng(0))
    pairs = all_coalitions(CLIENTS)[all_coalitions(CLIENTS).sum(1) == 2]
    picks = rule_for(builtin("Krum"))(None, round_, pairs).picks
    assert picks.tolist() == [next(c for c in round_.order if pair[c]) for pair in pairs]


def test_flower_1_6_takes_a_full_first_step():
    round_ = updates(torch.zeros(WEIGHTS).double(), 1, np.random.default_rng(0))
    rule = rule_for(builtin("FedAdam", tau=1e-9, bias_correction=False))
    step = rule(None, round_, np.ones((1, CLIENTS), bool)).each()
    np.testing.assert_allclose(step.abs(), 0.1, rtol=1e-4)


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdagrad", "FedAdam", "FedYogi"])
def test_buffers_are_averaged_and_never_stepped(name):
    round_ = updates(torch.zeros(WEIGHTS).double(), 1, np.random.default_rng(0), trainable=20)
    args = {"server_learning_rate": 3.0} if name == "FedAvgM" else {}
    got = rule_for(builtin(name, **args))(None, round_, np.ones((1, CLIENTS), bool)).each()[0]
    mean = np.average(round_.clients, axis=0, weights=SIZES)
    np.testing.assert_allclose(got[20:], mean[20:])
    assert not np.allclose(got[:20], mean[:20])


def test_median_of_many_clients():
    round_ = updates(torch.zeros(WEIGHTS).double(), 1, np.random.default_rng(0), clients=20)
    got = rule_for(builtin("FedMedian"))(None, round_, np.ones((1, 20), bool)).each()[0]
    np.testing.assert_allclose(got, np.median(round_.clients, axis=0))


def test_fed_random_keeps_a_state_for_each_rule():
    strategy = builtin("FedRandom", pool=["FedYogi", "FedMedian"])
    rng, everyone, drawn = np.random.default_rng(0), np.ones((1, CLIENTS), bool), []
    model, state, own = torch.zeros(WEIGHTS).double(), None, {}
    for number in range(1, 6):
        round_ = updates(model, number, rng)
        drawn.append(name := rule_name(strategy, round_))
        alone = rule_for(builtin(name))(own.get(name), round_, everyone)
        mixed = rule_for(strategy)(state, round_, everyone)
        assert torch.equal(mixed.each(), alone.each())
        model, state, own[name] = mixed.each()[0], mixed.state, alone.state
    assert set(drawn) == {"FedYogi", "FedMedian"}
