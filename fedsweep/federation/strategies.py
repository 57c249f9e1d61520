"""Aggregation strategies as pure functions, batched over coalitions.

Each maps (server state, the round's updates, coalitions) to a model per coalition and a new state.
Training passes the grand coalition alone and keeps the state; valuation throws it away.

``fedsweep.builtin_strategies`` says which strategy uses which rule, and with which arguments.
"""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedsweep.builtin_strategies import STRATEGIES, paper_strategies
from fedsweep.federation.settings import Strategy

if TYPE_CHECKING:
    from torch import Tensor

PAPER_STRATEGIES = tuple(paper_strategies())
"""The names of the eight strategies that the reproduced paper compares."""


@dataclass(frozen=True)
class Updates:
    """A round's inputs: the global model (P,), and the clients' models (K, P) and sizes (K,).

    The first ``trainable`` of the P entries are parameters; the rest are buffers, which no server
    optimiser steps. ``order`` is a permutation of the clients that settles ties. ``draw`` is a
    random number for rules that need one. Rounds count from 1. Where these are only some of a
    federation's clients, ``present`` marks them among all. ``steps`` are each client's effective
    local steps, and ``controls`` are SCAFFOLD's after this round's training.
    """

    model: Tensor
    clients: Tensor
    sizes: np.ndarray
    round: int
    order: np.ndarray
    trainable: int
    draw: int = 0
    present: np.ndarray | None = None
    steps: Sequence[float] = ()
    controls: Tensor | None = None

    @cached_property
    def distances(self) -> Tensor:
        """Squared distances between clients, from differences: no cancellation, and symmetric."""
        weights = self.clients[:, : self.trainable].double()
        upper = _stack([(weights - one).square_().sum(1) for one in weights]).triu()
        return upper + upper.T

    def send(self, array: np.ndarray) -> Tensor:
        import torch

        return torch.from_numpy(array.copy()).to(self.model.device, non_blocking=True)


def _stack(rows: list[Tensor]) -> Tensor:
    import torch

    return torch.stack(rows)


class Aggregate(NamedTuple):
    """A model per coalition; or, where a rule only picks clients, each coalition's pick."""

    models: Tensor
    state: Any = None
    picks: Tensor | None = None

    def each(self) -> Tensor:
        """A model per coalition, either way."""
        return self.models if self.picks is None else self.models.index_select(0, self.picks)


Rule = Callable[[Any, Updates, np.ndarray], Aggregate]
"""(state, updates, non-empty coalitions as a boolean C × K matrix). The first state is None."""


def fed_avg(state: Any, updates: Updates, members: np.ndarray) -> Aggregate:
    """The mean weighted by examples (McMahan et al., 2017)."""
    weights = members * updates.sizes
    return Aggregate(_mix(updates.send(weights / weights.sum(1, keepdims=True)), updates))


def fed_prox(state: Any, updates: Updates, members: np.ndarray, *, proximal_mu: float) -> Aggregate:
    """Average as FedAvg does. FedProx's ``proximal_mu`` changes only how the clients train."""
    return fed_avg(state, updates, members)


def _mix(weights: Tensor, updates: Updates) -> Tensor:
    # In double precision, which also keeps TF32 away from the weights themselves.
    return (weights @ updates.clients.double()).to(updates.clients.dtype)


def _server_step(
    updates: Updates, members: np.ndarray, optimiser: Callable[[Tensor], tuple[Tensor, Any]]
) -> Aggregate:
    """Move the parameters by the step that ``optimiser`` makes of the mean update."""
    models, count = fed_avg(None, updates, members).models, updates.trainable
    parameters, before = models[:, :count], updates.model[:count]
    step, state = optimiser(parameters - before)
    parameters.copy_(step).add_(before)
    return Aggregate(models, state)


def fed_avg_m(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    *,
    server_learning_rate: float,
    server_momentum: float,
) -> Aggregate:
    """Server momentum (Hsu et al., 2019)."""

    def optimiser(delta: Tensor) -> tuple[Tensor, Tensor]:
        velocity = delta if state is None else server_momentum * state + delta
        return server_learning_rate * velocity, velocity

    return _server_step(updates, members, optimiser)


def scaffold(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    *,
    server_learning_rate: float,
    weighted: bool,
) -> Aggregate:
    """The server's side of SCAFFOLD (Karimireddy et al., 2020)."""
    sizes = updates.sizes if weighted else np.ones_like(updates.sizes)
    return _server_step(
        replace(updates, sizes=sizes),
        members,
        lambda delta: (server_learning_rate * delta, updates.controls),
    )


def fed_nova(state: Any, updates: Updates, members: np.ndarray) -> Aggregate:
    """The mean update for one local step, times the mean number of steps (Wang et al., 2020)."""
    shares, steps = members * updates.sizes, np.array(updates.steps)
    shares = shares / shares.sum(1, keepdims=True)
    weights = updates.send(shares / steps * (shares @ steps)[:, None])
    moves = (updates.clients - updates.model)[:, : updates.trainable].double()
    return _server_step(updates, members, lambda _: (weights @ moves, None))


def fed_adagrad(
    state: Any, updates: Updates, members: np.ndarray, *, eta: float, tau: float
) -> Aggregate:
    """Apply the clients' mean update with Adagrad on the server (Reddi et al., 2021)."""

    def second_moment(previous: Any, square: Tensor) -> Tensor:
        return previous + square

    return _adaptive_step(state, updates, members, second_moment, eta=eta, tau=tau, beta_1=0.0)


def fed_adam(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    *,
    eta: float,
    tau: float,
    beta_1: float,
    beta_2: float,
    bias_correction: bool,
) -> Aggregate:
    """Apply the clients' mean update with Adam on the server (Reddi et al., 2021)."""
    if bias_correction:
        steps = state[2] if state else 0
        # Flower's exponent is the round plus one.
        eta *= math.sqrt(1 - beta_2 ** (steps + 2)) / (1 - beta_1 ** (steps + 2))

    def second_moment(previous: Any, square: Tensor) -> Tensor:
        return beta_2 * previous + (1 - beta_2) * square

    return _adaptive_step(state, updates, members, second_moment, eta=eta, tau=tau, beta_1=beta_1)


def fed_yogi(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    *,
    eta: float,
    tau: float,
    beta_1: float,
    beta_2: float,
) -> Aggregate:
    """Apply the clients' mean update with Yogi on the server (Reddi et al., 2021)."""

    def second_moment(previous: Any, square: Tensor) -> Tensor:
        return previous - (1 - beta_2) * square * (previous - square).sign()

    return _adaptive_step(state, updates, members, second_moment, eta=eta, tau=tau, beta_1=beta_1)


def _adaptive_step(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    second_moment: Callable[[Any, Tensor], Tensor],
    *,
    eta: float,
    tau: float,
    beta_1: float,
) -> Aggregate:
    """Move each coalition's model by ``eta * m / (sqrt(v) + tau)``, with moments that start at
    zero.

    ``second_moment`` returns the new v from the previous v and the squared mean update. The state
    is m, v and the number of steps taken.
    """
    previous_m, previous_v, steps = state or (0.0, 0.0, 0)

    def optimiser(delta: Tensor) -> tuple[Tensor, Any]:
        m = beta_1 * previous_m + (1 - beta_1) * delta
        v = second_moment(previous_v, delta * delta)
        return eta * m / (v.sqrt() + tau), (m, v, steps + 1)

    return _server_step(updates, members, optimiser)


def trimmed_mean(
    state: Any, updates: Updates, members: np.ndarray, *, beta: float | None = None
) -> Aggregate:
    """The unweighted coordinate-wise trimmed mean, or with no ``beta`` the median (Yin, 2018)."""
    models, clients = [], updates.clients.unbind()
    for coalition in members.tolist():
        rows = list(compress(clients, coalition))
        cut = (len(rows) - 1) // 2 if beta is None else int(beta * len(rows))
        kept = _sorted(rows)[cut:-cut] if cut else rows
        models.append(sum(kept[1:], kept[0]) / len(kept))
    return Aggregate(_stack(models))


def _sorted(rows: list[Tensor]) -> list[Tensor]:
    """Sort each coordinate. For a few rows, a network of minima and maxima is many times faster."""
    if len(rows) > 16:
        return list(_stack(rows).sort(dim=0).values)
    rows = list(rows)
    for sweep in range(len(rows)):
        for i in range(sweep % 2, len(rows) - 1, 2):
            rows[i : i + 2] = rows[i].minimum(rows[i + 1]), rows[i].maximum(rows[i + 1])
    return rows


def krum(
    state: Any,
    updates: Updates,
    members: np.ndarray,
    *,
    num_malicious_nodes: int,
    num_nodes_to_select: int = 1,
) -> Aggregate:
    """The client nearest its neighbours, or the mean of several such (Blanchard et al., 2017)."""
    count = members.sum(1)
    clients = np.arange(members.shape[1])
    neighbours = np.minimum(np.maximum(1, count - num_malicious_nodes - 2), count - 1)
    outside = updates.send(~members)
    nearest = updates.distances.masked_fill(outside[:, None, :], math.inf).sort(dim=2).values
    # Position 0 is the client itself, at distance zero.
    counted = updates.send(clients <= neighbours[:, None])[:, None, :]
    scores = nearest.where(counted, 0).sum(2).masked_fill(outside, math.inf)
    order = updates.send(updates.order)
    ranking = order[scores[:, order].argsort(dim=1, stable=True)]
    if num_nodes_to_select == 1:
        return Aggregate(updates.clients, picks=ranking[:, 0])
    chosen = (ranking.argsort(dim=1) < num_nodes_to_select) & ~outside
    weights = chosen * updates.send(updates.sizes).double()
    return Aggregate(_mix(weights / weights.sum(1, keepdim=True), updates))


def fed_random(
    state: Any, updates: Updates, members: np.ndarray, *, pool: list[dict[str, Any]]
) -> Aggregate:
    """A rule drawn anew each round (Geimer et al., 2026).

    Every rule keeps a state of its own, which advances only in the rounds that draw it.
    """
    states, index = state or {}, updates.draw % len(pool)
    result = rule_for(_member(pool[index]))(states.get(index), updates, members)
    return result._replace(state=states | {index: result.state})


def _member(entry: dict[str, Any]) -> Strategy:
    return Strategy(entry["name"], {key: value for key, value in entry.items() if key != "name"})


def rule_name(strategy: Strategy, updates: Updates) -> str:
    """Return the name of the strategy that aggregates this round: its own, or the one it draws."""
    entry = strategy.table_entry
    if entry and entry.drawn_strategy:
        return entry.drawn_strategy(strategy.args, updates.draw)
    return strategy.name


def rule_for(strategy: Strategy) -> Rule:
    """Return a built-in strategy's aggregation rule, with the strategy's arguments bound."""
    strategy = strategy.simplest()
    return partial(_imported_rule(STRATEGIES[strategy.name].rule), **strategy.args)


@cache
def _imported_rule(path: str) -> Callable[..., Aggregate]:
    """Return the function at an import path."""
    return pkgutil.resolve_name(path)
