"""A real federation's rounds, kept as one run of a sweep folder."""

import contextlib
import secrets
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import PLAN_SCHEMA, USUAL, paid_metric, paying_on, recorded
from fedsweep.results.federations import DEFAULT_METRICS, to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.results.record import Record
from fedsweep.tables.spelling import in_natural_order
from fedsweep.tracking.address import trust_address


class Recording:
    """Whole after every round, so a federation that stops keeps what it has played.

    The folder is claimed when the first client has replied. Until then nothing is written, and an
    app that fails as it starts can be started again. With ``append``, the folder may hold others.
    """

    def __init__(
        self,
        folder: str | Path,
        manifest: dict[str, Any],
        settings: dict[str, Any],
        paid: str = "accuracy",
        append: bool = False,
    ) -> None:
        self.folder, self.settings, self.append = Record(folder).folder, settings, append
        self.manifest = manifest
        self.run_id = secrets.token_hex(8)
        self.sizes: dict[str, int] = {}
        """Each client's latest number of examples, in the order of client numbers."""
        self.paid, self.metrics = paid, DEFAULT_METRICS
        """The metric that payouts use, and all that the games have a column for."""
        self.games: list[RoundGame] = []
        self.diverged, self.seconds = False, 0.0
        self.ended: bool | None = None
        """None unless Flower says when the federation starts and ends."""
        self._file: Path | None = None
        self._refuse_if_taken(Record(self.folder))
        with self._lock():
            pass

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        """Other recordings and ``rename`` hold it for a moment, but a sweep would for long."""
        record = Record(self.folder)
        return record.exclusive(".lock") if self.append or self._file else record.lock()

    def _refuse_if_taken(self, record: Record) -> None:
        folder = self.folder
        if not record.exists():
            # Another replicate may have written its first round, and not yet its plan.
            if not (self.append and any(folder.glob("shards/rounds_*"))):
                record.check_usable("horizontal")
        elif not recorded(record.plan()):
            raise InputError(
                f"{folder} already holds a sweep's results; record into another folder"
            )
        elif not self.append:
            raise InputError(
                f"{folder} already holds results; to add this federation to them as a replicate, "
                "call record(…, append=True), or else record into another folder"
            )
        elif (paid := paid_metric(record.plan())) != self.paid:
            raise InputError(
                f"the recordings in {folder} pay on {paid!r}, and not on {self.paid!r}"
            )

    def enrol(self, sizes: dict[str, int]) -> dict[str, int]:
        """The numbers of a round's clients, rising. Newcomers are numbered in order of name."""
        self.sizes |= {name: sizes[name] for name in sorted(sizes, key=in_natural_order)}
        return {name: number for number, name in enumerate(self.sizes) if name in sizes}

    def add(self, game: RoundGame | None) -> None:
        """Store the next round or, given None, that the global model has diverged."""
        self.diverged = game is None
        self.games += [] if game is None else [game]
        if not self.sizes:
            return
        row = to_row(
            *(self.run_id, self.settings, provenance("flower")),
            *(list(self.sizes), list(self.sizes.values()), self.settings.get("classes")),
            *(self.games, self.diverged, self.metrics),
            extras={"seconds": [0, self.seconds]},
        )
        with self._lock():
            record = Record(self.folder)
            if self._file is None:
                self._refuse_if_taken(record)
            played = len(self.games) + self.diverged
            old, self._file = self._file, record.write_recording(played, to_frame([row]))
            self._write_plan(record)
            if old is not None:
                old.unlink(missing_ok=True)
            elif "tracking" in self.manifest:
                trust_address(record)

    def end(self) -> None:
        """The federation has run all its rounds."""
        self.ended = True
        if self._file is not None:
            with self._lock():
                self._write_plan(Record(self.folder))

    def _write_plan(self, record: Record) -> None:
        """A replicate is numbered among those of its strategy. The first names the dataset."""
        schema = {"run_id": pl.String, "shard": pl.String, **PLAN_SCHEMA, "ended": pl.Boolean}
        manifest: dict[str, Any] = {"kind": "horizontal", "name": self.folder.name}
        rows = []
        if record.exists():
            manifest = {k: v for k, v in record.manifest.items() if k in (*manifest, "tracking")}
            rows = record.plan().to_dicts()
        manifest |= self.manifest
        plan, strategy = {row["run_id"]: row for row in rows}, self.settings["strategy"]["name"]
        plan.setdefault(
            self.run_id,
            {
                "run_id": self.run_id,
                "shard": "recording",
                "dataset": rows[0]["dataset"] if rows else manifest["name"],
                "origin": "recorded",
                "seed": 0,
                "strategy": strategy,
                "algorithm": strategy,
                "replicate": sum(row["strategy"] == strategy for row in rows),
                **USUAL,
            },
        ).update(
            rounds=len(self.games),
            clients=len(self.sizes),
            ended=self.ended,
            valuation=self.settings["valuation"]["rule"],
        )
        columns = {name: [row.get(name) for row in plan.values()] for name in schema}
        record.write_plan(manifest, paying_on(pl.DataFrame(columns, schema), self.paid))
