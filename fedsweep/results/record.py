"""A sweep folder: what was planned, what is done, and what failed. See docs/format.md.

Every file is written whole or not at all, so a reader needs no lock and a killed writer leaves
nothing half done.
"""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from fedsweep.errors import InputError
from fedsweep.results.axes import recorded
from fedsweep.results.earlier import upgraded_manifest, upgraded_plan
from fedsweep.results.files import (
    BLANK_CHECKSUM,
    checksum_holds,
    with_checksum,
    writable,
    write_atomically,
)
from fedsweep.seeds import digest

FORMAT_VERSION = 3
VALUES = "values.json"
"""The file of a folder that holds values, and no runs."""

_RESULT_NAME = re.compile(r"\w+\.([0-9a-f]{16})\.parquet")
_RECORDING = "rounds_"
"""Starts the name of a recording's one result file, which is replaced after every round."""
_MOST_LOG = 2**20
_DERIVED = ("report", "payouts", "mlartifacts", "mlflow.db*", ".*.lock")
_RESERVED = ("plan.parquet", "shards", "report", "mlflow.db", "names.json", "tune", "tuned.yaml")
"""A folder that has one of these already cannot become a sweep's."""


def _parquet(frame: pl.DataFrame, **metadata: str) -> bytes:
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata={"fedsweep.format": str(FORMAT_VERSION), **metadata})
    return buffer.getvalue()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """Covers what decides a reader's answer. The plan has the rest, and ``rerun`` compares them."""
    config = manifest.get("config", {})
    datasets = config.get("datasets", {})
    unpaid = [
        (name, own["random_labels"]) for name, own in datasets.items() if "random_labels" in own
    ]
    return digest(manifest["kind"], config.get("report"), *unpaid)[:16]


@dataclass(frozen=True)
class Scan:
    """The plan with each run's ``status``, ``file`` and ``error``.

    A status is ``done``, ``diverged``, ``failed`` or ``pending``. ``superseded`` counts stored runs
    that the current config does not ask for. Recordings also have their clients' ``names``.
    """

    runs: pl.DataFrame
    damaged: list[Path]
    superseded: int

    def count(self, *statuses: str) -> int:
        return int(self.runs["status"].is_in(statuses).sum())

    def stamp(self, *more: object) -> str:
        """Changes whenever anything derived from the record would."""
        return digest(self.runs.drop("shard").write_json(), self.superseded, *more)


class Record:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._checked: dict[tuple[str, int, int], pl.DataFrame | None] = {}
        self._recorded: dict[str, pl.DataFrame] = {}

    @classmethod
    def open(cls, folder: str | Path) -> "Record":
        """An existing sweep, in a format that this version reads."""
        record = cls(folder)
        if not record.exists() and (record.folder / VALUES).exists():
            raise InputError(
                f"{folder} holds a valuation by rows, which has no runs to choose, report or "
                "export. Its statements are in payouts/, and `value --method retrain` makes runs"
            )
        if not record.exists():
            raise InputError(f"{folder} is not a sweep folder: it has no sweep.json")
        _ = record.manifest
        return record

    def exists(self) -> bool:
        return (self.folder / "sweep.json").is_file()

    def check_usable(self, kind: str) -> None:
        """Refuse to start a study of this kind among other results, or the user's own files."""
        writable(self.folder)
        if self.exists():
            if self.kind != kind:
                raise InputError(f"{self.folder} holds a {self.kind} study; choose another --out")
            return
        plan, lock = self.folder / "plan.parquet", self.folder / ".lock"
        if plan.is_file() and b"fedsweep.format" in plan.read_bytes():
            return  # A sweep that has lost its sweep.json.
        # Taking a lock empties its file.
        for name in (*_RESERVED, *[lock.name] * bool(lock.is_file() and lock.stat().st_size)):
            if os.path.lexists(self.folder / name):
                raise InputError(
                    f"{self.folder} already has a {name} of its own, and a sweep needs that name; "
                    "choose another folder"
                )

    @property
    def kind(self) -> str:
        return str(self.manifest["kind"])

    @cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.folder / "sweep.json"
        try:
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            newer = manifest["format"] > FORMAT_VERSION
            if not newer:
                checksum, _ = _manifest_checksum(manifest), manifest["name"]
                if manifest.get("checksum", checksum) != checksum:
                    raise ValueError("its checksum fails")
            if manifest["format"] < FORMAT_VERSION:
                manifest = upgraded_manifest(manifest, self.folder)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} is damaged, or is not fedsweep's. If it is a sweep's, delete it and run "
                "the same command again, which keeps every result"
            ) from error
        if newer:
            raise InputError(
                f"{self.folder} has format version {manifest['format']}, and this fedsweep reads "
                f"up to {FORMAT_VERSION}; upgrade fedsweep"
            )
        return manifest

    @property
    def config_folder(self) -> Path:
        """Where the config's paths start, allowing for a config that moved with the sweep."""
        config = Path(self.manifest.get("config_folder", self.folder))
        written_in = self.manifest.get("folder", self.folder)
        if not config.is_relative_to(written_in) and os.access(config, os.F_OK):
            return config
        return Path(os.path.normpath(self.folder / os.path.relpath(config, written_in)))

    def unwritable(self) -> str | None:
        """The reason, if any, why writing a report here would fail or land outside the folder."""
        if not os.access(self.folder, os.W_OK):
            return f"{self.folder} is read-only"
        inside = self.folder.resolve()
        for entry in (entry for pattern in _DERIVED for entry in self.folder.glob(pattern)):
            for path in chain([entry], entry.rglob("*")):
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                    return f"{path} is a link that leads out of the sweep's folder"
        return None

    def destination(self, name: str, out: str | Path | None) -> Path:
        """The folder for a report or for statements: ``out``, or else ``name`` in this folder."""
        if out is not None:
            return Path(out).expanduser().absolute()
        if reason := self.unwritable():
            raise InputError(f"{reason}; choose another place with --out")
        return self.folder / name

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Be this folder's only writer. The system frees the lock when its holder dies."""
        return self.exclusive(".lock", f"another fedsweep is already running in {self.folder}")

    @contextlib.contextmanager
    def exclusive(self, name: str, refusal: str | None = None) -> Iterator[None]:
        """Hold a lock. Without a ``refusal``, wait for it."""
        lock = FileLock(self.folder / name, timeout=0 if refusal else -1, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(refusal) from None
        except OSError as error:
            raise InputError(f"cannot use {self.folder} as a folder: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def write_plan(self, manifest: dict[str, Any], plan: pl.DataFrame) -> None:
        """``plan`` has a row per run: ``run_id``, ``shard`` and the grid's axes."""
        self.manifest = {"format": FORMAT_VERSION, **manifest, "folder": str(self.folder)}
        self.manifest["checksum"] = _manifest_checksum(manifest)
        content = _parquet(plan, checksum=BLANK_CHECKSUM.decode())
        write_atomically(self.folder / "plan.parquet", with_checksum(content))
        write_atomically(self.folder / "sweep.json", json.dumps(self.manifest, indent=2).encode())

    def plan(self) -> pl.DataFrame:
        path, required = self.folder / "plan.parquet", "checksum" in self.manifest
        with contextlib.suppress(OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            holds = checksum_holds(content := path.read_bytes())
            if holds or (holds is None and not required):
                return upgraded_plan(pl.read_parquet(content))
        raise InputError(
            f"{path} is missing or damaged; `fedsweep run` the config again, which keeps every "
            "result"
        )

    def write_results(self, shard: str, rows: pl.DataFrame) -> Path:
        """Store finished runs: ``run_id``, ``status``, ``settings``, ``provenance`` and more."""
        content = _parquet(rows)
        path = self.folder / "shards" / f"{shard}.{_checksum(content)}.parquet"
        write_atomically(path, content)
        return path

    def write_recording(self, rounds: int, row: pl.DataFrame) -> Path:
        """Should an earlier file survive a crash, readers take the one whose name sorts last."""
        return self.write_results(f"{_RECORDING}{rounds:06}", row)

    def write_names(self, names: dict[str, str]) -> None:
        """What to call recorded clients, by the names that they were recorded under."""
        content = json.dumps({"names": names, "checksum": BLANK_CHECKSUM.decode()}, indent=2)
        write_atomically(self.folder / "names.json", with_checksum(content.encode()))

    def new_names(self) -> dict[str, str]:
        if not (path := self.folder / "names.json").exists():
            return {}
        if not checksum_holds(content := path.read_bytes()):
            raise InputError(f"{path} is damaged; delete it, and `fedsweep rename` again")
        return dict(json.loads(content)["names"])

    def write_failures(self, shard: str, errors: dict[str, str]) -> None:
        """Set the cause for each of a shard's failed runs; with none, forget earlier ones."""
        path = self.folder / "failures" / f"{shard}.json"
        if errors:
            write_atomically(path, json.dumps(errors, indent=2).encode())
        else:
            path.unlink(missing_ok=True)

    def failures(self) -> dict[str, str]:
        errors: dict[str, str] = {}
        for path in sorted(self.folder.glob("failures/*.json")):
            # Without its cause a failed run is merely pending, and runs again all the same.
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
                errors |= json.loads(path.read_bytes())
        return errors

    def checkpoint(self, shard: str) -> Path:
        return self.folder / "checkpoints" / f"{shard}.pt"

    def append_log(self, shard: str, text: bytes) -> Path:
        """Keep the last of what a shard's workers printed."""
        path = self.folder / "logs" / f"{shard}.log"
        write_atomically(path, ((path.read_bytes() if path.exists() else b"") + text)[-_MOST_LOG:])
        return path

    def scan(self, plan: pl.DataFrame | None = None) -> Scan:
        """Check every result file against its checksum, and match the results to the plan."""
        plan = self.plan() if plan is None else plan
        stored, damaged = self._result_files()
        none = pl.DataFrame(schema=dict.fromkeys(("run_id", "status", "file"), pl.String))
        results = pl.concat([none, *stored]).unique("run_id", keep="last", maintain_order=True)
        if recorded(plan):
            plan = plan.with_columns(names=pl.lit(None, pl.List(pl.String)))
        if kept := [self._recorded[name] for name in self._recorded.keys() & results["file"]]:
            latest = pl.concat(rows["run_id", "round_rule", "names"] for rows in kept).select(
                "run_id",
                pl.col("names").list.eval(pl.element().replace(self.new_names())),
                rounds=pl.col("round_rule").list.len().cast(pl.Int64),
                clients=pl.col("names").list.len().cast(pl.Int64),
            )
            # A recording may be ahead of its plan.
            plan = plan.update(latest, on="run_id")
        failures = pl.DataFrame(
            list(self.failures().items()), {"run_id": pl.String, "error": pl.String}, orient="row"
        )
        unfinished = pl.when(pl.col("error").is_null()).then(pl.lit("pending"))
        runs = (
            plan.join(results, on="run_id", how="left", maintain_order="left")
            .join(failures, on="run_id", how="left", maintain_order="left")
            .with_columns(
                status=pl.col("status").fill_null(unfinished.otherwise(pl.lit("failed"))),
                error=pl.when(pl.col("status").is_null()).then("error"),
            )
        )
        return Scan(runs, damaged, len(results) - runs["file"].count())

    def _result_files(self) -> tuple[list[pl.DataFrame], list[Path]]:
        """The runs in each sound file, and the damaged files."""
        while True:
            paths = sorted(self.folder.glob("shards/*.parquet"))
            names = {path: _RESULT_NAME.fullmatch(path.name) for path in paths}
            try:
                found = {path: self._runs_in(path, name[1]) for path, name in names.items() if name}
            except FileNotFoundError as error:
                if Path(error.filename).is_symlink():  # Or else a live recorder replaced it.
                    raise
            else:
                sound = [runs for runs in found.values() if runs is not None]
                return sound, [path for path, runs in found.items() if runs is None]

    def _runs_in(self, path: Path, checksum: str) -> pl.DataFrame | None:
        """A results file's run ids and statuses, or None if it is damaged. The answer is cached."""
        state = path.stat()
        key = path.name, state.st_size, state.st_ctime_ns
        if key not in self._checked:
            content, runs = path.read_bytes(), None
            if _checksum(content) == checksum:
                runs = pl.read_parquet(content, columns=["run_id", "status"])
                runs = runs.with_columns(file=pl.lit(path.name))
                if path.name.startswith(_RECORDING):  # It may be gone by the time it is wanted.
                    self._recorded[path.name] = pl.read_parquet(content)
            self._checked[key] = runs
        return self._checked[key]

    def read(
        self, runs: pl.DataFrame, wanted: Callable[[str], bool] = lambda column: True
    ) -> Iterator[pl.DataFrame]:
        """The stored rows of scanned runs, a file at a time, beside their plan columns."""
        for (name,), planned in runs.drop_nulls("file").group_by("file", maintain_order=True):
            rows = self._recorded.get(name)
            if rows is None:
                content = (self.folder / "shards" / name).read_bytes()
                columns = [c for c in pl.read_parquet_schema(content) if c == "run_id" or wanted(c)]
                rows = pl.read_parquet(content, columns=columns)
            own = ["run_id", *(column for column in rows.columns if column not in planned.columns)]
            yield planned.join(rows.select(own), on="run_id", maintain_order="left")

    def tidy(self, damaged: list[Path]) -> None:
        """Set damaged results aside, and remove what an interrupted write left behind."""
        for path in damaged:
            (self.folder / "damaged").mkdir(exist_ok=True)
            path.replace(self.folder / "damaged" / path.name)
        for folder in ("shards", "failures", "checkpoints", "logs"):
            for partial in self.folder.glob(f"{folder}/.*.*.partial"):
                partial.unlink()
