"""The aggregation rules of the built-in strategies, as pure functions batched over coalitions.

A rule takes the server's state, the round's updates and a matrix of coalitions. It returns a model
for each coalition, and a new state. Training passes only the grand coalition and keeps the new
state. Valuation passes many coalitions and throws the state away.

``fedsweep.builtin_strategies`` says which strategy uses which rule, and with which arguments.
Importing this module does not load PyTorch.
"""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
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
_WEIGHTS_IN_DOUBLE = 2**20
"""How many weights of each client are converted to double precision at a time, to save memory."""


@dataclass(frozen=True)
class Updates:
    """What the server has in one round: the global model, and the models of K clients.

    A model is a flat vector of P weights.
    """

    model: Tensor
    """The global model before the round, of shape (P,)."""
    clients: Tensor
    """The clients' models after their local training, of shape (K, P)."""
    sizes: np.ndarray
    """Each client's number of training examples."""
    round: int
    """The round's number, from 1."""
    order: np.ndarray
    """A permutation of the clients that settles ties."""
    trainable: int
    """How many leading weights are parameters. The rest are buffers, which no optimiser steps."""
    draw: int = 0
    """A random integer, for rules that need one."""
    present: np.ndarray | None = None
    """A mask over all of the federation's clients that marks the K who took part."""
    steps: Sequence[float] = ()
    """Each client's effective number of local steps."""
    controls: Tensor | None = None
    """The clients' control variates after this round's training, if the strategy has any."""

    @cached_property
    def distances(self) -> Tensor:
        """The squared Euclidean distances between the clients' parameters, of shape (K, K)."""
        parts = []
        for block in self.clients[:, : self.trainable].split(_WEIGHTS_IN_DOUBLE, dim=1):
            weights = block.double()
            # Squaring differences avoids cancellation, and mirroring a triangle ensures symmetry.
            parts.append(_stack([(weights - client).square_().sum(1) for client in weights]))
        upper = _stack(parts).sum(0).triu()
        return upper + upper.T

    def moves_by_block(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield blocks of the parameters, each with the clients' changes to it (K, block).

        The changes are in double precision, in which a large model's would not fit all at once.
        """
        for start in range(0, self.trainable, _WEIGHTS_IN_DOUBLE):
            block = slice(start, min(start + _WEIGHTS_IN_DOUBLE, self.trainable))
            yield block, self.clients[:, block].double().sub_(self.model[block])

    def send(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device that holds the models, without waiting for that device."""
        import torch

        return torch.from_numpy(array.copy()).to(self.model.device, non_blocking=True)


def _stack(rows: list[Tensor]) -> Tensor:
    """Call ``torch.stack``, importing PyTorch only now."""
    import torch

    return torch.stack(rows)


class Aggregate(NamedTuple):
    """What an aggregation rule returns: a model for each coalition, and the server's new state.

    Usually ``models`` has a row for each coalition. A rule that only picks one client, as Krum
    does, gives the clients' models instead, and in ``picks`` the row that each coalition picks.
    """

    models: Tensor
    state: Any = None
    picks: Tensor | None = None

    def each(self) -> Tensor:
        """Return each coalition's model, as a matrix of shape (coalitions, weights)."""
        return self.models if self.picks is None else self.models.index_select(0, self.picks)


Rule = Callable[[Any, Updates, np.ndarray], Aggregate]
"""An aggregation rule, called with ``(state, updates, members)``.

``state`` is None in the first round. ``members`` is a boolean matrix of shape (coalitions,
clients), in which no coalition is empty.
"""


def fed_avg(state: Any, updates: Updates, members: np.ndarray) -> Aggregate:
    """Average each coalition's models, weighted by examples (McMahan et al., 2017).

    ``members`` is a boolean matrix (coalitions, clients) that selects among the clients in
    ``updates``, and the result has a model for each row. The server's ``state`` is not used.
    """
    weights = members * updates.sizes
    return Aggregate(_weighted_sums(updates.send(weights / weights.sum(1, keepdims=True)), updates))


def fed_prox(state: Any, updates: Updates, members: np.ndarray, *, proximal_mu: float) -> Aggregate:
    """Average as FedAvg does. FedProx's ``proximal_mu`` changes only how the clients train.

    ``members`` is a boolean matrix (coalitions, clients) that selects among the clients in
    ``updates``, and the result has a model for each row. The server's ``state`` is not used.
    """
    return fed_avg(state, updates, members)


def _weighted_sums(weights: Tensor, updates: Updates) -> Tensor:
    """Return a weighted sum of the clients' models for each row of ``weights``.

    ``weights`` is (sums, clients), and the models are the flat vectors in ``updates.clients``. The
    result is (sums, parameters).
    """
    # In double precision, which also keeps TF32 away from the weights themselves.
    sums = updates.clients.new_empty(len(weights), updates.clients.shape[1])
    for start in range(0, sums.shape[1], _WEIGHTS_IN_DOUBLE):
        block = slice(start, start + _WEIGHTS_IN_DOUBLE)
        sums[:, block] = weights @ updates.clients[:, block].double()
    return sums


def _server_step(
    updates: Updates, members: np.ndarray, optimiser: Callable[[Tensor], tuple[Tensor, Any]]
) -> Aggregate:
    """Average each coalition's updates, and apply a server optimiser's step to the result.

    ``members`` is a boolean matrix (coalitions, clients) that selects among the clients in
    ``updates``. ``optimiser`` is given the coalitions' mean updates (coalitions, parameters), and
    returns the steps to add to the global model, and its new state. Buffers are only averaged. The
    result holds a model for each coalition, and that state.
    """
    models = fed_avg(None, updates, members).models
    parameters = models[:, : updates.trainable]
    before = updates.model[: updates.trainable]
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
    """Apply the clients' mean update with momentum on the server (Hsu et al., 2019).

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients), and
    the new velocity. ``state`` is the previous velocity, or None in the first round.
    """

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
    """Apply the clients' mean update as SCAFFOLD's server does (Karimireddy et al., 2020).

    The mean is weighted by examples if ``weighted`` is set. The new state is the clients' control
    variates.

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients).
    ``state`` is not used.
    """
    sizes = updates.sizes if weighted else np.ones_like(updates.sizes)
    return _server_step(
        replace(updates, sizes=sizes),
        members,
        lambda delta: (server_learning_rate * delta, updates.controls),
    )


def fed_nova(state: Any, updates: Updates, members: np.ndarray) -> Aggregate:
    """Apply the mean update per local step, times the mean number of steps (Wang et al., 2020).

    ``members`` is a boolean matrix (coalitions, clients) that selects among the clients in
    ``updates``, and the result has a model for each row. The server's ``state`` is not used.
    """
    steps = np.array(updates.steps)
    shares = members * updates.sizes
    shares = shares / shares.sum(1, keepdims=True)
    weights = updates.send(shares / steps * (shares @ steps)[:, None])

    def optimiser(delta: Tensor) -> tuple[Tensor, None]:
        for block, moves in updates.moves_by_block():
            delta[:, block] = weights @ moves
        return delta, None

    return _server_step(updates, members, optimiser)


def fed_adagrad(
    state: Any, updates: Updates, members: np.ndarray, *, eta: float, tau: float
) -> Aggregate:
    """Apply the clients' mean update with Adagrad on the server (Reddi et al., 2021).

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients).
    ``state`` holds the optimiser's moments, or None at first. ``eta`` is the server's learning
    rate, and ``tau`` is added to the step's denominator.
    """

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
    """Apply the clients' mean update with Adam on the server (Reddi et al., 2021).

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients).
    ``state`` holds the optimiser's moments, or None at first, and ``beta_1`` and ``beta_2`` are
    their decay rates. ``eta`` is the server's learning rate, and ``tau`` is added to the step's
    denominator.
    """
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
    """Apply the clients' mean update with Yogi on the server (Reddi et al., 2021).

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients).
    ``state`` holds the optimiser's moments, or None at first, and ``beta_1`` and ``beta_2`` are
    their decay rates. ``eta`` is the server's learning rate, and ``tau`` is added to the step's
    denominator.
    """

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
    """Take an Adam-like server step, ``eta * m / (sqrt(v) + tau)``, for each coalition.

    ``members`` is a boolean matrix (coalitions, clients) that selects among the clients in
    ``updates``. m is the moving average of a coalition's mean update, with decay ``beta_1``.
    ``second_moment`` returns the new v from the previous v and the squared mean update. ``state``
    is (m, v, steps taken), or None to start from zero. The result holds a model for each coalition,
    and the new state.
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
    """Take the unweighted, coordinate-wise trimmed mean of each coalition's models (Yin, 2018).

    The fraction ``beta`` of the values is cut from each end. Without ``beta``, this is the median.

    The result has a model for each row of ``members``, a boolean matrix (coalitions, clients).
    ``state`` is not used.
    """
    clients = updates.clients.unbind()
    models = []
    for coalition in members.tolist():
        rows = list(compress(clients, coalition))
        cut = (len(rows) - 1) // 2 if beta is None else int(beta * len(rows))
        kept = _sort_coordinates(rows)[cut:-cut] if cut else rows
        models.append(sum(kept[1:], kept[0]) / len(kept))
    return Aggregate(_stack(models))


def _sort_coordinates(rows: list[Tensor]) -> list[Tensor]:
    """Sort each coordinate across vectors, so that the first vector returned has the minima."""
    if len(rows) > 16:
        return list(_stack(rows).sort(dim=0).values)
    # For a few rows, a sorting network of minima and maxima is many times faster.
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
    """Pick the member of each coalition that is nearest its neighbours (Blanchard et al., 2017).

    With ``num_nodes_to_select`` above 1, average that many such members, weighted by examples.

    ``members`` is a boolean matrix (coalitions, clients). In a coalition of n, the n −
    ``num_malicious_nodes`` − 2 nearest neighbours count, but at least one. ``state`` is not used.
    """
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
    return Aggregate(_weighted_sums(weights / weights.sum(1, keepdim=True), updates))


def fed_random(
    state: Any, updates: Updates, members: np.ndarray, *, pool: list[dict[str, Any]]
) -> Aggregate:
    """Aggregate with a strategy that is drawn from ``pool`` each round (Geimer et al., 2026).

    Every strategy keeps a state of its own, which advances only in the rounds that draw it.

    Each entry of ``pool`` is a dict of a strategy's name and arguments. The result has a model for
    each row of ``members``, a boolean matrix (coalitions, clients).
    """
    states = state or {}
    index = updates.draw % len(pool)
    rule = rule_for(Strategy.from_entry(pool[index]))
    result = rule(states.get(index), updates, members)
    return result._replace(state=states | {index: result.state})


def rule_name(strategy: Strategy, updates: Updates) -> str:
    """Return the name of the strategy that aggregates this round's ``updates``.

    That is the name of ``strategy``, unless it draws another strategy at random in each round, as
    FedRandom does. It is then the name of the one drawn.
    """
    entry = strategy.table_entry
    if entry and entry.drawn_strategy:
        return entry.drawn_strategy(strategy.args, updates.draw)
    return strategy.name


def rule_for(strategy: Strategy) -> Rule:
    """Return a built-in strategy's aggregation function, with the strategy's arguments bound.

    It is called with the server's state, the round's updates and a boolean matrix (coalitions,
    clients). It returns a model for each coalition, and the new state.
    """
    strategy = strategy.simplest()
    return partial(_imported_rule(STRATEGIES[strategy.name].rule), **strategy.args)


@cache
def _imported_rule(path: str) -> Callable[..., Aggregate]:
    """Return the function at an import path."""
    return pkgutil.resolve_name(path)
