"""A real federation's rounds, kept as a sweep folder that holds one run."""

import secrets
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.rounds import RoundGame
from fedsweep.results.axes import PLAN_SCHEMA, USUAL, paying_on
from fedsweep.results.horizontal import DEFAULT_METRICS, to_frame, to_row
from fedsweep.results.provenance import provenance
from fedsweep.results.record import Record
from fedsweep.tracking.address import trust_address


class Recording:
    """Whole after every round, so a federation that stops keeps what it has played.

    The folder is claimed when the first client has replied. Until then nothing is written, and an
    app that fails as it starts can be started again.
    """

    def __init__(
        self,
        folder: str | Path,
        manifest: dict[str, Any],
        settings: dict[str, Any],
        paid: str = "accuracy",
    ) -> None:
        self.record, self.settings = Record(folder), settings
        self.manifest = {"kind": "horizontal", "name": self.record.folder.name, **manifest}
        self.run_id = secrets.token_hex(8)
        self.sizes: dict[str, int] = {}
        """Each client's latest number of examples, in the order of client numbers."""
        self.paid, self.metrics = paid, DEFAULT_METRICS
        """The metric that payouts use, and all that the games have a column for."""
        self.games: list[RoundGame] = []
        self.diverged = False
        self._file: Path | None = None
        with self.record.lock():
            self._refuse_if_taken()

    def _refuse_if_taken(self) -> None:
        folder = self.record.folder
        if self.record.exists() or (folder / "shards").exists() or (folder / "report").exists():
            raise InputError(f"{folder} already holds results; record into another folder")

    def enrol(self, sizes: dict[str, int]) -> dict[str, int]:
        """The numbers of a round's clients, rising. Newcomers are numbered in order of name."""
        self.sizes |= {name: sizes[name] for name in sorted(sizes, key=_numbers_in_order)}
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
        )
        with self.record.lock():
            if self._file is None:
                self._refuse_if_taken()
            played = len(self.games) + self.diverged
            old, self._file = self._file, self.record.write_recording(played, to_frame([row]))
            self.record.write_plan(self.manifest, self._plan())
            if old is None:
                trust_address(self.record)
            else:
                old.unlink(missing_ok=True)

    def _plan(self) -> pl.DataFrame:
        strategy = self.settings["strategy"]["name"]
        row = dict.fromkeys(PLAN_SCHEMA) | {
            "run_id": self.run_id,
            "shard": "recording",
            "dataset": self.manifest["name"],
            "seed": 0,
            "strategy": strategy,
            "algorithm": strategy,
            "replicate": 0,
            "rounds": len(self.games),
            **USUAL,
            "valuation": self.settings["valuation"]["rule"],
            "clients": len(self.sizes),
        }
        plan = pl.DataFrame([row], {"run_id": pl.String, "shard": pl.String, **PLAN_SCHEMA})
        return paying_on(plan, self.paid)


def _numbers_in_order(name: str) -> tuple[str, int, str]:
    """So that site-2 comes before site-10."""
    return name.rstrip("0123456789"), len(name), name
