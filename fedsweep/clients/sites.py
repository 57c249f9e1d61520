"""Holds named clients' examples, which each seed splits into a training set and a test set."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from fedsweep.data.dataset import Dataset, fingerprint
from fedsweep.data.holdout import hold_out
from fedsweep.errors import InputError, checked_name
from fedsweep.seeds import generator
from fedsweep.tables.encoding import Column, Feature, feature_matrix, fit_features
from fedsweep.tables.groups import split_groups
from fedsweep.tables.spelling import in_natural_order
from fedsweep.tables.stacking import TEST


def numbered(clients: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct names in natural order, and each example's index into those names.

    ``clients`` holds the name of each example's client. In natural order, "2" comes before "10".
    """
    if clients.dtype.kind in "fmM" and np.isnan(clients).any():
        raise InputError(f"the client of example {np.isnan(clients).argmax():,} is missing (NaN)")
    distinct, indices = np.unique_inverse(clients.astype(str))
    names = sorted(map(checked_name, distinct.tolist()), key=in_natural_order)
    return names, np.argsort(np.searchsorted(distinct, names))[indices]


@dataclass(frozen=True)
class Sites:
    """The examples of all named clients and of any separate test set, stacked in that order.

    ``owners`` has each example's index into ``clients``, or ``TEST``. Without a separate test set,
    each seed holds out ``test_share`` of each client's examples of each class. A regression has no
    ``classes``.
    """

    clients: tuple[str, ...]
    owners: np.ndarray
    examples: np.ndarray | list[Column]
    """An array with a row or an image for each example, or the columns of a table."""
    labels: np.ndarray
    classes: tuple[str, ...]
    test_share: float
    groups: np.ndarray | None = None
    """Each row's group, such as a person. A group's rows stay on one side of a split."""
    sided: bool = False
    """Whether class 1 is known to be the positive one."""
    regression: bool = False
    times: np.ndarray | None = None
    """Where the label marks an event, the time until it came or the row was last seen."""
    within: tuple[int, ...] = ()
    """The clients within whose test rows models are scored. With none, all rows are pooled."""
    integers: bool = False
    """Whether the examples were given as rows of whole numbers."""
    draw: int | None = None
    """How many of the clients a seed draws, if not all."""

    def of_seed(self, seed: int) -> "Sites":
        """Return a copy with only the clients that this seed samples, and any test set.

        ``draw`` is the number of clients to sample. If it is not set, every seed has all the
        clients.
        """
        if self.draw is None:
            return self
        chosen = np.sort(generator("clients", seed).permutation(len(self.clients))[: self.draw])
        return self.of_clients(chosen)

    def of_clients(self, chosen: np.ndarray) -> "Sites":
        """Return a copy with only the clients of these rising numbers, and any test set."""
        sites = self.of_rows(np.flatnonzero(np.isin(self.owners, [*chosen, TEST])))
        return replace(
            sites,
            clients=tuple(self.clients[client] for client in chosen),
            owners=np.where(sites.owners == TEST, TEST, np.searchsorted(chosen, sites.owners)),
            within=tuple(index for index, client in enumerate(chosen) if client in self.within),
            draw=None,
        )

    def of_rows(self, rows: np.ndarray) -> "Sites":
        """Return a copy with only the examples at these rising row numbers."""
        return replace(
            self,
            owners=self.owners[rows],
            examples=self._select_examples(rows),
            labels=self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
            times=None if self.times is None else self.times[rows],
        )

    def span_of(self, owner: int) -> slice:
        """Return the rows of one client, or of the test set for ``TEST``. They lie together."""
        first, last = np.flatnonzero(self.owners == owner)[[0, -1]]
        return slice(first, last + 1)

    def spans(self) -> dict[int, slice]:
        """Return the rows of every client and of any test set, by the owner's number."""
        return {owner: self.span_of(owner) for owner in np.unique(self.owners).tolist()}

    def _select_examples(self, rows: np.ndarray) -> np.ndarray | list[Column]:
        """Return the inputs at these row numbers, as an array or as a list of a table's columns.

        The form is the one in which all the clients' examples are stored.
        """
        if isinstance(self.examples, np.ndarray):
            return self.examples[rows]
        return [replace(column, values=column.values[rows]) for column in self.examples]

    @property
    def is_table(self) -> bool:
        """Whether the examples are a table's columns, rather than one array of rows or images."""
        return not isinstance(self.examples, np.ndarray)

    @property
    def images(self) -> bool:
        """Whether the examples are images, rather than rows of features."""
        return isinstance(self.examples, np.ndarray) and self.examples.ndim > 2

    @property
    def drawn(self) -> bool:
        """Whether test rows are held out at random from the clients' own data, for each seed.

        This is False if a separate test set was given.
        """
        return bool(self.owners.min() != TEST)

    @property
    def rows(self) -> np.ndarray:
        """Each client's number of examples, before any are held out for testing."""
        return np.bincount(self.owners[self.owners != TEST])

    @cached_property
    def different_labels(self) -> list[int]:
        """The number of distinct labels that each client has."""
        return [
            len(np.unique(self.labels[self.owners == client]))
            for client in range(len(self.clients))
        ]

    def dataset(self, seed: int) -> Dataset:
        """Return the clients' examples as training and test arrays, for one random seed.

        The seed decides which rows are held out, unless a separate test set was given, and which
        clients take part, if only some are sampled. A table's columns are encoded as numeric
        features.
        """
        if self.draw:
            return self.of_seed(seed).dataset(seed)
        if self.drawn:
            train, test = self._split(self.test_share, seed)
        else:
            train = np.flatnonzero(self.owners != TEST)
            test = np.flatnonzero(self.owners == TEST)
        return self._build_dataset(train, test)

    def _build_dataset(self, train: np.ndarray, test: np.ndarray) -> Dataset:
        """Return the features, labels and clients of the ``train`` and ``test`` row numbers.

        The numbers index all the clients' stacked examples. A table's columns are encoded as
        numeric features. A client that is left without a training row is refused.
        """
        without_rows = np.setdiff1d(np.arange(len(self.clients)), self.owners[train])
        if len(without_rows):
            name = self.clients[without_rows[0]]
            raise InputError(f"the client {name!r} has too few groups to keep any for training")
        features: tuple[Feature, ...] = ()
        if isinstance(self.examples, np.ndarray):
            x = self.examples
        else:
            x, features = self._encode_columns(train)
        return Dataset(
            x_train=x[train],
            y_train=self.labels[train],
            x_test=x[test],
            y_test=self.labels[test],
            classes=1 if self.regression else len(self.classes),
            names=self.classes,
            clients=self.clients,
            owners=self.owners[train],
            test_groups=None if self.groups is None else self.groups[test],
            test_owners=self._scored_owners(test) if self.within else None,
            sided=self.sided,
            regression=self.regression,
            integers=self.integers,
            features=features,
        )

    def _scored_owners(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of the client that owns each of these test row numbers.

        Models can be scored within each client's test rows. A row gets −1 if its client is left out
        of that, as a client with random labels is.
        """
        owners = self.owners[rows]
        return np.where(np.isin(owners, self.within), owners, -1)

    def _split(self, share: float, seed: int) -> list[np.ndarray]:
        """Split the clients' rows at random, and return [training row numbers, test row numbers].

        The fraction ``share`` of each client's rows of each class is held out for testing. Rows of
        one group, such as a person, stay on one side.
        """
        client_rows = slice(self.rows.sum())  # The clients' rows come before any of a test set.
        strata = self.owners if self.regression else self.owners * len(self.classes) + self.labels
        groups = None if self.groups is None else self.groups[client_rows]
        return split_groups(partial(hold_out, share=share, seed=seed), strata[client_rows], groups)

    def _encode_columns(self, train: np.ndarray) -> tuple[np.ndarray, tuple[Feature, ...]]:
        """Return all rows as (rows, features), and those features, fitted on the ``train`` rows."""
        client_rows = np.flatnonzero(self.owners != TEST)
        by_column = []
        for column in self.examples:
            own = fit_features(column, train)
            # Padding with zeros keeps the width, and so the model, the same for every split.
            padding = len(fit_features(column, client_rows)) - len(own)
            by_column.append(own + [Feature(column.name, "padding")] * padding)
        encoded = feature_matrix(by_column, self.input_arrays(), np.float32)
        if not encoded.any():
            raise InputError("every column but the label has one value throughout")
        return encoded.T, tuple(chain.from_iterable(by_column))

    def input_arrays(self) -> list[np.ndarray]:
        """Return all the clients' inputs as a list of arrays, without labels and before encoding.

        A table gives an array for each column. Arrays or images give a list of just one array.
        """
        if isinstance(self.examples, np.ndarray):
            return [self.examples]
        return [column.values for column in self.examples]

    def fingerprint(self) -> str:
        """Return a hash of the data, and of the settings that decide how it is split and scored."""
        # The clients' names count, since results carry them.
        arrays = [np.array(self.clients), self.owners, self.labels, *self.input_arrays()]
        if self.groups is not None:
            arrays.append(self.groups)
        if self.drawn:
            arrays.append(np.array(self.test_share))
        if self.within:
            arrays.append(np.array(self.within))
        return fingerprint(arrays)
