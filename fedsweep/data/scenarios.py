"""Corrupts some of a federation's clients on purpose, to test whether a valuation finds them."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Client
from fedsweep.errors import InputError
from fedsweep.guest_code import guest_code
from fedsweep.seeds import seeded

CLEAN = "clean"
"""The scenario that corrupts no client."""


@dataclass(frozen=True)
class Scenario:
    """Which clients of a federation are corrupted, and how.

    ``kind`` is a key of ``SCENARIOS``, or the import path of a user's function. ``client`` is the
    corrupted client's number, or a tuple if there are several. Some kinds also have a ``rate`` or a
    ``scale``, or copy the client whose number is ``of``. A user's function gets ``args`` as
    keywords, and ``source`` is a fingerprint of its code.
    """

    kind: str = CLEAN
    client: int | tuple[int, ...] | None = None
    rate: float | None = None
    of: int | None = None
    scale: float | None = None
    args: dict[str, Any] | None = field(default=None, hash=False)
    source: str | None = None

    @property
    def clients(self) -> tuple[int, ...]:
        """The numbers of the corrupted clients, in rising order."""
        if self.client is None:
            return ()
        return self.client if isinstance(self.client, tuple) else (self.client,)

    @property
    def table_entry(self) -> "ScenarioKind":
        """What fedsweep knows about this kind of scenario."""
        return scenario_kind(self.kind)


@dataclass(frozen=True)
class _Context:
    """What a function that corrupts one client may use. ``clients`` are all still honest."""

    scenario: Scenario
    dataset: Dataset
    clients: list[Client]
    rng: np.random.Generator


@dataclass(frozen=True)
class ScenarioKind:
    """One way to corrupt a client, such as label noise: its function and its settings."""

    corrupt: Callable[[Client, _Context], Client] | None
    """The function that returns a client once it is corrupted, or None if no client is."""
    defaults: dict[str, float] = field(default_factory=dict)
    """The numeric settings that it takes, such as ``rate``, with their defaults."""
    copies_client: bool = False
    """Whether it takes the key ``of``, which names the client that is copied."""
    needs_last_update: bool = False
    """Whether the corrupted client uses the last global update, which a run must then keep."""
    changes_examples: bool = False
    """Whether the corrupted client trains on examples that the dataset does not have."""

    @property
    def keys(self) -> list[str]:
        """The config keys that this kind of scenario accepts, besides ``kind``."""
        if self.corrupt is None:
            return []
        return ["client", "clients", *self.defaults, *(["of"] if self.copies_client else [])]


def apply_scenario(
    clients: list[Client], scenario: Scenario, dataset: Dataset, rng: np.random.Generator
) -> list[Client]:
    """Return the clients of ``dataset``, with those that ``scenario`` names corrupted.

    The clients that are passed in are not changed.
    """
    corrupt = scenario.table_entry.corrupt
    result = list(clients)
    if corrupt is not None:
        context = _Context(scenario, dataset, clients, rng)
        for number in scenario.clients:
            result[number] = corrupt(clients[number], context)
    return result


def _with_wrong_labels(client: Client, context: _Context) -> Client:
    """Return the client with the fraction ``rate`` of its labels changed at random."""
    dataset, rng, rate = context.dataset, context.rng, context.scenario.rate
    assert rate is not None
    choices = len(dataset.y_train) if dataset.regression else dataset.classes
    labels = client.labels.copy()
    wrong = rng.permutation(len(labels))[: round(rate * len(labels))]
    labels[wrong] = (labels[wrong] + rng.integers(1, choices, len(wrong))) % choices
    return replace(client, labels=labels)


def _with_noisy_features(client: Client, context: _Context) -> Client:
    """Return the client with Gaussian noise of ``scale`` standard deviations on its examples.

    The standard deviation is that of each channel or column in the whole training set.
    """
    dataset = context.dataset
    examples = dataset.x_train[client.rows]
    _, deviation = dataset.channel_moments
    noisy = context.rng.standard_normal(examples.shape, dtype=np.float32)
    noisy *= context.scenario.scale * deviation
    noisy += examples
    return replace(client, changed=(_in_stored_type(noisy, dataset), dataset.y_train[client.rows]))


def _without_training(client: Client, context: _Context) -> Client:
    """Return the client as a free rider, which sends back the global model untrained."""
    return replace(client, trains=False)


def _replaying(client: Client, context: _Context) -> Client:
    """Return the client as a free rider that sends back the last global update as its own."""
    return replace(client, trains=False, replays=True)


def _copy_of_another(client: Client, context: _Context) -> Client:
    """Return the client numbered ``of`` in this one's place, so that both hold the same data."""
    assert context.scenario.of is not None
    return context.clients[context.scenario.of]


def _through_users_function(client: Client, context: _Context) -> Client:
    """Return the client with the examples and labels that a user's function makes of its own."""
    dataset, scenario, rng = context.dataset, context.scenario, context.rng
    x, y = dataset.x_train[client.rows], dataset.y_train[client.rows]
    with guest_code(f"cannot use the scenario {scenario.kind}"), seeded(int(rng.integers(2**32))):
        result = pkgutil.resolve_name(scenario.kind)(x, y, rng, **(scenario.args or {}))
        return replace(client, changed=_checked_examples(result, dataset))


def _checked_examples(result: Any, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return a user's new (examples, labels) in the dataset's types, or refuse them."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"it must return a pair (x, y), not {type(result).__name__}")
    x, y = np.asarray(result[0], np.float32), np.asarray(result[1], np.float64)
    if y.ndim != 1 or not len(y) or x.shape != (len(y), *dataset.shape):
        raise InputError(
            f"it must return at least one example of shape {dataset.shape}, and a label for each, "
            f"but x has the shape {x.shape} and y {y.shape}"
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise InputError("it returned NaN or infinity")
    if not (dataset.regression or np.isin(y, np.arange(dataset.classes)).all()):
        raise InputError(f"its labels must be whole numbers from 0 to {dataset.classes - 1}")
    return _in_stored_type(x, dataset), y.astype(dataset.y_train.dtype)


def _in_stored_type(examples: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return float32 examples in the dataset's type. Bytes are rounded, and clipped to 0 to 255."""
    if dataset.x_train.dtype == np.uint8:
        return examples.round().clip(0, 255).astype(np.uint8)
    return examples


SCENARIOS: dict[str, ScenarioKind] = {
    CLEAN: ScenarioKind(corrupt=None),
    "label_noise": ScenarioKind(_with_wrong_labels, {"rate": 0.5}),
    "feature_noise": ScenarioKind(_with_noisy_features, {"scale": 1.0}, changes_examples=True),
    "free_rider": ScenarioKind(_without_training),
    "replay": ScenarioKind(_replaying, needs_last_update=True),
    "duplicate": ScenarioKind(_copy_of_another, copies_client=True),
}
"""The scenarios, in the order in which messages list them. To add a scenario, add one entry."""

_USERS_FUNCTION = ScenarioKind(_through_users_function, changes_examples=True)


def scenario_kind(name: str) -> ScenarioKind:
    """Return the entry for a built-in scenario's name, or for a user's ``module:function``."""
    return _USERS_FUNCTION if ":" in name else SCENARIOS[name]
