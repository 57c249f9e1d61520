"""Named clients' examples, from which each seed makes a dataset."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fedsweep.data.dataset import Dataset, fingerprint
from fedsweep.data.holdout import hold_out
from fedsweep.errors import InputError, as_name
from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column, encode
from fedsweep.tables.groups import split_groups
from fedsweep.tables.spelling import in_natural_order
from fedsweep.tables.stacking import TEST


def numbered(clients: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The names in an array of each example's client, and each example's place among those."""
    found, places = np.unique_inverse(clients.astype(str))
    names = sorted(map(as_name, found.tolist()), key=in_natural_order)
    return names, np.argsort(np.searchsorted(found, names))[places]


@dataclass(frozen=True)
class Sites:
    """``owners`` has each example's place in ``clients``, or ``TEST``.

    Without a test set of its own, a seed draws ``test_share`` of each client's examples of each
    class. A regression has no ``classes``.
    """

    clients: tuple[str, ...]
    owners: np.ndarray
    examples: np.ndarray | list[Column]
    labels: np.ndarray
    classes: tuple[str, ...]
    test_share: float
    groups: np.ndarray | None = None
    sided: bool = False
    regression: bool = False
    times: np.ndarray | None = None
    """Where the label marks an event, the time until it came or the row was last seen."""
    within: tuple[int, ...] = ()
    """The clients within whose test rows models are scored. With none, all rows are pooled."""
    integers: bool = False
    draw: int | None = None
    """How many of the clients a seed draws, if not all."""

    def of_seed(self, seed: int) -> "Sites":
        """Only the clients that this seed draws, and any test set."""
        if self.draw is None:
            return self
        chosen = np.sort(generator("clients", seed).permutation(len(self.clients))[: self.draw])
        rows = np.flatnonzero(np.isin(self.owners, [*chosen, TEST]))
        owners, x = self.owners[rows], self.examples
        return replace(
            self,
            clients=tuple(self.clients[k] for k in chosen),
            owners=np.where(owners == TEST, TEST, np.searchsorted(chosen, owners)),
            examples=x[rows]
            if isinstance(x, np.ndarray)
            else [replace(column, values=column.values[rows]) for column in x],
            labels=self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
            within=tuple(place for place, k in enumerate(chosen) if k in self.within),
            draw=None,
        )

    @property
    def images(self) -> bool:
        return isinstance(self.examples, np.ndarray) and self.examples.ndim > 2

    @property
    def drawn(self) -> bool:
        """Whether the test set depends on the seed."""
        return bool(self.owners.min() != TEST)

    @property
    def rows(self) -> np.ndarray:
        return np.bincount(self.owners[self.owners != TEST])

    @cached_property
    def different_labels(self) -> list[int]:
        """How many each client has."""
        return [len(np.unique(self.labels[self.owners == k])) for k in range(len(self.clients))]

    def dataset(self, seed: int) -> Dataset:
        if self.draw:
            return self.of_seed(seed).dataset(seed)
        if self.drawn:
            return self.divided(*self._split(self.test_share, seed))
        return self.divided(*(np.flatnonzero((self.owners == TEST) == side) for side in (0, 1)))

    def divided(self, train: np.ndarray, test: np.ndarray) -> Dataset:
        for client in np.setdiff1d(np.arange(len(self.clients)), self.owners[train]):
            raise InputError(
                f"the client {self.clients[client]!r} has too few groups to keep any for training"
            )
        x = self.examples if isinstance(self.examples, np.ndarray) else self._encoded(train)
        return Dataset(
            *(x[train], self.labels[train], x[test], self.labels[test]),
            classes=1 if self.regression else len(self.classes),
            names=self.classes,
            clients=self.clients,
            owners=self.owners[train],
            test_groups=None if self.groups is None else self.groups[test],
            test_owners=self._judges(test) if self.within else None,
            sided=self.sided,
            regression=self.regression,
            integers=self.integers,
        )

    def _judges(self, rows: np.ndarray) -> np.ndarray:
        return np.where(np.isin(self.owners[rows], self.within), self.owners[rows], -1)

    def _split(self, share: float, seed: int) -> list[np.ndarray]:
        """The clients' rows, which come before any of a test set."""
        own = slice(self.rows.sum())
        strata = self.owners if self.regression else self.owners * len(self.classes) + self.labels
        groups = None if self.groups is None else self.groups[own]
        return split_groups(partial(hold_out, share=share, seed=seed), strata[own], groups)

    def _encoded(self, train: np.ndarray) -> np.ndarray:
        """Fitted on the training rows. Zeros keep the width, and so the model, the same for all."""
        rows, parts = np.arange(len(self.labels)), []
        for column in self.examples:
            width = len(encode([column], rows[self.owners != TEST], rows[:0]))
            part = encode([column], train, rows).astype(np.float32)
            parts.append(np.pad(part, ((0, width - len(part)), (0, 0))))
        if not any(part.any() for part in parts):
            raise InputError("every column but the label has one value throughout")
        return np.concatenate(parts).T

    def features(self) -> list[np.ndarray]:
        """A client's data as it was read: each column's values, or all its arrays."""
        if isinstance(self.examples, np.ndarray):
            return [self.examples]
        return [column.values for column in self.examples]

    def fingerprint(self) -> str:
        """The clients' names count, since results carry them."""
        more = [] if self.groups is None else [self.groups]
        more += [np.array(self.test_share)] * self.drawn + [np.array(self.within)] * bool(
            self.within
        )
        return fingerprint(
            [np.array(self.clients), self.owners, self.labels, *self.features(), *more]
        )
