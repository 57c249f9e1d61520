"""This module tells copies of a row from different people whose rows are equal by chance.

Dropping every equal row would destroy a survey, and keeping all would pay for pasting.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from fedsweep.tables.kinds import FEW
from fedsweep.tables.table import NEGLIGIBLE

_CHANCE_MARGIN = 10
"""Columns go together in more ways than pairs of them show, so chance is given this factor."""
_NATURAL_REPEATS = 3
"""If chance alone would repeat a row this many times, no number of repeats makes it a copy."""
_FALSE_DISCOVERY_RATE = 0.05
_PREDICTOR_COLUMNS = 12
"""How many of the preceding columns are tried as predictors of a cell."""
_MOST_COLUMNS = 100
_FEWEST_PATTERNS = 12
"""The fewest distinct rows from which to conclude that a whole file was pasted more than once."""


def row_keys(columns: Sequence[pl.Series | np.ndarray]) -> np.ndarray:
    """Return a hash of each row of these columns. Equal rows get equal hashes."""
    frame = pl.DataFrame({str(place): column for place, column in enumerate(columns)})
    return frame.hash_rows().to_numpy()


def copied_rows(
    features: Sequence[pl.Series],
    label: pl.Series,
    owners: np.ndarray,
    groups: np.ndarray | None,
    whole: np.ndarray,
) -> np.ndarray:
    """Return whether each row is a copy of an earlier row of the same client, and no coincidence.

    Args:
        features: The columns in which rows are compared, together with ``label``.
        owners: Each row's client, by number.
        groups: Each row's person or group, if known. One group's rows may well be alike, so they
            are copies only if they are equal in every column.
        whole: A hash of each row in every column, whether it is a feature or not.
    """
    keys = row_keys([*features, label, owners])
    if pl.Series(keys).n_unique() == len(keys):
        return np.zeros(len(keys), bool)
    _, first, pattern, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    unlikely = _beyond_chance([*features, label], owners, first, counts)
    if unlikely.any() and _features_recur_naturally(
        features, label, owners, first, counts[unlikely]
    ):
        unlikely[:] = False
    if groups is None:
        is_repeat = np.arange(len(keys)) != first[pattern]
    else:
        keys = row_keys([keys, whole])
        in_another_group = groups != groups[first][pattern]
        is_repeat = in_another_group | ~pl.Series(keys).is_first_distinct().to_numpy()
    copied = unlikely[pattern] & is_repeat
    copied[~copied] = _pasted_whole(keys[~copied], owners[~copied])
    return copied


def _pasted_whole(keys: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return a mask of the surplus rows of any client whose whole file was pasted several times.

    The sign is that the count of every distinct row is a multiple of the same number. That works
    even for rows so coarse that many are equal by chance. ``keys`` has a hash of each row.
    """
    _, first, pattern, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    for owner in np.unique(owners):
        owned = owners[first] == owner
        if owned.sum() >= _FEWEST_PATTERNS and np.ptp(counts[owned]):
            counts[owned] //= np.gcd.reduce(counts[owned])
    occurrence = pl.DataFrame({"key": keys}).select(pl.int_range(pl.len()).over("key")).to_series()
    return occurrence.to_numpy() >= counts[pattern]


def _features_recur_naturally(
    features: Sequence[pl.Series],
    label: pl.Series,
    owners: np.ndarray,
    distinct: np.ndarray,
    suspect_counts: np.ndarray,
) -> bool:
    """Return whether repeated rows seem to be genuine observations, and not pasted copies.

    The sign is that equal features also recur with different labels. A product's specifications
    recur in this way, whereas a copy has its original's label. ``owners`` gives each row's client,
    ``distinct`` has the position of each distinct row, and ``suspect_counts`` says how often each
    suspected copy occurs.
    """
    columns = [column.gather(distinct) for column in features]
    distinct_owners = owners[distinct]
    keys = row_keys([*columns, distinct_owners])
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    if label.n_unique() <= FEW and (counts > 1).sum() >= max(2, 0.1 * len(counts)):
        return True
    chance_of_same_label = np.square(label.unique_counts().to_numpy() / len(label)).sum()
    expected_to_differ = (1 - chance_of_same_label ** (suspect_counts - 1)).sum()
    recurring = _beyond_chance(columns, distinct_owners, first, counts).sum()
    return bool(recurring >= max(2, 0.1 * expected_to_differ))


def _beyond_chance(
    columns: Sequence[pl.Series], owners: np.ndarray, first: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return whether each distinct row of ``columns`` occurs more often than chance explains.

    ``owners`` gives each row's client, ``first`` has the position of each distinct row, and
    ``counts`` says how often it occurs. The false discovery rate is controlled by Benjamini and
    Hochberg's procedure.
    """
    repeated = np.flatnonzero(counts > 1)
    chance = _match_probabilities(
        [column.gather(first) for column in columns], owners[first], repeated
    )
    expected = _CHANCE_MARGIN * counts.sum() * chance
    p_values = np.ones(len(counts))
    p_values[repeated] = np.where(
        expected < _NATURAL_REPEATS, _poisson_tail(counts[repeated] - 1, expected), 1
    )
    ranked = np.sort(p_values)
    passing = ranked[
        ranked <= _FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / len(p_values)
    ]
    unlikely = p_values <= passing.max(initial=-1)
    # Once a fraction of a client's rows are known to be copied, any repeat that is rarer by chance
    # than that fraction counts as a copy too.
    client = np.unique(owners[first], return_inverse=True)[1]
    copied_fraction = (np.bincount(client, unlikely) / np.bincount(client))[client[repeated]]
    unlikely[repeated] |= expected < np.minimum(_NATURAL_REPEATS, _CHANCE_MARGIN * copied_fraction)
    return unlikely


def _poisson_tail(count: Any, mean: Any) -> np.ndarray:
    """Return a close upper bound on the chance that a Poisson variable is ``count`` or more."""
    # This is computed by hand because a partner's install has no SciPy.
    log_factorial = np.vectorize(math.lgamma, [float])(count + 1)
    exactly = np.exp(count * np.log(np.maximum(mean, 1e-300)) - mean - log_factorial)
    return np.where(count > mean, exactly / np.maximum(1 - mean / (count + 1), 1e-9), 1)


def _match_probabilities(
    columns: list[pl.Series], owners: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return the probability that a new row would equal each of the rows at positions ``rows``.

    The rows of ``columns`` are all distinct, and each probability is estimated from the other rows
    as a product over the cells. A cell's factor is its highest frequency given any one earlier
    column, or given the row's client in ``owners``. So a column that is determined by another, or
    by the client, does not make a match less likely.
    """
    columns = sorted(columns, key=lambda column: -column.n_unique())[:_MOST_COLUMNS]
    chance = np.ones(len(rows))
    earlier = [owners - owners.min()]
    for column, ordinary in zip(columns, _ordinary_cells(columns, rows), strict=True):
        if chance.max(initial=0) < 1e-18:
            break
        codes = column.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        sizes = np.bincount(codes)
        # Good and Turing's estimate, for a value that no other row has.
        unseen = min(1, (2 * (sizes == 2).sum() + 1) / max(1, (sizes == 1).sum()))
        marginal = np.maximum(sizes[codes[rows]] - 1, unseen) / len(codes)
        best = marginal
        for predictor in earlier[:1] + earlier[1:][-_PREDICTOR_COLUMNS:]:
            sharing_both = _count_others_with_code(predictor * len(sizes) + codes, rows)
            sharing_predictor = _count_others_with_code(predictor, rows)
            best = np.maximum(best, (sharing_both + 0.1 * marginal) / (sharing_predictor + 0.1))
        chance *= np.where(ordinary, 1, best)
        earlier.append(codes)
    return chance


def _count_others_with_code(codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each of the positions ``rows``, how many other entries of ``codes`` equal it.

    ``codes`` has a non-negative integer for each row of a table, which stands for the row's value.
    """
    if codes.max() > 4 * len(codes):
        codes = np.unique(codes, return_inverse=True)[1]
    return np.bincount(codes)[codes[rows]] - 1


def _ordinary_cells(columns: list[pl.Series], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each column, a mask over ``rows`` of the cells that often match by chance.

    Two rows that share such a cell need not be copies. The cell is missing, or is 0 in a column of
    many values, or holds the value that its row has in at least 80% of the columns, as when someone
    gives one answer throughout a survey. ``rows`` holds row positions.
    """
    numbers = (column if column.dtype.is_numeric() else column.hash() % 2**40 for column in columns)
    cells = np.array([column.gather(rows).fill_null(0).to_numpy() for column in numbers], float)
    usual_answer = cells == np.median(cells, axis=0)
    usual_answer &= usual_answer.mean(axis=0) >= 0.8
    for column, values, is_usual in zip(columns, cells, usual_answer, strict=True):
        is_missing = column.gather(rows).is_null().to_numpy()
        is_zero = (values == 0) & (column.n_unique() > FEW)
        yield is_usual | is_missing | is_zero


def rows_in_common(
    features: Sequence[pl.Series], owners: np.ndarray, groups: np.ndarray | None
) -> Iterator[tuple[int, int, int, bool]]:
    """Yield each pair of clients that have more equal rows than chance explains.

    An item has the two clients' numbers, the count of shared rows, and whether that count is large
    enough to matter. ``owners`` gives each row's client, and ``groups`` its person, if known.
    """
    rows = pl.DataFrame({"key": row_keys(features), "owner": owners})
    rows_per_group = 1.0
    if groups is not None:  # Two people who are alike by chance are so in all their rows.
        rows = rows.with_columns(group=groups).unique()
        rows_per_group = len(rows) / rows.n_unique(["owner", "group"])
    counts = rows.group_by("key", "owner").agg(n=pl.len().cast(pl.Float64))

    # By chance, two clients' rows are equal no more often than one client's are.
    totals = counts.group_by("owner").agg(
        size=pl.sum("n"), equal=(pl.col("n") * (pl.col("n") - 1)).sum(), patterns=pl.len()
    )
    clients = {row["owner"]: row for row in totals.iter_rows(named=True)}
    pairs = {owner: max(1, row["size"] * (row["size"] - 1)) for owner, row in clients.items()}
    pooled_rate = (float(totals["equal"].sum()) + 1) / sum(pairs.values())

    for a, b, shared in _count_shared_rows(counts):
        small, large = sorted((clients[a]["size"], clients[b]["size"]))
        own_rate = np.sqrt(clients[a]["equal"] / pairs[a] * clients[b]["equal"] / pairs[b])
        expected = 1.5 * max(pooled_rate, own_rate) * small * large / rows_per_group
        p_value = _poisson_tail(np.ceil(shared / rows_per_group), expected)
        unlikely = p_value < 1e-3 / len(clients) ** 2
        identical = shared == large and clients[a]["patterns"] >= _FEWEST_PATTERNS / 2
        if unlikely or identical:
            yield a, b, int(shared), shared >= NEGLIGIBLE * small


def is_shared_design(
    features: Sequence[pl.Series], labels: np.ndarray, owners: np.ndarray, pair: tuple[int, int]
) -> bool:
    """Return whether the rows that two clients have in common were planned alike, and not copied.

    Their labels must differ, as those of copies would not. And nothing in them may have been
    measured, unless a third client has the same rows too, as with years and national prices.
    """
    keys = row_keys(features)
    first, second = (owners == client for client in pair)
    shared = first & np.isin(keys, keys[second])
    with_labels = row_keys([keys, labels])
    same_label = np.isin(with_labels[shared], with_labels[second]).mean()
    if same_label >= (0.9 if len(np.unique(labels)) <= FEW else 0.3):
        return False
    third_has_them = np.isin(keys[shared], keys[~first & ~second & (owners >= 0)]).mean() > 0.5
    return bool(third_has_them) or not any(_is_measured(each.filter(shared)) for each in features)


def _is_measured(column: pl.Series) -> bool:
    """Return whether a column has many different numbers that are not evenly spaced."""
    if not column.dtype.is_numeric():
        return False
    values = column.drop_nulls().unique().sort().to_numpy()
    return len(values) > _FEWEST_PATTERNS and not np.allclose(np.diff(values, 2), 0)


def _count_shared_rows(counts: pl.DataFrame) -> list[tuple[int, int, float]]:
    """Return each pair of clients that share rows, in order, with the number that they share.

    ``counts`` says how many times (``n``) each client (``owner``) has each distinct row (``key``).
    """
    shared = (
        counts.join(counts, on="key")
        .filter(pl.col("owner") < pl.col("owner_right"))
        .group_by("owner", "owner_right")
        .agg(pl.min_horizontal("n", "n_right").sum())
    )
    return sorted(shared.rows())
