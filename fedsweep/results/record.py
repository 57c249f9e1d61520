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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from fedsweep.errors import InputError
from fedsweep.seeds import digest

FORMAT_VERSION = 1

_RESULT_NAME = re.compile(r"\w+\.([0-9a-f]{16})\.parquet")


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def _parquet(frame: pl.DataFrame, **metadata: str) -> bytes:
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata={"fedsweep.format": str(FORMAT_VERSION), **metadata})
    return buffer.getvalue()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class Survey:
    """The plan with each run's ``status``, ``file`` and ``error``.

    A status is ``done``, ``diverged``, ``failed`` or ``pending``. ``superseded`` counts stored runs
    that the current config does not ask for.
    """

    runs: pl.DataFrame
    damaged: list[Path]
    superseded: int

    def count(self, *statuses: str) -> int:
        return int(self.runs["status"].is_in(statuses).sum())

    def stamp(self, *more: object) -> str:
        """Changes whenever anything derived from the record would."""
        return digest(self.runs.drop("shard").write_csv(), self.superseded, *more)


class Record:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._checked: dict[tuple[str, int, int], pl.DataFrame | None] = {}

    @classmethod
    def open(cls, folder: str | Path) -> "Record":
        """An existing sweep, in a format that this version reads."""
        record = cls(folder)
        if not record.exists():
            raise InputError(f"{folder} is not a sweep folder: it has no sweep.json")
        _ = record.manifest
        return record

    def exists(self) -> bool:
        return (self.folder / "sweep.json").is_file()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.folder / "sweep.json"
        try:
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            newer = manifest["format"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged; delete it and `fedsweep run` the config again, which keeps "
                "every result"
            ) from error
        if newer:
            raise InputError(
                f"{self.folder} has format version {manifest['format']}, and this fedsweep reads "
                f"up to {FORMAT_VERSION}; upgrade fedsweep"
            )
        return manifest

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Be this folder's only writer. The system frees the lock when its holder dies."""
        return self.exclusive(".lock", f"another fedsweep is already running in {self.folder}")

    @contextlib.contextmanager
    def exclusive(self, name: str, refusal: str) -> Iterator[None]:
        lock = FileLock(self.folder / name, timeout=0, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(refusal) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"cannot use {self.folder} as a folder: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def write_plan(self, manifest: dict[str, Any], plan: pl.DataFrame) -> None:
        """``plan`` has a row per run: ``run_id``, ``shard`` and the grid's axes."""
        self.manifest = {"format": FORMAT_VERSION, **manifest}
        write_atomically(self.folder / "plan.parquet", _parquet(plan))
        write_atomically(self.folder / "sweep.json", json.dumps(self.manifest, indent=2).encode())

    def plan(self) -> pl.DataFrame:
        try:
            return pl.read_parquet((self.folder / "plan.parquet").read_bytes())
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(
                f"{self.folder / 'plan.parquet'} is missing or damaged; `fedsweep run` the config "
                "again, which keeps every result"
            ) from error

    def write_results(self, shard: str, rows: pl.DataFrame) -> Path:
        """Store finished runs: ``run_id``, ``status``, ``settings``, ``provenance`` and more."""
        content = _parquet(rows)
        path = self.folder / "shards" / f"{shard}.{_checksum(content)}.parquet"
        write_atomically(path, content)
        return path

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
            with contextlib.suppress(FileNotFoundError, ValueError):
                errors |= json.loads(path.read_bytes())
        return errors

    def checkpoint(self, shard: str) -> Path:
        return self.folder / "checkpoints" / f"{shard}.pt"

    def survey(self, plan: pl.DataFrame | None = None) -> Survey:
        """Check every result file against its checksum, and match the results to the plan."""
        plan, damaged = self.plan() if plan is None else plan, []
        stored = [pl.DataFrame(schema=dict.fromkeys(("run_id", "status", "file"), pl.String))]
        for path in sorted(self.folder.glob("shards/*.parquet")):
            if not (name := _RESULT_NAME.fullmatch(path.name)):
                continue
            with contextlib.suppress(FileNotFoundError):  # A live recorder replaced it.
                if (runs := self._runs_in(path, name[1])) is None:
                    damaged.append(path)
                else:
                    stored.append(runs)
        results = pl.concat(stored).unique("run_id", keep="last", maintain_order=True)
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
        return Survey(runs, damaged, len(results) - runs["file"].count())

    def _runs_in(self, path: Path, checksum: str) -> pl.DataFrame | None:
        """None for a damaged file. One that has not changed is read only once."""
        state = path.stat()
        key = path.name, state.st_size, state.st_ctime_ns
        if key not in self._checked:
            content, runs = path.read_bytes(), None
            if _checksum(content) == checksum:
                runs = pl.read_parquet(content, columns=["run_id", "status"])
                runs = runs.with_columns(file=pl.lit(path.name))
            self._checked[key] = runs
        return self._checked[key]

    def read(
        self, runs: pl.DataFrame, columns: Iterable[str] | None = None
    ) -> Iterator[pl.DataFrame]:
        """The stored rows of surveyed runs, a file at a time, beside their plan columns."""
        wanted = None if columns is None else ["run_id", *columns]
        for (name,), planned in runs.drop_nulls("file").group_by("file", maintain_order=True):
            rows = pl.read_parquet((self.folder / "shards" / name).read_bytes(), columns=wanted)
            own = ["run_id", *(column for column in rows.columns if column not in planned.columns)]
            yield planned.join(rows.select(own), on="run_id", maintain_order="left")

    def tidy(self, damaged: list[Path]) -> None:
        """Set damaged results aside, and remove what an interrupted write left behind."""
        for path in damaged:
            (self.folder / "damaged").mkdir(exist_ok=True)
            path.replace(self.folder / "damaged" / path.name)
        for folder in ("shards", "failures", "checkpoints"):
            for partial in self.folder.glob(f"{folder}/.*.partial"):
                partial.unlink()
