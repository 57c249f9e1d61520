"""Stores a real federation's rounds as one run in a sweep folder."""

import contextlib
import secrets
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import (
    AXIS_DEFAULTS,
    PLAN_SCHEMA,
    has_recordings,
    paid_metric,
    with_paid_metric,
)
from fedsweep.results.federations import DEFAULT_METRICS, direction_extras, to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.results.record import Record
from fedsweep.tables.spelling import in_natural_order
from fedsweep.tracking.address import trust_address


class Recording:
    """The stored results of one live federation.

    They are complete after every round, so a federation that stops keeps the rounds that it has
    played. The folder is claimed when the first client has replied. Until then no result is
    written, and an app that fails as it starts can be started again. With ``append``, the folder
    may hold other recordings.
    """

    def __init__(
        self,
        folder: str | Path,
        manifest: dict[str, Any],
        settings: dict[str, Any],
        paid: str = "accuracy",
        append: bool = False,
    ) -> None:
        """Prepare to store a live Flower run in ``folder``, or raise if that is not possible.

        ``manifest`` holds the folder's name and tracking address, if given, and ``settings`` the
        run's strategy and valuation options. ``paid`` is the metric that payouts use. With
        ``append``, the folder may already hold other recorded runs.
        """
        self.folder = Record(folder).folder
        self.settings = settings
        self.append = append
        self.manifest = manifest
        self.run_id = secrets.token_hex(8)
        self.sizes: dict[str, int] = {}
        """Each client's latest number of examples, in the order of client numbers."""
        self.paid = paid
        self.metrics = DEFAULT_METRICS
        """The metrics that the games have a column for."""
        self.games: list[RoundGame] = []
        self.direction_games: list[RoundGame] = []
        """The direction rule's games beside ``games``, which are stored if every round has one."""
        self.diverged = False
        self.seconds = 0.0
        self.ended: bool | None = None
        """None unless Flower says when the federation starts and ends."""
        self._file: Path | None = None
        self._refuse_if_taken(Record(self.folder))
        with self._lock():  # This fails now if a sweep is running in the folder.
            pass

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that locks the results folder against other writers.

        It waits for the lock only if this run is being appended or has already written, since other
        recorded runs and ``rename`` hold the lock for just a moment. Otherwise it fails if the lock
        is held, since a sweep of simulations would hold it for long.
        """
        record = Record(self.folder)
        return record.exclusive(".lock") if self.append or self._file else record.lock()

    def _refuse_if_taken(self, record: Record) -> None:
        """Raise ``InputError`` if this Flower run may not be stored in its results folder.

        ``record`` reads the folder. If the folder already has results, the run may join them only
        if ``append`` was set, they too are recorded Flower runs, and they base clients' payouts on
        the same metric.
        """
        folder = self.folder
        if not record.exists():
            # Another replicate may have written its first round, and not yet its plan.
            if not (self.append and any(folder.glob("shards/rounds_*"))):
                record.check_usable("horizontal")
        elif not has_recordings(record.plan()):
            raise InputError(
                f"{folder} already holds a sweep's results; record into another folder"
            )
        elif not self.append:
            raise InputError(
                f"{folder} already holds results; to add this federation to them as a replicate, "
                "call record(…, append=True), or else record into another folder"
            )
        else:
            paid = paid_metric(record.plan())
            if paid != self.paid:
                raise InputError(
                    f"the recordings in {folder} pay on {paid!r}, and not on {self.paid!r}"
                )

    def enrol(self, sizes: dict[str, int]) -> dict[str, int]:
        """Register a round's clients, and return a dict from their names to their numbers.

        ``sizes`` maps each client's name to its number of examples. New clients are numbered in the
        order of their names, and the result is in rising order of number.
        """
        self.sizes |= {name: sizes[name] for name in sorted(sizes, key=in_natural_order)}
        return {name: number for number, name in enumerate(self.sizes) if name in sizes}

    def add(self, game: RoundGame | None, direction_game: RoundGame | None = None) -> None:
        """Add one round to a recorded Flower run, and write the run's results to disk.

        ``game`` holds the round's coalitions of clients and their models' test scores. Pass None to
        record instead that the global model has diverged. A ``direction_game`` is stored beside it.
        Nothing is written until some client has replied.
        """
        self.diverged = game is None
        if game is not None:
            self.games.append(game)
        if direction_game is not None:
            self.direction_games.append(direction_game)
        if not self.sizes:
            return
        extras: dict[str, Any] = {"seconds": [0, self.seconds]}
        if self.games and len(self.direction_games) == len(self.games):
            extras |= direction_extras(self.games, self.direction_games, list(self.metrics))
        row = to_row(
            self.run_id,
            self.settings,
            provenance("flower"),
            list(self.sizes),
            list(self.sizes.values()),
            self.settings.get("classes"),
            self.games,
            self.diverged,
            self.metrics,
            extras,
        )
        with self._lock():
            record = Record(self.folder)
            if self._file is None:
                self._refuse_if_taken(record)
            played = len(self.games) + 1 if self.diverged else len(self.games)
            old = self._file
            self._file = record.write_recording(played, to_frame([row]))
            self._write_plan(record)
            if old is not None:
                old.unlink(missing_ok=True)
            elif "tracking" in self.manifest:
                trust_address(record)

    def end(self) -> None:
        """Mark the federation as having run all its rounds, in the folder's table of runs."""
        self.ended = True
        if self._file is not None:
            with self._lock():
                self._write_plan(Record(self.folder))

    def _write_plan(self, record: Record) -> None:
        """Rewrite the results folder's description and its table of runs, to include this run.

        This run's row is added if it is new, and gets the current numbers of rounds and clients and
        whether the run has ended. ``record`` reads and writes the folder.
        """
        manifest: dict[str, Any] = {"kind": "horizontal", "name": self.folder.name}
        rows = []
        if record.exists():
            kept = ("kind", "name", "tracking")
            manifest = {key: value for key, value in record.manifest.items() if key in kept}
            rows = record.plan().to_dicts()
        manifest |= self.manifest
        plan = {row["run_id"]: row for row in rows}
        if self.run_id not in plan:
            plan[self.run_id] = self._new_plan_row(rows, manifest)
        plan[self.run_id].update(
            rounds=len(self.games),
            clients=len(self.sizes),
            ended=self.ended,
            valuation=self.settings["valuation"]["rule"],
        )
        schema = {"run_id": pl.String, "shard": pl.String, **PLAN_SCHEMA, "ended": pl.Boolean}
        columns = {name: [row.get(name) for row in plan.values()] for name in schema}
        record.write_plan(manifest, with_paid_metric(pl.DataFrame(columns, schema), self.paid))

    def _new_plan_row(self, rows: list[dict[str, Any]], manifest: dict[str, Any]) -> dict[str, Any]:
        """Return a new row that describes this Flower run, for the folder's table of runs.

        ``rows`` are those of earlier runs. This run's ``replicate`` is the number of them with the
        same strategy. Its dataset is that of the first row or, with no rows, the name in
        ``manifest``, the folder's description.
        """
        strategy = self.settings["strategy"]["name"]
        return {
            "run_id": self.run_id,
            "shard": "recording",
            "dataset": rows[0]["dataset"] if rows else manifest["name"],
            "origin": "recorded",
            "seed": 0,
            "strategy": strategy,
            "algorithm": strategy,
            "replicate": sum(row["strategy"] == strategy for row in rows),
            **AXIS_DEFAULTS,
        }
