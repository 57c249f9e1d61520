"""Dealing a training set to clients, and planting a client whose data is not what it seems."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError

CLEAN = "clean"
"""The scenario that corrupts no client."""


@dataclass(frozen=True)
class Split:
    """``size``: Dirichlet sizes. ``label``: each class by its own Dirichlet draw.

    ``classes``: the same, among the clients that hold the class; each holds ``per_client``.
    ``explicit``: all rows, in proportion to ``sizes``.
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
    """Rows of the training set, and the labels that this client has for them.

    Where amounts are learnt, a label is the number of the row whose amount it stands for.
    """

    rows: np.ndarray
    labels: np.ndarray
    trains: bool = True


def deal(
    dataset: Dataset,
    count: int,
    alpha: float | None,
    split: Split,
    scenario: Scenario,
    rng: np.random.Generator,
) -> list[Client]:
    """A federation's clients; without ``alpha``, those that the dataset names.

    For label skew, amounts count as ten classes of equal size.
    """
    labels = strata = dataset.y_train
    if dataset.regression:
        labels, strata = np.arange(len(labels)), np.sort(labels).searchsorted(labels)
        strata = strata * 10 // len(labels)
    if alpha is None:
        parts = [np.flatnonzero(dataset.owners == client) for client in range(count)]
    else:
        parts = [part.rows for part in partition(strata, count, alpha, split, rng)]
    kinds = len(labels) if dataset.regression else dataset.classes
    return plant([Client(rows, labels[rows]) for rows in parts], scenario, kinds, rng)


def partition(
    labels: np.ndarray, clients: int, alpha: float, split: Split, rng: np.random.Generator
) -> list[Client]:
    """Deal every row to one client, unless none holds its class. Every client gets at least one."""
    if clients > len(labels):
        raise InputError(f"{clients} clients cannot share {len(labels)} training rows")
    rows = rng.permutation(len(labels))
    if split.kind == "label":
        parts = _by_label(rows, labels[rows], clients, alpha, rng)
    elif split.per_client:
        parts = _by_classes(rows, labels[rows], clients, split.per_client, alpha, rng)
    else:
        shares = np.array(split.sizes) if split.sizes else rng.dirichlet([alpha] * clients)
        parts = _divided(rows, shares)
    return [Client(part, labels[part]) for part in parts]


def _divided(rows: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
    """Parts in these proportions, none of them empty."""
    sizes = _whole(shares, len(rows))
    for empty in np.flatnonzero(sizes == 0):
        sizes[sizes.argmax()] -= 1
        sizes[empty] = 1
    return np.split(rows, np.cumsum(sizes)[:-1])


def _by_classes(
    rows: np.ndarray,
    labels: np.ndarray,
    clients: int,
    each: int,
    alpha: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Each client in turn takes the classes that have the fewest holders, with ties drawn."""
    classes, counts = np.unique(labels, return_counts=True)
    if each > len(classes):
        raise InputError(f"a client cannot hold {each} classes, since there are {len(classes)}")
    if counts.min() < (most := -(-clients * each // len(classes))):
        raise InputError(f"{most} clients cannot share a class of {counts.min()} training rows")
    holds = np.zeros((clients, len(classes)), bool)
    for own in holds:
        own[np.argsort(holds.sum(axis=0) + rng.random(len(classes)))[:each]] = True
    parts: list[list[np.ndarray]] = [[] for _ in range(clients)]
    for label, holders in zip(classes, map(np.flatnonzero, holds.T), strict=True):
        if len(holders):
            pieces = _divided(rows[labels == label], rng.dirichlet([alpha] * len(holders)))
            for client, piece in zip(holders, pieces, strict=True):
                parts[client].append(piece)
    return [np.concatenate(pieces) for pieces in parts]


def _whole(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers that sum to ``total``, each within one of its share."""
    edges = np.round(np.cumsum(shares) / shares.sum() * total).astype(int)
    return np.diff(edges, prepend=0)


def _by_label(
    rows: np.ndarray, labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> list[np.ndarray]:
    owner = np.empty(len(rows), dtype=int)
    for label in np.unique(labels):
        mine = labels == label
        sizes = _whole(rng.dirichlet([alpha] * clients), int(mine.sum()))
        owner[mine] = np.repeat(np.arange(clients), sizes)
    for empty in np.setdiff1d(np.arange(clients), owner):
        owner[np.argmax(owner == np.bincount(owner).argmax())] = empty
    return [rows[owner == client] for client in range(clients)]


def plant(
    clients: list[Client], scenario: Scenario, classes: int, rng: np.random.Generator
) -> list[Client]:
    """Return the clients with one of them corrupted, as the scenario says.

    ``classes`` is the number of different labels. The clients that are passed in are not changed.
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
    """Everything that fedsweep knows about one kind of scenario."""

    corrupt: Corruption | None
    """The function that returns the corrupted client, or None if no client is corrupted."""
    default_rate: float | None = None
    """The default of the key ``rate``, or None if the scenario has no such key."""
    copies_client: bool = False
    """Whether it takes the key ``of``, which names the client that is copied."""

    @property
    def keys(self) -> list[str]:
        """The keys, other than ``kind``, that a config may give this scenario."""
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
    """Return the client with the fraction ``scenario.rate`` of its labels changed at random."""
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
    """Return the client as a free rider, which sends back the global model untrained."""
    return replace(client, trains=False)


def _copy_of_another(
    client: Client,
    clients: list[Client],
    scenario: Scenario,
    classes: int,
    rng: np.random.Generator,
) -> Client:
    """Return the client numbered ``scenario.of``, so that two clients hold the same data."""
    assert scenario.of is not None
    return clients[scenario.of]


SCENARIOS: dict[str, ScenarioKind] = {
    CLEAN: ScenarioKind(corrupt=None),
    "label_noise": ScenarioKind(_with_wrong_labels, default_rate=0.5),
    "free_rider": ScenarioKind(_without_training),
    "duplicate": ScenarioKind(_copy_of_another, copies_client=True),
}
"""The scenarios, in the order in which messages list them. To add a scenario, add one entry."""
