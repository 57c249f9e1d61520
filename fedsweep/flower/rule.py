"""Any Flower strategy class as a pure aggregation rule.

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

from fedsweep.errors import InputError, explain, unknown
from fedsweep.federation.settings import Strategy, Training
from fedsweep.federation.strategies import Aggregate, Updates
from fedsweep.flower.apis import LegacyApi, api_of, setting
from fedsweep.flower.copies import a_copy, outside_places
from fedsweep.flower.instructions import Sent, Unfollowable
from fedsweep.flower.isolation import isolated, reseed
from fedsweep.flower.standins import LegacyClients, MessageClients, Weights
from fedsweep.training.models import MLP
from fedsweep.training.network import Network

_ROUNDS_TRIED = 200


@dataclass(frozen=True)
class FlowerRule:
    """The strategy sees trainable parameters only; buffers are averaged by examples.

    A coalition of which it makes no model keeps the model from before the round.
    """

    strategy: Strategy
    network: Network
    lr: float = Training.lr
    """The clients' learning rate, which the strategy finds in its training config."""

    def asks(
        self, state: bytes | None, model: Tensor, number: int, draw: int, clients: int
    ) -> dict[int, Sent]:
        """The clients that it samples for a round, and the settings that it sends to each.

        It does the same again when it aggregates them.
        """
        with isolated():
            return self._configured(state, model, number, draw, clients)[2]

    def _configured(
        self, state: bytes | None, model: Tensor, number: int, draw: int, count: int
    ) -> tuple[Any, LegacyClients | MessageClients, dict[int, Sent]]:
        reseed(draw)
        before = _weights(self.network, model)
        server = _build(self.strategy, before) if state is None else pickle.loads(state)
        legacy = isinstance(api_of(type(server)), LegacyApi)
        clients = LegacyClients(count) if legacy else MessageClients(count, self.lr)
        return server, clients, clients.configure(server, number, before)

    def __call__(self, state: bytes | None, updates: Updates, members: np.ndarray) -> Aggregate:
        names, number = list(_weights(self.network, updates.model)), updates.round
        among = np.ones(len(updates.sizes), bool) if updates.present is None else updates.present
        nodes = np.flatnonzero(among).tolist()
        with isolated(), _cheap_collections():
            server, clients, asked = self._configured(
                state, updates.model, number, updates.draw, len(among)
            )
            api = api_of(type(server))
            replies = {
                k: clients.reply(
                    server, nodes[k], _weights(self.network, _sent(server, updates, k)), int(size)
                )
                for k, size in zip(
                    updates.order.tolist(), updates.sizes[updates.order], strict=True
                )
                if nodes[k] in asked
            }
            configured, models = cloudpickle.dumps(server), []
            for coalition in members:
                server, present = pickle.loads(configured), [k for k in replies if coalition[k]]
                aggregate = api.aggregate if len(present) == len(asked) else api.attempt
                reseed(updates.draw + 1)
                model = present and aggregate(server, number, [replies[k] for k in present], [])
                models.append(
                    _flat(clients.arrays(model, names), updates, present)
                    if model
                    else updates.model
                )
        return Aggregate(torch.stack(models), cloudpickle.dumps(server))


def _sent(server: Any, updates: Updates, client: int) -> Tensor:
    """A client's model. Flower's clipping divides by an update's length, so for it an update of
    nothing, as a free rider's, moves the largest weight by the least step that a float has.
    """
    model = updates.clients[client]
    if setting(server, "clipping_norm", "") and torch.equal(model, updates.model):
        model, largest = model.clone(), model[: updates.trainable].abs().argmax()
        model[largest] = model[largest].nextafter(model.new_zeros(()))
    return model


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """Bulyan collects garbage for every reply, which takes 0.2 s beside PyTorch's objects."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _weights(network: Network, model: Tensor) -> Weights:
    parts = zip(network.names, network.split(model.cpu()), np.cumsum(network.lengths), strict=True)
    return {name: part.numpy() for name, part, end in parts if end <= network.trainable}


def _flat(arrays: list[np.ndarray], updates: Updates, present: list[int]) -> Tensor:
    parameters = updates.send(np.concatenate(arrays, axis=None, dtype=np.float32))
    if len(parameters) != updates.trainable:
        raise InputError(
            f"the strategy returned {len(parameters):,} parameters for {updates.trainable:,}"
        )
    shares = updates.send(updates.sizes[present] / updates.sizes[present].sum())
    buffers = shares @ updates.clients[:, updates.trainable :][present].double()
    return torch.cat([parameters, buffers.float()])


def _build(strategy: Strategy, model: Weights) -> Any:
    kind, args = pkgutil.resolve_name(strategy.name), dict(strategy.args)
    legacy = isinstance(api_of(kind), LegacyApi)
    accepted, open_ended = _arguments(kind)
    if not open_ended:
        for key in args.keys() - set(accepted):
            raise unknown("argument", key, accepted)
    if strategy.inner:
        args["strategy"] = _build(strategy.inner, model)
    if legacy and "initial_parameters" in accepted:
        args["initial_parameters"] = ndarrays_to_parameters(list(model.values()))
    return kind(**args)


def _arguments(kind: type) -> tuple[list[str], bool]:
    """The names that a class takes, following ``**kwargs`` up; and whether it may take others."""
    names: list[str] = []
    open_ended = False
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [p.name for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
            open_ended = True
    return names, open_ended


def with_behaviour(strategy: Strategy, clients: int, rounds: int, lr: float) -> Strategy:
    """The strategy, marked as leaving clients out and as changing their training if it does.

    This is what a toy model that never moves shows. A setting that cannot be followed is refused.
    """
    network, asked = MLP((2,), 2), list[dict[int, Sent]]()
    rule, model = FlowerRule(strategy, network, lr), network.initial(0)
    try:
        with isolated():
            server, standins, first = rule._configured(None, model, 1, 0, clients)
            asked.append(first)
            for number in range(2, min(rounds, _ROUNDS_TRIED) + 1):
                asked.append(standins.configure(server, number, _weights(network, model)))
    except Unfollowable as error:
        raise InputError(f"cannot use the strategy {strategy.name}: {error}") from error
    except Exception:  # Whatever else is wrong with it is for ``check_strategy`` to say.
        pass
    usual = {"lr": lr, "proximal_mu": strategy.args.get("proximal_mu", 0)}.items()
    return replace(
        strategy,
        samples=any(len(each) < clients for each in asked) or None,
        instructs=any(sent.items() - usual for each in asked for sent in each.values()) or None,
    )


def check_strategy(strategy: Strategy, clients: int = 12) -> None:
    """Build the strategy and try a round of it on a toy model, so that it fails here and early."""
    network = MLP((2,), 2)
    rule = FlowerRule(strategy, network)
    models = torch.stack([network.initial(seed) for seed in range(clients + 1)])
    updates = Updates(
        models[0], models[1:], np.full(clients, 10), 1, np.arange(clients), network.trainable
    )
    with _explained(strategy, ""), isolated():
        cloudpickle.dumps(server := _build(strategy, _weights(network, updates.model)))

    def twice() -> list[Tensor]:
        """The same round two times over, leaving no trace in the user's module."""
        with a_copy(server, outside_places(server), {}):
            return [rule(None, updates, np.ones((1, clients), bool)).models[0] for _ in range(2)]

    # A user's class may rightly expect the user's model, so the toy convicts only Flower's own.
    own = strategy.name.startswith("flwr.")
    with _explained(strategy, ", whose clients reply with weights and example counts only"):
        try:
            (after, again), (afresh, _) = twice(), twice()
        except Exception as error:
            if own or isinstance(error, InputError):
                raise
            return
    if torch.equal(after, afresh) and not torch.equal(after, again):
        raise InputError(
            f"{strategy.name} keeps its state in a class attribute or a global, which every "
            "coalition and run would share; keep it in an attribute of self"
        )
    if own and torch.equal(after, updates.model):
        raise InputError(
            f"{strategy.name} makes no model of {clients} clients with these arguments"
        )


@contextmanager
def _explained(strategy: Strategy, context: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use the strategy {strategy.name}: {error}") from error
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            f"cannot use the strategy {strategy.name} in a sweep{context}: {explain(error)}"
        ) from error
