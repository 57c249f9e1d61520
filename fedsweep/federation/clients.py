"""Makes each run's clients, and adds the examples that a scenario has changed to the dataset."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Client, build_clients
from fedsweep.data.resident import ResidentData
from fedsweep.data.scenarios import apply_scenario
from fedsweep.federation.settings import RunSpec


def clients_of(spec: RunSpec, dataset: Dataset) -> list[Client]:
    """Return a run's clients: the training set's partition, corrupted as its scenario says."""
    rng = np.random.default_rng(spec.seed_for("split"))
    clients = build_clients(dataset, spec.clients, spec.alpha, spec.split, rng)
    return apply_scenario(clients, spec.scenario, dataset, rng)


def with_changed_examples(
    specs: Sequence[RunSpec], data: ResidentData
) -> tuple[ResidentData, dict[str, list[Client]]]:
    """Return the data with the examples that these runs' scenarios change, and those runs' clients.

    Back ends read examples by their row in one array. So the changed ones are appended to it, and
    their clients get the new rows. The clients are keyed by ``RunSpec.clients_key``.
    """
    changing = {s.clients_key: s for s in specs if s.scenario.table_entry.changes_examples}
    clients_by_key = {key: clients_of(spec, data.dataset) for key, spec in changing.items()}
    added = []
    next_row = len(data.x_train)
    for clients in clients_by_key.values():
        for number, client in enumerate(clients):
            if client.changed is None:
                continue
            added.append(client.changed)
            _, labels = client.changed
            rows = next_row + np.arange(len(labels))
            next_row += len(rows)
            labels = rows if data.dataset.regression else labels
            clients[number] = replace(client, rows=rows, labels=labels, changed=None)
    return data.with_examples(added) if added else data, clients_by_key
