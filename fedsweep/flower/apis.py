"""Puts what valuation needs of Flower's two kinds of strategy behind one interface.

In the Message API a reply is a ``Message`` and a model an ``ArrayRecord``. In the legacy API they
are a ``(ClientProxy, FitRes)`` pair and ``Parameters``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as messaging
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedsweep.errors import InputError
from fedsweep.flower.copies import strategy_layers

NAME_KEY = "client-name"
_PLAIN_METRICS = {
    "train_metrics_aggr_fn": aggregate_metricrecords,
    "fit_metrics_aggregation_fn": None,
}


class Api(ABC):
    """The operations on strategies and replies that differ between Flower's two APIs."""

    @abstractmethod
    def aggregate(self, strategy: Any, number: int, replies: list[Any], failures: list[Any]) -> Any:
        """Return the model that ``strategy`` makes of the replies in round ``number``, or None.

        The strategy is given copies, since some strategies empty their replies.
        """

    def try_aggregate(
        self, strategy: Any, number: int, replies: list[Any], failures: list[Any]
    ) -> Any:
        """Aggregate a coalition's replies, or return None if the strategy cannot do so.

        Flower raises ValueError for too few replies, and divides by zero if those that it selects
        have no examples.
        """
        try:
            return self.aggregate(strategy, number, replies, failures)
        except (ValueError, ZeroDivisionError):
            return None

    def use_plain_metrics(self, strategy: Any) -> None:
        """Reset a strategy's function for aggregating clients' metrics to Flower's default.

        The strategy is changed in place, and so is any that it wraps.
        """
        for layer in strategy_layers(strategy):
            for name, function in _PLAIN_METRICS.items():
                if name in vars(layer):
                    vars(layer)[name] = function

    @abstractmethod
    def fed_avg(self, like: Any) -> Any:
        """Return a new Flower FedAvg strategy that can stand in for the strategy ``like``.

        It belongs to the same Flower API, and finds a client's number of examples in the same field
        of its reply.
        """

    @abstractmethod
    def node(self, reply: Any) -> str:
        """Return the id by which Flower knows the sender of a reply."""

    @abstractmethod
    def stated_name(self, reply: Any) -> object | None:
        """Return the name that a Flower client gave itself in its training reply, or None.

        The name is the value under the key ``client-name``.
        """

    @abstractmethod
    def examples(self, strategy: Any, reply: Any) -> float:
        """Return the number of examples that the sender of a reply trained on."""

    @abstractmethod
    def metrics(self, evaluate_fn: Callable[..., Any], number: int, model: Any) -> Any:
        """Score a model with a user's evaluation function, and return its metrics by name."""

    @abstractmethod
    def arrays(self, model: Any) -> dict[str, np.ndarray]:
        """Return the NumPy arrays of a model by name, or none if it is stored in another form."""

    @abstractmethod
    def model_of(self, arrays: dict[str, np.ndarray]) -> Any:
        """Return the model that has these arrays, in the form that a strategy returns."""

    @abstractmethod
    def trained_model(self, strategy: Any, reply: Any) -> Any:
        """Return the model that a client sent in its reply to ``strategy``."""


class MessageApi(Api):
    """Flower's Message API, whose strategies are in ``flwr.serverapp.strategy``."""

    def aggregate(self, strategy: Any, number: int, replies: list[Any], failures: list[Any]) -> Any:
        """Have a Flower strategy aggregate round ``number``, and return its model or None.

        This calls ``aggregate_train`` on deep copies of the clients' ``replies`` and of
        ``failures``, the replies that carry an error.
        """
        return strategy.aggregate_train(number, deepcopy(replies + failures))[0]

    def fed_avg(self, like: Any) -> Any:
        """Return a new Flower FedAvg that weights clients as the strategy ``like`` does.

        It reads each weight from the same field of a reply, by default ``num-examples``. It does
        not aggregate the clients' metrics.
        """
        return messaging.FedAvg(
            weighted_by_key=weight_key(like), train_metrics_aggr_fn=lambda *_: MetricRecord()
        )

    def node(self, reply: Any) -> str:
        """Return the id of the node that sent a message."""
        return str(reply.metadata.src_node_id)

    def stated_name(self, reply: Any) -> object | None:
        """Return the ``client-name`` in a message's config records, or None."""
        return _lookup(reply.content.config_records, NAME_KEY, None)

    def examples(self, strategy: Any, reply: Any) -> float:
        """Return the number by which the strategy weights a reply, or 1 if the reply has none."""
        return float(_lookup(reply.content.metric_records, weight_key(strategy), 1))

    def metrics(self, evaluate_fn: Callable[..., Any], number: int, model: Any) -> Any:
        """Call ``evaluate_fn(round, arrays)`` on a copy of the model, and return its metrics."""
        return evaluate_fn(number, deepcopy(model))

    def arrays(self, model: Any) -> dict[str, np.ndarray]:
        """Return the NumPy arrays in an ``ArrayRecord`` by name, or none if it holds others."""
        if any(array.stype != "numpy.ndarray" for array in model.values()):
            return {}
        return {name: array.numpy() for name, array in model.items()}

    def model_of(self, arrays: dict[str, np.ndarray]) -> Any:
        """Return named NumPy arrays as an ``ArrayRecord``."""
        return ArrayRecord({name: Array(array) for name, array in arrays.items()})

    def trained_model(self, strategy: Any, reply: Any) -> Any:
        """Return a message's only ``ArrayRecord``, or else the one under the strategy's key."""
        records = reply.content.array_records
        if len(records) == 1:
            return next(iter(records.values()))
        return records.get(strategy_attribute(strategy, "arrayrecord_key", "arrays"), ArrayRecord())


class LegacyApi(Api):
    """Flower's legacy API, whose strategies are in ``flwr.server.strategy``."""

    def aggregate(self, strategy: Any, number: int, replies: list[Any], failures: list[Any]) -> Any:
        """Have a legacy Flower strategy aggregate round ``number``; return its model or None.

        This calls ``aggregate_fit`` on copies of ``replies``, which are (ClientProxy, FitRes)
        pairs, and passes ``failures`` on.
        """
        results = [(proxy, deepcopy(result)) for proxy, result in replies]
        return strategy.aggregate_fit(number, results, list(failures))[0]

    def fed_avg(self, like: Any) -> Any:
        """Return a new FedAvg of Flower's legacy API, with its defaults. ``like`` is ignored."""
        return legacy.FedAvg()

    def node(self, reply: Any) -> str:
        """Return the sender's id, ``cid``, from Flower's (ClientProxy, FitRes) pair ``reply``."""
        return str(reply[0].cid)

    def stated_name(self, reply: Any) -> object | None:
        """Return the name that a Flower client gave itself in its training reply, or None.

        ``reply`` is a (ClientProxy, FitRes) pair, and the name is its metric ``client-name``.
        """
        return reply[1].metrics.get(NAME_KEY)

    def examples(self, strategy: Any, reply: Any) -> float:
        """Return how many examples a client trained on, from its (ClientProxy, FitRes) pair.

        ``strategy`` is ignored.
        """
        return float(reply[1].num_examples)

    def metrics(self, evaluate_fn: Callable[..., Any], number: int, model: Any) -> Any:
        """Call ``evaluate_fn(round, arrays, config)``, and return its metrics and loss by name."""
        result = evaluate_fn(number, parameters_to_ndarrays(model), {})
        return {**result[1], "loss": result[0]} if isinstance(result, tuple) else result

    def arrays(self, model: Any) -> dict[str, np.ndarray]:
        """Return the NumPy arrays in ``Parameters`` by position, or none if it holds others."""
        if not all(tensor.startswith(np.lib.format.MAGIC_PREFIX) for tensor in model.tensors):
            return {}
        return {str(place): array for place, array in enumerate(parameters_to_ndarrays(model))}

    def model_of(self, arrays: dict[str, np.ndarray]) -> Any:
        """Return NumPy arrays as ``Parameters``, which keep their order and not their names."""
        return ndarrays_to_parameters(list(arrays.values()))

    def trained_model(self, strategy: Any, reply: Any) -> Any:
        """Return the ``Parameters`` in a (ClientProxy, FitRes) pair. ``strategy`` is ignored."""
        return reply[1].parameters


def api_of(kind: object) -> Api:
    """Return the adapter for the Flower API to which the strategy class ``kind`` belongs.

    That is a ``MessageApi`` or a ``LegacyApi``, which have the same methods for aggregating and
    reading replies. Anything but a Flower strategy class raises ``InputError``.
    """
    if isinstance(kind, type) and issubclass(kind, messaging.Strategy):
        return MessageApi()
    if isinstance(kind, type) and issubclass(kind, legacy.Strategy):
        return LegacyApi()
    raise InputError(
        f"{getattr(kind, '__name__', kind)!s:.60} is not a Flower strategy: it derives from "
        "neither flwr.serverapp.strategy.Strategy nor flwr.server.strategy.Strategy"
    )


def strategy_attribute(strategy: Any, name: str, default: str) -> str:
    """Return the attribute ``name`` of a Flower strategy as text, or else ``default``.

    If the strategy lacks it but wraps other strategies, the first of them that has it counts.
    """
    for layer in strategy_layers(strategy):
        if hasattr(layer, name):
            return str(getattr(layer, name))
    return default


def weight_key(strategy: Any) -> str:
    """Return the name of the metric by which a Message API strategy weights its clients."""
    return strategy_attribute(strategy, "weighted_by_key", "num-examples")


def _lookup(records: Mapping[str, Any], key: str, default: Any) -> Any:
    """Return the value of ``key`` in the first record that has it, or else ``default``."""
    return next((record[key] for record in records.values() if key in record), default)
