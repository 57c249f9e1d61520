"""What in named clients' data makes their values mean little: repeated rows, a small test set."""

import hashlib
from collections.abc import Iterator

import numpy as np
import polars as pl

from fedsweep.data.dataset import Dataset
from fedsweep.errors import counted
from fedsweep.seeds import generator
from fedsweep.studies.horizontal.sites import Sites
from fedsweep.tables.log import Log
from fedsweep.tables.stacking import TEST

_FEW_TEST_ROWS, _FEW_OF_A_CLASS = 50, 20
_MANY_REPEATS = 0.02
"""Of a client's rows, beyond those that would be equal by chance."""


def cautions(sites: Sites, dataset: Dataset, log: Log) -> None:
    """``dataset`` is any seed's."""
    tested = counted(len(dataset.y_test), "row")
    how = f"{sites.test_share:.0%} of each client's rows, drawn anew for each seed"
    log.notes.append(f"The test set has {tested}{f': {how}' if sites.drawn else ''}.")
    log.warnings += _small_test_set(dataset)
    ids = _row_ids(sites.features())
    if repeated := len(ids) - len(np.unique(ids)):
        log.notes.append(f"Rows that equal an earlier one, all kept: {repeated:,}.")
        rng = generator("repeats by chance")
        flat = [f.reshape(len(f), -1) for f in sites.features()]
        # Images are never equal by chance, and there is no room for a shuffled copy of them.
        chance = np.arange(len(ids))
        if sum(f.shape[1] for f in flat) <= 100:
            chance = _row_ids([rng.permutation(column) for f in flat for column in f.T])
        log.warnings += _repeats(sites, ids, chance)


def _small_test_set(dataset: Dataset) -> Iterator[str]:
    rows, consequence = len(dataset.y_test), "so chance decides much of each score"
    if rows < _FEW_TEST_ROWS:
        yield f"The test set is too small: it has only {counted(rows, 'row')}, {consequence}."
    elif not dataset.amounts:
        counts = np.bincount(dataset.y_test, minlength=dataset.classes)
        if counts.min() < _FEW_OF_A_CLASS:
            yield (
                f"The test set is too small: it has only {counted(counts.min(), 'row')} of the "
                f"class {dataset.names[counts.argmin()]!r:.40}, {consequence}."
            )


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


def _repeats(sites: Sites, ids: np.ndarray, chance: np.ndarray) -> Iterator[str]:
    expected, found = _overlaps(chance, sites.owners), []
    size = dict(zip(*np.unique(sites.owners, return_counts=True), strict=True))
    for (a, b), rows in _overlaps(ids, sites.owners).items():
        smaller, usual = min(size[a], size[b]), expected.get((a, b), 0)
        # Columns go together, so chance gives more repeats than shuffling them shows.
        many = rows - 1.5 * usual >= max(3, _MANY_REPEATS * smaller)
        if many or (a != b and rows == size[a] == size[b]):
            found.append((a, b, counted(rows, "row")))
    for a, b, text in found[:10]:
        if a == TEST and b != TEST:
            yield (
                f"Rows repeat between training and test: {text} of {sites.clients[b]!r} are in "
                "the test set too, so it is paid for what a model remembers."
            )
        elif a != b:
            yield (
                f"Rows repeat across clients: {sites.clients[a]!r} and {sites.clients[b]!r} have "
                f"{text} in common. If those are copies, the same data is paid twice."
            )
        elif sites.drawn and sites.groups is None:
            yield (
                f"Rows repeat between training and test: {text} of {sites.clients[a]!r} equal "
                "another of its own. If those are copies, it is paid for what a model remembers."
            )
    if len(found) > 10:
        yield f"Rows repeat in {counted(len(found) - 10, 'more case')}."
