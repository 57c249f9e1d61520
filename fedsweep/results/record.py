"""Reading and writing a sweep folder: its planned runs, their results and their failures.

Every file is written whole or not at all, so a reader needs no lock and a killed writer leaves
nothing half done. docs/reference/format.md describes the files.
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
from fedsweep.games.direction import DIRECTION
from fedsweep.results.axes import has_recordings
from fedsweep.results.earlier import upgraded_manifest, upgraded_plan
from fedsweep.results.files import (
    BLANK_CHECKSUM,
    check_writable,
    checksum_holds,
    with_checksum,
    write_atomically,
)
from fedsweep.seeds import digest

FORMAT_VERSION = 4
VALUES_FILE = "values.json"
"""The file in which a valuation by rows is stored. A folder with this file need have no runs."""

_RESULT_NAME = re.compile(r"\w+\.([0-9a-f]{16})\.parquet")
"""Matches a result file's name, and captures the checksum in it."""
_RECORDING_PREFIX = "rounds_"
"""Starts the name of a recording's one result file, which is replaced after every round."""
_MODELS_FOLDER = "final_models"
_MOST_LOG_BYTES = 2**20
_DERIVED_PATTERNS = ("report", "payouts", "mlartifacts", "mlflow.db*", ".*.lock")
"""What commands that only read the results may still write in the folder."""
_RESERVED_NAMES = (
    "plan.parquet",
    "shards",
    "report",
    "mlflow.db",
    "names.json",
    "tune",
    "tuned.yaml",
)
"""A folder that has one of these already cannot become a sweep's."""


def _to_parquet(frame: pl.DataFrame, **metadata: str) -> bytes:
    """Return a frame as a Parquet file's bytes, with the format's version in its metadata."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, metadata={"fedsweep.format": str(FORMAT_VERSION), **metadata})
    return buffer.getvalue()


def _checksum(content: bytes) -> str:
    """Return the checksum for a result file's name: 16 hexadecimal digits of its SHA-256 hash."""
    return hashlib.sha256(content).hexdigest()[:16]


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """Return a checksum of the parts of sweep.json that can change a report or a payout.

    ``manifest`` is the content of that file, which describes a sweep. The parts are the kind of
    study, the config's ``report`` section, and the clients that are marked as having random labels.
    """
    # The plan holds the other settings, and `fedsweep rerun` compares the config with the plan.
    report = manifest.get("config", {}).get("report")
    return digest(manifest["kind"], report, *random_labels_by_dataset(manifest).items())[:16]


def random_labels_by_dataset(manifest: dict[str, Any]) -> dict[str, list[str]]:
    """Return the clients whose labels look random, for each dataset in sweep.json that has any.

    They are those that the config names, or else those that were found when the data were read.
    """
    found = manifest.get("read", {}).items()
    given = manifest.get("config", {}).get("datasets", {}).items()
    return {
        name: entry["random_labels"] for name, entry in (*found, *given) if "random_labels" in entry
    }


def _check_manifest(manifest: dict[str, Any]) -> None:
    """Raise an error if the content of sweep.json lacks a required key or fails its checksum."""
    checksum = _manifest_checksum(manifest)
    if "name" not in manifest:
        raise KeyError("name")
    # A manifest of format 1 has no checksum.
    if manifest.get("checksum", checksum) != checksum:
        raise ValueError("its checksum fails")


@dataclass(frozen=True)
class Scan:
    """The state of a sweep folder's runs at one moment.

    Attributes:
        runs: The plan, with three more columns. ``status`` is ``done``, ``diverged``, ``failed``
            or ``pending``. ``file`` names the run's result file, and ``error`` says why it failed.
            Runs recorded from a Flower app also have their clients' ``names``, and as
            ``other_valuation`` any rule that is stored beside their ``valuation``.
        damaged: The result files that fail their checksum.
        superseded: The number of stored runs that the current config does not ask for.
    """

    runs: pl.DataFrame
    damaged: list[Path]
    superseded: int

    def count(self, *statuses: str) -> int:
        """Return how many of a sweep's planned runs have any of these statuses.

        A status is "done", "diverged", "failed" or "pending".
        """
        return int(self.runs["status"].is_in(statuses).sum())

    def stamp(self, *more: object) -> str:
        """Return a hash that changes whenever a sweep's runs, their results or ``more`` change.

        It covers each planned run's settings, status, result file and error, and the number of
        stored runs that are no longer planned. It is saved with an output, such as a report, to
        tell later whether that is out of date. ``more`` is anything else that the output depends
        on, and must be writable as JSON.
        """
        return digest(self.runs.drop("shard").write_json(), self.superseded, *more)


class Record:
    """A sweep's folder, with methods to read and write its plan, results and failures.

    The folder need not exist yet. Use ``Record.open`` for one that must.
    """

    def __init__(self, folder: str | Path) -> None:
        """Point at a sweep's folder by its absolute path, without reading or creating anything."""
        self.folder = Path(folder).expanduser().absolute()
        # The answers of _runs_in, by a file's name, size and time of change.
        self._checked_files: dict[tuple[str, int, int], pl.DataFrame | None] = {}
        # The whole content of each recording's result file, by the file's name.
        self._recordings: dict[str, pl.DataFrame] = {}

    @classmethod
    def open(cls, folder: str | Path) -> "Record":
        """Open a sweep's folder, or refuse one that holds no sweep that this version can read."""
        record = cls(folder)
        if not record.exists() and (record.folder / VALUES_FILE).exists():
            raise InputError(
                f"{folder} holds a valuation by rows, which has no runs to choose, report or "
                "export. Its statements are in payouts/, and `value --method retrain` makes runs"
            )
        if not record.exists():
            raise InputError(f"{folder} is not a sweep folder: it has no sweep.json")
        _ = record.manifest  # Reading the manifest checks it.
        return record

    def exists(self) -> bool:
        """Return whether the folder holds a sweep, which it does if it has a sweep.json."""
        return (self.folder / "sweep.json").is_file()

    def check_usable(self, kind: str) -> None:
        """Raise ``InputError`` if this folder cannot take the results of a study of this ``kind``.

        ``kind`` is "horizontal", "vertical" or "tuning". The folder is refused if it is read-only,
        holds another kind of study, or has a user's file under a name that a sweep needs, such as
        plan.parquet.
        """
        check_writable(self.folder)
        if self.exists():
            if self.kind != kind:
                raise InputError(f"{self.folder} holds a {self.kind} study; choose another --out")
            return
        plan = self.folder / "plan.parquet"
        if plan.is_file() and b"fedsweep.format" in plan.read_bytes():
            return  # This is a sweep that has lost its sweep.json.
        reserved = list(_RESERVED_NAMES)
        # Taking a lock empties its file, so a lock file that has content is the user's.
        lock = self.folder / ".lock"
        if lock.is_file() and lock.stat().st_size:
            reserved.append(lock.name)
        for name in reserved:
            if os.path.lexists(self.folder / name):
                raise InputError(
                    f"{self.folder} already has a {name} of its own, and a sweep needs that name; "
                    "choose another folder"
                )

    @property
    def kind(self) -> str:
        """The kind of study that the folder holds: "horizontal", "vertical" or "tuning"."""
        return str(self.manifest["kind"])

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The content of the folder's sweep.json, which describes the sweep that is stored there.

        Its keys include ``name``, ``kind`` (of study), ``format`` (a version number) and usually
        ``config``. Content in an older format is upgraded. An ``InputError`` is raised if the file
        is damaged or has a newer format.
        """
        path = self.folder / "sweep.json"
        try:
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            is_newer = manifest["format"] > FORMAT_VERSION
            if not is_newer:
                _check_manifest(manifest)
            if manifest["format"] < FORMAT_VERSION:
                manifest = upgraded_manifest(manifest, self.folder)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} is damaged, or is not fedsweep's. If it is a sweep's, delete it and run "
                "the same command again, which keeps every result"
            ) from error
        if is_newer:
            raise InputError(
                f"{self.folder} has format version {manifest['format']}, and this fedsweep reads "
                f"up to {FORMAT_VERSION}; upgrade fedsweep"
            )
        return manifest

    @property
    def config_folder(self) -> Path:
        """The folder from which relative paths in the sweep's config, such as to data, start.

        It is the folder that was noted in sweep.json when the sweep was planned. If that lay inside
        the sweep's folder of results or no longer exists, it is taken to have moved along with the
        results, and is found by the same relative path from them.
        """
        config_folder = Path(self.manifest.get("config_folder", self.folder))
        original_folder = self.manifest.get("folder", self.folder)
        if not config_folder.is_relative_to(original_folder) and os.access(config_folder, os.F_OK):
            return config_folder
        relative = os.path.relpath(config_folder, original_folder)
        return Path(os.path.normpath(self.folder / relative))

    def unwritable(self) -> str | None:
        """Return why writing a report here would fail or land outside the folder, or else None."""
        if not os.access(self.folder, os.W_OK):
            return f"{self.folder} is read-only"
        root = self.folder.resolve()
        for pattern in _DERIVED_PATTERNS:
            for entry in self.folder.glob(pattern):
                for path in chain([entry], entry.rglob("*")):
                    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                        return f"{path} is a link that leads out of the sweep's folder"
        return None

    def destination(self, name: str, out: str | Path | None) -> Path:
        """Return the folder to write an output in: ``out``, or else the sweep's subfolder ``name``.

        ``name`` is "report" or "payouts". Without ``out``, an ``InputError`` is raised if the
        sweep's folder is not safe to write in.
        """
        if out is not None:
            return Path(out).expanduser().absolute()
        if reason := self.unwritable():
            raise InputError(f"{reason}; choose another place with --out")
        return self.folder / name

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that holds the folder's write lock, or fails if it is taken.

        The operating system frees the lock when its holder dies.
        """
        return self.exclusive(".lock", f"another fedsweep is already running in {self.folder}")

    @contextlib.contextmanager
    def exclusive(self, name: str, refusal: str | None = None) -> Iterator[None]:
        """Hold the folder's lock file ``name`` inside the block, and create the folder if need be.

        If the lock is taken, raise an ``InputError`` with the message ``refusal``. Without a
        ``refusal``, wait for the lock.
        """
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
        """Write ``plan`` to plan.parquet and ``manifest`` to sweep.json, each with a checksum.

        ``manifest`` describes the sweep, with its name, kind and config. ``plan`` has a row per
        run, with its ``run_id``, its ``shard`` (the batch that it is computed in) and the settings
        that can differ between runs.
        """
        self.manifest = {"format": FORMAT_VERSION, **manifest, "folder": str(self.folder)}
        self.manifest["checksum"] = _manifest_checksum(manifest)
        content = _to_parquet(plan, checksum=BLANK_CHECKSUM.decode())
        write_atomically(self.folder / "plan.parquet", with_checksum(content))
        write_atomically(self.folder / "sweep.json", json.dumps(self.manifest, indent=2).encode())

    def plan(self) -> pl.DataFrame:
        """Read the sweep's table of planned runs from plan.parquet, and return it.

        It has a row per run, with the ``run_id``, the ``shard`` (the name of the batch that the run
        is computed in), and a column for each setting that can vary, such as ``dataset`` and
        ``seed``. An ``InputError`` is raised if the file is missing or damaged.
        """
        path = self.folder / "plan.parquet"
        needs_checksum = "checksum" in self.manifest  # A folder of format 1 has no checksums here.
        with contextlib.suppress(OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            content = path.read_bytes()
            is_intact = checksum_holds(content)
            if is_intact or (is_intact is None and not needs_checksum):
                return upgraded_plan(pl.read_parquet(content))
        raise InputError(
            f"{path} is missing or damaged; `fedsweep run` the config again, which keeps every "
            "result"
        )

    def write_results(self, shard: str, rows: pl.DataFrame) -> Path:
        """Store a shard's finished runs in a new result file, and return the file's path.

        ``rows`` has at least the columns ``run_id``, ``status``, ``settings`` and ``provenance``.

        ``shard`` is the name of the batch in which the runs were computed, and starts the file's
        name.
        """
        content = _to_parquet(rows)
        path = self.folder / "shards" / f"{shard}.{_checksum(content)}.parquet"
        write_atomically(path, content)
        return path

    def write_recording(self, rounds: int, row: pl.DataFrame) -> Path:
        """Save the results so far of a live Flower app's training, and return the new file's path.

        ``row`` is a one-row frame with the run's clients and its coalitions' scores, and ``rounds``
        is the number of training rounds that it covers, which goes into the file's name.

        The caller deletes the previous round's file. Should that survive a crash, readers take the
        file whose name sorts last, which is the one with the most rounds.
        """
        return self.write_results(f"{_RECORDING_PREFIX}{rounds:06}", row)

    def write_names(self, names: dict[str, str]) -> None:
        """Save the user's new names for a recorded Flower app's clients in the folder's names.json.

        ``names`` maps the name that each client was recorded under to its new name.
        """
        content = json.dumps({"names": names, "checksum": BLANK_CHECKSUM.decode()}, indent=2)
        write_atomically(self.folder / "names.json", with_checksum(content.encode()))

    def new_names(self) -> dict[str, str]:
        """Return the names that ``fedsweep rename`` gave to clients, by their recorded names."""
        path = self.folder / "names.json"
        if not path.exists():
            return {}
        content = path.read_bytes()
        if not checksum_holds(content):
            raise InputError(f"{path} is damaged; delete it, and `fedsweep rename` again")
        return dict(json.loads(content)["names"])

    def write_failures(self, shard: str, errors: dict[str, str]) -> None:
        """Replace a shard's stored failures with ``errors``, which gives the causes by run id.

        ``shard`` names a batch of runs that were computed together. If ``errors`` is empty, its
        file of failures is deleted.
        """
        path = self.folder / "failures" / f"{shard}.json"
        if errors:
            write_atomically(path, json.dumps(errors, indent=2).encode())
        else:
            path.unlink(missing_ok=True)

    def failures(self) -> dict[str, str]:
        """Return the stored cause of each failed run, by run id."""
        errors: dict[str, str] = {}
        for path in sorted(self.folder.glob("failures/*.json")):
            # Without its cause a failed run is merely pending, and runs again all the same.
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
                errors |= json.loads(path.read_bytes())
        return errors

    def model_path(self, run_id: str) -> Path:
        """Return the path of the file of a run's final model, which may not exist."""
        return self.folder / _MODELS_FOLDER / f"{run_id}.npz"

    def write_model(self, run_id: str, content: bytes) -> None:
        """Save the file of a run's final model."""
        write_atomically(self.model_path(run_id), content)

    def saved_models(self) -> set[str]:
        """Return the ids of the runs whose final model is in this folder, and not behind a link."""
        folder = self.folder / _MODELS_FOLDER
        if folder.is_symlink():
            return set()
        return {path.stem for path in folder.glob("*.npz") if not path.is_symlink()}

    def checkpoint(self, shard: str) -> Path:
        """Return the path of the checkpoint file for the batch of runs that is named ``shard``.

        The file may not exist.
        """
        return self.folder / "checkpoints" / f"{shard}.pt"

    def append_log(self, shard: str, text: bytes) -> Path:
        """Append workers' output to a shard's log, keep its last megabyte, and return its path.

        ``shard`` names the batch of runs that the workers were computing, and ``text`` is what they
        printed.
        """
        path = self.folder / "logs" / f"{shard}.log"
        earlier = path.read_bytes() if path.exists() else b""
        write_atomically(path, (earlier + text)[-_MOST_LOG_BYTES:])
        return path

    def scan(self, plan: pl.DataFrame | None = None) -> Scan:
        """Return the status of every planned run, after checking each result file's checksum.

        ``plan`` is the table of planned runs, and defaults to the folder's stored one. The result's
        ``runs`` is that table with each run's ``status``, result ``file`` and ``error``. It also
        lists the ``damaged`` files, and counts the stored runs that are no longer planned.
        """
        if plan is None:
            plan = self.plan()
        stored, damaged = self._check_result_files()
        empty = pl.DataFrame(schema=dict.fromkeys(("run_id", "status", "file"), pl.String))
        results = pl.concat([empty, *stored]).unique("run_id", keep="last", maintain_order=True)
        plan = self._update_from_recordings(plan, results)
        failures = pl.DataFrame(
            list(self.failures().items()), {"run_id": pl.String, "error": pl.String}, orient="row"
        )
        status_without_result = (
            pl.when(pl.col("error").is_null()).then(pl.lit("pending")).otherwise(pl.lit("failed"))
        )
        runs = (
            plan.join(results, on="run_id", how="left", maintain_order="left")
            .join(failures, on="run_id", how="left", maintain_order="left")
            .with_columns(
                status=pl.col("status").fill_null(status_without_result),
                # A run that has a result keeps no error from an earlier attempt.
                error=pl.when(pl.col("status").is_null()).then("error"),
            )
        )
        return Scan(runs, damaged, superseded=len(results) - runs["file"].count())

    def _update_from_recordings(self, plan: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
        """Return the table of runs ``plan``, updated for runs recorded from a real Flower app.

        Each such run's client ``names`` and its numbers of ``rounds`` and ``clients`` are taken
        from its result file, since the app may have gone further than the table says. A name
        occurs twice if two clients were merged. ``results`` names each stored run's ``file``.
        """
        if has_recordings(plan):
            plan = plan.with_columns(
                names=pl.lit(None, pl.List(pl.String)), other_valuation=pl.lit(None, pl.String)
            )
        recordings = [self._recordings[name] for name in self._recordings.keys() & results["file"]]
        if not recordings:
            return plan
        names = pl.col("names").list.eval(pl.element().replace(self.new_names()))
        latest = []
        for rows in recordings:
            has_direction = any(name.startswith("extra_direction_") for name in rows.columns)
            facts = rows.select(
                "run_id",
                names,
                rounds=pl.col("round_rule").list.len().cast(pl.Int64),
                clients=names.list.n_unique().cast(pl.Int64),
                other_valuation=pl.lit(DIRECTION if has_direction else None, pl.String),
            )
            latest.append(facts)
        return plan.update(pl.concat(latest), on="run_id")

    def _check_result_files(self) -> tuple[list[pl.DataFrame], list[Path]]:
        """Test the checksum of each Parquet file of results in the sweep's shards/ folder.

        Return two lists. The first has a frame for each intact file, with a row per run and the
        columns ``run_id``, ``status`` and ``file`` (the file's name). The second has the damaged
        files' paths.
        """
        while True:
            runs_by_file = {}
            try:
                for path in sorted(self.folder.glob("shards/*.parquet")):
                    if match := _RESULT_NAME.fullmatch(path.name):
                        runs_by_file[path] = self._runs_in(path, match[1])
            except FileNotFoundError as error:
                # Unless the file is a broken link, a live recorder has replaced it: list again.
                if Path(error.filename).is_symlink():
                    raise
            else:
                intact = [runs for runs in runs_by_file.values() if runs is not None]
                damaged = [path for path, runs in runs_by_file.items() if runs is None]
                return intact, damaged

    def _runs_in(self, path: Path, checksum: str) -> pl.DataFrame | None:
        """Return a frame of ``run_id``, ``status`` and ``file`` for the runs in one result file.

        Return None if the file is damaged, which means that it does not match ``checksum``. The
        answer is cached until the file changes.
        """
        stat = path.stat()
        key = (path.name, stat.st_size, stat.st_ctime_ns)
        if key not in self._checked_files:
            content = path.read_bytes()
            runs = None
            if _checksum(content) == checksum:
                runs = pl.read_parquet(content, columns=["run_id", "status"])
                runs = runs.with_columns(file=pl.lit(path.name))
                # A recording's file may be gone by the time its content is wanted.
                if path.name.startswith(_RECORDING_PREFIX):
                    self._recordings[path.name] = pl.read_parquet(content)
            self._checked_files[key] = runs
        return self._checked_files[key]

    def read(
        self, runs: pl.DataFrame, wanted: Callable[[str], bool] = lambda column: True
    ) -> Iterator[pl.DataFrame]:
        """Yield ``runs`` joined with their stored results, in one frame for each result file.

        Args:
            runs: Rows of ``scan().runs``, the table of planned runs with their status. Those that
                have no result are skipped.
            wanted: Says by its name whether a stored column is needed. Others may be left out.
        """
        for (name,), planned in runs.drop_nulls("file").group_by("file", maintain_order=True):
            rows = self._recordings.get(name)
            if rows is None:
                content = (self.folder / "shards" / name).read_bytes()
                schema = pl.read_parquet_schema(content)
                columns = [column for column in schema if column == "run_id" or wanted(column)]
                rows = pl.read_parquet(content, columns=columns)
            added = [column for column in rows.columns if column not in planned.columns]
            yield planned.join(rows.select("run_id", *added), on="run_id", maintain_order="left")

    def tidy(self, damaged: list[Path]) -> None:
        """Move damaged result files to damaged/, and delete what interrupted writes left behind."""
        for path in damaged:
            (self.folder / "damaged").mkdir(exist_ok=True)
            path.replace(self.folder / "damaged" / path.name)
        for folder in ("shards", "failures", "checkpoints", "logs", _MODELS_FOLDER):
            for partial in self.folder.glob(f"{folder}/.*.*.partial"):
                partial.unlink()
