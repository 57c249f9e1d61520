"""What in named clients' data makes their values mean little: repeated rows, a small test set."""

import hashlib

import numpy as np
import polars as pl

from fedsweep.data.dataset import Dataset
from fedsweep.seeds import generator
from fedsweep.studies.horizontal.sites import Sites
from fedsweep.tables.notices import Log
from fedsweep.tables.stacking import TEST

_FEW_TEST_ROWS, _FEW_OF_A_CLASS = 50, 20
_MANY_REPEATS = 0.02
"""The fraction of a client's rows that must repeat, beyond chance, for a warning."""


def check_sites(sites: Sites, dataset: Dataset, log: Log) -> None:
    """Log the test set's size, and any repeated rows. ``dataset`` is that of any one seed."""
    rows = len(dataset.y_test)
    log.add("drawn test set" if sites.drawn else "test set", rows=rows, share=sites.test_share)
    if rows < _FEW_TEST_ROWS:
        log.add("few test rows", rows=rows)
    elif not dataset.regression:
        counts = np.bincount(dataset.y_test, minlength=dataset.classes)
        if counts.min() < _FEW_OF_A_CLASS:
            rarest = f"that class is {dataset.names[counts.argmin()]!r:.40}"
            log.add("few of a class", example=rarest, rows=int(counts.min()))
    ids = _row_ids(sites.features())
    if repeated := len(ids) - len(np.unique(ids)):
        log.add("equal rows", rows=repeated)
        rng = generator("repeats by chance")
        flat = [f.reshape(len(f), -1) for f in sites.features()]
        # Images are never equal by chance, and there is no room for a shuffled copy of them.
        chance = np.arange(len(ids))
        if sum(f.shape[1] for f in flat) <= 100:
            chance = _row_ids([rng.permutation(column) for f in flat for column in f.T])
        _warn_of_repeats(sites, ids, chance, log)


def _row_ids(features: list[np.ndarray]) -> np.ndarray:
    """Equal for rows with equal features, whatever their labels."""
    if features[0].ndim > 1:
        digests = [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in features[0]]
        return pl.Series(digests).rank("dense").to_numpy()
    frame = pl.DataFrame({str(place): values for place, values in enumerate(features)})
    return frame.to_struct().rank("dense").to_numpy()


def _overlaps(ids: np.ndarray, owners: np.ndarray) -> dict[tuple[int, int], int]:
    """For two owners, the rows that can be paired off; for one, those that repeat its own."""
    held = pl.DataFrame({"id": ids, "owner": owners}).group_by("id", "owner").len()
    own = held.group_by("owner").agg(other=pl.col("owner").first(), rows=pl.sum("len") - pl.len())
    across = (
        held.join(held, on="id")
        .filter(pl.col("owner") < pl.col("owner_right"))
        .group_by("owner", "owner_right")
        .agg(rows=pl.min_horizontal("len", "len_right").sum())
    )
    return {(a, b): rows for a, b, rows in sorted([*own.rows(), *across.rows()])}


def _warn_of_repeats(sites: Sites, ids: np.ndarray, chance: np.ndarray, log: Log) -> None:
    expected, found = _overlaps(chance, sites.owners), []
    size = dict(zip(*np.unique(sites.owners, return_counts=True), strict=True))
    for (a, b), rows in _overlaps(ids, sites.owners).items():
        smaller, usual = min(size[a], size[b]), expected.get((a, b), 0)
        # Columns go together, so chance gives more repeats than shuffling them shows.
        many = rows - 1.5 * usual >= max(3, _MANY_REPEATS * smaller)
        if many or (a != b and rows == size[a] == size[b]):
            found.append((a, b, rows))
    for a, b, rows in found[:10]:
        if a == TEST and b != TEST:
            log.add("rows in test set", rows=rows, client=sites.clients[b])
        elif a != b:
            log.add("rows in common", rows=rows, client=sites.clients[b], other=sites.clients[a])
        elif sites.drawn and sites.groups is None:
            log.add("rows repeated", rows=rows, client=sites.clients[a])
    if len(found) > 10:
        log.add("more repeats", count=len(found) - 10)
