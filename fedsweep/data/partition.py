"""Partitions a training set among clients, and corrupts one client if a scenario asks for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError

CLEAN = "clean"
"""The scenario that corrupts no client."""


@dataclass(frozen=True)
class Split:
    """How the training rows are partitioned among the clients. ``kind`` is one of these:

    - ``size``: rows are drawn at random, and the clients' sizes follow a Dirichlet distribution.
    - ``label``: each class is divided among all clients by a Dirichlet draw of its own.
    - ``classes``: each client holds ``per_client`` classes, and each class is divided among its
      holders by a Dirichlet draw.
    - ``explicit``: all rows are divided at random, in proportion to ``sizes``.
    """

    kind: str = "size"
    sizes: tuple[float, ...] = ()
    per_client: int | None = None


@dataclass(frozen=True)
class Scenario:
    """Which client of a federation is corrupted, and how.

    ``kind`` is a key of ``SCENARIOS``, and ``client`` is the corrupted client's number. Some kinds
    also have a ``rate``, or copy the client whose number is ``of``.
    """

    kind: str = CLEAN
    client: int | None = None
    rate: float | None = None
    of: int | None = None


@dataclass(frozen=True)
class Client:
    """One client's data: row numbers in the training set, and its label for each of them.

    In regression, a label is the number of the training row whose target value it stands for. A
    free rider has ``trains`` false.
    """

    rows: np.ndarray
    labels: np.ndarray
    trains: bool = True


def build_clients(
    dataset: Dataset,
    count: int,
    alpha: float | None,
    split: Split,
    scenario: Scenario,
    rng: np.random.Generator,
) -> list[Client]:
    """Return ``count`` clients, each with its training rows and labels, one perhaps corrupted.

    The training set is partitioned by the method ``split``, with the Dirichlet concentration
    ``alpha``. If ``alpha`` is None, the clients are those that the dataset itself names.
    ``scenario`` says which client is corrupted and how, such as by wrong labels or free riding.
    """
    if dataset.regression:
        targets = dataset.y_train
        labels = np.arange(len(targets))
        label_count = len(targets)
        # For label skew, numeric labels count as ten classes of equal size.
        ranks = np.sort(targets).searchsorted(targets)
        strata = ranks * 10 // len(targets)
    else:
        labels = strata = dataset.y_train
        label_count = dataset.classes
    if alpha is None:
        parts = [np.flatnonzero(dataset.owners == client) for client in range(count)]
    else:
        parts = [part.rows for part in partition(strata, count, alpha, split, rng)]
    clients = [Client(rows, labels[rows]) for rows in parts]
    return apply_scenario(clients, scenario, label_count, rng)


def partition(
    labels: np.ndarray, clients: int, alpha: float, split: Split, rng: np.random.Generator
) -> list[Client]:
    """Divide the training rows at random among ``clients`` clients, and return each one's data.

    ``labels`` has each row's class. ``split.kind`` says how clients differ: in random sizes
    ("size"), in their mix of classes ("label"), in holding only some classes ("classes"), or in
    given sizes ("explicit"). ``alpha`` is the Dirichlet concentration. Every client gets at least
    one row. Every row goes to exactly one client, unless the split leaves its class to none.
    """
    if clients > len(labels):
        raise InputError(f"{clients} clients cannot share {len(labels)} training rows")
    rows = rng.permutation(len(labels))
    if split.kind == "label":
        parts = _partition_with_label_skew(rows, labels[rows], clients, alpha, rng)
    elif split.per_client:
        parts = _partition_by_held_classes(
            rows, labels[rows], clients, split.per_client, alpha, rng
        )
    else:
        shares = np.array(split.sizes) if split.sizes else rng.dirichlet([alpha] * clients)
        parts = _divide_in_proportion(rows, shares)
    return [Client(part, labels[part]) for part in parts]


def _divide_in_proportion(rows: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
    """Cut ``rows`` into consecutive parts in proportion to ``shares``, leaving no part empty."""
    sizes = _whole_sizes(shares, len(rows))
    for empty in np.flatnonzero(sizes == 0):
        sizes[sizes.argmax()] -= 1
        sizes[empty] = 1
    return np.split(rows, np.cumsum(sizes)[:-1])


def _partition_by_held_classes(
    rows: np.ndarray,
    labels: np.ndarray,
    clients: int,
    per_client: int,
    alpha: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Divide the row numbers ``rows`` so that each client has only ``per_client`` classes.

    ``labels`` has the class of each of ``rows``. Each class is divided among the clients that hold
    it by a Dirichlet draw with concentration ``alpha``. Returns an array of rows for each client.
    """
    classes, counts = np.unique(labels, return_counts=True)
    if per_client > len(classes):
        raise InputError(
            f"a client cannot hold {per_client} classes, since there are {len(classes)}"
        )
    most_holders = math.ceil(clients * per_client / len(classes))
    if counts.min() < most_holders:
        raise InputError(
            f"{most_holders} clients cannot share a class of {counts.min()} training rows"
        )
    # Each client in turn takes the classes that have the fewest holders. Ties are drawn at random.
    holds = np.zeros((clients, len(classes)), bool)
    for client in range(clients):
        rarest_first = np.argsort(holds.sum(axis=0) + rng.random(len(classes)))
        holds[client, rarest_first[:per_client]] = True
    parts: list[list[np.ndarray]] = [[] for _ in range(clients)]
    for column, label in enumerate(classes):
        holders = np.flatnonzero(holds[:, column])
        if len(holders):
            shares = rng.dirichlet([alpha] * len(holders))
            pieces = _divide_in_proportion(rows[labels == label], shares)
            for holder, piece in zip(holders, pieces, strict=True):
                parts[holder].append(piece)
    return [np.concatenate(pieces) for pieces in parts]


def _whole_sizes(shares: np.ndarray, total: int) -> np.ndarray:
    """Return whole numbers that sum to ``total``, each within one of its proportional share."""
    edges = np.round(np.cumsum(shares) / shares.sum() * total).astype(int)
    return np.diff(edges, prepend=0)


def _partition_with_label_skew(
    rows: np.ndarray, labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each client's rows, with each class divided by a Dirichlet draw of its own."""
    owner = np.empty(len(rows), dtype=int)
    for label in np.unique(labels):
        in_class = labels == label
        sizes = _whole_sizes(rng.dirichlet([alpha] * clients), int(in_class.sum()))
        owner[in_class] = np.repeat(np.arange(clients), sizes)
    # A client that got nothing takes one row from the largest client.
    for empty in np.setdiff1d(np.arange(clients), owner):
        largest = np.bincount(owner).argmax()
        owner[np.argmax(owner == largest)] = empty
    return [rows[owner == client] for client in range(clients)]


def apply_scenario(
    clients: list[Client], scenario: Scenario, classes: int, rng: np.random.Generator
) -> list[Client]:
    """Return the clients with one of them corrupted, such as by wrong labels or free riding.

    ``scenario`` says which client, if any, and how. ``classes`` is the number of different labels.
    The clients that are passed in are not changed.
    """
    corrupt = SCENARIOS[scenario.kind].corrupt
    if corrupt is None or scenario.client is None:
        return clients
    result = list(clients)
    result[scenario.client] = corrupt(clients[scenario.client], clients, scenario, classes, rng)
    return result


Corruption = Callable[[Client, list[Client], Scenario, int, np.random.Generator], Client]
"""(the client, all clients, the scenario, the number of classes, a generator) to the new client."""


@dataclass(frozen=True)
class ScenarioKind:
    """One way to corrupt a client, such as label noise: its function and its settings."""

    corrupt: Corruption | None
    """The function that returns the corrupted client, or None if no client is corrupted."""
    default_rate: float | None = None
    """The default of the key ``rate``, or None if the scenario has no such key."""
    copies_client: bool = False
    """Whether it takes the key ``of``, which names the client that is copied."""

    @property
    def keys(self) -> list[str]:
        """The names of the config settings that this way of corrupting a client accepts.

        They are those of ``client``, ``rate`` and ``of`` (the client to copy) that apply. ``kind``
        is not listed.
        """
        applies = {
            "client": self.corrupt is not None,
            "rate": self.default_rate is not None,
            "of": self.copies_client,
        }
        return [key for key in applies if applies[key]]


def _with_wrong_labels(
    client: Client,
    clients: list[Client],
    scenario: Scenario,
    classes: int,
    rng: np.random.Generator,
) -> Client:
    """Return the client with the fraction ``scenario.rate`` of its labels changed at random.

    ``classes`` is the number of different labels. ``clients`` is unused, and is there because all
    the functions that corrupt a client share one signature.
    """
    assert scenario.rate is not None
    labels = client.labels.copy()
    wrong = rng.permutation(len(labels))[: round(scenario.rate * len(labels))]
    labels[wrong] = (labels[wrong] + rng.integers(1, classes, len(wrong))) % classes
    return replace(client, labels=labels)


def _without_training(
    client: Client,
    clients: list[Client],
    scenario: Scenario,
    classes: int,
    rng: np.random.Generator,
) -> Client:
    """Return the client as a free rider, which sends back the global model untrained.

    The other arguments are unused. All the functions that corrupt a client share one signature.
    """
    return replace(client, trains=False)


def _copy_of_another(
    client: Client,
    clients: list[Client],
    scenario: Scenario,
    classes: int,
    rng: np.random.Generator,
) -> Client:
    """Return ``clients[scenario.of]`` to replace ``client``, so that two hold the same data.

    The other arguments are unused. All the functions that corrupt a client share one signature.
    """
    assert scenario.of is not None
    return clients[scenario.of]


SCENARIOS: dict[str, ScenarioKind] = {
    CLEAN: ScenarioKind(corrupt=None),
    "label_noise": ScenarioKind(_with_wrong_labels, default_rate=0.5),
    "free_rider": ScenarioKind(_without_training),
    "duplicate": ScenarioKind(_copy_of_another, copies_client=True),
}
"""The scenarios, in the order in which messages list them. To add a scenario, add one entry."""
