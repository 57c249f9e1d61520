import numpy as np
import pytest

from fedsweep import InputError
from fedsweep.data.partition import Split, partition
from fedsweep.sweep.analysis.distances import lemma_1

LABELS = np.arange(1000) % 10


def deal(clients=5, alpha=1.0, split=None, seed=0, labels=LABELS):
    return partition(labels, clients, alpha, split or Split(), np.random.default_rng(seed))


@pytest.mark.parametrize("kind", ["size", "label"])
@pytest.mark.parametrize(("clients", "alpha", "rows"), [(5, 1, 1000), (50, 1e-3, 60), (20, 9, 20)])
def test_every_row_is_dealt_once_and_nobody_is_empty(kind, clients, alpha, rows):
    for seed in range(10):
        dealt = deal(clients, alpha, Split(kind), seed, LABELS[:rows])
        assert sorted(np.concatenate([client.rows for client in dealt])) == list(range(rows))
        assert min(len(client.rows) for client in dealt) >= 1
        assert all((client.labels == LABELS[client.rows]).all() for client in dealt)


@pytest.mark.parametrize(("clients", "alpha"), [(3, 1), (5, 1), (5, 10), (3, 100)])
def test_lemma_1_against_simulated_splits(clients, alpha):
    sizes = np.array([[len(c.rows) for c in deal(clients, alpha, seed=s)] for s in range(2000)])
    distance = np.square(sizes / 1000 - 1 / clients).sum(axis=1).mean()
    assert distance == pytest.approx(lemma_1(clients, alpha), rel=0.07)


def test_only_the_label_split_skews_labels():
    def commonest(split):
        largest = max(deal(alpha=0.05, split=split), key=lambda client: len(client.rows))
        return np.bincount(largest.labels).max() / len(largest.labels)

    assert commonest(Split()) < 0.14 < 0.2 < commonest(Split("label"))


def test_explicit_sizes():
    assert [len(c.rows) for c in deal(3, split=Split("explicit", (5, 3, 2)))] == [500, 300, 200]


def test_more_clients_than_rows():
    with pytest.raises(InputError, match="6 clients cannot share 5"):
        deal(6, labels=LABELS[:5])
