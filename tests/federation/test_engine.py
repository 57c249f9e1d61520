from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsweep.data.scenarios import Scenario
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.settings import RunSpec, Training, ValuationSettings
from fedsweep.federation.strategies import PAPER_STRATEGIES
from fedsweep.games import shapley
from fedsweep.training.hardware import Hardware, driver_problem, usable_memory
from fedsweep.training.models import LeNet
from tests.support import engine
from tests.training.test_training import PATHS
from workflows.benchmarks.baseline import PlainLoop

BASE = RunSpec("toy", 4, 3, 1.0, 0, 1, builtin("FedAvg"), training=Training("mlp", batch_size=16))
EIGHT = [replace(BASE, strategy=builtin(name)) for name in PAPER_STRATEGIES]


def utilities(federation):
    return np.array([game.utilities for game in federation.games])


def same(a, b):
    return torch.equal(a.model, b.model) and np.array_equal(utilities(a), utilities(b))


@pytest.fixture(scope="module")
def eight():
    return engine().run(EIGHT)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("graphed", [False, True])
def test_whole_federations_match_the_plain_loop(path, graphed):
    stack = engine(**path)
    for spec, federation in zip(EIGHT, stack.run(EIGHT), strict=True):
        wanted = PlainLoop(stack, graphed).run(spec)
        np.testing.assert_allclose(
            utilities(federation)[..., 1], wanted[..., 1], atol=2e-3, rtol=0.01
        )
        assert np.abs(utilities(federation)[..., 0] - wanted[..., 0]).mean() < 0.002


def test_the_graphed_loop_also_takes_sgd():
    stack, spec = engine(), replace(BASE, training=Training("mlp", "sgd", 0.01, 16, 0.9))
    wanted = PlainLoop(stack).run(spec)
    np.testing.assert_allclose(PlainLoop(stack, graphed=True).run(spec), wanted, atol=1e-4)


def test_each_game_runs_from_the_old_model_to_the_new(eight):
    for federation in eight:
        games = utilities(federation)
        assert np.array_equal(games[1:, 0], games[:-1, -1])
        assert tuple(games[-1, -1]) == federation.scores
    assert eight[0].scores[0] > 0.8


def test_valuation_does_not_change_the_model(eight):
    for valuation in (
        ValuationSettings("none"),
        ValuationSettings(rule="neutral"),
        ValuationSettings("permutation", 14),
    ):
        others = engine().run([replace(spec, valuation=valuation) for spec in EIGHT])
        assert all(torch.equal(a.model, b.model) for a, b in zip(eight, others, strict=True))


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_results_depend_on_neither_order_nor_company(backend):
    strangers = [replace(spec, seed=5, alpha=9.0) for spec in EIGHT]
    eight = engine(backend=backend).run(EIGHT)
    mixed = engine(backend=backend).run(strangers + EIGHT[::-1])[8:][::-1]
    alone = [engine(backend=backend).run([spec])[0] for spec in EIGHT]
    assert all(same(a, b) and same(a, c) for a, b, c in zip(eight, mixed, alone, strict=True))


def test_pairing_and_replicates(eight):
    assert same(eight[0], eight[1])
    a, b, again, other = engine().run(
        [replace(spec, paired=False) for spec in EIGHT[:2]]
        + [replace(BASE, replicate=1), replace(BASE, seed=1)]
    )
    assert not same(a, b) and not same(again, eight[0])
    for federation in (a, b, again):
        assert federation.sizes == eight[0].sizes
        assert np.array_equal(utilities(federation)[0, 0], utilities(eight[0])[0, 0])
    assert other.sizes != eight[0].sizes


def test_a_neutral_game_is_fedavgs_until_the_paths_part(eight):
    (neutral,) = engine().run([replace(EIGHT[4], valuation=ValuationSettings(rule="neutral"))])
    np.testing.assert_allclose(utilities(neutral)[0], utilities(eight[0])[0], atol=1e-6)
    assert tuple(utilities(neutral)[1, 0]) == eight[4].games[0].outcome
    assert {game.rule for game in neutral.games} == {"FedAvg"}


def test_krums_ties_do_not_favour_a_client_number():
    specs = [replace(EIGHT[7], clients=2, rounds=1, seed=seed) for seed in range(30)]
    first_won = [
        utilities(f)[0, 3, 1] == pytest.approx(utilities(f)[0, 1, 1]) for f in engine().run(specs)
    ]
    assert 7 < sum(first_won) < 23


def test_a_diverged_run_stops_and_spares_its_neighbours(eight):
    wild = replace(BASE, strategy=builtin("FedAvgM", server_learning_rate=1e30))
    lost, *rest = engine().run([wild, *EIGHT])
    assert lost.diverged and len(lost.games) < 3
    assert all(same(a, b) and not a.diverged for a, b in zip(rest, eight, strict=True))


def test_a_free_rider_alone_changes_nothing():
    (federation,) = engine().run([replace(BASE, scenario=Scenario("free_rider", 2))])
    games = utilities(federation)
    np.testing.assert_allclose(games[:, 1 << 2], games[:, 0], atol=1e-6)
    assert np.argmin(sum(shapley(-game[:, 1]) for game in games)) == 2


def test_shared_work_is_done_once(monkeypatch):
    stack, jobs, scored = engine(), [], []
    train, score = stack.backend.train, stack.backend.score
    monkeypatch.setattr(
        stack.backend, "train", lambda js, *a: jobs.append(len(js)) or train(js, *a)
    )
    monkeypatch.setattr(
        stack.backend, "score", lambda ms, *a, **k: scored.append(len(ms)) or score(ms, *a, **k)
    )
    stack.run(EIGHT)
    assert jobs == [4, 7 * 4, 7 * 4]
    assert sum(scored) == 1 + 3 * (6 * 15 + 1 + 4)


def test_a_quarter_of_a_16_gb_card_holds_its_lanes():
    memory = usable_memory(16 * 2**30, 0.25)
    network = LeNet((3, 32, 32), 100)
    lanes, held = Hardware(torch.device("cpu"), memory).lanes(network, 64), []
    weights = [w.requires_grad_() for w in network.split(torch.randn(2, network.size))]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        network.logits(weights, network.prepare(torch.randn(2, 64, 3, 32, 32)))
    saved = sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}.values()
    )
    assert lanes >= 64
    assert lanes * saved / 2 < memory / 2


def test_a_torch_build_without_the_card_is_explained():
    assert "V100" in driver_problem((7, 0), ["sm_75", "sm_80", "sm_90a", "compute_120"])
    assert driver_problem((7, 0), ["sm_50", "sm_70", "sm_80"]) is None
    assert driver_problem((8, 9), ["sm_80", "sm_86"]) is None
    assert driver_problem((12, 0), ["sm_90", "compute_90"]) is None
