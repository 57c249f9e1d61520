"""Writing and reading a horizontal run's stored row.

The row holds the run's clients, and the utility of every scored coalition in every round.
docs/reference/format.md lists its columns.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.direction import DIRECTION, FIRST_LEFT_OUT, HALF_STEP, scored_coalitions
from fedsweep.games.game import Game, Scale
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import has_recordings
from fedsweep.results.record import Record, random_labels_by_dataset
from fedsweep.results.recordings import attendance, first_clash, latest_sizes, with_merged_clients

_SCHEMA: dict[str, Any] = {
    "run_id": pl.String,
    "status": pl.String,
    "settings": pl.String,
    "provenance": pl.String,
    "names": pl.List(pl.String),
    "sizes": pl.List(pl.Int64),
    "classes": pl.Int64,
    "accuracy": pl.Float64,
    "complete_games": pl.Boolean,
    "round_participants": pl.List(pl.Binary),
    "round_method": pl.List(pl.String),
    "round_rule": pl.List(pl.String),
    "round_coalitions": pl.List(pl.Int64),
    "coalition": pl.List(pl.Binary),
    "metrics": pl.String,
}
"""The columns that every row has.

Each metric adds the lists ``round_NAME`` and ``coalition_NAME``. Further lists of numbers, which
only some runs have, start with ``extra_``.
"""
_SMALL_COLUMNS = "^(run_id|names|classes|metrics|complete_games|valuation|seed|replicate)$"
"""Matches the columns that are short enough to be read as Python objects for every run."""

RESERVED_METRIC_NAMES = {
    "participants",
    "method",
    "rule",
    "coalitions",
    "round",
    "coalition",
    "run_id",
}
"""No metric can have one of these names, since the columns would clash."""


class StoredMetric(NamedTuple):
    """What a run stores about a metric, so that its scores can be interpreted later."""

    lower_is_better: bool = False
    base_rate: float | None = None
    """The score of a model that knows only the labels' base rate."""
    aliases: Sequence[str] = ()
    """Other names by which the metric's scores can be asked for."""


DEFAULT_METRICS = {"accuracy": StoredMetric(), "loss": StoredMetric(lower_is_better=True)}


def to_row(
    run_id: str,
    settings: dict[str, Any],
    provenance: str,
    names: Sequence[str],
    sizes: Sequence[int],
    classes: int | None,
    games: Sequence[RoundGame],
    diverged: bool = False,
    metrics: Mapping[str, StoredMetric] = DEFAULT_METRICS,
    extras: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return one run's results as a row, by column name, for ``to_frame``.

    Args:
        run_id: The run's id.
        settings: The settings that the id is a hash of.
        provenance: JSON that names the device and the software that computed the run.
        names: Each client's name.
        sizes: Each client's number of training examples.
        classes: The number of classes, which is 1 for a regression and None if it is unknown.
        games: The scored coalitions of rounds 1, 2, ... in order. A game has a column of scores
            for each of the ``metrics``, or for the first few, in which case the rest are NaN.
        diverged: Whether training diverged.
        metrics: The stored metrics, by name.
        extras: Further lists of numbers, each stored as the column ``extra_NAME``.
    """
    clients = len(names)
    scores = _score_columns(games, list(metrics))
    accuracies = scores.get("round_accuracy")
    coalition_masks = [
        mask for game in games for mask in _bit_masks(game.coalitions, game, clients)
    ]
    row = {
        "run_id": run_id,
        "status": "diverged" if diverged else "done",
        "settings": json.dumps(settings, sort_keys=True),
        "provenance": provenance,
        "names": list(names),
        "sizes": list(sizes),
        "classes": classes,
        "accuracy": accuracies[-1] if accuracies and not diverged else None,
        "complete_games": all(
            game.method == "exact" and len(game.participants) == clients for game in games
        ),
        "round_participants": [_participants_mask(game, clients) for game in games],
        "round_method": [game.method for game in games],
        "round_rule": [game.rule for game in games],
        "round_coalitions": [len(game.coalitions) for game in games],
        "coalition": coalition_masks,
        "metrics": json.dumps({name: metric._asdict() for name, metric in metrics.items()}),
        **scores,
    }
    for name, values in (extras or {}).items():
        row[f"extra_{name}"] = list(map(float, values))
    return row


def direction_extras(
    games: Sequence[RoundGame], direction_games: Sequence[RoundGame], metrics: list[str]
) -> dict[str, np.ndarray]:
    """Return the ``extras`` of ``to_row`` that store the direction rule beside a run's ``games``.

    They list each metric's scores, round after round. A round is stored for the clients of its
    entry in ``games``, and one that the direction rule left out gets no effect.
    """
    rounds = []
    for game, direction in zip(games, direction_games, strict=True):
        left_out = {k: FIRST_LEFT_OUT + place for place, k in enumerate(direction.participants)}
        rows = [*range(FIRST_LEFT_OUT), *(left_out.get(k, HALF_STEP) for k in game.participants)]
        rounds.append(direction.utilities[rows])
    scores = _stack_padded(rounds, len(metrics))
    return {f"direction_{name}": scores[:, column] for column, name in enumerate(metrics)}


def _score_columns(games: Sequence[RoundGame], metrics: list[str]) -> dict[str, list[float]]:
    """Return one run's scores as flat lists, by the name of the column that stores each.

    ``games`` has the scored coalitions of each round. For each NAME in ``metrics``, ``round_NAME``
    lists the global model's score after each round, and ``coalition_NAME`` lists every coalition's
    score, round after round. A missing score is NaN.
    """
    tables = {
        "round": _stack_padded([np.array([game.outcome]) for game in games], len(metrics)),
        "coalition": _stack_padded([game.utilities for game in games], len(metrics)),
    }
    return {
        f"{prefix}_{name}": table[:, column].tolist()
        for prefix, table in tables.items()
        for column, name in enumerate(metrics)
    }


def _stack_padded(tables: list[np.ndarray], width: int) -> np.ndarray:
    """Stack matrices one below another, and pad each on the right with NaN to ``width`` columns."""
    stacked = np.full((sum(map(len, tables)), width), np.nan)
    start = 0
    for table in tables:
        end = start + len(table)
        stacked[start:end, : table.shape[1]] = table
        start = end
    return stacked


def to_frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    """Combine runs' results, each a dict from ``to_row``, into one typed frame with a row each.

    The runs must have the same metrics.
    """
    schema = {name: _SCHEMA.get(name, pl.List(pl.Float64)) for row in rows for name in row}
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in schema}, schema)


def _bit_masks(coalitions: np.ndarray, game: RoundGame, clients: int) -> list[bytes]:
    """Return each coalition as little-endian bytes, in which bit i stands for the run's client i.

    ``coalitions`` is a boolean matrix, (coalitions, the round's participants).

    ``game`` is that round, and says which clients took part. ``clients`` is the number of clients
    in the whole run.
    """
    members = np.zeros((len(coalitions), clients), dtype=bool)
    members[:, list(game.participants)] = coalitions
    packed = np.packbits(members, axis=1, bitorder="little")
    # Viewing each row as one opaque item lets NumPy convert all rows to bytes in a single call.
    return list(packed.view(f"V{packed.shape[1]}").ravel().tolist())


def _participants_mask(game: RoundGame, clients: int) -> bytes:
    """Return little-endian bytes in which bit i is set if client i took part in a round.

    ``game`` is the round, and ``clients`` is the number of clients in the whole run.
    """
    everyone = np.ones((1, len(game.participants)), dtype=bool)
    return _bit_masks(everyone, game, clients)[0]


@dataclass(frozen=True)
class StoredRun:
    """One horizontal run, read back from the stored results."""

    run_id: str
    names: list[str]
    """Each client's name."""
    sizes: np.ndarray
    """Each client's number of training examples."""
    games: list[Game]
    """The coalitions' scores. One game holds all rounds if each scored every coalition."""
    curves: dict[str, np.ndarray]
    """For each metric, the global model's score after each round of training."""
    metrics: Sequence[str]
    """The stored metrics. The games and curves also have them under any aliases."""
    retrained: bool
    """Whether each coalition trained its own model. The run then has a game of just one round."""
    seed: int
    replicate: int
    seconds: np.ndarray | None
    """The time spent on training, on the games, and on each of the ``measures``."""
    measures: dict[str, np.ndarray]
    """For each further measure of contribution, its scores (rounds × clients)."""
    rows: np.ndarray | None
    """Each named client's number of rows, including those that were tested on."""
    test_share: float | None
    """The fraction of the named clients' rows that is tested on, or 1 for a separate test set."""
    halves: dict[str, np.ndarray]
    """For each metric, the score of a model trained on half of each client's rows alone."""
    one_class: Sequence[int] = ()
    """The named clients whose labels are all equal.

    It is empty if there are more than two classes, and all clients' test rows were scored together.
    """
    random_labels: Sequence[str] = ()
    """The clients whose labels ``fedsweep value`` found to look random."""
    other_games: Sequence[Game] = ()
    """The games of a recording's other rule: the direction rule's or the Shapley games."""
    budget: int | None = None
    """The most coalitions that the run's estimator could score in a round, if it had one."""

    @property
    def estimator(self) -> str | None:
        """The estimator that sampled the run's coalitions, or None if none did."""
        return next((game.method for game in self.games if game.sampled and self.valued), None)

    @property
    def rounds(self) -> int:
        """The number of training rounds in which this run scored coalitions of its clients."""
        return sum(game.rounds for game in self.games)

    @property
    def valued(self) -> bool:
        """Whether the run scored coalitions, and was not only trained."""
        return all(game.method != "none" for game in self.games)

    @property
    def clients(self) -> int:
        """The number of clients in this federated training run."""
        return len(self.sizes)

    @property
    def took_part(self) -> np.ndarray:
        """Whether each client took part in any round, (clients,). If none did, all are True."""
        present = np.any([game.coalitions.any(axis=0) for game in self.games], axis=0)
        return present | ~present.any()

    @cached_property
    def models_scored(self) -> int:
        """The number of coalitions scored over all rounds, not counting the empty coalition.

        One that an estimator drew twice in a round was scored once.
        """
        counts = (len(set(game.masks) if game.sampled else game.coalitions) for game in self.games)
        return sum(g.rounds * max(0, n - 1) for g, n in zip(self.games, counts, strict=True))

    def with_client_order(self, names: Sequence[str]) -> "StoredRun":
        """Return a copy of the run whose clients are in the order of ``names``.

        The clients' names, their numbers of examples and the coalitions' members are all reordered.
        The run is returned unchanged if ``names`` are not exactly its clients.
        """
        if self.names == names or sorted(self.names) != sorted(names):
            return self
        order = [self.names.index(name) for name in names]
        games = [game.reordered(order) for game in self.games]
        others = [game.reordered(order) for game in self.other_games]
        return replace(
            self, names=list(names), sizes=self.sizes[order], games=games, other_games=others
        )


def _stored_names(metrics: Mapping[str, StoredMetric]) -> dict[str, str]:
    """Map every name and alias of a run's metrics to the name that its scores are stored under.

    ``metrics`` gives each stored metric's ``aliases``, by its stored name. The keys "accuracy" and
    "loss", if present, come first in the result.
    """
    stored_as = {}
    for stored_name, metric in metrics.items():
        for name in (stored_name, *metric.aliases):
            stored_as[name] = stored_name
    return {name: stored_as[name] for name in (*DEFAULT_METRICS, *stored_as) if name in stored_as}


@lru_cache(maxsize=64)
def _parse_metrics(metrics_json: str | None) -> Mapping[str, StoredMetric]:
    """Parse the JSON in a stored run's ``metrics`` column into each metric's facts, by name.

    The facts include whether lower is better. Runs stored in version 1 of the format have no such
    column, and get the entries for accuracy and loss, which is what they store.
    """
    if not metrics_json:
        return DEFAULT_METRICS
    return {name: StoredMetric(**fields) for name, fields in json.loads(metrics_json).items()}


@lru_cache(maxsize=64)
def _metric_scales(metrics_json: str | None, classes: int | None) -> dict[str, Scale]:
    """Return whether lower is better and what guessing scores, by each metric's name and alias.

    ``metrics_json`` is a stored run's description of its metrics. For accuracy and loss, a guess is
    uniform over the ``classes``, which is their number. Otherwise the guess is that of a model
    which knows only the labels' base rate.
    """
    metrics = _parse_metrics(metrics_json)
    uniform_scores = {}
    # A regression is stored with one class, since its model has one output.
    if classes and classes > 1:
        uniform_scores = {"accuracy": 1 / classes, "loss": math.log(classes)}
    scales = {}
    for name, stored_name in _stored_names(metrics).items():
        metric = metrics[stored_name]
        uniform_names = [alias for alias in (name, *metric.aliases) if alias in uniform_scores]
        guessing_score = uniform_scores[uniform_names[0]] if uniform_names else metric.base_rate
        scales[name] = Scale(metric.lower_is_better, guessing_score)
    return scales


def final_scores(record: Record, runs: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield frames of ``run_id`` and each metric's score after the last round, one per file.

    ``record`` is the sweep's folder of results. ``runs`` are the runs to read from it, as rows of
    ``record.scan().runs``, the table of planned runs with their status. Only those whose status is
    ``done`` are read.
    """

    def is_needed(column: str) -> bool:
        """Return whether a column describes the metrics or holds a metric's score by round."""
        return column == "metrics" or (column.startswith("round_") and column not in _SCHEMA)

    for frame in record.read(runs.filter(status="done"), is_needed):
        metrics = _parse_metrics(frame.row(0, named=True).get("metrics"))
        last_scores = {
            name: frame[f"round_{stored_name}"].list.last()
            for name, stored_name in _stored_names(metrics).items()
        }
        yield pl.DataFrame({"run_id": frame["run_id"], **last_scores})


def read_runs(record: Record, runs: pl.DataFrame) -> Iterator[StoredRun]:
    """Read the stored results of ``runs`` from the sweep folder ``record``, and yield each.

    ``runs`` are rows of ``record.scan().runs``, the table of planned runs with their status.

    Runs recorded from a Flower app number their clients in order of arrival. So such runs with the
    same clients are all renumbered to match the first of them.
    """
    client_orders: dict[frozenset[str], list[str]] = {}
    if has_recordings(runs):
        for names in runs["names"].drop_nulls().to_list():
            client_orders.setdefault(frozenset(names), list(dict.fromkeys(names)))
    random_labels = random_labels_by_dataset(record.manifest)
    for frame in record.read(runs):
        for run, dataset in zip(stored_runs(frame), frame["dataset"], strict=True):
            if dataset in random_labels:
                run = replace(run, random_labels=random_labels[dataset])
            if client_orders:
                run = run.with_client_order(client_orders.get(frozenset(run.names), run.names))
            yield run


def stored_runs(frame: pl.DataFrame) -> Iterator[StoredRun]:
    """Yield each row of a frame of results as a ``StoredRun``, with its clients and scores.

    ``frame`` comes from ``Record.read``, so a row has both a run's settings and its stored results.
    """
    arrays_by_column = _list_columns_as_arrays(frame)
    recorded = has_recordings(frame)
    for index, row in enumerate(frame.select(_SMALL_COLUMNS).iter_rows(named=True)):
        arrays = {column: by_row[index] for column, by_row in arrays_by_column.items()}
        # The coalitions' masks are long, and are needed only if some coalitions were left out.
        if not row["complete_games"]:
            row = frame.row(index, named=True)
        run = _stored_run(row, arrays)
        if recorded:
            run = _with_merged_clients(run, frame["round_participants"][index].to_list())
        yield run


def _with_merged_clients(run: StoredRun, participants: list[bytes]) -> StoredRun:
    """Return a recording in which the clients that ``rename`` gave one name are one client.

    ``participants`` has the stored mask of each round's clients.
    """
    names = run.names
    if len(set(names)) == len(names):
        return run
    present = attendance(participants, run.clients)
    clash = first_clash(names, present)
    if clash:
        raise InputError(
            f"two clients have come to share the name {clash[0]!r}, and both replied in round "
            f"{clash[1]}; delete names.json and rename anew"
        )
    return replace(
        run,
        names=list(dict.fromkeys(names)),
        sizes=latest_sizes(names, run.sizes, present),
        games=with_merged_clients(run.games, names),
        other_games=with_merged_clients(run.other_games, names),
    )


def _list_columns_as_arrays(frame: pl.DataFrame) -> dict[str, list[np.ndarray]]:
    """Convert a frame's columns of number lists into a NumPy array per row, by column name.

    These are ``sizes`` (the clients' numbers of examples) and every column of float lists. A null
    becomes an empty array.
    """
    # Converting a whole column at once and splitting it is faster than converting each row.
    numeric = frame.select("sizes", pl.col(pl.List(pl.Float64)))
    row_ends = numeric.select(pl.all().list.len().fill_null(0).cum_sum())
    flattened = numeric.select(pl.all().explode().drop_nulls().implode())
    return {
        column.name: np.split(column[0].to_numpy(), row_ends[column.name].to_numpy()[:-1])
        for column in flattened
    }


def _stored_run(row: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> StoredRun:
    """Build a ``StoredRun``, one training run's clients and scores, from its row of results.

    ``row`` maps column names to values, and includes the clients' ``names`` and the run's ``seed``.
    ``arrays`` holds that row's lists of numbers as NumPy arrays, by column name: the clients'
    ``sizes``, each metric's scores by round and by coalition, and any extras such as timings.
    """
    clients = len(row["names"])
    metrics = _parse_metrics(row.get("metrics"))
    stored_as = _stored_names(metrics)
    curves = {name: arrays[f"round_{stored_name}"] for name, stored_name in stored_as.items()}
    extras = _extras_with_prefix(arrays, "")
    measures = {
        name: scores.reshape(-1, clients)
        for name, scores in sorted(_extras_with_prefix(arrays, "measure_").items())
    }
    # If many classes are scored on all rows together, a client with one class still adds value.
    one_class = [
        client
        for client, distinct_labels in enumerate(extras.get("labels", ()))
        if distinct_labels == 1 and (row["classes"] < 3 or "within" in extras)
    ]
    games = _stored_games(row, arrays, stored_as)
    other_games = _direction_games(games, _extras_with_prefix(arrays, "direction_"), stored_as)
    if other_games and row["valuation"] == DIRECTION:
        games, other_games = other_games, games
    budget = None
    if any(game.sampled for game in games):
        budget = json.loads(row["settings"]).get("valuation", {}).get("budget")
    return StoredRun(
        run_id=row["run_id"],
        names=row["names"],
        sizes=arrays["sizes"],
        games=games,
        curves=curves | _extras_with_prefix(arrays, "curve_"),
        metrics=tuple(metrics),
        retrained=row["valuation"] == "retrain",
        seed=row["seed"],
        replicate=row["replicate"],
        seconds=extras.get("seconds"),
        measures=measures,
        rows=extras.get("rows"),
        test_share=float(extras["test_share"][0]) if "test_share" in extras else None,
        halves=_extras_with_prefix(arrays, "halves_"),
        one_class=one_class,
        other_games=other_games,
        budget=budget,
    )


def _stored_games(
    row: dict[str, Any], arrays: Mapping[str, np.ndarray], stored_as: Mapping[str, str]
) -> list[Game]:
    """Rebuild a stored run's cooperative games, which are its coalitions with their scores.

    If every round scored all coalitions of all clients, one game holds all the rounds. Otherwise
    there is a game per round.

    ``row`` is the run's stored row, and ``arrays`` holds that row's lists of numbers, by column.
    ``stored_as`` maps each metric's name and aliases to the name that it is stored under.
    """
    clients = len(row["names"])
    scales = _metric_scales(row.get("metrics"), row["classes"])
    scores = {name: arrays[f"coalition_{stored_name}"] for name, stored_name in stored_as.items()}
    resampled = {
        name: values[None] for name, values in _extras_with_prefix(arrays, "resampled_").items()
    }
    if row["complete_games"]:
        by_round = {name: values.reshape(-1, 2**clients) for name, values in scores.items()}
        return [Game(all_coalitions(clients), by_round, scales, "exact", resampled)]
    return [
        Game(coalitions, round_scores, scales, method, resampled)
        for coalitions, round_scores, method in _split_into_rounds(row, scores, clients)
    ]


def _direction_games(
    games: list[Game], scores: Mapping[str, np.ndarray], stored_as: Mapping[str, str]
) -> list[Game]:
    """Rebuild the direction games that a recording stores beside its Shapley ``games``, if any.

    ``scores`` has each stored metric's scores for all rounds end to end. ``stored_as`` maps each
    metric's name and aliases to the name that it is stored under.
    """
    if not scores:
        return []
    direction_games = []
    start = 0
    for game in games:
        present = game.coalitions.any(axis=0)
        coalitions = np.zeros((FIRST_LEFT_OUT + present.sum(), game.players), dtype=bool)
        coalitions[:, present] = scored_coalitions(present.sum())
        end = start + game.rounds * len(coalitions)
        by_round = {
            name: scores[stored_name][start:end].reshape(game.rounds, -1)
            for name, stored_name in stored_as.items()
        }
        direction_games.append(Game(coalitions, by_round, game.scales, DIRECTION))
        start = end
    return direction_games


def _extras_with_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the non-empty arrays that are named ``extra_<prefix><name>``, by ``<name>``."""
    full_prefix = f"extra_{prefix}"
    return {
        column.removeprefix(full_prefix): values
        for column, values in arrays.items()
        if column.startswith(full_prefix) and len(values)
    }


def _split_into_rounds(
    row: dict[str, Any], scores: Mapping[str, np.ndarray], clients: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray], str]]:
    """Yield each round's coalitions, their scores, and the method that chose the coalitions.

    The coalitions are a boolean matrix, (coalitions, clients). The scores are (1, coalitions) for
    each metric.

    ``row`` is a run's stored row, ``scores`` has each metric's scores for all rounds end to end,
    and ``clients`` is the number of clients.
    """
    mask_bytes = math.ceil(clients / 8)
    packed = np.frombuffer(b"".join(row["coalition"]), np.uint8).reshape(-1, mask_bytes)
    coalitions = np.unpackbits(packed, axis=1, count=clients, bitorder="little").astype(bool)
    bounds = pairwise(np.cumsum([0, *row["round_coalitions"]]))
    for (start, end), method in zip(bounds, row["round_method"], strict=True):
        round_scores = {name: values[None, start:end] for name, values in scores.items()}
        yield coalitions[start:end], round_scores, method
