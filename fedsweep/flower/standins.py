"""Stand-ins for a Flower server's clients, for a strategy whose clients the engine has trained.

Client k is node k + 1. Weights are NumPy arrays by name.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.task_identity import TaskIdentity

from fedsweep.errors import InputError
from fedsweep.flower.apis import setting, weight_key
from fedsweep.flower.instructions import Sent, Unfollowable, check_model, followed

Weights = dict[str, np.ndarray]

_PATIENCE_SECONDS = 2.5


def _too_few(clients: int) -> InputError:
    return InputError(f"it waits for more than the dataset's {clients} clients; lower its minimum")


def _unreachable(*args: object, **kwargs: object) -> NoReturn:
    raise InputError("it sends messages of its own, which a sweep's clients cannot answer")


class _Grid:
    send_and_receive = push_messages = pull_messages = _unreachable

    def __init__(self, clients: int) -> None:
        self.clients = clients
        self.asked: list[float] = []

    def get_node_ids(self) -> list[int]:
        # Flower waits for nodes by asking every second, for ever.
        self.asked.append(time.monotonic())
        if len(self.asked) > 3 and self.asked[-1] - self.asked[0] > _PATIENCE_SECONDS:
            raise _too_few(self.clients)
        return list(range(1, self.clients + 1))


class _Proxy(ClientProxy):
    get_properties = get_parameters = fit = evaluate = reconnect = _unreachable

    def __init__(self, client: int) -> None:
        super().__init__(str(client + 1))
        self.node_id = client + 1


class _Manager(SimpleClientManager):
    def __init__(self, clients: int) -> None:
        super().__init__()
        for client in range(clients):
            self.register(_Proxy(client))

    def __reduce__(self) -> tuple[Any, ...]:
        """A strategy may keep its manager, whose lock cannot be pickled."""
        return _Manager, (len(self),)

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        if num_clients > len(self):
            raise _too_few(len(self))
        return True


@contextmanager
def _task_identity() -> Iterator[None]:
    """Outside its runtime, Flower builds no message until these are set."""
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
    count: int
    lr: float

    def configure(self, strategy: Any, number: int, model: Weights) -> dict[int, Sent]:
        """Open a round. Returns the clients that are asked to train, and what each is told."""
        # Flower passes one record to every round, and its tutorial lowers the rate in place.
        config = vars(strategy).setdefault("_fedsweep_config", ConfigRecord({"lr": self.lr}))
        with _task_identity():
            sent = list(strategy.configure_train(number, _record(model), config, _Grid(self.count)))
        contents = {id(message.content): message.content for message in sent}
        told = {key: self._instructions(content, model) for key, content in contents.items()}
        return {each.metadata.dst_node_id - 1: told[id(each.content)] for each in sent}

    def _instructions(self, content: RecordDict, model: Weights) -> Sent:
        if len(records := content.array_records) > 1:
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
        return followed({key: value for key, value in pairs if (key, value) != ("lr", self.lr)})

    def reply(self, strategy: Any, client: int, model: Weights, size: int) -> Any:
        content = RecordDict()
        content[setting(strategy, "arrayrecord_key", "arrays")] = _record(model)
        content["metrics"] = MetricRecord({weight_key(strategy): size})
        metadata = Metadata(0, "", client + 1, 0, "", "", 0.0, 1.0, "train")
        return cast(Any, Message)(content=content, metadata=metadata)

    def arrays(self, model: Any, names: list[str]) -> list[np.ndarray]:
        return [model[name].numpy() for name in names]


def _record(model: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in model.items()})


@dataclass(frozen=True)
class LegacyClients:
    count: int

    def configure(self, strategy: Any, number: int, model: Weights) -> dict[int, Sent]:
        manager = _Manager(self.count)
        if number == 1:
            strategy.initialize_parameters(manager)
        sent = strategy.configure_fit(number, ndarrays_to_parameters(list(model.values())), manager)
        for parameters in {id(each.parameters): each.parameters for _, each in sent}.values():
            check_model(parameters_to_ndarrays(parameters), model)
        return {proxy.node_id - 1: followed(each.config) for proxy, each in sent}

    def reply(self, strategy: Any, client: int, model: Weights, size: int) -> Any:
        parameters = ndarrays_to_parameters(list(model.values()))
        return _Proxy(client), FitRes(Status(Code.OK, ""), parameters, size, {})

    def arrays(self, model: Any, names: list[str]) -> list[np.ndarray]:
        return parameters_to_ndarrays(model)
