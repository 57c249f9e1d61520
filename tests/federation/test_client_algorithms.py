"""SCAFFOLD, FedNova, schedules and local steps, against plain loops written from their sources."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedsweep import InputError
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training, ValuationSettings
from fedsweep.runner.configs import read_study
from fedsweep.sweep.executor import FederationExecutor
from fedsweep.training.backends.cuda.card import Card
from tests.support import TINY, engine
from tests.training.backends.cuda.test_kernels import EMULATED, kernels
from tests.training.reference import GPU, exactly
from workflows.emulator.card import Emulator

SGD = Training("mlp", "sgd", 0.05, 16)
BASE = RunSpec("toy", 3, 3, 1.0, 0, 2, builtin("FedAvg"), training=SGD)


@pytest.fixture(
    scope="module",
    params=[
        *("kernels", "stacked", "single"),
        pytest.param("emulator", marks=EMULATED),
        pytest.param("card", marks=GPU),
    ],
)
def stack(request):
    if request.param in ("emulator", "card"):
        from fedsweep.training.hardware import Hardware

        device = torch.device("cpu" if request.param == "emulator" else "cuda")
        card = Emulator() if request.param == "emulator" else Card.of(device)
        plain = engine(backend="plain", hardware=Hardware(device))
        return Engine(kernels(card, plain.network, plain.data))
    found = engine(backend="auto" if request.param == "kernels" else "plain")
    if request.param == "single":
        found.backend.stacked = False
    return found


def batches(spec, number, k, client):
    """Epoch after epoch without end, in the order that the run's seed gives."""
    rng, size = np.random.default_rng(spec.batch_seed(number, k)), spec.training.batch_size
    while True:
        rows = client.rows[rng.permutation(len(client.rows))]
        yield from (rows[at : at + size] for at in range(0, len(rows), size))


def gradient(stack, weights, rows):
    module, device = exactly(stack.backend, weights), weights.device
    x = stack.data.batch(torch.tensor(rows, device=device)[None], None)[0].double()
    y = torch.tensor(stack.data.dataset.y_train[rows], device=device)
    loss = functional.cross_entropy(module(x), y)
    return parameters_to_vector(torch.autograd.grad(loss, list(module.parameters())))


def train(stack, spec, number, k, x, lr=None, correction=0):
    """A client's model, and its number of steps."""
    client, training, y = stack.clients(spec)[k], spec.training, x.clone().requires_grad_()
    steps = training.local_steps or spec.local_epochs * -(-len(client.rows) // training.batch_size)
    optimizer = torch.optim.SGD([y], lr or training.lr, training.momentum or 0)
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam([y], training.lr)
    for rows in islice(batches(spec, number, k, client), steps):
        y.grad = gradient(stack, y.detach(), rows) + correction
        optimizer.step()
    return y.detach(), steps


def beginning(stack, spec):
    start = stack.start(spec)
    return start.model.double(), torch.tensor(start.sizes, device=start.model.device).double()


def check(stack, spec, wanted, tolerance=1e-3):
    """It must also be told from FedAvg with whole epochs at a constant rate."""
    plain = replace(spec.training, schedule=None, schedule_rate=None, local_steps=None)
    ours, other = stack.run([spec, replace(spec, strategy=builtin("FedAvg"), training=plain)])
    travelled = (wanted - beginning(stack, spec)[0]).norm()
    assert (ours.model - wanted).norm() < tolerance * travelled
    assert (other.model - wanted).norm() > 5 * tolerance * travelled
    return ours


@pytest.mark.parametrize(
    ("args", "changes"),
    [
        ({"weighted": False, "server_learning_rate": 0.7}, {}),
        ({"weighted": False}, {"participation": 2, "rounds": 4}),
        ({}, {"training": replace(SGD, local_steps=5)}),
        ({}, {"training": Training("mlp", "adam", 0.002, 16)}),
    ],
)
def test_scaffold_is_its_papers_algorithm_1(stack, args, changes):
    spec = replace(BASE, strategy=builtin("SCAFFOLD", **args), **changes)
    (x, sizes), (run,) = beginning(stack, spec), stack.run([spec])
    p = sizes / sizes.sum() if args.get("weighted", True) else torch.full_like(sizes, 1 / 3)
    c, own = torch.zeros_like(x), [torch.zeros_like(x)] * 3
    for number, game in enumerate(run.games, start=1):
        moves, changed = 0, 0
        for k in game.participants:
            y, steps = train(stack, spec, number, k, x, correction=c - own[k])
            new = own[k] - c + (x - y) / (steps * spec.training.lr)  # Option II.
            if spec.training.optimizer == "adam":  # Option I.
                new = gradient(stack, x, stack.clients(spec)[k].rows)
            moves, changed, own[k] = moves + p[k] * (y - x), changed + p[k] * (new - own[k]), new
        x = x + args.get("server_learning_rate", 1) * moves / p[list(game.participants)].sum()
        c = c + changed
    check(stack, spec, x, 1e-3 if spec.training.optimizer == "sgd" else 5e-3)


def test_with_momentum_a_control_is_still_a_gradient(stack):
    """At a tiny rate and with whole batches, every step has the gradient at the start."""
    training = Training("mlp", "sgd", 1e-4, 150, momentum=0.9, local_steps=7)
    spec = replace(BASE, rounds=1, strategy=builtin("SCAFFOLD"), training=training)
    (run,), x = stack.run([spec]), beginning(stack, spec)[0]
    for control, client in zip(run.server, stack.clients(spec), strict=True):
        wanted = gradient(stack, x, client.rows)
        assert (control - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_fednova_normalises_each_update_by_its_steps(stack, momentum):
    training = replace(SGD, lr=0.01, momentum=momentum)
    spec = replace(BASE, strategy=builtin("FedNova"), training=training)
    x, sizes = beginning(stack, spec)
    for number in range(1, 4):
        direction, effective = 0, 0
        for k, p in enumerate(sizes / sizes.sum()):
            y, steps = train(stack, spec, number, k, x)
            # The weight of step j's gradient in the whole update, summed.
            a = sum(momentum**i for j in range(steps) for i in range(steps - j))
            direction, effective = direction + p * (x - y) / a, effective + p * a
        x = x - effective * direction
    check(stack, spec, x)


SCHEDULERS = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("settings", "scheduler"),
    [
        ({"schedule": {"kind": "exponential", "rate": 0.5}}, (SCHEDULERS.ExponentialLR, 0.5)),
        ({"schedule": {"kind": "step", "rate": 0.1, "every": 2}}, (SCHEDULERS.StepLR, 2, 0.1)),
        ({"schedule": "cosine"}, (SCHEDULERS.CosineAnnealingLR, 3)),
        ({"local_steps": 4}, (SCHEDULERS.ExponentialLR, 1.0)),
    ],
)
def test_schedules_and_local_steps(stack, settings, scheduler):
    given = {"optimizer": "sgd", "lr": 0.05, "momentum": 0, "batch_size": 16, **settings}
    training = read_study(TINY | {"training": given}).identified()[0].spec.training
    spec = replace(BASE, training=training)
    x, sizes = beginning(stack, spec)
    clock = torch.optim.SGD([torch.zeros(1)], 0.05)
    rates = scheduler[0](clock, *scheduler[1:])
    for number in range(1, 4):
        models = [train(stack, spec, number, k, x, *rates.get_last_lr())[0] for k in range(3)]
        x = sizes / sizes.sum() @ torch.stack(models)
        clock.step()
        rates.step()
    check(stack, spec, x)


def test_runs_of_other_lengths_do_not_share_a_cosine_schedule():
    short = replace(BASE, training=replace(SGD, schedule="cosine"))
    specs = [short, replace(short, rounds=5)]
    for together, spec in zip(engine().run(specs), specs, strict=True):
        assert torch.equal(together.model, engine().run([spec])[0].model)


@pytest.mark.parametrize("name", ["SCAFFOLD", "FedNova"])
def test_valuation_leaves_training_alone(name):
    spec = replace(BASE, strategy=builtin(name))
    ways = ValuationSettings("none"), ValuationSettings(), ValuationSettings(rule="neutral")
    unvalued, *others = (engine().run([replace(spec, valuation=way)])[0] for way in ways)
    assert all(torch.equal(other.model, unvalued.model) for other in others)
    (retrained,) = engine().run([replace(spec, valuation=ValuationSettings(rule="retrain"))])
    assert retrained.scores[0] == unvalued.scores


def test_controls_survive_a_checkpoint():
    changes = {"strategies": ["SCAFFOLD"], "seeds": 1, "participation": 2}
    study = read_study(TINY | changes | {"valuation": {"rule": ["own", "retrain"]}})
    runs = study.identified()
    specs, data = [run.spec for run in runs], study.data_for(runs[0].group)

    def finished(restart):
        executor = FederationExecutor(specs, data, 0)
        states = list(map(executor.start, specs))
        for _ in range(3):
            if restart:
                saved = executor.dump({state.spec.run_id: state for state in states})
                states = list((executor := FederationExecutor(specs, data, 0)).load(saved).values())
            states = list(executor.advance(states))
        return executor.results(states)["coalition_loss"].to_list()

    assert finished(restart=True) == finished(restart=False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"training": {"schedule": "exponential"}}, "kind: exponential, rate: R"),
        ({"training": {"schedule": {"kind": "step", "rate": 0.5}}}, "every: ROUNDS"),
        ({"training": {"local_steps": 5}, "local_epochs": [1, 2]}, "takes the place of"),
        ({"local_epochs": None}, "'local_epochs' is required, or else training.local_steps"),
        ({"strategies": [{"name": "FedRandom", "pool": ["SCAFFOLD"]}]}, "SCAFFOLD is not one"),
    ],
)
def test_bad_settings_are_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        read_study(TINY | changes)


def test_local_steps_need_no_local_epochs():
    grid = {"local_epochs": None, "grid": {"training.local_steps": [5, 50]}}
    runs = read_study(TINY | grid).identified()
    assert len({run.run_id for run in runs}) == 8
    assert {run.axes["local_epochs"] for run in runs} == {None}
