"""Partitions a training set among clients."""

import math
from dataclasses import dataclass

import numpy as np

from fedsweep.data.dataset import Dataset
from fedsweep.errors import InputError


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
class Client:
    """One client's data: row numbers in the training set, and its label for each of them.

    In regression, a label is the number of the training row whose target value it stands for. A
    free rider has ``trains`` false. It sends back the global model, to which it adds the last
    global update if it ``replays``. If a scenario has altered its data, ``changed`` holds the new
    examples and their labels until they have been given rows.
    """

    rows: np.ndarray
    labels: np.ndarray
    trains: bool = True
    replays: bool = False
    changed: tuple[np.ndarray, np.ndarray] | None = None


def build_clients(
    dataset: Dataset, count: int, alpha: float | None, split: Split, rng: np.random.Generator
) -> list[Client]:
    """Return ``count`` clients, each with its training rows and labels.

    The training set is partitioned by the method ``split``, with the Dirichlet concentration
    ``alpha``. If ``alpha`` is None, the clients are those that the dataset itself names.
    """
    if dataset.regression:
        targets = dataset.y_train
        labels = np.arange(len(targets))
        # For label skew, numeric labels count as ten classes of equal size.
        ranks = np.sort(targets).searchsorted(targets)
        strata = ranks * 10 // len(targets)
    else:
        labels = strata = dataset.y_train
    if alpha is None:
        parts = [np.flatnonzero(dataset.owners == client) for client in range(count)]
    else:
        parts = [part.rows for part in partition(strata, count, alpha, split, rng)]
    return [Client(rows, labels[rows]) for rows in parts]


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
