"""Stands in for a Flower server's clients, when fedsweep's engine does their training.

Client k is node k + 1. Weights are NumPy arrays by name.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
from flwr.app import ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.task_identity import TaskIdentity

from fedsweep.errors import InputError
from fedsweep.flower.apis import MessageApi, strategy_attribute, weight_key
from fedsweep.flower.instructions import Sent, Unfollowable, check_model, parse_instructions

Weights = dict[str, np.ndarray]

_PATIENCE_SECONDS = 2.5
_array_record = MessageApi().model_of


def _too_few_clients_error(clients: int) -> InputError:
    """Return the error for a strategy that waits for more clients than there are."""
    return InputError(f"it waits for more than the dataset's {clients} clients; lower its minimum")


def _refuse_message(*args: object, **kwargs: object) -> NoReturn:
    """Refuse a strategy's attempt to send a message to a client by itself."""
    raise InputError("it sends messages of its own, which a sweep's clients cannot answer")


class _Grid:
    """A stand-in for the Message API's ``Grid``, which lists nodes but delivers no message."""

    send_and_receive = push_messages = pull_messages = _refuse_message

    def __init__(self, clients: int) -> None:
        """Make a stand-in for Flower's ``Grid``, which lists this many simulated clients."""
        self.clients = clients
        self.asked: list[float] = []

    def get_node_ids(self) -> list[int]:
        """Return the ids of all nodes, or refuse a strategy that keeps asking for more."""
        # Flower waits for nodes by asking every second, for ever.
        self.asked.append(time.monotonic())
        if len(self.asked) > 3 and self.asked[-1] - self.asked[0] > _PATIENCE_SECONDS:
            raise _too_few_clients_error(self.clients)
        return list(range(1, self.clients + 1))


class _Proxy(ClientProxy):
    """A stand-in for the legacy API's handle on one client, which delivers no message."""

    get_properties = get_parameters = fit = evaluate = reconnect = _refuse_message

    def __init__(self, client: int) -> None:
        """Make a stand-in Flower ``ClientProxy`` for client number ``client``, counted from 0.

        Its node id is that number plus one.
        """
        super().__init__(str(client + 1))
        self.node_id = client + 1


class _Manager(SimpleClientManager):
    """A legacy client manager that holds a fixed number of stand-in clients."""

    def __init__(self, clients: int) -> None:
        """Register this many stand-in clients."""
        super().__init__()
        for client in range(clients):
            self.register(_Proxy(client))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the number of clients, as a strategy may keep a manager, which has a lock."""
        return _Manager, (len(self),)

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        """Return True at once, or refuse to wait for more clients than there are."""
        if num_clients > len(self):
            raise _too_few_clients_error(len(self))
        return True


@contextmanager
def _task_identity() -> Iterator[None]:
    """Set Flower's run, node and task ids for the block, as it needs them to build messages."""
    unset = [n for n in ("_run_id", "_node_id", "_task_id") if getattr(TaskIdentity, n) is None]
    for name in unset:
        setattr(TaskIdentity, name, 0)
    try:
        yield
    finally:
        for name in unset:
            setattr(TaskIdentity, name, None)


@dataclass(frozen=True)
class MessageClients:
    """Plays the part of ``count`` clients, whose learning rate is ``lr``, in the Message API."""

    count: int
    lr: float

    def configure(self, strategy: Any, number: int, model: Weights) -> dict[int, Sent]:
        """Let a Flower strategy sample its clients for round ``number``, from the global model.

        Return a dict from each sampled client's number to the training settings that it is sent.
        """
        # Flower passes one record to every round, and its tutorial lowers the rate in place.
        config = vars(strategy).setdefault("_fedsweep_config", ConfigRecord({"lr": self.lr}))
        with _task_identity():
            sent = list(
                strategy.configure_train(number, _array_record(model), config, _Grid(self.count))
            )
        # Messages often share one content, which is then checked only once.
        contents = {id(message.content): message.content for message in sent}
        told = {key: self._instructions(content, model) for key, content in contents.items()}
        return {message.metadata.dst_node_id - 1: told[id(message.content)] for message in sent}

    def _instructions(self, content: RecordDict, model: Weights) -> Sent:
        """Return the training settings in the ``content`` of a strategy's message to a client.

        A learning rate that equals the clients' own is left out. This raises if the message's
        arrays are not the global ``model``.
        """
        records = content.array_records
        if len(records) > 1:
            raise Unfollowable(
                f"it sends its clients the arrays {', '.join(map(repr, records))}, and a sweep's "
                "clients take only the model"
            )
        for arrays in records.values():
            check_model(arrays.to_numpy_ndarrays(), model)
        settings: tuple[Any, ...] = (
            *content.config_records.values(),
            *content.metric_records.values(),
        )
        pairs = (pair for record in settings for pair in record.items())
        return parse_instructions(
            {key: value for key, value in pairs if (key, value) != ("lr", self.lr)}
        )

    def reply(self, strategy: Any, client: int, model: Weights, size: int) -> Any:
        """Build the Flower ``Message`` with which a simulated client answers a training round.

        ``client`` is its number from 0, ``model`` its trained weights by name, and ``size`` its
        number of examples. They are stored under the keys that ``strategy`` reads.
        """
        content = RecordDict()
        content[strategy_attribute(strategy, "arrayrecord_key", "arrays")] = _array_record(model)
        content["metrics"] = MetricRecord({weight_key(strategy): size})
        metadata = Metadata(0, "", client + 1, 0, "", "", 0.0, 1.0, "train")
        return cast(Any, Message)(content=content, metadata=metadata)

    def arrays(self, model: Any, names: list[str]) -> list[np.ndarray]:
        """Return the arrays of a strategy's aggregated model, in the order of ``names``."""
        return [model[name].numpy() for name in names]


@dataclass(frozen=True)
class LegacyClients:
    """Plays the part of ``count`` clients in Flower's legacy API."""

    count: int

    def configure(self, strategy: Any, number: int, model: Weights) -> dict[int, Sent]:
        """Let a Flower strategy sample its clients for round ``number``, from the global model.

        Return a dict from each sampled client's number to the training settings that it is sent.
        """
        manager = _Manager(self.count)
        if number == 1:
            strategy.initialize_parameters(manager)
        sent = strategy.configure_fit(number, ndarrays_to_parameters(list(model.values())), manager)
        distinct = {id(fit.parameters): fit.parameters for _, fit in sent}
        for parameters in distinct.values():
            check_model(parameters_to_ndarrays(parameters), model)
        return {proxy.node_id - 1: parse_instructions(fit.config) for proxy, fit in sent}

    def reply(self, strategy: Any, client: int, model: Weights, size: int) -> Any:
        """Build Flower's (ClientProxy, FitRes) pair for a simulated client's training result.

        ``client`` is its number from 0, ``model`` its trained weights by name, and ``size`` its
        number of examples. ``strategy`` is ignored.
        """
        parameters = ndarrays_to_parameters(list(model.values()))
        return _Proxy(client), FitRes(Status(Code.OK, ""), parameters, size, {})

    def arrays(self, model: Any, names: list[str]) -> list[np.ndarray]:
        """Convert ``model``, Flower's ``Parameters``, to a list of NumPy arrays.

        The tensors' ``names`` are ignored, since the arrays are in that order already.
        """
        return parameters_to_ndarrays(model)
