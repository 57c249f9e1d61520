"""Turns any Flower strategy class into a pure aggregation rule, for use in a sweep.

The server state is the pickled strategy. Every coalition is aggregated by a fresh copy of it, so
valuation cannot advance its moments.
"""

import gc
import inspect
import pickle
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
import torch
from flwr.common import ndarrays_to_parameters
from torch import Tensor

from fedsweep.errors import InputError, explain, unknown_name_error
from fedsweep.federation.settings import Strategy, Training
from fedsweep.federation.strategies import Aggregate, Updates
from fedsweep.flower.apis import LegacyApi, api_of, strategy_attribute
from fedsweep.flower.copies import isolated_copy, outside_places
from fedsweep.flower.instructions import Sent, Unfollowable
from fedsweep.flower.isolation import isolated
from fedsweep.flower.standins import LegacyClients, MessageClients, Weights
from fedsweep.seeds import seed_global_generators
from fedsweep.training.models import MLP
from fedsweep.training.network import Network

_ROUNDS_TRIED = 200
"""The most rounds for which a strategy is watched, to see how it treats its clients."""


@dataclass(frozen=True)
class FlowerRule:
    """An aggregation rule that is computed by a Flower strategy.

    The strategy sees only trainable parameters, and buffers are averaged by examples. A coalition
    of which it makes no model keeps the model from before the round.
    """

    strategy: Strategy
    network: Network
    lr: float = Training.lr
    """The clients' learning rate, which the strategy finds in its training config."""

    def asks(
        self, state: bytes | None, model: Tensor, number: int, draw: int, clients: int
    ) -> dict[int, Sent]:
        """Return the training settings that the strategy sends each client that it samples.

        The result is keyed by client number, out of ``clients`` in all. ``state`` is the pickled
        strategy, or None at first, and ``model`` is the flat global model of round ``number``.
        ``draw`` seeds the sampling, so the strategy samples the same clients again when it
        aggregates.
        """
        with isolated():
            return self._configure_round(state, model, number, draw, clients)[2]

    def _configure_round(
        self, state: bytes | None, model: Tensor, number: int, draw: int, count: int
    ) -> tuple[Any, LegacyClients | MessageClients, dict[int, Sent]]:
        """Build or unpickle the strategy, and let it configure a round for ``count`` clients.

        Return the strategy, the stand-in clients, and the settings that each sampled client is
        sent.

        ``state`` is the pickled strategy, or None to build one. ``model`` is the flat global model
        of round ``number``, and ``draw`` seeds the sampling.
        """
        seed_global_generators(draw)
        before = _parameters_by_name(self.network, model)
        server = _build_strategy(self.strategy, before) if state is None else pickle.loads(state)
        legacy = isinstance(api_of(type(server)), LegacyApi)
        clients = LegacyClients(count) if legacy else MessageClients(count, self.lr)
        return server, clients, clients.configure(server, number, before)

    def __call__(self, state: bytes | None, updates: Updates, members: np.ndarray) -> Aggregate:
        """Aggregate each coalition's updates with a fresh copy of the Flower strategy.

        ``state`` is the pickled strategy, or None at first. ``members`` is a boolean matrix
        (coalitions, clients). Return a model for each coalition and, as the new state, the pickled
        copy that aggregated the last one.
        """
        names = list(_parameters_by_name(self.network, updates.model))
        took_part = updates.present
        if took_part is None:
            took_part = np.ones(len(updates.sizes), bool)
        client_numbers = np.flatnonzero(took_part).tolist()
        with isolated(), _cheap_collections():
            server, clients, asked = self._configure_round(
                state, updates.model, updates.round, updates.draw, len(took_part)
            )
            api = api_of(type(server))
            replies = {}
            for k in updates.order.tolist():
                if client_numbers[k] in asked:
                    weights = _parameters_by_name(self.network, _model_sent(server, updates, k))
                    size = int(updates.sizes[k])
                    replies[k] = clients.reply(server, client_numbers[k], weights, size)
            configured = cloudpickle.dumps(server)
            models = []
            for coalition in members:
                server = pickle.loads(configured)
                present = [k for k in replies if coalition[k]]
                # A strategy may fail on a part of its clients, but not on all that it asked.
                aggregate = api.aggregate if len(present) == len(asked) else api.try_aggregate
                seed_global_generators(updates.draw + 1)
                model = None
                if present:
                    model = aggregate(server, updates.round, [replies[k] for k in present], [])
                if model:
                    models.append(_flat_model(clients.arrays(model, names), updates, present))
                else:
                    models.append(updates.model)
        return Aggregate(torch.stack(models), cloudpickle.dumps(server))


def _model_sent(server: Any, updates: Updates, client: int) -> Tensor:
    """Return the flat model of client number ``client`` in ``updates``, to give to Flower.

    It is unchanged, with one exception. Flower's clipping divides by an update's length. So if the
    strategy ``server`` clips and the update is zero, as a free rider's is, the result is a copy
    whose largest weight is moved by the least step that a float has.
    """
    model = updates.clients[client]
    if strategy_attribute(server, "clipping_norm", "") and torch.equal(model, updates.model):
        largest = model[: updates.trainable].abs().argmax()
        model = model.clone()
        model[largest] = model[largest].nextafter(model.new_zeros(()))
    return model


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """Hide existing objects from the garbage collector for the length of the block.

    Flower's Bulyan collects garbage for every reply, which takes 0.2 s beside PyTorch's objects.
    """
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _parameters_by_name(network: Network, model: Tensor) -> Weights:
    """Return the trainable parameters in a flat model, as NumPy arrays by name."""
    parts = zip(network.names, network.split(model.cpu()), np.cumsum(network.lengths), strict=True)
    return {name: part.numpy() for name, part, end in parts if end <= network.trainable}


def _flat_model(arrays: list[np.ndarray], updates: Updates, present: list[int]) -> Tensor:
    """Return one flat model vector, from the parameter ``arrays`` that a strategy aggregated.

    The strategy never sees buffers, such as batch normalisation's. So they are averaged by examples
    over the clients in ``updates`` whose indices are in ``present``, and appended.
    """
    parameters = updates.send(np.concatenate(arrays, axis=None, dtype=np.float32))
    if len(parameters) != updates.trainable:
        raise InputError(
            f"the strategy returned {len(parameters):,} parameters for {updates.trainable:,}"
        )
    shares = updates.send(updates.sizes[present] / updates.sizes[present].sum())
    buffers = shares @ updates.clients[:, updates.trainable :][present].double()
    return torch.cat([parameters, buffers.float()])


def _build_strategy(strategy: Strategy, model: Weights) -> Any:
    """Import and construct a Flower strategy and any that it wraps, for this initial model."""
    strategy_class = pkgutil.resolve_name(strategy.name)
    args = dict(strategy.args)
    legacy = isinstance(api_of(strategy_class), LegacyApi)
    accepted, open_ended = _accepted_arguments(strategy_class)
    unexpected = [key for key in args if key not in accepted]
    if unexpected and not open_ended:
        raise unknown_name_error("argument", unexpected[0], accepted)
    if strategy.inner:
        args["strategy"] = _build_strategy(strategy.inner, model)
    if legacy and "initial_parameters" in accepted:
        args["initial_parameters"] = ndarrays_to_parameters(list(model.values()))
    return strategy_class(**args)


def _accepted_arguments(strategy_class: type) -> tuple[list[str], bool]:
    """Return the names of a class's arguments, and whether it may take others too.

    Where a constructor has ``**kwargs``, the arguments of its base classes count as well.
    """
    names: list[str] = []
    open_ended = False
    for base in strategy_class.__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
            open_ended = True
    return names, open_ended


def with_behaviour(strategy: Strategy, clients: int, rounds: int, lr: float) -> Strategy:
    """Return a copy of a Flower strategy's description with two flags filled in.

    ``samples`` is set if it leaves some of the ``clients`` out of a round, and ``instructs`` if it
    sends them settings that change their training, such as another learning rate than ``lr``. That
    is found by letting it configure up to ``rounds`` rounds for a toy model that never moves. A
    strategy that sends a setting that clients cannot follow is refused.
    """
    network = MLP((2,), 2)
    rule = FlowerRule(strategy, network, lr)
    model = network.initial(0)
    asked_by_round: list[dict[int, Sent]] = []
    try:
        with isolated():
            server, standins, first = rule._configure_round(None, model, 1, 0, clients)
            asked_by_round.append(first)
            for number in range(2, min(rounds, _ROUNDS_TRIED) + 1):
                weights = _parameters_by_name(network, model)
                asked_by_round.append(standins.configure(server, number, weights))
    except Unfollowable as error:
        raise InputError(f"cannot use the strategy {strategy.name}: {error}") from error
    except (Exception, SystemExit):  # Whatever else is wrong is for ``check_strategy`` to say.
        pass
    usual = {"lr": lr, "proximal_mu": strategy.args.get("proximal_mu", 0)}
    samples = any(len(asked) < clients for asked in asked_by_round)
    instructs = any(
        sent.items() - usual.items() for asked in asked_by_round for sent in asked.values()
    )
    # None, unlike False, leaves a run's id as it is.
    return replace(strategy, samples=samples or None, instructs=instructs or None)


def check_strategy(strategy: Strategy, clients: int = 12) -> None:
    """Build a Flower strategy and try a round on a toy model, so that a faulty one fails early."""
    network = MLP((2,), 2)
    rule = FlowerRule(strategy, network)
    models = torch.stack([network.initial(seed) for seed in range(clients + 1)])
    updates = Updates(
        models[0], models[1:], np.full(clients, 10), 1, np.arange(clients), network.trainable
    )
    with _blaming_strategy(strategy, ""), isolated():
        server = _build_strategy(strategy, _parameters_by_name(network, updates.model))
        cloudpickle.dumps(server)

    def play_round_twice() -> list[Tensor]:
        """Return the models of one round played twice, leaving no trace in the user's module."""
        with isolated_copy(server, outside_places(server), {}):
            return [rule(None, updates, np.ones((1, clients), bool)).models[0] for _ in range(2)]

    # A user's class may rightly expect the user's model, so the toy convicts only Flower's own.
    is_flowers = strategy.name.startswith("flwr.")
    with _blaming_strategy(strategy, ", whose clients reply with weights and example counts only"):
        try:
            after, again = play_round_twice()
            afresh, _ = play_round_twice()
        except Exception as error:
            if is_flowers or isinstance(error, InputError):
                raise
            return
    if torch.equal(after, afresh) and not torch.equal(after, again):
        raise InputError(
            f"{strategy.name} keeps its state in a class attribute or a global, which every "
            "coalition and run would share; keep it in an attribute of self"
        )
    if is_flowers and torch.equal(after, updates.model):
        raise InputError(
            f"{strategy.name} makes no model of {clients} clients with these arguments"
        )


@contextmanager
def _blaming_strategy(strategy: Strategy, context: str) -> Iterator[None]:
    """Turn any error in the ``with`` block into an ``InputError`` that names the strategy.

    The message is "cannot use the strategy NAME: CAUSE". If the error was not an ``InputError``
    already, "in a sweep" and the phrase ``context``, which may be empty, follow the name.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use the strategy {strategy.name}: {error}") from error
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        raise InputError(
            f"cannot use the strategy {strategy.name} in a sweep{context}: {explain(error)}"
        ) from error
